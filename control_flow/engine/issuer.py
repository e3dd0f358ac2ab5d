"""The calling side: sends each call to its op's actor, and each value straight to where it is needed.

Calls wait in `unsent` until the program has to stop. By then it has usually said who wants their results,
so the arrows leave with the call and `x = b(a(x))` costs one message each way. A chain of calls, each needing only
the last one's result, leaves as one message, so a pipeline costs one message for each place.
"""

from __future__ import annotations

from collections import deque
from sys import getrefcount
from typing import TYPE_CHECKING, Any

from control_flow import messages
from control_flow.engine.records import HELD, PENDING, SHARE_FROM, SOLE, Cell, Failure, Job, Lease
from control_flow.engine.scope import Scope
from control_flow.errors import Line

if TYPE_CHECKING:
    from control_flow.engine.host import Host

_LIGHT = 256  # bytes of an argument that may ride along a chain
_SCALARS = frozenset({type(None), bool, int, float})


class Issuer:
    def __init__(self, host: Host, first_id: int) -> None:
        self.host = host
        self.here = host.index
        self.next_id = first_id
        self.unsent: list[Job] = []
        self.awaited: dict[int, Job] = {}
        self.expired: deque[tuple[int, int, list[int]]] = deque()

    def hold(self, run: int, value: Any) -> Cell:
        """A cell for a value that nobody else can write to."""
        self.next_id += 1
        return Cell(self.next_id - 1, run, self.here, HELD, value)

    def call(
        self,
        scope: Scope,
        op: int,
        to: int,
        args: list[Any],
        keywords: tuple[str, ...],
        parts: int | None,
        line: Line | None,
    ) -> Job:
        """`args` are private values and PENDING or HELD cells. `parts` is how many the result unpacks into."""
        id, run, is_local = self.next_id, scope.run, to == self.here
        job = Job(run, id, op, args, keywords, parts is not None)
        job.scope, job.line, job.catches, job.caller, job.host = scope, line, False, self.here, to
        job.outputs = [Cell(id, run, to)] if parts is None else [Cell(id + k, run, to) for k in range(parts)]
        self.next_id = id + (parts or 1)
        scope.outstanding += 1
        if is_local:
            for cell in job.outputs:
                cell.coming = True
        else:
            job.pins = []
        for index in range(len(args)):
            if args[index].__class__ is Cell:
                self._connect(job, index, args[index])
            elif not is_local:
                args[index] = self.host.port.pack(args[index], to)
        if not job.missing:
            self._start(job)
        return job

    def want(self, cell: Cell) -> None:
        """Has a PENDING cell's value sent here."""
        if not cell.coming:
            cell.coming = True
            if cell.sent:
                cell.dropped = True
                self.host.executor.slots[cell.id] = cell
                self.host.post(cell.source, messages.Forward(cell.run, cell.id, self.here))

    def fill(self, cell: Cell, value: Any) -> None:
        if cell.state != PENDING:
            return  # a read brought it first
        cell.value, cell.state = value, HELD
        for waiter in cell.waiters:
            if waiter.__class__ is tuple:
                job, index = waiter
                job.args[index] = value if job.host == self.here else self._for_remote(job, cell)
                job.missing -= 1
                if not job.missing:
                    self._start(job)
            elif waiter.__class__ is int:
                self.host.post(waiter, messages.Value(cell.run, cell.id, self.host.port.pack(value, waiter)))
            else:
                waiter.wake()
        cell.waiters.clear()

    def dispatch(self) -> None:
        for job in self.unsent:  # which grows, as calls that follow these are released
            self._send(job)
        self.unsent.clear()

    def _send(self, job: Job) -> None:
        link = _next_in_chain(job) if job.outputs and job.outputs[0].followers else None
        job.chain = None
        self.host.post(job.host, self._chain(job, link) if link else self._call_of(job, self._arrows_of(job)))

    def _chain(self, job: Job, link: tuple[Job, int] | None) -> messages.Call:
        chain, call, hops = [job], self._call_of(job, []), []
        while link is not None:
            job.scope.holders.pop(chain[-1].id, None)  # its result is kept nowhere, so it needs no drop
            follower, index = link
            follower.args[index], link = None, _next_in_chain(follower)
            arrows = [] if link else self._arrows_of(follower)
            hops.append(messages.Hop(follower.host, index, self._call_of(follower, arrows)))
            chain.append(follower)
        for member in chain:
            member.chain = chain
        call.relay = messages.Relay(self.here, hops)
        return call

    def _call_of(self, job: Job, arrows: list[list[int]]) -> messages.Call:
        call = messages.Call(job.run, job.id, job.op, job.args, job.keywords, job.unpacks, arrows, job.context)
        job.args, job.pins = [], []
        self.awaited[job.id] = job
        return call

    def _arrows_of(self, job: Job) -> list[list[int]]:
        """Also releases the calls that follow it, and leaves it only the outputs that come back."""
        arrows, coming = [], []
        for cell in job.outputs:
            cell.sent = True
            if cell.coming:
                coming.append(cell)
                arrows.append([*cell.holders, self.here])
            else:
                self._lease(job.scope, cell, job.host)
                arrows.append([*cell.holders])
            for follower in cell.followers:
                follower.missing -= 1
                if not follower.missing:
                    self.unsent.append(follower)
            cell.followers = ()
        job.outputs = coming
        return arrows

    def release(self, scope: Scope) -> None:
        """Drops what is still kept for a scope that has ended, such as cells in a cycle of garbage."""
        while scope.holders:
            self.expired.append((scope.run, *scope.holders.popitem()))

    def on_done(self, sender: int, done: messages.Done) -> None:
        job = self.awaited.pop(done.id, None)
        if job is None:
            return  # it answers this host's former life
        values, unpack = done.values, self.host.port.unpack
        for index in range(len(values)):
            values[index] = unpack(values[index])
        if job.chain is not None:
            self._end_others_in_chain(job, job.chain)
        self.finish(job, values, None if done.failure is None else unpack(done.failure))

    def _end_others_in_chain(self, job: Job, chain: list[Job]) -> None:
        """The call that answers, which is the last or one that failed, does so for the chain's outputs."""
        job.outputs = chain[-1].outputs
        job.scope.outstanding -= len(chain) - 1
        while chain:
            self.awaited.pop(chain.pop().id, None)

    def finish(self, job: Job, values: list[Any], failure: Failure | None) -> None:
        if failure is not None:
            values = [failure] * len(job.outputs)
            if not job.catches:
                job.scope.fail(job.id, failure.error, [job.line] if job.line else [])
        for index, cell in enumerate(job.outputs):
            self.fill(cell, values[index])
        job.outputs = []
        job.scope.call_ended()

    def _start(self, job: Job) -> None:
        if job.host == self.here:
            self.host.executor.ready.append(job)
        else:
            self.unsent.append(job)
            self.host.runs_with_mail.add(job.run)

    def _connect(self, job: Job, index: int, cell: Cell) -> None:
        to = job.host
        if cell.state == HELD:
            job.args[index] = cell.value if to == self.here else self._for_remote(job, cell)
        elif to == self.here or (cell.coming and (cell.sent or to != cell.source) and to not in cell.holders):
            self.want(cell)
            job.args[index] = None
            job.missing += 1
            cell.waiters.append((job, index))
        else:
            if self._lease(job.scope, cell, to) and cell.sent:
                self.host.post(cell.source, messages.Forward(cell.run, cell.id, to))
            job.args[index] = messages.Slot(cell.id)
            job.pins.append(cell.lease)
            if not cell.sent:  # it could not run sooner, and this way the two leave together
                job.missing += 1
                cell.followers = (*cell.followers, job)

    def _for_remote(self, job: Job, cell: Cell) -> messages.Packed:
        """A HELD cell as an argument. A large value stays with the receiver for as long as the cell lives."""
        to, host = job.host, self.host
        if to not in cell.holders:
            if host.boundary.size_of(cell.value) < SHARE_FROM:
                return host.port.pack(cell.value, to)
            self._lease(job.scope, cell, to)
            host.post(to, messages.Value(cell.run, cell.id, host.port.pack(cell.value, to)))
        job.pins.append(cell.lease)
        return messages.Slot(cell.id)

    def _lease(self, scope: Scope, cell: Cell, holder: int) -> bool:
        """Returns whether this holder is new."""
        if holder in cell.holders:
            return False
        if not cell.holders:
            cell.holders = scope.holders[cell.id] = []
            cell.lease = Lease(cell.id, scope, self.expired)
        cell.holders.append(holder)
        return True


def _next_in_chain(job: Job) -> tuple[Job, int] | None:
    """The one call that will ever use this one's result, and as which argument.

    It must use nothing else that its host keeps: coming the long way, it could be overtaken by the drop.
    """
    if job.unpacks or len(job.outputs[0].followers) != 1 or getrefcount(job.outputs[0]) != SOLE:
        return None
    cell = job.outputs[0]
    follower = cell.followers[0]
    heavy = [index for index, packed in enumerate(follower.args) if not _is_light(packed)]
    if cell.coming or len(cell.holders) != 1 or follower.missing != 1 or len(heavy) != 1:
        return None
    return follower, heavy[0]


def _is_light(packed: Any) -> bool:
    if packed.__class__ is messages.SmallTensor:
        return len(packed.data) <= _LIGHT
    return packed.__class__ in _SCALARS or (packed.__class__ is str and len(packed) <= _LIGHT)
