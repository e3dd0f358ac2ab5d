"""The actors that carry a program's control flow. Each takes a token and names the actor that gets it next.

A token is a tag, which says whose control it is, and an integer. Switches and exits look at nothing else, so
they can live on any host. Kernels, gathers and entrances work on the program's heap and stay with it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, Protocol

from control_flow.errors import Line

if TYPE_CHECKING:
    from control_flow.engine.strand import Strand

END = -1  # as an actor: the strand is finished
OUTERMOST = 0  # the branch id of a strand's first frame
RETURNED = -1  # what an exit tells a gather
TAIL = -2  # as a branch id: keep the current frame's
MAX_DEPTH = 100_000
MAX_TAIL_CALLS = 2**20
Step = tuple[int, int]  # the next actor, and the integer for it


class Tag(Protocol):
    @property
    def branch(self) -> int: ...


class Frame:
    """One activation of a function: its variables, and where it returns to."""

    __slots__ = ("branch", "cells", "globals", "jumps", "kernels")

    def __init__(self, cells: tuple[CellType, ...], namespace: dict[str, Any], branch: int, jumps: int) -> None:
        self.cells = cells
        self.globals = namespace
        self.branch = branch
        self.jumps = jumps
        self.kernels: dict[KernelActor, Callable[[Strand], int]] = {}


@dataclass(eq=False, slots=True)
class KernelActor:
    """Runs one block of the program. The kernel returns the index of the exit that it took."""

    line: Line
    code: CodeType
    variables: tuple[int, ...]  # which of the frame's cells it uses
    next: int

    def receive(self, strand: Strand, value: int) -> Step:
        frame = strand.frames[-1]
        kernel = frame.kernels.get(self)
        if kernel is None:
            closure = tuple([frame.cells[index] for index in self.variables])
            kernel = frame.kernels[self] = FunctionType(self.code, frame.globals, None, None, closure)
        return self.next, kernel(strand)


@dataclass(eq=False, slots=True)
class SwitchActor:
    """Forwards control to the candidate that the index names."""

    line: Line
    candidates: list[int]

    def receive(self, tag: Tag, value: int) -> Step:
        return self.candidates[value], 0


@dataclass(eq=False, slots=True)
class GatherActor:
    """Applies a value to its arguments: an op is called, and a function is entered with this site's branch id."""

    line: Line
    id: int
    then: int
    parts: int | None
    tail: bool
    forks: bool

    def receive(self, strand: Strand, value: int) -> Step:
        if value == RETURNED:
            strand.frames.pop()
            return self.then, 0
        callee, args, keywords, group = strand.call
        callee, keywords = strand.unwrap(callee, args, keywords)
        function, entrance = strand.entrance_of(callee, args)
        strand.call = entrance and (function, args, keywords, None)
        if entrance is None:
            strand.result = strand.issue(callee, args, keywords, self.line, self.parts, group)
        elif self.forks and entrance.pure and strand.may_fork(args):
            strand.result = strand.fork(entrance)
        else:
            return entrance.id, TAIL if self.tail else self.id
        return self.then, 0


@dataclass(eq=False, slots=True)
class EntranceActor:
    """Opens a frame for a call. The frame's branch id tells the exit where to return."""

    line: Line
    id: int
    opener: CodeType  # binds the arguments, and returns a closure over every variable
    first: int
    pure: bool
    variadic: bool
    is_generator: bool

    def receive(self, strand: Strand, value: int) -> Step:
        function, args, keywords, _ = strand.call
        if self.variadic:  # cells must not get into a tuple or dict that the program can see
            start = min(self.opener.co_argcount, len(args) - len(keywords))
            strand.force_all(rest := args[start:])
            args[start:] = rest
        opener = FunctionType(self.opener, function.__globals__, None, function.__defaults__, function.__closure__)
        opener.__kwdefaults__ = function.__kwdefaults__
        cells = apply(opener, args, keywords).__closure__ or ()
        args.clear()
        frames, jumps = strand.frames, 0
        if value == TAIL:
            caller = frames.pop()
            value, jumps = caller.branch, caller.jumps + 1
        if strand.depth + len(frames) >= MAX_DEPTH or jumps > MAX_TAIL_CALLS:
            raise too_deep(self.line)
        frames.append(Frame(cells, function.__globals__, value, jumps))
        return self.first, 0


@dataclass(eq=False, slots=True)
class ExitActor:
    """Returns control to the call site that waits for the result. A branch id is the id of that site's gather."""

    line: Line

    def receive(self, tag: Tag, value: int) -> Step:
        return END if tag.branch == OUTERMOST else tag.branch, RETURNED


@dataclass(eq=False, slots=True)
class RemoteActor:
    """Stands for a switch or exit that is a Ray actor of its own."""

    line: Line
    id: int
    host: int

    def receive(self, strand: Strand, value: int) -> Step:
        return strand.visit(self.host, self.id, value)


Actor = KernelActor | SwitchActor | GatherActor | EntranceActor | ExitActor | RemoteActor


def apply(function: Callable[..., Any], args: list[Any], keywords: tuple[str, ...]) -> Any:
    """Calls with a list of arguments, the last of which are named."""
    if not keywords:
        return function(*args)
    return function(*args[: -len(keywords)], **dict(zip(keywords, args[-len(keywords) :], strict=True)))


def too_deep(line: Line) -> RecursionError:
    return RecursionError(
        f"{line.file}:{line.number}: `{line.function}` went past the limit of {MAX_DEPTH:,} nested calls, "
        f"or {MAX_TAIL_CALLS:,} tail calls in a row. Check its base case, or write it as a loop."
    )
