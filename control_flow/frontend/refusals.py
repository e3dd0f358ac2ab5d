"""What cannot be made right: a program that changes its globals, of which each actor has only a copy."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections import deque

import numpy as np

from control_flow.errors import CompileError
from control_flow.frontend.scope import UNKNOWN, Scope
from control_flow.syntax import bound, line_of, subtrees

MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "popleft"}
    | {"put", "remove", "resize", "reverse", "setdefault", "sort", "update"}
)


def refuse_outside_changes(scope: Scope) -> None:
    for part in subtrees(scope.tree):
        name = _changed_name(scope, part)
        if name is not None:
            file, line = scope.function.__code__.co_filename, line_of(part)
            raise CompileError(
                f"{file}:{line}: `{scope.tree.name}` changes `{name}`, which is a global or closure variable. "
                "An actor has only a copy of it, so the change would be lost.\n"
                f"    {linecache.getline(file, line).strip()}\n"
                f"Pass `{name}` as an argument and return it, or keep it in a class op."
            )


def _changed_name(scope: Scope, part: ast.AST) -> str | None:
    match part:
        case ast.Name(ctx=ast.Store() | ast.Del()) if part.id in scope.outer:
            return part.id
        case ast.FunctionDef() if part is not scope.tree:
            declared = {name for inner in part.body if isinstance(inner, ast.Global) for name in inner.names}
            return min(declared & bound(part.body), default=None)
        case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
            root = _root(part)
            return root.id if isinstance(root, ast.Name) and scope.constant(root) is not UNKNOWN else None
        case ast.Call(func=ast.Attribute(attr=method, value=receiver)) if method in MUTATING_METHODS:
            plain = isinstance(_reached(scope, receiver), list | dict | set | deque | np.ndarray)
            return ast.unparse(_root(receiver)) if plain else None
    return None


def _root(expr: ast.expr) -> ast.expr:
    while isinstance(expr, ast.Subscript | ast.Attribute):
        expr = expr.value
    return expr


def _reached(scope: Scope, expr: ast.expr) -> object:
    """What a path from a global leads to. Any item stands for the rest: `logs[k]` is a list, and `servers[k]` an op."""
    if isinstance(expr, ast.Attribute):
        return inspect.getattr_static(_reached(scope, expr.value), expr.attr, UNKNOWN)
    if isinstance(expr, ast.Subscript):
        container = _reached(scope, expr.value)
        items = (
            container.values() if isinstance(container, dict) else container if isinstance(container, list) else None
        )
        return UNKNOWN if items is None else next(iter(items), [])
    return scope.constant(expr)
