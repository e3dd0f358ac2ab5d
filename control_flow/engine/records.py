"""The records that a host keeps about values and calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from control_flow.errors import Line
from control_flow.messages import Context, Message, Packed, Relay

if TYPE_CHECKING:
    from control_flow.engine.scope import Scope

PENDING, HELD, HEAP, PACKED, FORKED = range(5)
TURN = 0.01  # seconds that a run may keep the host before others, and a cancellation, get a look
SOLE = 2  # the reference count of a list's item that only the list holds
SHARE_FROM = 4096  # bytes from which a value is sent to a host once, not with each call


class Cell:
    """Stands for a value that may be elsewhere, or not made yet.

    PENDING: an op at `source` makes it. HELD: it is here, and nobody can write to it. HEAP: the program has it,
    and may have changed it. PACKED: it is a tuple or list of cells. FORKED: another strand, or a deferred
    expression, makes it.
    """

    __slots__ = (
        *("coming", "depth", "dropped", "followers", "holders", "id", "is_shared", "lease", "run", "sent", "source"),
        *("state", "value", "waiters"),
    )

    depth: int  # of a PACKED cell's nesting
    is_shared: bool  # a deferred expression holds this PACKED cell
    lease: Lease | None
    dropped: bool  # a slot leaves its table once it is both dropped and filled

    def __init__(self, id: int, run: int, source: int, state: int = PENDING, value: Any = None) -> None:
        self.id = id
        self.run = run
        self.source = source
        self.state = state
        self.value = value
        self.waiters: list[Any] = []  # strands, hosts to send it to, and (call, argument index) pairs
        self.holders: Any = ()  # the other hosts that keep its value, or will
        self.followers: tuple[Job, ...] = ()  # calls that need it, and leave when its own call does
        self.coming = False  # it will be filled here
        self.sent = False  # its call has left, so a new arrow needs a message

    def resolve(self, value: Any) -> None:
        """Gives a FORKED cell its value, which is on the heap already, and wakes the strands that wait for it."""
        self.value, self.state = value, HEAP
        for waiter in self.waiters:
            waiter.wake()


class Lease:
    """Lives as long as its cell does. When it goes, the hosts that keep the cell's value are told to drop it."""

    __slots__ = ("expired", "id", "scope")

    def __init__(self, id: int, scope: Scope, expired: deque[tuple[int, int, list[int]]]) -> None:
        self.id = id
        self.scope = scope
        self.expired = expired

    def __del__(self) -> None:
        holders = self.scope.holders.pop(self.id, None)
        if holders is not None:
            self.expired.append((self.scope.run, self.id, holders))


class Failure(NamedTuple):
    """An error in place of a value. It follows the value's arrows, so that everything that waits is freed."""

    error: BaseException


class Job:
    """One call of an op or program, as its caller or its actor sees it."""

    __slots__ = (
        *("args", "arrows", "caller", "catches", "chain", "context", "host", "id", "keywords", "line", "missing"),
        *("op", "outputs", "pins", "relay", "run", "scope", "unpacks"),
    )

    # Of a call made here:
    scope: Scope
    line: Line | None
    outputs: list[Cell]
    catches: bool  # its error goes to the statement that made it, not to the run
    pins: list[Lease | None]  # its arguments must not be dropped before the call has left
    chain: list[Job] | None  # the calls that left as one, and end as one
    # Of one made elsewhere:
    arrows: list[list[int]]
    relay: Relay | None

    def __init__(self, run: int, id: int, op: int, args: list[Any], keywords: tuple[str, ...], unpacks: bool) -> None:
        self.run = run
        self.id = id
        self.op = op
        self.args = args
        self.keywords = keywords
        self.unpacks = unpacks
        self.missing = 0
        self.caller = self.host = 0
        self.context: Context | None = None


class Route(NamedTuple):
    """Where an op or program is, and how its calls are ordered."""

    index: int  # type: ignore[assignment]
    host: int
    name: str
    place: str
    owner: str  # the same for all methods of one instance
    has_effects: bool
    is_program: bool


class Kernel(Protocol):
    where: str
    batch: int | None

    def __call__(self, args: list[Any], keywords: tuple[str, ...] = (), on_heap: bool = True) -> Any: ...

    def call_many(self, calls: list[tuple[list[Any], tuple[str, ...]]]) -> list[Any]: ...


class Boundary(NamedTuple):
    """The identity kernel's rules for values."""

    atoms: frozenset[type]
    own: Callable[[Any], Any]
    take: Callable[[Any, Any], Any]
    is_sole: Callable[[Any, Any], bool]
    size_of: Callable[[Any], int]
    by_reference: Callable[[Any], bool]
    caller: ContextVar[Any]


class Port(Protocol):
    """A host's way out. `pack` and `unpack` turn what they cannot handle into a failure."""

    def pack(self, value: Any, to: int) -> Packed: ...

    def unpack(self, packed: Packed) -> Any: ...

    def send(self, to: int, messages: list[Message]) -> None: ...


class Clock:
    """`due` is set from outside when whatever is running has had its turn."""

    __slots__ = ("due", "now")

    def __init__(self, now: Callable[[], float]) -> None:
        self.due = False
        self.now = now


class Abort(BaseException):
    """Unwinds a strand whose run has failed or was cancelled."""
