"""What happens when an actor dies: it is replaced, and the runs that needed it start again from their inputs.

Invariant: an effect never happens twice. A run tells the driver before its first one, and is replayed only
once the driver is sure that it has heard all that the run's actors said.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from control_flow.errors import ActorLostError
from ray_runtime.dispatcher import Dispatcher
from ray_runtime.fleet import Member
from ray_runtime.launchers.base import Died
from ray_runtime.results import StreamSource
from ray_runtime.runs import Run

SUSPECT_AFTER = 2  # crashes, after which a run is replayed alone, to see whether it is the cause
MOST_CRASHES_ALONE = 3
MOST_CRASHES = 20
MOST_RESTARTS = 8  # in a row, of an actor that dies while it starts
ALONE_SECONDS = 2.0  # a suspect that takes longer is joined by the others
HEARING_SECONDS = 1.0
T = TypeVar("T")


class _Closed(Exception):
    pass


class Recovery:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.fleet = dispatcher.fleet
        self.causes: dict[int, str] = {}  # by serial number; the launcher's word replaces a guess
        self.restarts = 0
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._suspects: list[Run] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="ray-runtime-recovery", daemon=True)

    def begin(self) -> None:
        self._thread.start()

    def lost(self, serial: int, cause: str, is_certain: bool = True) -> None:
        """Any thread may call this, any number of times."""
        if is_certain and "Traceback" not in self.causes.get(serial, ""):
            self.causes[serial] = cause
        self.causes.setdefault(serial, cause)
        self._work.put(self._recover)

    def restart_all(self) -> None:
        done: Future[None] = Future()

        def restart() -> None:
            try:
                members = list(self.fleet.members.values())
                self._replace(members, "rt.restart() was called", is_crash=False)
                gone = self._on_driver(lambda: list(self.dispatcher.gone.values()))
                done.set_exception(ActorLostError(gone[0])) if gone else done.set_result(None)
            except _Closed:
                done.set_exception(RuntimeError("this Runtime is closed"))

        self._work.put(restart)
        done.result()

    def close(self) -> None:
        self._is_closed = True
        self._work.put(None)

    def _serve(self) -> None:
        try:
            while (task := self._work.get()) is not None and not self._is_closed:
                task()
        except _Closed:
            pass

    def _dead(self) -> list[Member]:
        members = self.fleet.members.values()
        return [m for m in members if m.serial in self.causes and m.index not in self.dispatcher.gone]

    def _recover(self) -> None:
        if dead := self._dead():
            self._replace(dead, None, is_crash=True)

    def _replace(self, dead: list[Member], cause: str | None, is_crash: bool) -> None:
        dispatcher, indexes = self.dispatcher, {member.index for member in dead}
        with self.fleet.changing:
            victims = self._on_driver(lambda: self._stop_runs(indexes))
            if cause is None:  # the launcher's account of the death is better than a broken link's
                self._wait_until(lambda: "link" not in self.causes[dead[0].serial], 0.2)
            causes = {member.index: cause or self.causes[member.serial] for member in dead}
            self.fleet.kill(dead)
            unheard = self._hear_out(victims, dead)
            self._on_driver(lambda: self._judge(victims, causes, unheard, is_crash))
            for member in dead:
                member.lost = causes[member.index] if is_crash else None
            failures = self._restart(dead)
        self._on_driver(lambda: self._reopen(indexes, failures))
        while self._suspects and not self._dead():
            self._try_alone(self._suspects.pop(0))
        if not self._suspects:
            self._on_driver(lambda: (setattr(dispatcher, "is_held", False), dispatcher.start_queued()))

    def _stop_runs(self, dead: set[int]) -> list[Run]:
        dispatcher = self.dispatcher
        dispatcher.down |= dead
        dispatcher.stopped = {id: run for id, run in dispatcher.in_flight.items() if not run.hosts.isdisjoint(dead)}
        for run in dispatcher.stopped.values():
            dispatcher.stop(run)
        dispatcher.acknowledged.clear()
        dispatcher.tell_ended(set(self.fleet.members), ask=True)
        return list(dispatcher.stopped.values())

    def _hear_out(self, victims: list[Run], dead: list[Member]) -> set[int]:
        """Waits for the last words of the hosts with programs. Returns those of which some may be missing."""
        dispatcher = self.dispatcher
        needed = {host for run in victims for host in run.hosts if self.fleet.members[host].host.control}
        peers = {member.index: dispatcher.endpoint.peers.get(member.serial) for member in dead}

        def unheard() -> set[int]:
            drained = {index for index, peer in peers.items() if peer is not None and peer.is_drained}
            return needed - drained - dispatcher.acknowledged

        self._wait_until(lambda: not unheard(), HEARING_SECONDS)
        return unheard()

    def _judge(self, victims: list[Run], causes: dict[int, str], unheard: set[int], is_crash: bool) -> None:
        dispatcher = self.dispatcher
        dispatcher.stopped = {}
        replays: dict[Run, None] = {}
        for run in (run for run in victims if run in dispatcher.unfinished):
            run.crashes += is_crash
            run.crashes_alone += is_crash and len(victims) == 1
            if reason := _why_not_again(run, unheard):
                member = self.fleet.members[min(run.hosts & causes.keys())]
                ops = ", ".join(f"`{op.name}`" for op in member.host.ops) or member.seat.name
                death = f'the actor of {ops} at place "{member.seat.place}" died: {causes[member.index]}'
                dispatcher.finish(run, None, ActorLostError(f"{death}. {reason}"))
                continue
            if isinstance(run.outcome, StreamSource):
                run.outcome.replay()
            self._suspects.append(run) if run.crashes >= SUSPECT_AFTER else replays.update({run: None})
        dispatcher.queued = replays | dispatcher.queued
        dispatcher.is_held = bool(self._suspects)
        if not dispatcher.is_held:
            dispatcher.start_queued()  # on other replicas, if there are any

    def _restart(self, dead: list[Member]) -> dict[int, str]:
        """Returns why, for each that could not be replaced."""
        self.restarts += len(dead)
        for attempt in range(1, MOST_RESTARTS + 1):
            if self._is_closed:
                raise _Closed
            try:
                self.fleet.replace(dead)
                return {}
            except Exception as error:
                self.fleet.kill(dead)
                if not isinstance(error, Died) or attempt == MOST_RESTARTS:
                    return self._give_up(dead, error)
        raise AssertionError("unreachable")

    def _give_up(self, dead: list[Member], error: Exception) -> dict[int, str]:
        for member in dead:
            member.address = None
        if len(dead) > 1:  # some of them may be fine on their own
            return {index: why for member in dead for index, why in self._restart([member]).items()}
        why = f'the actor at place "{dead[0].seat.place}" died and could not be restarted: {error}'
        return {dead[0].index: f"{why} Call rt.restart() to try again."}

    def _reopen(self, replaced: set[int], failures: dict[int, str]) -> None:
        dispatcher = self.dispatcher
        dispatcher.down -= replaced
        dispatcher.gone = {index: why for index, why in dispatcher.gone.items() if index not in replaced} | failures
        dispatcher.tell_ended(replaced)

    def _try_alone(self, run: Run) -> None:
        dispatcher = self.dispatcher
        self._on_driver(lambda: run in dispatcher.unfinished and dispatcher.start(run))
        self._wait_until(lambda: run.id is None or bool(self._dead()), ALONE_SECONDS)

    def _wait_until(self, holds: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not holds() and time.monotonic() < deadline and not self._is_closed:
            time.sleep(0.0005)

    def _on_driver(self, task: Callable[[], T]) -> T:
        done: Future[Any] = Future()
        self.dispatcher.endpoint.post(lambda: done.set_result(task()))
        while not self._is_closed:
            try:
                return done.result(0.1)  # type: ignore[no-any-return]
            except TimeoutError:
                continue
        raise _Closed


def _why_not_again(run: Run, unheard: set[int]) -> str | None:
    if run.effect is not None:
        return f"The run is not replayed, because it had called `{run.effect}` for its effect or its state."
    if run.entry.route.has_effects and not run.hosts.isdisjoint(unheard):
        return "The run is not replayed, because it may have called an op for its effect or its state."
    if run.crashes_alone >= MOST_CRASHES_ALONE or run.crashes >= MOST_CRASHES:
        return f"That happened {run.crashes} times during this run, so its input is the likely cause."
    return None
