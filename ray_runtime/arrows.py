"""Predicts what will cross between hosts, for `explain`. At run time the arrows follow the values themselves.

It walks a function in program order, keeping for each variable the hosts where its value may be.
"""

from __future__ import annotations

import ast

from control_flow import graph
from control_flow.engine.records import Route
from control_flow.graph import TEMPORARY, Call, Function, Node, Region
from control_flow.passes.placement import Placement
from control_flow.specs import OpSpec, ProgramSpec
from control_flow.syntax import passed_on, strict_source
from ray_runtime.plan import Arrow

Origins = dict[int, str]  # the hosts that may have a value, and what made it there
State = dict[str, Origins]  # a variable that is not here is at the program's place
_UNNAMED = "a value"


def arrows_of(function: Function, placement: Placement, home: int, routes: dict[str, Route]) -> list[Arrow]:
    walker = _Walker(placement, home, routes)
    walker.region(function.body, {})
    return [arrow for arrow in walker.arrows if arrow.source != arrow.target]


class _Walker:
    """Its methods return the state after some code, or None if control never gets there."""

    def __init__(self, placement: Placement, home: int, routes: dict[str, Route]) -> None:
        self.arrows: dict[Arrow, None] = {}
        self._placement = placement
        self._home = home
        self._routes = routes
        self._jumps: list[dict[type, list[State | None]]] = []  # the breaks and continues of each open loop
        self._heads: dict[Node, State] = {}  # kept, so that nested loops do not take exponential time

    def region(self, nodes: Region, before: State) -> State | None:
        state = dict(before)
        for node in nodes:
            self._use(node, state)
            if (after := self._node(node, state)) is None:
                return None
            state = after
        return state

    def _node(self, node: Node, state: State) -> State | None:
        match node:
            case graph.Branch():
                return self._merge(self.region(node.body, state), self.region(node.orelse, state))
            case graph.Compound():
                return self._loop(node, state)
            case graph.Break() | graph.Continue():
                self._jumps[-1][type(node)].append(state)
                return None
            case graph.Return():
                self._bring(passed_on(node), state)
                return None
            case graph.Append():
                self._send(passed_on(node), self._home, state)
            case Call():
                self._assign(node, self._call(node, state), state)
            case graph.Bind(targets=[target], items=[ast.Name(id=name)]) if target in self._placement.lazy:
                state[target] = self._origins(name, state)
            case graph.Move():
                passed = [self._origins(name, state) for name in passed_on(node)]
                self._assign(node, {host: maker for origins in passed for host, maker in origins.items()}, state)
            case _:
                self._assign(node, {}, state)
        return state

    def _loop(self, loop: graph.Compound, before: State) -> State | None:
        head, former = self._merge(before, self._heads.get(loop)), None
        self._jumps.append({graph.Break: [], graph.Continue: []})
        while head is not None and head != former:
            former = self._heads[loop] = head
            head = self._merge(head, self.region(loop.body, head), *self._jumps[-1][graph.Continue])
        breaks = self._jumps.pop()[graph.Break]
        return self._merge(*breaks, self.region(loop.orelse, head or {}) if isinstance(loop, graph.ForEach) else None)

    def _use(self, node: Node, state: State) -> None:
        self._bring(self._placement.fetches.get(node, []), state)
        parts = (part for tree in strict_source(node) for part in ast.walk(tree))
        for read in filter(None, map(self._placement.reads.get, parts)):
            if read.variable in self._placement.comes_home:
                self._bring([read.variable], state)
            else:
                self._send([read.variable], self._home, state, "a read of {}")

    def _call(self, call: Call, state: State) -> Origins:
        away = (c for c in call.candidates if isinstance(c, OpSpec) or (isinstance(c, ProgramSpec) and c.place))
        routes = [self._routes[callee.key] for callee in away if callee.key in self._routes]
        for route in routes:
            self.arrows[Arrow(self._home, route.host, "call", route.name)] = None
            self._send(passed_on(call), route.host, state)
            self.arrows.update((Arrow(self._home, route.host, "data", label), None) for label in _computed(call))
        if len(routes) < len(call.candidates):  # each function is walked alone, with its parameters at home
            self._send(passed_on(call), self._home, state)
        return {route.host: f"{route.name}(…)" for route in routes}

    def _assign(self, node: Node, origins: Origins, state: State) -> None:
        state.update((name, dict(origins)) for name in node.outputs)
        self._bring([name for name in node.outputs if name not in self._placement.lazy], state)

    def _bring(self, names: list[str], state: State) -> None:
        self._send(names, self._home, state)
        brought = {id(state[name]) for name in names if name in state}  # aliases share their origins
        for name in [name for name, origins in state.items() if id(origins) in brought]:
            del state[name]

    def _send(self, names: list[str], to: int, state: State, form: str = "{}") -> None:
        for name in names:
            for host, maker in self._origins(name, state).items():
                label = maker or _UNNAMED if name.startswith(TEMPORARY) else name
                self.arrows[Arrow(host, to, "data", form.format(label))] = None

    def _origins(self, name: str, state: State) -> Origins:
        return state.get(name) or {self._home: ""}

    def _merge(self, *states: State | None) -> State | None:
        reached = [state for state in states if state is not None]
        merged: State = {name: {} for state in reached for name in state}
        for name, origins in merged.items():
            for state in reached:
                origins.update((h, origins.get(h) or maker) for h, maker in self._origins(name, state).items())
        return merged if reached else None


def _computed(call: Call) -> list[str]:
    """The arguments that are expressions, which the program works out at its own place."""
    texts = (ast.unparse(item) for item in call.items if not isinstance(item, ast.Name | ast.Constant))
    return [_UNNAMED if TEMPORARY in text else text for text in texts]
