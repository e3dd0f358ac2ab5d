"""Looking can advance an iterator, fill a defaultdict, or call a method that is only named like an array's.

So what such an expression looks at matters to when it may run. The compiler orders statements by the names, and a
deferred expression checks the objects themselves.
"""

from __future__ import annotations

import ast

from control_flow.syntax import mentioned, needed, subtrees

HIDDEN_STATE = "#"  # of iterators, and of objects whose methods only look like an array's
Path = tuple[str, tuple[str | None, ...]]  # a name, then attributes, with None for an item


def names_touched_by(part: ast.AST, known: dict[ast.AST, str]) -> list[str]:
    match part:
        case ast.Subscript(value=ast.Name(id=name)) if not isinstance(part.slice, ast.Constant | ast.Slice):
            return [name]
        case ast.Compare(ops=[ast.In() | ast.NotIn()]):
            return needed(part.comparators)
        case ast.comprehension() | ast.Starred():
            return [HIDDEN_STATE, *needed([part])]
        case ast.Call() if "." not in known.get(part.func, "") and known.get(part.func) not in ("int", "float", "len"):
            return [HIDDEN_STATE, *needed(part.args)]
    return []


def paths_touched_by(expr: ast.expr, known: dict[ast.AST, str]) -> list[Path]:
    parts = subtrees(expr)
    own = {"_rr", *mentioned(part.target for part in parts if isinstance(part, ast.comprehension))}
    paths = (_path(subject) for part in parts for subject in _subjects(part, known))
    return list(dict.fromkeys(path for path in paths if path and path[0] not in own))


def _subjects(part: ast.AST, known: dict[ast.AST, str]) -> list[ast.expr]:
    match part:
        case ast.Subscript() | ast.Starred():
            return [part.value]
        case ast.Compare() if any(isinstance(operator, ast.In | ast.NotIn) for operator in part.ops):
            return part.comparators
        case ast.comprehension():
            return [part.iter]
        case ast.Call(func=ast.Attribute(value=receiver)) if part.func not in known:
            return [receiver]
        case ast.Call() if "." not in known.get(part.func, "."):  # a builtin, or the user's helper
            return [*part.args, *(keyword.value for keyword in part.keywords)]
    return []


def _path(expr: ast.expr) -> Path | None:
    steps: list[str | None] = []
    while isinstance(expr, ast.Attribute | ast.Subscript):
        steps.insert(0, expr.attr if isinstance(expr, ast.Attribute) else None)
        expr = expr.value
    return (expr.id, tuple(steps)) if isinstance(expr, ast.Name) else None
