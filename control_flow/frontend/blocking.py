"""Finds the lines where an op is called from source that stays Python."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from control_flow.frontend.callees import Analysis, Callees, function_of
from control_flow.graph import Call, Function, walk
from control_flow.syntax import children, strict_source, subtrees

_CONSTRUCTS: dict[type, str] = {
    ast.Try: "in a try statement",
    ast.TryStar: "in a try statement",
    ast.With: "in a with statement",
    ast.Match: "in a match statement",
    ast.Lambda: "in a lambda",
    ast.FunctionDef: "in a nested function",
    ast.GeneratorExp: "in a generator expression",
}
_ONLY_HANDLE_VALUES = frozenset(
    {"append", "extend", "get", "getattr", "insert", "iter", "next", "print", "partial", "cycle", "deepcopy"}
)


class BlockingLine(NamedTuple):
    file: str
    number: int
    reason: str


def blocking_lines(function: Function, callees: Callees, is_root: bool) -> Iterator[BlockingLine]:
    analysis = callees.analyses[function.original]
    file = function.original.__code__.co_filename
    for node in walk(function.body):
        if isinstance(node, Call):
            for callee in map(function_of, node.candidates):
                if callee in callees.opaque:
                    yield BlockingLine(file, node.at.lineno, f"through {callees.opaque[callee]}")  # type: ignore[attr-defined]
                elif callee and callees.analyses[callee].scope.is_generator:
                    yield BlockingLine(file, node.at.lineno, "through a generator")  # type: ignore[attr-defined]
        stack = [(tree, "") for tree in strict_source(node)]
        while stack:
            tree, construct = stack.pop()
            construct = _CONSTRUCTS.get(type(tree), construct)
            stack += [(child, construct) for child in children(tree)]
            if not isinstance(tree, ast.Call):
                continue
            if tree in analysis.candidates:
                yield BlockingLine(file, tree.lineno, construct or "in a statement that stays Python")
            elif is_root and isinstance(tree.func, ast.Name) and tree.func.id in function.parameters:
                yield BlockingLine(file, tree.lineno, f"if the argument `{tree.func.id}` is an op")
            elif _passes_a_callback(tree, function, analysis, callees):
                yield BlockingLine(file, tree.lineno, "in a callback")


def _passes_a_callback(call: ast.Call, function: Function, analysis: Analysis, callees: Callees) -> bool:
    if call.func in function.known_callees or ast.unparse(call.func).rpartition(".")[2] in _ONLY_HANDLE_VALUES:
        return False
    if isinstance(analysis.scope.constant(call.func), type) and ast.unparse(call.func) not in ("map", "filter"):
        return False
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    if any(callable(value) for arg in given for value in callees.values(analysis, arg).values()):
        return True
    nested = {part.name: part for part in function.tree.body if isinstance(part, ast.FunctionDef)}
    passed = [nested[arg.id] for arg in given if isinstance(arg, ast.Name) and arg.id in nested]
    return any(part in analysis.candidates for tree in passed for part in subtrees(tree))
