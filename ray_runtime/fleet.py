"""The actors of one runtime: starting, linking, replacing and ending them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from control_flow.errors import annotate
from ray_runtime.launchers.base import Died, Handle, Launcher, Seat, cores, in_thread
from ray_runtime.packing import pack
from ray_runtime.pipeline import Addition
from ray_runtime.places import Place
from ray_runtime.plan import HostPlan, Plan
from ray_runtime.process_setup import ProcessSettings
from ray_runtime.survey import Survey
from ray_runtime.transport.endpoint import Address, Endpoint
from ray_runtime.worker import Settings

REPLICA_STRIDE = 2**20  # replica r of host h has the index h + r * REPLICA_STRIDE


class ActorInfo(NamedTuple):
    name: str
    place: str
    pid: int
    node_id: str


@dataclass(eq=False)
class Member:
    index: int
    host: HostPlan
    seat: Seat
    serial: int = -1
    handle: Handle | None = None
    address: Address | None = None
    pid: int = 0
    lost: str | None = None  # how its ops' state was lost

    def ask(self, method: str, *args: Any) -> Future[Any]:
        assert self.handle is not None
        return self.handle.ask(method, *args)


class Fleet:
    def __init__(
        self, plan: Plan, places: dict[str, Place], launcher: Launcher, endpoint: Endpoint, settings: Settings
    ):
        """`settings` holds what all actors have in common."""
        self.plan = plan
        self.places = places
        self.launcher = launcher
        self.has_replicas = any(place.replicas > 1 for place in places.values())
        self.members: dict[int, Member] = {}
        self.changing = threading.RLock()
        self._endpoint = endpoint
        self._settings = settings
        self._shipments: dict[HostPlan, list[Any]] = {}
        self._serials = itertools.count(1)
        self._counts: dict[int, dict[str, int]] = {}  # the last that each life of each host gave
        self._is_closed = False

    def grow(self, survey: Survey, additions: dict[HostPlan, Addition]) -> None:
        """Starts the plan's new hosts, and sends the others what is new to them."""
        old = list(self.members.values())
        new = [member for host in self.plan.hosts if host not in self._shipments for member in self._members_of(host)]
        self.launcher.reserve([member.seat for member in new])
        self.members = self.members | {member.index: member for member in new}
        for member in new:
            self._start(member)
        for host in self.plan.hosts:  # while the actors start
            shipment = self.launcher.keep(pack(self.plan, survey, host, additions.get(host, Addition())))
            self._shipments.setdefault(host, []).append(shipment)
        self._link(new)
        self._install({member: self._shipments[member.host][-1:] for member in old + new})

    def replace(self, members: list[Member]) -> None:
        """Raises `Died` if a replacement dies too."""
        for member in members:
            self._start(member)
        self._link(members)
        self._install({member: self._shipments[member.host] for member in members})

    def kill(self, members: list[Member]) -> None:
        for done in [in_thread(member.handle.kill) for member in members if member.handle is not None]:
            done.result()
        for address in (member.address for member in members):
            if address is not None and address.path and address.node == self.launcher.node:
                shutil.rmtree(os.path.dirname(address.path), ignore_errors=True)

    def close(self) -> None:
        self._is_closed = True
        members = list(self.members.values())
        far = [m for m in members if m.address is not None and m.address.node != self.launcher.node]
        self.gather({member: member.ask("stop") for member in far}, 1)  # so that they remove their sockets
        self.kill(members)
        self.launcher.close()
        self._shipments.clear()

    def actors(self) -> list[ActorInfo]:
        running = ((member, member.address) for member in self.members.values() if member.address)
        return [ActorInfo(member.seat.name, member.seat.place, member.pid, address.node) for member, address in running]

    def stats(self) -> dict[str, int]:
        answers = self.ask_all("stats")
        self._counts.update((member.serial, counts) for member, counts in answers.items())
        totals = {name: sum(counts[name] for counts in self._counts.values()) for name in _COUNTERS}
        return totals | {"live_frames": sum(counts["live_frames"] for counts in answers.values())}

    def ask_all(self, method: str, *args: Any, timeout: float | None = None) -> dict[Member, Any]:
        """The answers of those that are alive, and in time."""
        return self.gather({m: m.ask(method, *args) for m in self.members.values() if m.address is not None}, timeout)

    @staticmethod
    def gather(asked: dict[Member, Future[Any]], timeout: float | None) -> dict[Member, Any]:
        concurrent.futures.wait(asked.values(), timeout)
        answers = {}
        for member, future in asked.items():
            with contextlib.suppress(Died, TimeoutError):
                answers[member] = future.result(0)
        return answers

    def _members_of(self, host: HostPlan) -> list[Member]:
        options = self.places.get(host.place, Place())
        neighbours = [other for other in self.plan.hosts if other.place == host.place]
        working = [other for other in neighbours if other.ops] or neighbours[:1]
        share = 1 / len(working) if host in working and not self.members else 0.0
        name = host.name + ("[{}]" if options.replicas > 1 else "")
        return [
            Member(
                host.index + r * REPLICA_STRIDE,
                host,
                Seat(name.replace("[{}]", f"[{r}]"), host.place, r, options, share),
            )
            for r in range(options.replicas)
        ]

    def _start(self, member: Member) -> None:
        member.serial, member.address = next(self._serials), None
        process = self._process_settings(member) if self.launcher.has_own_processes else None
        settings = dataclasses.replace(
            self._settings, host=member.index, serial=member.serial, place=member.seat.place, process=process
        )
        member.handle = self.launcher.start(member.seat, settings)
        if self._is_closed:
            self.kill([member])

    def _process_settings(self, member: Member) -> ProcessSettings:
        options = member.seat.options
        working = Counter(bool(other.host.ops) for other in self.members.values())[True] or 1
        spare = cores() // working if self.launcher.owns_the_machine else 1
        threads = math.ceil(options.num_cpus) or int(os.environ.get("OMP_NUM_THREADS") or spare or 1)
        return ProcessSettings(threads, options.num_gpus, may_poll=True)

    def _link(self, members: list[Member]) -> None:
        for member, asked in [(member, member.ask("address")) for member in members]:
            address, member.pid = self.launcher.wait(asked, member.seat)
            assert member.handle is not None
            member.address = address._replace(handle=member.handle.for_carrier)
        addresses = [member.address for member in self.members.values() if member.address is not None]
        own = addresses if self.launcher.reaches_actors else [a._replace(path=None, tcp=None) for a in addresses]
        self._endpoint.learn(own)
        told = {m: m.ask("learn", [self._endpoint.own, *addresses]) for m in self.members.values() if m.address}
        self.gather(told, None)
        for member in members:
            told[member].result()
            if self._endpoint.link_to(member.index) is None and self.launcher.carrier is None:
                raise Died("it refused the driver's link")

    def _install(self, shipments: dict[Member, list[Any]]) -> None:
        for turn in itertools.zip_longest(*shipments.values()):
            pairs = zip(shipments, turn, strict=True)
            asked = [member.ask("install", shipment, member.lost) for member, shipment in pairs if shipment is not None]
            for future in concurrent.futures.as_completed(asked):
                if future.result() is not None:
                    error = self._endpoint.unpack(future.result()).error
                    annotate(error)
                    raise error


_COUNTERS = ("messages", "inline_bytes", "store_bytes")
