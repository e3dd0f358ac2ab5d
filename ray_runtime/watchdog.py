"""Looks into what takes too long: runs past their timeout, and actors that stay in a run that has ended.

Both need answers from actors that may give none, so it has a thread of its own, which sleeps while all is well.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import Any

from control_flow.errors import Line
from ray_runtime.dispatcher import Dispatcher
from ray_runtime.fleet import Life, Member
from ray_runtime.recovery import Recovery
from ray_runtime.results import StreamSource
from ray_runtime.runs import Run

STUCK_SECONDS = 5.0  # that a cancelled run's op has to return, before its actor is replaced
STUCK_SECONDS_WITH_EFFECTS = 60.0  # where replacing it could cut an effect short, or fail another run
_LOOK_SECONDS = 0.5
_MOST_EXPLAINED = 64  # of the runs that time out together


class Watchdog:
    def __init__(self, dispatcher: Dispatcher, recovery: Recovery) -> None:
        self._dispatcher = dispatcher
        self._fleet = dispatcher.fleet
        self._recovery = recovery
        self._overdue: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._is_looking = self._is_closed = False
        self._owing: dict[int, int] = {}  # as at the last look
        self._stuck_since: dict[tuple[Life, int], float] = {}  # by the acknowledgement that it owes
        self.thread = threading.Thread(target=self._serve, name="ray-runtime-watchdog", daemon=True)

    def time_out(self, run: Run) -> None:
        self._overdue.put(run)

    def wake(self) -> None:
        if not self._is_looking:
            self._is_looking = True
            self._overdue.put(None)

    def close(self) -> None:
        self._is_closed = True
        self._overdue.put(None)

    def _serve(self) -> None:
        next_look = 0.0
        while not self._is_closed:
            self._time_out(self._wait())
            if self._is_looking and time.monotonic() >= next_look:
                self._look()
                next_look = time.monotonic() + _LOOK_SECONDS

    def _wait(self) -> list[Run]:
        try:
            first = self._overdue.get(timeout=_LOOK_SECONDS if self._is_looking else None)
        except queue.Empty:
            return []
        return [run for run in (first, *(self._overdue.get() for _ in range(self._overdue.qsize()))) if run]

    def _time_out(self, runs: list[Run]) -> None:
        asked = {run: self._ask_about(run) for run in runs[:_MOST_EXPLAINED]}
        deadline = time.monotonic() + _LOOK_SECONDS
        for run in runs:
            details: list[str] = []
            with contextlib.suppress(Exception):  # the timeout must fire, whatever the actors say
                details = self._details(self._fleet.gather(asked.get(run, {}), max(deadline - time.monotonic(), 0)))
            doing = "; ".join(dict.fromkeys(details)) or self._guess(run)
            text = f"`{run.entry.route.name}` did not end within {self._dispatcher.timeout:g} s. It was {doing}."
            self._dispatcher.endpoint.post(partial(self._dispatcher.cancel, run, TimeoutError(text)))

    def _ask_about(self, run: Run) -> dict[Member, Future[Any]]:
        id, members = run.id, [self._fleet.members[host] for host in run.hosts]
        return {member: member.ask("status", id) for member in members if member.is_up and id is not None}

    def _details(self, statuses: dict[Member, Any]) -> list[str]:
        names = {r.index: f'`{r.name}` at place "{r.place}"' for r in list(self._fleet.plan.routes.values())}
        details = []
        for member, (stack, calls) in statuses.items():
            details += [f"waiting for {names.get(op, 'a read')}{_at(line, ', called at')}" for op, line in calls[:3]]
            details += [f'running `{top.function}` at place "{member.seat.place}"{_at(top, ",")}' for top in stack[-1:]]
        return details

    def _guess(self, run: Run) -> str:
        """What a run is doing, when no actor says."""
        for member in (self._fleet.members[host] for host in run.hosts):
            if not member.is_up:
                return f'waiting for the actor at place "{member.seat.place}" to be replaced'
            if member.index in self._owing:
                return f'waiting for place "{member.seat.place}", which is stuck in an op of a run that has ended'
        consumer = "its consumer, or for " if isinstance(run.outcome, StreamSource) else ""
        return f'waiting for {consumer}place "{run.entry.route.place}", which is busy'

    def _look(self) -> None:
        """Asks those that have owed the same acknowledgement since the last look what they are running."""
        self._is_looking = False
        before, self._owing = self._owing, dict(self._dispatcher.roster.owing)
        if self._owing:
            self._is_looking = True
        late = [self._fleet.members[host] for host, _ in before.items() & self._owing.items()]
        asked = {member: member.ask("running") for member in late if self._may_replace(member)}
        answers: dict[Member, int | None] = {}
        with contextlib.suppress(Exception):
            answers = self._fleet.gather(asked, _LOOK_SECONDS)
        stuck = {(m.life, self._owing[m.index]): m for m in asked if self._is_in_ended_run(m, answers)}
        self._stuck_since = {key: self._stuck_since.get(key, time.monotonic()) for key in stuck}
        for key, member in stuck.items():
            seconds = time.monotonic() - self._stuck_since[key]
            self._dispatcher.endpoint.post(partial(self._replace_if_due, member, *key, seconds))

    def _may_replace(self, member: Member) -> bool:
        """State is never thrown away unasked, and a thread cannot be killed."""
        return self._fleet.launcher.has_own_processes and not any(op.definition.stateful for op in member.host.ops)

    def _is_in_ended_run(self, member: Member, answers: dict[Member, int | None]) -> bool:
        in_flight = dict(self._dispatcher.in_flight)
        if member in answers:
            return answers[member] is not None and answers[member] not in in_flight
        # Its op holds the GIL. That op began before the `Ended` came, so it is of no run that is newer.
        return not any(id < self._owing[member.index] and member.index in run.hosts for id, run in in_flight.items())

    def _replace_if_due(self, member: Member, life: Life, horizon: int, seconds: float) -> None:
        """On the driver's thread."""
        dispatcher = self._dispatcher
        if member.life is not life or dispatcher.roster.owing.get(member.index) != horizon:
            return
        at_risk = member.index in dispatcher.roster.cut_short or any(
            run.may_have_effects and member.index in run.hosts for run in dispatcher.in_flight.values()
        )
        if seconds >= (STUCK_SECONDS_WITH_EFFECTS if at_risk else STUCK_SECONDS):
            reason = f"it was replaced after {seconds:.0f} s in an op of a run that had ended"
            logging.getLogger("ray_runtime").warning('The actor at place "%s": %s.', member.seat.place, reason)
            self._recovery.take_down(member, reason)


def _at(line: Line | None, prefix: str) -> str:
    return f"{prefix} {line[0]}:{line[1]}" if line else ""
