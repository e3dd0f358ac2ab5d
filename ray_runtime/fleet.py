"""The actors of one runtime: starting, linking, replacing and ending them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from control_flow.errors import ActorLostError, annotate
from control_flow.messages import DRIVER
from ray_runtime.launchers.base import Died, Handle, Launcher, Seat, cores, in_thread
from ray_runtime.packing import pack
from ray_runtime.pipeline import Addition
from ray_runtime.places import Place
from ray_runtime.plan import HostPlan, Plan
from ray_runtime.process_setup import ProcessSettings
from ray_runtime.runs import Closed
from ray_runtime.survey import Survey
from ray_runtime.transport.codec import Codec
from ray_runtime.transport.endpoint import Address, Endpoint
from ray_runtime.worker import Settings

REPLICA_STRIDE = 2**20  # replica r of host h has the index h + r * REPLICA_STRIDE
ANSWER_SECONDS = 5.0  # an actor whose op holds the GIL answers nothing
_CLOSE_SECONDS = 1.0
_COUNTERS = ("messages", "inline_bytes", "store_bytes")


class ActorInfo(NamedTuple):
    name: str
    place: str
    pid: int
    node_id: str


@dataclass(eq=False)
class Life:
    """One actor, from its start to its death."""

    host: int
    serial: int
    handle: Handle | None = None
    address: Address | None = None
    pid: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # the last that it gave
    cause: str | None = None  # of its death
    is_cause_certain: bool = False
    ending: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Member:
    """One replica of one host, whichever actor now stands for it."""

    index: int
    host: HostPlan
    seat: Seat
    life: Life = field(default_factory=lambda: Life(-1, -1))
    is_up: bool = False
    turn: int = 0  # counts its replacements, so that one can supersede another
    replacing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def address(self) -> Address | None:
        return self.life.address

    def ask(self, method: str, *args: Any) -> Future[Any]:
        try:
            if (handle := self.life.handle) is None:
                raise Died(self.life.cause or "it was ended")
            return handle.ask(method, *args)
        except Exception as error:  # also when its whole cluster has been shut down
            failed: Future[Any] = Future()
            failed.set_exception(Died(str(error)))
            return failed


class Fleet:
    def __init__(
        self, plan: Plan, places: dict[str, Place], launcher: Launcher, endpoint: Endpoint, settings: Settings
    ):
        """`settings` holds what all actors have in common."""
        self.plan = plan
        self.places = places
        self.launcher = launcher
        self.has_replicas = any(place.replicas > 1 for place in places.values())
        self.members: dict[int, Member] = {}  # replaced, never changed, so that any thread may walk it
        self.lives: dict[int, Life] = {}  # by serial number, until ended
        self.changing = threading.RLock()  # held while the plan grows
        self._endpoint = endpoint
        self._settings = settings
        self._shipments: dict[HostPlan, list[Any]] = {}
        self._serials = itertools.count(1)
        self._counts_of_the_dead: Counter[str] = Counter()
        self._is_closed = False

    def grow(self, survey: Survey, additions: dict[HostPlan, Addition]) -> list[Member]:
        """Starts the plan's new hosts, and sends the others what is new to them. Returns the new members."""
        before = self.members
        new = [member for host in self.plan.hosts if host not in self._shipments for member in self._members_of(host)]
        self.launcher.reserve([member.seat for member in new])
        self.members = before | {member.index: member for member in new}
        try:
            shipments = self._start_with(new, survey, additions)
        except BaseException as error:
            self.members = before
            dead = [member for member in new if member.life.cause is not None]
            self._end_all(new)
            if not isinstance(error, Died):
                raise
            where = f' at place "{dead[0].seat.place}"' if dead else ""
            raise ActorLostError(
                f"an actor{where} died while starting: {dead[0].life.cause if dead else error}"
            ) from None
        for host, shipment in shipments.items():
            self._shipments.setdefault(host, []).append(shipment)
        return new

    @contextlib.contextmanager
    def replaced(self, member: Member, lost: str | None) -> Iterator[None]:
        """Starts another actor, and keeps the plan from growing inside the block. `lost` says how state was lost."""
        self.end(member.life)
        try:
            self._start(member)
            self._link([member])
            early = list(self._shipments[member.host])
            for shipment in early:
                self._check([member.ask("install", shipment, lost)])
            with self.changing:
                for shipment in self._shipments[member.host][len(early) :]:
                    self._check([member.ask("install", shipment, None)])
                yield
        except BaseException:
            self.end(member.life)
            raise

    def introduce(self) -> dict[Member, Future[Any]]:
        """Tells each actor that is up where the others are."""
        up = self._up()
        addresses = [member.address for member in up if member.address is not None]
        return {member: member.ask("learn", addresses) for member in up}

    def new_endpoint(self) -> Endpoint:
        """One more for the driver, with an address of its own."""
        serial, carrier = next(self._serials), None if self.launcher.uses_links else self.launcher.carrier
        return Endpoint(
            Address(DRIVER - serial, serial, self.launcher.node), self._settings.secret, Codec(None), carrier
        )

    def connect(self, endpoint: Endpoint, member: Member, life: Life) -> bool:
        """Returns whether a new endpoint and that life of the member can now reach each other."""
        if (address := life.address) is None or not self.launcher.reaches_actors:
            return False
        endpoint.learn([address])
        own = endpoint.own if self.launcher.uses_links else endpoint.own._replace(handle=endpoint)
        member.ask("learn", [own]).result()
        return not self.launcher.uses_links or endpoint.link_to(member.index) is not None

    def end(self, life: Life) -> None:
        """Returns once the actor is dead, whichever thread kills it."""
        with life.ending:
            if life.handle is None:
                return
            self.lives.pop(life.serial, None)
            handle, address, life.handle, life.address = life.handle, life.address, None, None
            self._counts_of_the_dead.update({name: life.counts.pop(name, 0) for name in _COUNTERS})
            handle.kill()
            if address is not None and (folder := self._local_folder(address)):
                self.launcher.janitor.remove(folder)

    def close(self) -> None:
        self._is_closed = True
        members = list(self.members.values())
        far = [m for m in members if (address := m.address) and address.node != self.launcher.node]
        self.gather({member: member.ask("stop") for member in far}, _CLOSE_SECONDS)  # so that they remove their sockets
        self._end_all(members)
        for member in members:  # a replacement that is under way ends its own actor
            if member.replacing.acquire(timeout=_CLOSE_SECONDS):
                member.replacing.release()
        self.launcher.close()
        if self.launcher.has_own_processes:
            self.launcher.janitor.close()
        self._shipments.clear()

    def actors(self) -> list[ActorInfo]:
        running = ((member.seat, member.life.pid, member.address) for member in self.members.values())
        return [ActorInfo(seat.name, seat.place, pid, address.node) for seat, pid, address in running if address]

    def stats(self) -> dict[str, int]:
        """An actor that does not answer counts with the last that it said."""
        for member, counts in self.ask_all("stats", timeout=ANSWER_SECONDS).items():
            member.life.counts = counts
        known = [self._counts_of_the_dead, *(member.life.counts for member in self._up())]
        return {name: sum(counts.get(name, 0) for counts in known) for name in (*_COUNTERS, "live_frames")}

    def ask_all(self, method: str, *args: Any, timeout: float | None = None) -> dict[Member, Any]:
        """The answers of those that are up, and in time."""
        return self.gather({member: member.ask(method, *args) for member in self._up()}, timeout)

    @staticmethod
    def gather(asked: dict[Member, Future[Any]], timeout: float | None) -> dict[Member, Any]:
        concurrent.futures.wait(asked.values(), timeout)
        answers = {}
        for member, future in asked.items():
            with contextlib.suppress(Died, TimeoutError):
                answers[member] = future.result(0)
        return answers

    def _up(self) -> list[Member]:
        return [member for member in self.members.values() if member.is_up]

    def _members_of(self, host: HostPlan) -> list[Member]:
        options = self.places.get(host.place, Place())
        neighbours = [other for other in self.plan.hosts if other.place == host.place]
        working = [other for other in neighbours if other.ops] or neighbours[:1]
        share = 1 / len(working) if host in working and not self.members else 0.0
        names = [f"{host.name}[{r}]" for r in range(options.replicas)] if options.replicas > 1 else [host.name]
        return [
            Member(host.index + r * REPLICA_STRIDE, host, Seat(name, host.place, r, options, share))
            for r, name in enumerate(names)
        ]

    def _start_with(
        self, new: list[Member], survey: Survey, additions: dict[HostPlan, Addition]
    ) -> dict[HostPlan, Any]:
        for member in new:
            self._start(member)
        shipments = {  # packed while the actors start
            host: self.launcher.keep(pack(self.plan, survey, host, additions.get(host, Addition())))
            for host in self.plan.hosts
        }
        self._link(new)
        # One that is down gets its shipment from its replacement.
        self._check([member.ask("install", shipments[member.host], None) for member in self._up() + new])
        return shipments

    def _start(self, member: Member) -> None:
        life = member.life = Life(member.index, next(self._serials))
        process = self._process_settings(member) if self.launcher.has_own_processes else None
        settings = dataclasses.replace(
            self._settings, host=member.index, serial=life.serial, place=member.seat.place, process=process
        )
        with life.ending:
            if self._is_closed:
                raise Closed
            self.lives[life.serial] = life
            life.handle = self.launcher.start(member.seat, settings)

    def _process_settings(self, member: Member) -> ProcessSettings:
        options = member.seat.options
        working = sum(bool(other.host.ops) for other in self.members.values()) or 1
        spare = cores() // working if self.launcher.owns_the_machine else 1
        threads = math.ceil(options.num_cpus) or int(os.environ.get("OMP_NUM_THREADS") or spare or 1)
        return ProcessSettings(threads, options.num_gpus)

    def _link(self, members: list[Member]) -> None:
        """Links each to the driver."""
        for member, asked in [(member, member.ask("address")) for member in members]:
            self._reach(member.life, *self.launcher.wait(asked, member.seat))
        self._check([member.ask("learn", [self._endpoint.own]) for member in members])
        if not self.launcher.uses_links:
            return
        for linked in [in_thread(self._endpoint.link_to, m.index) for m in members]:  # a firewall makes each wait
            if linked.result() is None and self.launcher.carrier is None:
                raise Died("it refused the driver's link")

    def _reach(self, life: Life, address: Address, pid: int) -> None:
        with life.ending:
            if life.handle is None:
                raise Died(life.cause or "it was ended")
            address = address._replace(handle=life.handle.for_carrier)
            life.pid, life.address = pid, address
            if folder := self._local_folder(address):
                self.launcher.janitor.claim(folder)
        self._endpoint.learn([address if self.launcher.reaches_actors else address._replace(path=None, tcp=None)])

    def _local_folder(self, address: Address) -> str | None:
        return os.path.dirname(address.path) if address.path and address.node == self.launcher.node else None

    def _check(self, asked: list[Future[Any]]) -> None:
        """Waits for requests that answer with None, or with a packed error. Raises the first."""
        for future in concurrent.futures.as_completed(asked):
            if future.result() is not None:
                error = self._endpoint.unpack(future.result()).error
                annotate(error)
                raise error

    def _end_all(self, members: list[Member]) -> None:
        if self.launcher.has_own_processes:
            with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
                for member in members[1:]:
                    in_thread(self.end, member.life)
        for member in members:
            self.end(member.life)
