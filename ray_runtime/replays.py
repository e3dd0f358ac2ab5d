"""What becomes of the runs that needed an actor that died: each starts again from its inputs, or fails.

Invariant: an effect never happens twice. A run tells the driver before its first one, and is replayed only once
the driver has heard all that its programs said. Everything here runs on the driver's thread.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from control_flow.errors import ActorLostError
from ray_runtime.dispatcher import Dispatcher
from ray_runtime.results import StreamSource
from ray_runtime.runs import Run
from ray_runtime.suspects import SUSPECT_AFTER, Trials

MOST_CRASHES_ALONE = 3
MOST_CRASHES = 20


@dataclass(eq=False)
class Hearing:
    """The wait for a stopped run's last messages."""

    run: Run
    horizon: int  # a host that acknowledges a later one has stopped the run
    is_alone: bool
    dying: set[int] = field(default_factory=set)
    unheard: set[int] = field(default_factory=set)  # hosts with programs, which alone tell of effects
    death: str | None = None
    has_gap: bool = False  # a host with programs died, and its last words may be lost


class Replays:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._hearings: list[Hearing] = []
        self._trials = Trials(dispatcher)

    def stop_runs(self, host: int, is_crash: bool) -> None:
        dispatcher = self._dispatcher
        victims = {id: run for id, run in dispatcher.in_flight.items() if host in run.hosts}
        dispatcher.stopped |= victims
        for id, run in victims.items():
            dispatcher.stop(run)
            run.stopped_as = id
            run.crashes += is_crash
            speakers = {index for index in run.hosts if dispatcher.fleet.members[index].host.control}
            is_alone = is_crash and len(victims) == 1
            self._hearings.append(Hearing(run, dispatcher.next_id, is_alone, unheard=speakers))
        for hearing in self._hearings:
            hearing.dying |= {host} & hearing.run.hosts

    def on_buried(self, host: int, death: str, is_drained: bool) -> None:
        """The host is dead, and all that will ever come from it has been read."""
        for hearing in self._hearings:
            if host in hearing.dying:
                hearing.has_gap |= self._awaits(hearing, host) and not is_drained
                hearing.death = hearing.death or death
                hearing.dying.discard(host)
                hearing.unheard.discard(host)
        self.review()

    def review(self) -> None:
        if not self._hearings:
            return
        hearings, self._hearings = self._hearings, []
        for hearing in (hearing for hearing in hearings if hearing.run in self._dispatcher.unfinished):
            is_open = hearing.run.effect is None and any(self._awaits(hearing, host) for host in hearing.unheard)
            if hearing.dying or is_open:
                self._hearings.append(hearing)
            else:
                self._judge(hearing)

    def _awaits(self, hearing: Hearing, host: int) -> bool:
        return host in hearing.unheard and self._dispatcher.roster.heard[host] <= hearing.horizon

    def _judge(self, hearing: Hearing) -> None:
        dispatcher, run = self._dispatcher, hearing.run
        run.crashes_alone += hearing.is_alone
        if run.crashes_alone >= MOST_CRASHES_ALONE:
            for other in dispatcher.unfinished.keys() - {run}:  # the crashes that they shared are explained
                other.crashes = max(other.crashes - run.crashes + run.crashes_alone, 0)
        if reason := _why_not_again(hearing):
            dispatcher.finish(run, None, ActorLostError(f"{hearing.death}. {reason}"))
            return
        assert run.stopped_as is not None
        del dispatcher.stopped[run.stopped_as]
        if isinstance(run.outcome, StreamSource):
            run.outcome.replay()
        if run.crashes >= SUSPECT_AFTER:
            self._trials.add(run)
        else:
            dispatcher.start_or_queue(run)


def _why_not_again(hearing: Hearing) -> str | None:
    run = hearing.run
    if run.effect is not None:
        return f"The run is not replayed, because it had called `{run.effect}` for its effect or its state."
    if run.may_have_effects and hearing.has_gap:
        return "The run is not replayed, because it may have called an op for its effect or its state."
    if run.crashes_alone >= MOST_CRASHES_ALONE or run.crashes >= MOST_CRASHES:
        return f"That happened {run.crashes} times during this run, so its input is the likely cause."
    return None
