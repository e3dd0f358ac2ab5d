"""Finds the lines where an op is called from source that stays Python."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from types import FunctionType
from typing import NamedTuple

from control_flow.frontend.callees import Analysis, Callees, function_of, members, union
from control_flow.graph import Call, Function, walk
from control_flow.syntax import children, line_of, strict_source, subtrees

_CONSTRUCTS: dict[type, str] = {
    ast.Try: "in a try statement",
    ast.TryStar: "in a try statement",
    ast.With: "in a with statement",
    ast.Match: "in a match statement",
    ast.Lambda: "in a lambda",
    ast.FunctionDef: "in a nested function",
    ast.GeneratorExp: "in a generator expression",
}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ONLY_HANDLE_VALUES = frozenset(
    {"append", "extend", "get", "getattr", "insert", "iter", "next", "print", "partial", "cycle", "deepcopy"}
)


class BlockingLine(NamedTuple):
    file: str
    number: int
    reason: str


def find_blocking(functions: Iterable[Function], callees: Callees, roots: Container[object]) -> list[BlockingLine]:
    lines = {line for function in functions for line in _lines_in(function, callees, function.original in roots)}
    for function, reason in callees.opaque.items():
        lines.add(BlockingLine(function.__code__.co_filename, function.__code__.co_firstlineno, f"in {reason}"))
    return sorted(lines.union(_lines_in_methods(callees)))


def _lines_in(function: Function, callees: Callees, is_root: bool) -> Iterator[BlockingLine]:
    analysis = callees.analyses[function.original]
    file = function.original.__code__.co_filename
    for node in walk(function.body):
        if isinstance(node, Call):
            for callee in map(function_of, node.candidates):
                if callee in callees.opaque:
                    yield BlockingLine(file, line_of(node.at), f"through {callees.opaque[callee]}")
                elif callee and callees.analyses[callee].scope.is_generator:
                    yield BlockingLine(file, line_of(node.at), "through a generator")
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


def _lines_in_methods(callees: Callees) -> Iterator[BlockingLine]:
    """In methods that Python calls by itself, and in those of objects that a program makes. Neither is compiled."""
    parts = [(analysis, part) for analysis in callees.analyses.values() for part in subtrees(*analysis.scope.tree.body)]
    attributes = {part.attr for _, part in parts if isinstance(part, ast.Attribute)}
    named = ((analysis, part) for analysis, part in parts if isinstance(part, ast.Name | ast.Attribute))
    objects = members(union(callees.values(analysis, part) for analysis, part in named))
    apart = Callees(callees.survey)  # so that what is found here is not compiled
    for value in objects.values():
        for method, kind in _uncompiled_methods(value, attributes):
            if isinstance(method, FunctionType) and callees.survey.is_users(method) and method not in callees.analyses:
                apart.add_root(method, receiver=value)
                for call in apart.analyses[method].candidates if method in apart.analyses else ():
                    yield BlockingLine(method.__code__.co_filename, line_of(call), f"in {kind}")


def _uncompiled_methods(value: object, attributes: set[str]) -> Iterator[tuple[object, str]]:
    """Of an object or, for a class, of the instances that a program makes. `attributes` are those that it names."""
    cls, is_made_here = (value, True) if isinstance(value, type) else (type(value), False)
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        if name in _CONSTRUCTORS:
            if is_made_here:
                yield getattr(member, "__func__", member), "a constructor"
        elif name.startswith("__") and (name != "__call__" or is_made_here):
            yield member, "an operator"
        elif name in attributes and isinstance(member, property | cached_property):
            yield from ((getattr(member, part, None), "a property") for part in ("fget", "fset", "func"))
        elif name in attributes and is_made_here:
            yield member, "a method of an object that the program makes"
