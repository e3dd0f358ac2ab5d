"""The driver's one thread: it sends each run's inputs to the actor where it starts, and hands over what comes back.

All of its state is touched only on that thread. Other threads post tasks, so Ctrl-C can never cut a write short.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from control_flow import messages
from control_flow.engine.records import Failure
from control_flow.errors import ActorLostError, annotate
from control_flow.messages import DRIVER
from op_kernels.identity import take
from ray_runtime.fleet import REPLICA_STRIDE, Fleet
from ray_runtime.results import StreamSource
from ray_runtime.runs import Gate, Run
from ray_runtime.transport.endpoint import Endpoint

_DIFFERS = "an actor died, and the replayed stream did not repeat the items that had been delivered"


class Dispatcher:
    def __init__(self, endpoint: Endpoint, fleet: Fleet, timeout: float | None) -> None:
        self.endpoint = endpoint
        self.fleet = fleet
        self.gate = Gate()
        self.unfinished: dict[Run, None] = {}  # in the order of their deadlines
        self.in_flight: dict[int, Run] = {}
        self.stopped: dict[int, Run] = {}  # ended on the actors, but their last messages still count
        self.queued: dict[Run, None] = {}
        self.down: set[int] = set()  # hosts that are being replaced
        self.gone: dict[int, str] = {}  # hosts that could not be, and why
        self.is_held = False  # no queued run may start
        self.acknowledged: set[int] = set()
        self.on_unreachable: Callable[[int, str], None] = lambda serial, cause: None
        self.on_overdue: Callable[[Run], None] = lambda run: None
        self.timeout = timeout
        self._next_id = 0
        self._load: Counter[int] = Counter()
        self._outbox: dict[int, list[messages.Message]] = {}
        self._to_tell: set[int] = set()  # hosts that must hear which runs have ended
        self._arrived: list[messages.Done | messages.Item] = []
        self._is_closed = False
        endpoint.on_messages = self._on_messages
        self.thread = threading.Thread(target=self._serve, name="ray-runtime-driver", daemon=True)
        self.thread.start()

    def admit(self, run: Run) -> None:
        self.unfinished[run] = None
        if self.timeout is not None:
            run.deadline = time.monotonic() + self.timeout
        if self._is_closed:
            self.finish(run, None, CancelledError())
        elif self.is_held or not self.start(run):
            self.queued[run] = None

    def start(self, run: Run) -> bool:
        """Returns False if it has to wait for a host to be replaced."""
        run.replicas = self._choose_replicas(run) if self.fleet.has_replicas else run.replicas
        run.hosts = frozenset(run.replicas.get(host, host) for host in run.needs) if run.replicas else run.needs
        if self.gone and (gone := run.hosts & self.gone.keys()):
            self.finish(run, None, ActorLostError(self.gone[min(gone)]))
            return True
        if self.down and not run.hosts.isdisjoint(self.down):
            return False
        run.id, self._next_id = self._next_id, self._next_id + 1
        self.in_flight[run.id] = run
        route = run.entry.route
        if run.replicas:
            self._load.update(run.replicas.values())
        if route.has_effects and not route.is_program:
            run.effect = route.name
        context = messages.Context(run.replicas, 0, 0) if run.replicas else None
        self._post(run, messages.Call(run.id, 0, route.index, run.args, run.keywords, False, [[DRIVER]], context))
        return True

    def start_queued(self) -> None:
        waiting, self.queued = self.queued, {}
        self.queued.update((run, None) for run in waiting if run in self.unfinished and not self.start(run))

    def give_credit(self, run: Run, items: int) -> None:
        if run.id is not None:
            self._post(run, messages.Credit(run.id, items))

    def cancel(self, run: Run, error: BaseException | None = None) -> None:
        self.stop(run)
        self.finish(run, None, error or CancelledError())

    def stop(self, run: Run) -> None:
        """Ends a run on every actor, without deciding its outcome."""
        if run.id is not None:
            self._land(run)
            self._to_tell |= run.hosts

    def finish(self, run: Run, value: Any, error: BaseException | None) -> None:
        if self.unfinished.pop(run, self) is self:
            return
        self.queued.pop(run, None)
        run.args, run.owner = [], None
        self.gate.leave(run.size)
        run.outcome.settle(value, error)

    def tell_ended(self, hosts: set[int], ask: bool = False) -> None:
        ended = messages.Ended(self._next_id, frozenset(self.in_flight), ask)
        for host in hosts - self.down - self.gone.keys():
            self._outbox.setdefault(host, []).append(ended)

    def close(self) -> None:
        self._is_closed = True
        self.gate.open_for_good()
        for run in list(self.unfinished):
            self.finish(run, None, CancelledError())

    def _serve(self) -> None:
        endpoint = self.endpoint
        while not self._is_closed:
            endpoint.drain(self.timeout and self._expire(self.timeout))
            # After the whole round, so that what a run printed comes before its result.
            while self._arrived:
                arrived, self._arrived = self._arrived[::-1], []
                while arrived:
                    self._on_arrival(arrived.pop())
            if self._to_tell:
                self.tell_ended(self._to_tell)
                self._to_tell = set()
            while self._outbox and not self._is_closed:
                self._send(*self._outbox.popitem())

    def _send(self, host: int, batch: list[Any]) -> None:
        try:
            self.endpoint.send(host, batch)
        except Exception as error:  # such as a full object store
            for run in [self.in_flight[m.run] for m in batch if type(m) is messages.Call and m.run in self.in_flight]:
                self.cancel(run, error)
        if self.endpoint.carrier is not None:
            self.endpoint.carrier.forget()

    def _expire(self, timeout: float) -> float:
        """Returns the time until the next deadline. A run that is yet to come has none sooner."""
        for run in self.unfinished:
            if run.deadline is not None:
                if (left := run.deadline - time.monotonic()) > 0:
                    return left
                run.deadline = None
                self.on_overdue(run)
        return timeout

    def _post(self, run: Run, message: messages.Message) -> None:
        home = run.entry.route.host
        self._outbox.setdefault(run.replicas.get(home, home), []).append(message)

    def _land(self, run: Run) -> None:
        assert run.id is not None
        del self.in_flight[run.id]
        run.id = None
        if run.replicas:
            self._load.subtract(run.replicas.values())

    def _choose_replicas(self, run: Run) -> dict[int, int]:
        """For each place, the replica that is up and has the fewest runs."""
        by_place: dict[str, list[int]] = {}
        for host in run.needs:
            if (seat := self.fleet.members[host].seat).options.replicas > 1:
                by_place.setdefault(seat.place, []).append(host)
        chosen = {}
        for place, hosts in by_place.items():
            options = [[host + r * REPLICA_STRIDE for host in hosts] for r in range(self.fleet.places[place].replicas)]
            chosen.update(zip(hosts, min(options, key=self._cost), strict=True))
        return chosen

    def _cost(self, hosts: list[int]) -> tuple[bool, bool, int]:
        return any(host in self.gone for host in hosts), not self.down.isdisjoint(hosts), self._load[hosts[0]]

    def _on_messages(self, sender: int, batch: list[Any]) -> None:
        for message in batch:
            match message:
                case messages.Done() | messages.Item():
                    self._arrived.append(message)
                case messages.Effect() if run := self.in_flight.get(message.run) or self.stopped.get(message.run):
                    run.effect = run.effect or message.op
                case messages.Output():
                    _show(message.stream, self.endpoint.unpack(message.content))
                case messages.Ended():
                    self.acknowledged.add(sender)
                case messages.Unreachable():
                    self.on_unreachable(message.serial, message.cause)

    def _on_arrival(self, message: Any) -> None:
        is_item = type(message) is messages.Item
        run = self.in_flight.get(message.run) or (None if is_item else self.stopped.get(message.run))
        if run is None or (run.id is None and isinstance(run.outcome, StreamSource)):
            return
        box = [self.endpoint.unpack(message.value if is_item else message.failure or message.values.pop())]
        error = box[0].error if type(box[0]) is Failure else None
        if error is not None:
            annotate(error)
            self.cancel(run, error)
        elif is_item:
            self._on_item(run, take(box, 0))
        elif isinstance(run.outcome, StreamSource) and run.outcome.is_catching_up:
            self.cancel(run, ActorLostError(_DIFFERS))
        else:
            if run.id is not None:
                self._land(run)
            self.finish(run, take(box, 0), None)

    def _on_item(self, run: Run, item: Any) -> None:
        assert isinstance(run.outcome, StreamSource)
        if run.outcome.is_catching_up:
            self.give_credit(run, 1)
        if not run.outcome.add(item):
            self.cancel(run, ActorLostError(_DIFFERS))


def _show(stream: str, content: Any) -> None:
    try:
        if stream != "log":
            getattr(sys, stream).write(content)
        elif (logger := logging.getLogger(content["name"])).isEnabledFor(content["levelno"]):
            logger.handle(logging.makeLogRecord(content))
    except (OSError, ValueError):
        pass  # a closed pipe or file must not stop the runs
