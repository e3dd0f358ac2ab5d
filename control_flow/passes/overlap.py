"""Lets independent calls overlap.

A pure statement that looks at an op's result has to wait for it, and would hold up every call below.
This pass moves calls ahead of such statements, and marks the program calls that may run beside their caller.
"""

from __future__ import annotations

import ast

from control_flow.graph import (
    Append,
    Bind,
    Call,
    Defer,
    Effect,
    ForEach,
    Function,
    Node,
    Pack,
    Region,
    Statement,
    Unpack,
)
from control_flow.passes.touches import HIDDEN_STATE, names_touched_by
from control_flow.syntax import bound, inputs, needed, strict_source, subtrees


def overlap(function: Function) -> None:
    _overlap(function.body, function.known_callees, False)


def _overlap(region: Region, known: dict[ast.AST, str], in_collecting_loop: bool) -> None:
    for node in region:
        collects = isinstance(node, ForEach) and (node.is_map or any(isinstance(n, Append | Defer) for n in node.body))
        for inner in node.regions:
            _overlap(inner, known, collects or (in_collecting_loop and not isinstance(node, ForEach)))
    region[:] = _calls_first(region, known)
    _mark_forks(region, in_collecting_loop)


def _calls_first(region: Region, known: dict[ast.AST, str]) -> Region:
    ordered: Region = []
    waiting: Region = []
    results: set[str] = set()  # may be on their way
    read: set[str] = set()  # by the waiting nodes
    written: set[str] = set()
    touched: set[str] = set()  # what they may change by only looking at it
    for node in region:
        source = strict_source(node)
        reads, looks, writes = set(inputs(node)), set(needed(source)), {*node.outputs, *bound(source)}
        touches = {name for part in subtrees(*source) for name in names_touched_by(part, known)}
        if isinstance(node, Call) and not node.only_ops:
            touches.add(HIDDEN_STATE)
        if not _is_movable(node):
            ordered += [*waiting, node]
            waiting, read, written, touched = [], set(), set(), set()
        elif reads & written or writes & read or writes & written or looks & results or (looks | touches) & touched:
            waiting.append(node)
            read |= reads
            written |= writes
            touched |= touches
        else:
            ordered.append(node)
        if isinstance(node, Call) or (isinstance(node, Bind | Pack | Unpack) and reads & results):
            results |= writes
    return ordered + waiting


def _is_movable(node: Node) -> bool:
    if node.effect > Effect.SLOW:
        return False
    return node.movable and not node.tail if isinstance(node, Call) else isinstance(node, Statement | Bind | Pack)


def _mark_forks(region: Region, in_collecting_loop: bool) -> None:
    following: Call | None = None
    for node in reversed(region):
        if isinstance(node, Call):
            has_sibling = following is not None and not set(node.outputs).intersection(inputs(following))
            node.forks = (has_sibling or in_collecting_loop) and not (node.only_ops or node.discarded or node.tail)
            following = node
        elif node.effect > Effect.SLOW:
            following = None
