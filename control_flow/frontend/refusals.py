"""What cannot be made right: a program that changes its globals, of which each actor has only a copy."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections import Counter, deque
from collections.abc import Iterator
from types import FunctionType, ModuleType

import numpy as np

from control_flow.errors import CompileError
from control_flow.frontend.callees import Callees
from control_flow.frontend.scope import UNKNOWN, Scope
from control_flow.syntax import bound, children, line_of, names_bound_by, rewrite, subtrees

MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "popleft"}
    | {"put", "remove", "resize", "reverse", "setdefault", "sort", "update"}
)
_CONTAINERS = (list, dict, set, deque, np.ndarray)


def refuse_outside_changes(callees: Callees) -> None:
    scopes = [analysis.scope for analysis in callees.analyses.values()]
    for scope in scopes:
        for part, name in _changes(scope).items():
            raise _refusal(scope, part, name)
    for scope in _helpers(scopes, callees):
        for part, name in _unread_changes(scope).items():
            raise _refusal(scope, part, name)


def _refusal(scope: Scope, part: ast.AST, name: str) -> CompileError:
    file, line = scope.function.__code__.co_filename, line_of(part)
    return CompileError(
        f"{file}:{line}: `{scope.tree.name}` changes `{name}`, which is a global or closure variable. "
        "An actor has only a copy of it, so the change would be lost.\n"
        f"    {linecache.getline(file, line).strip()}\n"
        f"Pass `{name}` as an argument and return it, or keep it in a class op."
    )


def _helpers(callers: list[Scope], callees: Callees) -> Iterator[Scope]:
    """The user's functions with no op in them that these call by name, at any depth."""
    seen, stack = {scope.function for scope in callers}, list(callers)
    while stack:
        caller = stack.pop()
        for function in (caller.constant(part.func) for part in subtrees(caller.tree) if isinstance(part, ast.Call)):
            if isinstance(function, FunctionType) and function not in seen and callees.survey.is_users(function):
                seen.add(function)
                if not isinstance(tree := callees.sources.tree(function), str):
                    stack.append(Scope(function, tree))
                    yield stack[-1]


def _unread_changes(helper: Scope) -> dict[ast.AST, str]:
    """A helper may keep a cache, which it reads back, or set a library's options: both work as well on a copy."""
    changes = _changes(helper)
    read: set[str] = set()
    for statement in _simple_parts(helper.tree):
        parts = subtrees(statement)
        written = {changes[part] for part in parts if part in changes and not _gives_a_value(part, statement)}
        read |= {part.id for part in parts if isinstance(part, ast.Name)} - written
    kept = {name for name in changes.values() if name in read or isinstance(helper.outside(name), ModuleType)}
    return {part: name for part, name in changes.items() if name not in kept}


def _gives_a_value(change: ast.AST, statement: ast.AST) -> bool:
    """As `cache.setdefault(key, value)` does, unless it is the whole statement."""
    return isinstance(change, ast.Call) and not (isinstance(statement, ast.Expr) and statement.value is change)


def _simple_parts(tree: ast.AST) -> Iterator[ast.AST]:
    """The statements that hold no others, and the tests and iterables of those that do."""
    for child in children(tree):
        if hasattr(child, "body") and not isinstance(child, ast.expr):
            yield from _simple_parts(child)
        else:
            yield child


def _changes(scope: Scope) -> dict[ast.AST, str]:
    aliases = _aliases(scope)
    return {part: name for part in subtrees(scope.tree) if (name := _changed_name(scope, part, aliases))}


def _aliases(scope: Scope) -> dict[str, ast.expr]:
    """The variables that only ever stand for a global, or for a container inside one, each with its path."""
    parts = subtrees(scope.tree)
    bindings = Counter(name for part in parts for name in names_bound_by(part))
    aliases: dict[str, ast.expr] = {}
    for part in parts:
        match part:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Attribute() | ast.Subscript()):
                found = _reached(scope, path := _spelled_out(part.value, aliases))
                is_shared = found is not UNKNOWN if isinstance(path, ast.Name) else isinstance(found, _CONTAINERS)
                is_a_copy = any(isinstance(step, ast.Slice) for step in subtrees(path))
                if bindings[name] == 1 and is_shared and not is_a_copy:
                    aliases[name] = path
    return aliases


def _spelled_out(expr: ast.expr, aliases: dict[str, ast.expr]) -> ast.expr:
    return rewrite(expr, lambda part: aliases.get(part.id) if isinstance(part, ast.Name) else None)


def _changed_name(scope: Scope, part: ast.AST, aliases: dict[str, ast.expr]) -> str | None:
    match part:
        case ast.Name(ctx=ast.Store() | ast.Del()) if part.id in scope.outer:
            return part.id
        case ast.FunctionDef() if part is not scope.tree:
            declared = {name for inner in part.body if isinstance(inner, ast.Global) for name in inner.names}
            return min(declared & bound(part.body), default=None)
        case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
            root = _root(_spelled_out(part, aliases))
            return root.id if isinstance(root, ast.Name) and scope.constant(root) is not UNKNOWN else None
        case ast.Call(func=ast.Attribute(attr=method, value=receiver)) if method in MUTATING_METHODS:
            path = _spelled_out(receiver, aliases)
            return ast.unparse(_root(path)) if isinstance(_reached(scope, path), _CONTAINERS) else None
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
        if isinstance(container, dict | list):
            return next(iter(container.values() if isinstance(container, dict) else container), [])
        return UNKNOWN
    return scope.constant(expr)
