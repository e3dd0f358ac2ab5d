"""Questions about Python syntax trees that several passes ask."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from control_flow.graph import Node

Tree = TypeVar("Tree", bound=ast.AST)
DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
GUARDS = (ast.Try, ast.TryStar, ast.With)
_BRANCHES = frozenset(
    kind
    for kind in vars(ast).values()
    if isinstance(kind, type)
    and issubclass(kind, ast.AST)
    and not issubclass(kind, ast.expr_context | ast.operator | ast.unaryop | ast.boolop | ast.cmpop)
)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([store(name)], value)


def line_of(tree: ast.AST) -> int:
    return getattr(tree, "lineno", 1)


def rewrite(tree: Tree, replace: Callable[[ast.AST], Any] = lambda _: None) -> Tree:
    """A copy in which each subtree that `replace` answers for is that answer. A list is spliced in."""
    answer: Tree | None = replace(tree)
    return rewrite_children(tree, replace) if answer is None else answer


def rewrite_children(tree: Tree, replace: Callable[[ast.AST], Any]) -> Tree:
    copy = type(tree).__new__(type(tree))
    fields = vars(copy)
    for name, value in vars(tree).items():
        if type(value) in _BRANCHES:
            value = rewrite(value, replace)
        elif type(value) is list:
            items, value = value, []
            for item in items:
                part = rewrite(item, replace) if type(item) in _BRANCHES else item
                value += part if type(part) is list else [part]
        fields[name] = value
    return copy


def children(tree: ast.AST) -> list[Any]:
    """Like `ast.iter_child_nodes` without operators and contexts, and several times faster."""
    found = []
    for value in vars(tree).values():
        if type(value) in _BRANCHES:
            found.append(value)
        elif type(value) is list:
            found += [item for item in value if type(item) in _BRANCHES]
    return found


def subtrees(*trees: ast.AST) -> list[Any]:
    """The trees and everything in them, parents first."""
    found = list(trees)
    for tree in found:
        if type(tree) is not ast.Name:
            found += children(tree)
    return found


def renamed(tree: Tree, names: dict[str, str]) -> Tree:
    """Renames in place, so that what is known about each subtree still holds."""
    for part in subtrees(tree):
        if isinstance(part, ast.Name):
            part.id = names.get(part.id, part.id)
    return tree


def own_scope(trees: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The subtrees that run as part of these. A nested function is given, but not entered."""
    stack = list(trees)
    while stack:
        tree = stack.pop()
        yield tree
        if not isinstance(tree, DEFERRED):
            stack += children(tree)


def mentioned(trees: Iterable[ast.AST]) -> set[str]:
    names = set()
    for tree in trees:
        for part in subtrees(tree):
            if isinstance(part, ast.Name):
                names.add(part.id)
            elif isinstance(part, ast.Nonlocal):
                names.update(part.names)
    return names


def needed(trees: Iterable[ast.AST]) -> list[str]:
    """The variables whose values these trees may look at."""
    names = {}
    for tree in trees:
        for part in subtrees(tree):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
                names[part.id] = True
            elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
                names[part.target.id] = True
    return list(names)


def names_bound_by(tree: ast.AST) -> list[str]:
    match tree:
        case ast.Name():
            return [] if isinstance(tree.ctx, ast.Load) else [tree.id]
        case ast.expr():
            return []
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [tree.name]
        case ast.alias():
            return [tree.asname or tree.name.partition(".")[0]]
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            return [name]
        case ast.MatchMapping(rest=str(name)) | ast.arg(arg=name):
            return [name]
    return []


def bound(trees: Iterable[ast.AST]) -> set[str]:
    """The variables of the enclosing function that these trees may assign or delete."""
    parts = list(own_scope(trees))
    inner = {name for part in parts if isinstance(part, ast.comprehension) for name in subtrees(part.target)}
    names = {name for part in parts if part not in inner for name in names_bound_by(part)}
    walruses = (inside for part in parts if isinstance(part, ast.GeneratorExp) for inside in subtrees(part))
    return names | {walrus.target.id for walrus in walruses if isinstance(walrus, ast.NamedExpr)}


def strict_source(node: Node) -> list[ast.AST]:
    """The Python in a node that is evaluated at the program's place."""
    return [*node.source, *(operand for operand in node.operands if not isinstance(operand, ast.Name))]


def passed_on(node: Node) -> list[str]:
    return [operand.id for operand in node.operands if isinstance(operand, ast.Name)]


def inputs(node: Node) -> list[str]:
    """Every variable that must still be there when the node runs."""
    source = strict_source(node)
    deleted = [part for part in own_scope(source) if isinstance(part, ast.Delete)]
    return list(dict.fromkeys([*passed_on(node), *needed(source), *mentioned(deleted)]))
