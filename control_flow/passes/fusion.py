"""Fuses work at one place into one kernel: its op calls become plain calls, and its control flow stays Python.

Fusion never delays a call that another place could be working on. What is left unfused is lowered to actors.
"""

from __future__ import annotations

from collections.abc import Callable

from control_flow.graph import Call, Compound, ForEach, Loop, Region, calls, walk


def fuse(region: Region, is_local: Callable[[Call], bool], alone: bool) -> None:
    """`alone` says that no call, here or in any function that shares this heap, leaves the place."""
    nodes = list(walk(region))
    last_remote = max((i for i, node in enumerate(nodes) if isinstance(node, Call) and not is_local(node)), default=-1)
    for node in nodes:
        if isinstance(node, Call):
            node.eager = alone and node.only_ops
        elif isinstance(node, Compound):
            node.eager = False
    for index, node in enumerate(nodes):
        # A `while` has to wait for its results anyway; a `for` could run ahead to a later call elsewhere.
        may_wait = isinstance(node, Loop) or (isinstance(node, ForEach) and index > last_remote)
        if may_wait and isinstance(node, Compound) and not node.eager and all(map(is_local, calls([node]))):
            for inner in walk([node]):
                if isinstance(inner, Call | Compound):
                    inner.eager = True
    _mark_fused(region)


def _mark_fused(region: Region) -> bool:
    """Returns whether the whole region fits in one kernel."""
    whole = True
    for node in region:
        if isinstance(node, Call):
            whole &= node.eager
        elif isinstance(node, Compound):
            node.fused = _mark_fused(node.body) & _mark_fused(node.orelse)
            if isinstance(node, ForEach) and node.is_map and all(call.only_ops for call in calls([node])):
                for inner in walk([node]):  # a map is one node: it only issues its calls
                    if isinstance(inner, Compound):
                        inner.fused = True
            whole &= node.fused
    return whole
