"""Replays runs that have seen several crashes one at a time, so that an input that kills its actor fails alone.

Other runs wait only for the hosts of suspects that could start now, and only for a bounded time.
Everything here runs on the driver's thread.
"""

from __future__ import annotations

import time

from ray_runtime.dispatcher import Dispatcher
from ray_runtime.runs import Run

SUSPECT_AFTER = 2  # crashes
ALONE_SECONDS = 2.0  # then the others may join a suspect; it doubles with each crash
MOST_DOUBLINGS = 4


class Trials:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._suspects: list[Run] = []
        self._on_trial: Run | None = None
        self._until: float | None = None  # the end of the trial, or of the wait for others to leave

    def add(self, run: Run) -> None:
        self._suspects.append(run)
        self._dispatcher.after_round = self.advance
        self._dispatcher.held |= run.needs

    def advance(self) -> float | None:
        """Returns the seconds until it must be called again."""
        dispatcher = self._dispatcher
        self._suspects = [run for run in self._suspects if run in dispatcher.unfinished]
        able = [run for run in self._suspects if dispatcher.assign(run) or run.hosts.isdisjoint(dispatcher.roster.down)]
        self._follow_trial(able)
        while able and self._on_trial is None and self._try_next(able):
            pass
        present = [*able, self._on_trial] if self._on_trial else able
        self._hold(frozenset[int]().union(*{run.needs for run in present}))
        if not present:
            self._until = None
            dispatcher.after_round = self.advance if self._suspects else None
        return None if self._until is None else max(self._until - time.monotonic(), 0.0)

    def _follow_trial(self, able: list[Run]) -> None:
        run = self._on_trial
        if run is None or (run.id is not None and not self._is_late()):
            return
        self._on_trial = self._until = None
        if run.id is not None:
            run.trials_survived += 1
            self._release(able)

    def _try_next(self, able: list[Run]) -> bool:
        """The newest goes first: runs that had been in flight for long are less likely to be the cause."""
        dispatcher = self._dispatcher
        run = min(able, key=lambda run: (run.trials_survived, -run.number))
        if not dispatcher.assign(run):
            self._until = None
            return False
        if any(not run.hosts.isdisjoint(other.hosts) for other in dispatcher.in_flight.values()):
            self._until = self._until or time.monotonic() + ALONE_SECONDS
            if self._is_late():
                self._release(able)
            return False
        able.remove(run)
        self._suspects.remove(run)
        dispatcher.start(run)
        doublings = min(max(run.crashes - SUSPECT_AFTER, 0), MOST_DOUBLINGS)
        self._until = time.monotonic() + ALONE_SECONDS * 2**doublings
        self._on_trial = None if run.id is None else run
        return True

    def _release(self, able: list[Run]) -> None:
        """A long run is in flight, so none of these can be alone. The next crash will clear the hosts."""
        self._suspects = [run for run in self._suspects if run not in able]
        self._dispatcher.queued = dict.fromkeys(able) | self._dispatcher.queued
        able.clear()

    def _is_late(self) -> bool:
        return self._until is not None and time.monotonic() >= self._until

    def _hold(self, hosts: frozenset[int]) -> None:
        if hosts != self._dispatcher.held:
            self._dispatcher.held = hosts
            self._dispatcher.start_queued()
