"""Works out which ops, programs and helpers each call may reach.

Each variable maps to the objects that it may hold or contain, as far as they lead to an op. The answer
steers only speed and `explain`: a call that it misses is a blocking call, and one that it includes
wrongly is an ordinary call.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from control_flow.frontend.scope import UNKNOWN, Scope
from control_flow.frontend.source import Sources
from control_flow.graph import Callee
from control_flow.specs import OpSpec, ProgramSpec, unwrapped
from control_flow.syntax import children

Bag = dict[int, Any]  # objects by identity
Bound = tuple[Callee, list[Bag], dict[str, Bag]]  # a callee and what partials and methods have bound to it


class Survey(Protocol):
    def leads_to_op(self, value: object) -> bool: ...

    def is_users(self, function: FunctionType) -> bool: ...

    def chosen(self, program: ProgramSpec) -> ProgramSpec: ...


class Analysis:
    """What is known about one function."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.bags: defaultdict[str, Bag] = defaultdict(dict)
        self.returned: Bag = {}
        self.candidates: dict[ast.AST, list[Callee]] = {}
        self.callers: set[Analysis] = set()


class Callees:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.analyses: dict[FunctionType, Analysis] = {}
        self.opaque: dict[FunctionType, str] = {}  # functions that run as plain Python, and why
        self.sources = Sources()
        self._stale: dict[Analysis, None] = {}

    def add_root(self, function: FunctionType, receiver: object = None) -> None:
        """`receiver` is the first argument, of a method."""
        if (root := self._analysis(function)) and root.scope.parameters:
            self._assign(root, ast.Name(root.scope.parameters[0]), self._bag([receiver]))
        while self._stale:
            analysis, _ = self._stale.popitem()
            stack: list[ast.AST] = list(analysis.scope.tree.body[::-1])
            while stack:  # in program order, so that one pass usually settles it
                part = stack.pop()
                self._visit(analysis, part)
                stack += children(part)[::-1]

    def _analysis(self, function: FunctionType) -> Analysis | None:
        if function not in self.analyses and function not in self.opaque:
            tree = self.sources.tree(function)
            if isinstance(tree, str):
                self.opaque[function] = tree
                return None
            analysis = self.analyses[function] = Analysis(Scope(function, tree))
            self._stale[analysis] = None
            for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
                analysis.bags[name] = self._bag([parameter.default])
        return self.analyses.get(function)

    def _visit(self, analysis: Analysis, part: ast.AST) -> None:
        match part:
            case ast.Assign():
                for target in part.targets:
                    self._assign(analysis, target, self.values(analysis, part.value))
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr() if part.value:
                self._assign(analysis, part.target, self.values(analysis, part.value))
            case ast.For() | ast.comprehension():
                self._assign(analysis, part.target, members(self.values(analysis, part.iter)))
            case ast.Return() if part.value and _grow(analysis.returned, self.values(analysis, part.value)):
                self._stale.update(dict.fromkeys(analysis.callers))
            case ast.Call():
                self._call(analysis, part)

    def _assign(self, analysis: Analysis, target: ast.expr, bag: Bag) -> None:
        if not bag:
            return
        while isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):
            target = target.value
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._assign(analysis, element, bag)
        elif isinstance(target, ast.Name) and _grow(analysis.bags[target.id], bag):
            self._stale[analysis] = None

    def _call(self, analysis: Analysis, call: ast.Call) -> None:
        args = [self.values(analysis, arg) for arg in call.args]
        keywords = {keyword.arg or "*": self.values(analysis, keyword.value) for keyword in call.keywords}
        given = union([*args, *keywords.values()])
        if any(isinstance(arg, ast.Starred) for arg in call.args):
            keywords["*"] = given
        constant = analysis.scope.constant(call.func)
        if constant is partial and args:
            for callee, _, _ in self._callees(self._callable(analysis, call.args[0], bool(given))):
                self._pass(analysis, callee, args[1:], keywords)
            return
        found = list(self._callees(self._callable(analysis, call.func, bool(given))))
        for callee, first, named in found:
            self._pass(analysis, callee, first + args, named | keywords)
        if found:
            analysis.candidates[call] = list(dict.fromkeys(callee for callee, _, _ in found))
        elif isinstance(call.func, ast.Attribute) and call.func.attr in ("append", "extend", "insert", "update"):
            self._assign(analysis, call.func.value, given)

    def _callable(self, analysis: Analysis, expr: ast.expr, is_given_ops: bool) -> Bag:
        """A helper that names no op still calls those that it is given."""
        constant = analysis.scope.constant(expr)
        if is_given_ops and isinstance(constant, FunctionType) and self.survey.is_users(constant):
            return {id(constant): constant}
        return self.values(analysis, expr)

    def _pass(self, caller: Analysis, callee: Callee, args: list[Bag], keywords: dict[str, Bag]) -> None:
        function = function_of(callee)
        analysis = function and self._analysis(function)
        if not analysis:
            return
        analysis.callers.add(caller)
        signature = analysis.scope.tree.args
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        spare = [parameter.arg for parameter in (signature.vararg, signature.kwarg) if parameter]
        for name, bag in [*zip(positional + [""] * len(args), args, strict=False), *keywords.items()]:
            names = analysis.scope.parameters if name == "*" else [name] if name in analysis.scope.parameters else spare
            for parameter in names:
                self._assign(analysis, ast.Name(parameter), bag)

    def values(self, analysis: Analysis, expr: ast.AST) -> Bag:
        match expr:
            case ast.Name():
                return analysis.bags.get(expr.id, {}) | self._bag([analysis.scope.outside(expr.id)])
            case ast.Attribute():
                if (constant := analysis.scope.constant(expr)) is not UNKNOWN:
                    return self._bag([constant])
                holders = self.values(analysis, expr.value)
                return self._bag(_attribute(item, expr.attr) for item in (holders | members(holders)).values())
            case ast.Subscript():
                return self._subscript(analysis, expr)
            case ast.Call():
                return self._result(analysis, expr)
            case ast.IfExp():
                return self.values(analysis, expr.body) | self.values(analysis, expr.orelse)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return self.values(analysis, expr.elt)
            case ast.Compare() | ast.Lambda() | ast.JoinedStr():
                return {}
        return union(self.values(analysis, child) for child in children(expr))

    def _subscript(self, analysis: Analysis, expr: ast.Subscript) -> Bag:
        container = analysis.scope.constant(expr.value)
        if type(container) in (list, tuple, dict) and isinstance(expr.slice, ast.Constant):
            try:
                return self._bag([container[expr.slice.value]])
            except (LookupError, TypeError):
                pass
        return members(self.values(analysis, expr.value))

    def _result(self, analysis: Analysis, call: ast.Call) -> Bag:
        if call in analysis.candidates:
            functions = [function_of(callee) for callee in analysis.candidates[call]]
            return union(self.analyses[function].returned for function in functions if function in self.analyses)
        constant = analysis.scope.constant(call.func)
        if constant in (len, range, isinstance, int, str):
            return {}
        if constant is partial and call.args:
            return self._callable(analysis, call.args[0], any(self.values(analysis, arg) for arg in call.args))
        if self._callable(analysis, call.func, False):
            return {}  # a candidate that is yet to be visited
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        found = members(union(self.values(analysis, arg) for arg in (*receiver, *call.args)))
        if constant is getattr:
            return found | self._bag(op for item in found.values() for op in getattr(item, "__ops__", {}).values())
        return found

    def _bag(self, values: Iterable[Any]) -> Bag:
        found = (value for value in values if value is not UNKNOWN and self.survey.leads_to_op(value))
        return {_identity(value): value for value in found}

    def _callees(self, bag: Bag) -> Iterator[Bound]:
        for value in (bag | members(bag, into_objects=False)).values():
            first: list[Bag] = []
            named: dict[str, Bag] = {}
            while value is not None and not isinstance(value, OpSpec | ProgramSpec | FunctionType):
                if isinstance(value, partial):
                    first[:0] = [self._bag([arg]) for arg in value.args]
                    named |= {name: self._bag([arg]) for name, arg in value.keywords.items()}
                elif isinstance(value, MethodType):
                    first.insert(0, self._bag([value.__self__]))
                value = unwrapped(value)
            if isinstance(value, OpSpec | ProgramSpec):
                yield self.survey.chosen(value) if isinstance(value, ProgramSpec) else value, first, named
            elif value is not None and self.survey.is_users(value):
                yield value, first, named


def function_of(callee: Callee) -> FunctionType | None:
    function = callee.function if isinstance(callee, ProgramSpec) else callee
    return function if isinstance(function, FunctionType) else None


def _identity(value: Any) -> int:
    """A bound method is a new object at every look-up."""
    return hash((id(value.__func__), id(value.__self__))) if isinstance(value, MethodType) else id(value)


def _attribute(holder: Any, name: str) -> Any:
    """Reads an attribute without running the user's properties."""
    found = inspect.getattr_static(holder, name, UNKNOWN)
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return MethodType(found.__func__, holder if isinstance(holder, type) else type(holder))
    is_inherited = not isinstance(holder, type | ModuleType) and name not in getattr(holder, "__dict__", ())
    if is_inherited and isinstance(found, FunctionType | ProgramSpec) and callable(found):
        return MethodType(found, holder)
    if inspect.ismemberdescriptor(found) or (isinstance(holder, tuple) and name in getattr(holder, "_fields", ())):
        return getattr(holder, name, UNKNOWN)
    return found


def members(bag: Bag, into_objects: bool = True) -> Bag:
    """What indexing or iterating, at any depth, may give."""
    found: Bag = {}
    seen = set()
    stack = list(bag.values())[::-1]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, int | float | str | None):
            continue
        seen.add(id(value))
        if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
            stack += list(value.values() if isinstance(value, Mapping) else value)[::-1]
            if hasattr(value, "_fields"):
                found[id(value)] = value
            continue
        found[_identity(value)] = value
        if into_objects and hasattr(type(value), "__getitem__"):
            stack += getattr(value, "__dict__", {}).values()
    return found


def union(bags: Iterable[Bag]) -> Bag:
    return {key: value for bag in bags for key, value in bag.items()}


def _grow(bag: Bag, more: Bag) -> bool:
    before = len(bag)
    bag.update(more)
    return len(bag) > before
