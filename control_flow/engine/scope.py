"""The calls and strands whose errors end one program call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from control_flow.engine.records import Cell
from control_flow.errors import Line
from control_flow.messages import Context

if TYPE_CHECKING:
    from control_flow.engine.fiber import Fiber

STREAM_WINDOW = 8  # items that a generator may yield ahead of its consumer


class Scope:
    """Ends once every call that it made has ended. Of several errors, the earliest in program order is its own."""

    def __init__(self, run: int, context: Context) -> None:
        self.run = run
        self.context = context
        self.outstanding = 0
        self.forks = 0
        self.credit = STREAM_WINDOW
        self.has_effects = False
        self.is_caught = False  # its caller may go on after an error, so the heap must then be as Python leaves it
        self.aborted = False
        self.cancelled = False
        self.failure: tuple[int, BaseException, list[Line]] | None = None
        self.strands: set[Fiber] = set()
        self.waiters: dict[Fiber, int] = {}  # each until no more than this many calls are outstanding
        self.holders: dict[int, list[int]] = {}  # for each of its cells whose value other hosts keep
        self.constants: dict[int, Cell] = {}

    def call_ended(self) -> None:
        self.outstanding -= 1
        for strand, level in self.waiters.items():
            if self.outstanding <= level:
                strand.wake()

    def fail(self, order: int, error: BaseException, lines: list[Line]) -> None:
        if self.failure is None or order < self.failure[0]:
            self.failure = order, error, lines
        self._abort()

    def cancel(self) -> None:
        self.cancelled = True
        self._abort()

    def _abort(self) -> None:
        self.aborted = True
        for strand in self.strands:
            strand.wake()
