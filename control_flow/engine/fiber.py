"""The bottom layer of a strand: waiting, without holding up the host's other runs."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from greenlet import greenlet

from control_flow.actors import Frame
from control_flow.engine.records import Abort
from control_flow.engine.scope import Scope

if TYPE_CHECKING:
    from control_flow.engine.host import Host

_MOST_ABORTS = 1000
_EXTRA_TURNS = 4


class Fiber:
    def __init__(self, host: Host, scope: Scope) -> None:
        self.host = host
        self.scope = scope
        self.clock = host.clock
        self.greenlet: greenlet | None = None
        self.task: Callable[[], None] | None = None
        self.frames: list[Frame] = []
        self.depth = scope.context.depth  # the frames of its callers, on other strands
        self.is_fork = False
        self.forks = 0  # its own, unfinished
        self.unsettled = False  # something must be done before the heap may change
        self.borrowed = False  # a call holds an object by reference
        self.snapshots: dict[int, tuple[Any, Any]] = {}
        self.deferred: deque[Callable[[], None]] = deque()
        self._parked = self._is_catching_up = False
        self._extra_turns = _EXTRA_TURNS
        self._aborts = 0

    @abstractmethod
    def run(self) -> None:
        """Does its task, on a greenlet that the host lends it."""

    @abstractmethod
    def give_up(self) -> None:
        """Ends its run without unwinding, and never returns."""

    def wake(self) -> None:
        if self._parked:
            self._parked = False
            self.host.runnable.append(self)

    def park(self) -> None:
        """Returns when woken, which may be for nothing."""
        self._parked, self._extra_turns = True, _EXTRA_TURNS
        self.host.hub.switch()

    def wait(self) -> None:
        if self.snapshots:
            self.snapshots.clear()
        if not self.scope.aborted:
            if not self.host.runnable and not self.host.executor.ready:
                self.host.flush()  # the round would end with this anyway, but a peer is waiting
            self.park()
        if self.scope.aborted:
            self.abort()

    def abort(self) -> None:
        self._aborts += 1
        if self._aborts > _MOST_ABORTS:  # a loop around a bare `except`, which would spin for ever
            self.give_up()
        raise Abort

    def pause(self) -> None:
        """Lets other runs, and a cancellation, have their turn."""
        self.clock.due = False
        if self.unsettled and self._extra_turns:  # stopping amid a burst of calls would keep the rest from overlapping
            self._extra_turns -= 1
            return
        self.step_aside()

    def step_aside(self) -> None:
        self.host.paused.append(self)
        self.host.hub.switch()
        if self.scope.aborted:
            self.abort()

    def wait_for_calls(self, level: int) -> None:
        scope = self.scope
        scope.waiters[self] = level
        try:
            while scope.outstanding > level:
                self.wait()
        finally:
            del scope.waiters[self]

    def catch_up(self, down_to: int = 0) -> None:
        """Evaluates deferred expressions, oldest first."""
        deferred = self.deferred
        if len(deferred) > down_to and not self._is_catching_up:
            self._is_catching_up = True
            try:
                while len(deferred) > down_to:
                    deferred.popleft()()
            finally:
                self._is_catching_up = False

    def join(self) -> None:
        self.catch_up()
        while self.forks:
            self.wait()

    def barrier(self) -> None:
        """Waits until every earlier call has succeeded."""
        if self.forks or self.deferred:
            self.join()
        if self.scope.outstanding and not self.is_fork:  # a fork is pure, and its calls are among its caller's
            self.wait_for_calls(0)
        if self.scope.aborted:
            self.abort()
        self.unsettled = self.borrowed = False
        self.snapshots.clear()

    def settle(self) -> None:
        """Makes it safe to change the heap, and sends the calls that have been made so far."""
        if self.borrowed or self.scope.is_caught:
            self.barrier()
        self.join()
        self.unsettled = False
        self.snapshots.clear()
        self.flush()

    def flush(self) -> None:
        if self.scope.run in self.host.runs_with_mail:
            self.host.flush()
