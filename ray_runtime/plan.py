"""The result of compiling: which hosts there are, what each holds, and where every op and program is."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from control_flow.actors import Actor
from control_flow.engine.records import Route
from control_flow.frontend.blocking import BlockingLine
from control_flow.graph import Function
from control_flow.scheduler import ActorSet
from control_flow.specs import OpSpec, ProgramSpec


@dataclass(eq=False)
class HostPlan:
    """One op actor. Unfused, it holds one op, one switch, one exit, or the statements of one place."""

    index: int
    name: str
    place: str
    ops: list[OpSpec] = field(default_factory=list)
    programs: list[ProgramSpec] = field(default_factory=list)  # that start here
    functions: list[Function] = field(default_factory=list)
    control: list[ActorSet] = field(default_factory=list)
    lone_actors: dict[int, Actor] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)  # of the calls that its programs make


@dataclass(frozen=True)
class Arrow:
    source: int
    target: int
    kind: str  # "call", "data" or "control"
    label: str


@dataclass(eq=False)
class Entry:
    """An op or program that the driver can run."""

    target: Any
    route: Route
    hosts: frozenset[int]  # that a run may need
    is_generator: bool
    accepted: set[tuple[Any, ...]] = field(default_factory=set)  # argument lists: a count, then keywords


@dataclass
class Plan:
    fuse: bool
    hosts: list[HostPlan] = field(default_factory=list)
    routes: dict[str, Route] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # of each definition, by its uid
    programs: set[str] = field(default_factory=set)  # the keys of all, even those that only others call
    blocking: list[BlockingLine] = field(default_factory=list)
    actor_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def add_host(self, name: str, place: str) -> HostPlan:
        self.hosts.append(HostPlan(len(self.hosts), name, place))
        return self.hosts[-1]
