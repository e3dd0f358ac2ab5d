"""Predicts what will cross between hosts, for `explain`. At run time the arrows follow the values themselves."""

from __future__ import annotations

from collections import defaultdict

from control_flow.engine.records import Route
from control_flow.graph import TEMPORARY, Append, Call, Function, Move, Return, walk
from control_flow.passes.placement import Placement
from control_flow.specs import OpSpec, ProgramSpec
from control_flow.syntax import passed_on
from ray_runtime.plan import Arrow

Origins = defaultdict[str, dict[int, str]]  # for each variable, the hosts that may make its value, and its label


def arrows_of(function: Function, placement: Placement, home: int, routes: dict[str, Route]) -> list[Arrow]:
    def callees(call: Call) -> list[Route]:
        away = (c for c in call.candidates if isinstance(c, OpSpec) or (isinstance(c, ProgramSpec) and c.place))
        return [routes[callee.key] for callee in away if callee.key in routes]

    nodes = list(walk(function.body))
    origins: Origins = defaultdict(dict)
    for node in nodes + nodes:  # twice, for what a loop carries
        for name in node.outputs if isinstance(node, Move) else ():
            if isinstance(node, Call):
                origins[name] |= {route.host: f"{route.name}(…)" for route in callees(node)}
            else:
                origins[name] |= {host: label for item in passed_on(node) for host, label in origins[item].items()}
    arrows = []

    def fetch(name: str, to: int, form: str = "{}") -> None:
        for host, label in (origins[name] or {home: "a value"}).items():
            arrows.append(Arrow(host, to, "data", form.format(label if name.startswith(TEMPORARY) else name)))

    for node in nodes:
        for name in placement.fetches.get(node, []) + (passed_on(node) if isinstance(node, Return | Append) else []):
            fetch(name, home)
        for route in callees(node) if isinstance(node, Call) else ():
            arrows.append(Arrow(home, route.host, "call", route.name))
            for name in passed_on(node):
                fetch(name, route.host)
    for read in placement.reads.values():
        fetch(read.variable, home, "{}" if read.variable in placement.comes_home else "a read of {}")
    return [arrow for arrow in dict.fromkeys(arrows) if arrow.source != arrow.target]
