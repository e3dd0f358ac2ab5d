"""Everything that a `Runtime` keeps running. It holds no reference to the `Runtime`, so that dropping one closes it."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from control_flow.errors import ActorLostError, Line
from control_flow.messages import DRIVER
from control_flow.specs import InstanceSpec, OpSpec, ProgramSpec
from op_kernels.identity import own, size_of
from ray_runtime.dispatcher import Dispatcher
from ray_runtime.fleet import Fleet
from ray_runtime.launchers.base import Died, Launcher, in_thread
from ray_runtime.pipeline import compile_into
from ray_runtime.places import parse_places
from ray_runtime.plan import Entry, Plan
from ray_runtime.recovery import Recovery
from ray_runtime.results import RunFuture, StreamSource
from ray_runtime.runs import Run
from ray_runtime.survey import Survey
from ray_runtime.transport.codec import IN_MESSAGE_LIMIT, Codec, unsendable
from ray_runtime.transport.endpoint import DRIVER_SERIAL, Address, Endpoint
from ray_runtime.transport.wire import Packet
from ray_runtime.worker import Settings

MODES = ("ray", "multiprocessing", "inline")
_SETTLE_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    mode: str
    fuse: bool
    inline_limit: int
    timeout: float | None
    spread: bool
    start_timeout: float


class Session:
    def __init__(
        self, roots: tuple[Any, ...], places: Mapping[str, Mapping[str, Any]] | None, options: Options
    ) -> None:
        self.options = options
        self.plan, self._survey = Plan(options.fuse), Survey(options.fuse)
        additions = compile_into(self.plan, self._survey, roots)
        parsed = parse_places(places, self.plan)
        launcher = self._launcher()
        limit, secret = options.inline_limit if launcher.has_store else None, os.urandom(32)
        self._codec = Codec(limit)
        self.endpoint = Endpoint(Address(DRIVER, DRIVER_SERIAL, launcher.node), secret, self._codec, launcher.carrier)
        settings = Settings(DRIVER, DRIVER_SERIAL, "", secret, limit, launcher.uses_links, None)
        self.fleet = Fleet(self.plan, parsed, launcher, self.endpoint, settings)
        self.dispatcher = Dispatcher(self.endpoint, self.fleet, options.timeout)
        self.recovery = Recovery(self.dispatcher)
        self.endpoint.on_broken = lambda serial: self.recovery.lost(serial, "its link broke", is_certain=False)
        self.dispatcher.on_unreachable = lambda serial, cause: self.recovery.lost(serial, cause, "Traceback" in cause)
        self.dispatcher.on_overdue = lambda run: in_thread(self._time_out, run) and None
        self.is_closed = False
        self._closing = threading.Lock()
        self._pid = os.getpid()
        atexit.register(self.close)  # after Ray's own, so that it runs before
        try:
            self._grow(additions)
        except BaseException:
            self.close()
            raise
        self.recovery.begin()

    def lost(self, serial: int, cause: str) -> None:
        self.recovery.lost(serial, cause)

    def deliver(self, sender: int, packet: Packet) -> None:
        self.endpoint.deliver(sender, packet)

    def entry(self, target: Any) -> Entry:
        if isinstance(target, InstanceSpec) and "__call__" in target.__ops__:
            target = target.__ops__["__call__"]
        key = target.key if isinstance(target, OpSpec | ProgramSpec) else None
        if key not in self.plan.entries and key in self.plan.programs:
            self._adopt([target])
        if key not in self.plan.entries:
            raise KeyError(f"{target!r} is not a program or op of this runtime. Pass it to Runtime(...).")
        return self.plan.entries[key]

    def submit(
        self,
        entry: Entry,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outcome: RunFuture | StreamSource,
        owner: Any,
        waits: bool,
    ) -> Run:
        """`waits` says that the caller cannot change the arguments before the run ends."""
        self.check_open()
        packed, size, met = [], 0, list[Any]()
        for value in (*args, *kwargs.values()):
            try:
                size += (bytes_in_it := size_of(value))
                is_borrowed = bytes_in_it > min(IN_MESSAGE_LIMIT, self._codec.inline_limit)
                copies = is_borrowed and not (waits and self.fleet.launcher.has_own_processes)
                packed.append(self._codec.pack_or_raise(own(value) if copies else value, DRIVER, met))
            except Exception as error:
                raise unsendable(value, error) from error
        needs = entry.hosts.union(*(other.hosts for other in self._entries_of(met))) if met else entry.hosts
        run = Run(entry, packed, tuple(kwargs), size, outcome, owner, needs)
        dispatcher = self.dispatcher
        dispatcher.gate.enter(size, may_wait=threading.current_thread() is not dispatcher.thread)
        if isinstance(outcome, RunFuture):
            outcome.stop_run = self.stopper(run)
        self.endpoint.post(lambda: dispatcher.admit(run))
        if self.is_closed:  # meanwhile, so nobody may be left to admit it
            outcome.settle(None, RuntimeError("this Runtime is closed"))
        return run

    def stopper(self, run: Run) -> Callable[[], None]:
        return lambda: self.endpoint.post(lambda: self.dispatcher.cancel(run))

    def stats(self) -> dict[str, int]:
        """With no run in flight, waits a moment for the last messages that free frames."""
        self.check_open()
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (stats := self.fleet.stats())["live_frames"] and not self.dispatcher.in_flight:
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        return stats | {"runs": len(self.dispatcher.unfinished), "restarts": self.recovery.restarts}

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("this Runtime is closed")

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not end its parent's actors
        if threading.current_thread().name.startswith("ray-runtime"):  # closing waits for our threads
            threading.Thread(target=self.close).start()
            return
        with self._closing:
            if not self.is_closed:
                self.is_closed = True
                self.recovery.close()
                self.endpoint.post(self.dispatcher.close)
                self.dispatcher.thread.join(_SETTLE_SECONDS)
                self.fleet.close()
                self.endpoint.close()
                atexit.unregister(self.close)

    def _launcher(self) -> Launcher:
        options = self.options
        if options.mode == "ray":
            from ray_runtime.launchers.on_ray import RayLauncher

            return RayLauncher(self, options.inline_limit, options.spread, options.start_timeout)
        from ray_runtime.launchers.inline import InlineLauncher
        from ray_runtime.launchers.processes import ProcessLauncher

        return InlineLauncher(self) if options.mode == "inline" else ProcessLauncher(self)

    def _grow(self, additions: Any) -> None:
        try:
            self.fleet.grow(self._survey, additions)
        except Died as death:
            places = [m.seat.place for m in self.fleet.members.values() if m.serial in self.recovery.causes]
            raise ActorLostError(f"an actor died while starting (places {places}): {death}") from None

    def _entries_of(self, met: list[Any]) -> list[Entry]:
        """Of the ops and placed programs among a run's arguments. New ones get their actors now."""
        placed = [item for item in met if isinstance(item, OpSpec) or (item.place and not item.is_generator)]
        if any(item.key not in self.plan.entries for item in placed):
            self._adopt(placed)
        with self.fleet.changing:  # another thread may still be starting them
            return [self.plan.entries[item.key] for item in placed]

    def _adopt(self, targets: list[Any]) -> None:
        with self.fleet.changing:
            if new := [target for target in targets if target.key not in self.plan.entries]:
                known = set(self.plan.entries)
                try:
                    self._grow(compile_into(self.plan, self._survey, new))
                except BaseException:
                    for key in self.plan.entries.keys() - known:
                        del self.plan.entries[key], self.plan.routes[key]
                    raise

    def _time_out(self, run: Run) -> None:
        names = {route.index: f'`{route.name}` at place "{route.place}"' for route in self.plan.routes.values()}
        details = []
        with contextlib.suppress(Exception):  # the timeout must fire, whatever the actors say
            for member, (stack, calls) in self.fleet.ask_all("status", run.id, timeout=0.5).items():
                details += [
                    f"waiting for {names.get(op, 'a read')}{_at(line, ', called at')}" for op, line in calls[:3]
                ]
                details += [
                    f'running `{line.function}` at place "{member.seat.place}"{_at(line, ",")}' for line in stack[-1:]
                ]
        doing = "; ".join(dict.fromkeys(details)) or f'waiting for its turn at place "{run.entry.route.place}"'
        error = TimeoutError(f"`{run.entry.route.name}` did not end within {self.options.timeout:g} s. It was {doing}.")
        self.endpoint.post(lambda: self.dispatcher.cancel(run, error))


def _at(line: Line | None, prefix: str) -> str:
    return f"{prefix} {line[0]}:{line[1]}" if line else ""
