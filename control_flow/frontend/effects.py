"""Judges what a piece of source may change. Whatever is not known to be harmless may change anything."""

from __future__ import annotations

import ast
import builtins
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from control_flow.frontend.callees import Analysis
from control_flow.frontend.refusals import MUTATING_METHODS
from control_flow.graph import Effect
from control_flow.syntax import COMPREHENSIONS, GUARDS, children, names_bound_by, own_scope, subtrees

_QUICK_BUILTINS = "abs bool divmod enumerate float int isinstance len range reversed round slice str zip"
_BUILTINS = "all any dict list max min sorted sum tuple"
_REDUCTIONS = "all any argmax argmin argsort cumsum max mean min prod std sum var"
_NUMPY = (
    "allclose arange argpartition array array_equal array_split asarray concatenate count_nonzero dot eye flatnonzero "
    "float32 float64 full hstack inner int32 int64 isclose ones ones_like outer reshape sort split stack transpose "
    "vdot vstack zeros zeros_like"
)
# Each with the most positional arguments that it takes before an `out`.
_METHODS = dict.fromkeys(f"{_REDUCTIONS} astype copy dot flatten item items keys ravel tolist values".split(), 1)
_METHODS |= {"clip": 2, "get": 2, "reshape": 9, "transpose": 9, "startswith": 1, "endswith": 1}


@functools.cache
def _pure_functions() -> dict[int, tuple[str, int]]:
    """By identity: the canonical name, and the most positional arguments."""
    table: list[tuple[Any, str, int]] = [(np.linalg.norm, "np.linalg.norm", 4), (np.where, "np.where", 3)]
    table += [(np.clip, "np.clip", 3), (functools.partial, "partial", 99)]
    table += [(getattr(builtins, name), name, 9) for name in f"{_QUICK_BUILTINS} {_BUILTINS}".split()]
    table += [(getattr(np, name), f"np.{name}", 2) for name in f"{_REDUCTIONS} {_NUMPY}".split()]
    table += [(f, f"np.{f.__name__}", f.nin) for f in vars(np).values() if isinstance(f, np.ufunc)]
    table += [(f, f"math.{name}", 9) for name, f in vars(math).items() if callable(f)]
    return {id(function): (name, most) for function, name, most in table}


class Effects:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.known_callees: dict[ast.AST, str] = {}
        assigned = _assignments(analysis.scope.tree)
        for name in (*analysis.scope.parameters, *analysis.scope.captured):
            assigned[name].append(None)
        # `i += 1` changes no object, and `out.append(x)` only one that the function made.
        self._counters = {name for name, values in assigned.items() if all(map(_is_number, values))}
        self._fresh = {name for name, values in assigned.items() if all(map(_makes_an_object, values))}
        for part in own_scope(analysis.scope.tree.body):
            if isinstance(part, ast.Call):
                name, most = _pure_functions().get(id(analysis.scope.constant(part.func)), ("", -1))
                if len(part.args) <= most and not any(map(_may_mutate, part.keywords)):
                    self.known_callees[part.func] = name

    def of(self, trees: Iterable[ast.AST], past_calls: bool = False) -> Effect:
        """With `past_calls`, calls of ops and programs are left for the caller to judge."""
        effect = Effect.NONE
        for part in own_scope(trees):
            if not (past_calls and part in self.analysis.candidates):
                effect = max(effect, self._own_effect(part))
        return effect

    def _own_effect(self, part: ast.AST) -> Effect:
        match part:
            case ast.Call():
                return self._call_effect(part)
            case ast.AugAssign(target=ast.Name(id=name)):
                return Effect.NONE if name in self._counters else self._change(part.target)
            case ast.AugAssign():
                return Effect.HEAP
            case ast.Subscript() | ast.Attribute() if not isinstance(part.ctx, ast.Load):
                return self._change(part.value)
            case ast.Name(ctx=ast.Store() | ast.Del()) if part.id in self.analysis.scope.captured:
                return Effect.LOCAL
            case ast.Raise() | ast.Assert() | ast.Delete() | ast.For() | ast.While() | ast.Match():
                return Effect.LOCAL
            case ast.BinOp(op=ast.MatMult()) | ast.ListComp() | ast.SetComp() | ast.DictComp():
                return Effect.SLOW
            case ast.GeneratorExp():
                return max(Effect.SLOW, self.of(children(part)))
            case ast.Yield() | ast.YieldFrom() | ast.Import() | ast.ImportFrom() | ast.ClassDef() | ast.FunctionDef():
                return Effect.HEAP
        return Effect.GUARDED if isinstance(part, GUARDS) else Effect.NONE

    def _call_effect(self, call: ast.Call) -> Effect:
        if call.func in self.known_callees:
            return Effect.NONE if self.known_callees[call.func] in _QUICK_BUILTINS.split() else Effect.SLOW
        if not isinstance(call.func, ast.Attribute) or call in self.analysis.candidates:
            return Effect.HEAP
        if call.func.attr == "get" and not call.args:  # a queue's, not a dict's
            return Effect.HEAP
        if len(call.args) <= _METHODS.get(call.func.attr, -1) and not any(map(_may_mutate, call.keywords)):
            return Effect.SLOW
        return self._change(call.func.value) if call.func.attr in MUTATING_METHODS else Effect.HEAP

    def _change(self, changed: ast.expr) -> Effect:
        return Effect.LOCAL if isinstance(changed, ast.Name) and changed.id in self._fresh else Effect.HEAP


def _may_mutate(keyword: ast.keyword) -> bool:
    return keyword.arg in (None, "out", "key")


def _assignments(function: ast.FunctionDef) -> defaultdict[str, list[ast.AST | None]]:
    """What each variable is given; None where we cannot say."""
    simple: dict[ast.AST, ast.AST] = {}
    for part in own_scope(function.body):
        if isinstance(part, ast.AugAssign):
            simple[part.target] = part
        elif isinstance(part, ast.Assign):
            for target in part.targets:
                simple[target] = part.value
                if isinstance(target, ast.Tuple) and isinstance(part.value, ast.Tuple) and not _is_starred(part):
                    simple.update(zip(target.elts, part.value.elts, strict=False))
    assigned: defaultdict[str, list[ast.AST | None]] = defaultdict(list)
    for part in own_scope(function.body):
        for name in names_bound_by(part):
            assigned[name].append(simple.get(part))
    return assigned


def _is_starred(tree: ast.AST) -> bool:
    return any(isinstance(part, ast.Starred) for part in subtrees(tree))


def _is_number(value: ast.AST | None) -> bool:
    return isinstance(value.value if isinstance(value, ast.AugAssign) else value, ast.Constant)


def _makes_an_object(value: ast.AST | None) -> bool:
    return isinstance(value, (ast.Constant, ast.List, ast.Dict, ast.Set, ast.BinOp, ast.AugAssign, *COMPREHENSIONS))
