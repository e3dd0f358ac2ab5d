"""Finds where each variable is used for the last time, so that its tensor can be moved or freed there."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from control_flow import graph
from control_flow.graph import TEMPORARY, Function, Node, Region
from control_flow.syntax import inputs, passed_on


class _Jumps(NamedTuple):
    """The live variables, as a bit set, where a `break` and a `continue` go."""

    on_break: int = 0
    on_continue: int = 0


def mark_releases(function: Function) -> None:
    _Liveness(function).region(function.body, 0, _Jumps(), final=True)


class _Liveness:
    def __init__(self, function: Function) -> None:
        names = {name for name in function.variables if name.startswith(TEMPORARY)}
        for node in graph.walk(function.body):
            names.update([*node.outputs, *passed_on(node)] if isinstance(node, graph.Move) else ())
        tracked = (names & function.variables) - function.captured
        self.position = {name: index for index, name in enumerate(tracked)}

    def region(self, region: Region, live: int, jumps: _Jumps, final: bool) -> int:
        for node in reversed(region):
            live = self._node(node, live, jumps, final)
        return live

    def _node(self, node: Node, live: int, jumps: _Jumps, final: bool) -> int:
        used = [name for name in inputs(node) if name in self.position]
        match node:
            case graph.Break():
                return jumps.on_break
            case graph.Continue():
                return jumps.on_continue
            case graph.Return():
                return self._bits(used)
            case graph.Branch():
                live = self.region(node.body, live, jumps, final) | self.region(node.orelse, live, jumps, final)
                return live | self._bits(used)
            case graph.Compound():
                return self._loop(node, live, jumps, final) | self._bits(used)
            case graph.Statement() if hasattr(node.code, "body") or hasattr(node.code, "cases"):
                live |= jumps.on_break | jumps.on_continue
        survivors = live & ~self._bits(node.outputs)
        # A call lets go of its arguments before it runs; any other node after it has.
        kept = survivors if isinstance(node, graph.Call) else live | self._bits(node.outputs)
        node.release = [name for name in used if not kept >> self.position[name] & 1]
        return survivors | self._bits(used)

    def _loop(self, loop: graph.Compound, after: int, jumps: _Jumps, final: bool) -> int:
        exhausted = self.region(loop.orelse, after, jumps, final) if isinstance(loop, graph.ForEach) else 0
        target = self._bits([loop.target] if isinstance(loop, graph.ForEach) else [])
        head = exhausted | self.region(loop.body, 0, _Jumps(after, 0), final=False) & ~target
        if final:
            self.region(loop.body, head, _Jumps(after, head), final=True)
        return head

    def _bits(self, names: Iterable[str]) -> int:
        return sum({1 << self.position[name] for name in names if name in self.position})
