"""The back end for Python programs: each block becomes a function over its frame's variables.

The variables are closure cells, so the blocks of one frame, and any closure made in them, share them as one
function's code would. Each block is compiled alone, which keeps compile time linear.
"""

from __future__ import annotations
import __future__ as future_flags

import ast
from collections import Counter
from collections.abc import Iterable
from types import CodeType
from typing import Any

from control_flow.graph import TEMPORARY, Function
from control_flow.passes.lowering import Block
from control_flow.passes.placement import Placement
from control_flow.scheduler import Kernels
from control_flow.syntax import children, load, names_bound_by, rewrite, store, subtrees
from op_kernels.python_nodes import BlockWriter, Code, fill


def build_kernels(function: Function, placement: Placement, blocks: list[Block]) -> Kernels:
    bodies = [BlockWriter(function, placement, block).region(block.nodes) for block in blocks]
    names = [_names_in(body) for body in bodies]
    blocks_using = Counter(name for used in names for name in used)
    shared = {name for name in function.variables if not name.startswith(TEMPORARY)}
    shared |= {name for name, count in blocks_using.items() if name.startswith(TEMPORARY) and count > 1}
    free = set(function.original.__code__.co_freevars)
    opener = _opener(function, shared, free)
    position = {name: index for index, name in enumerate(_inner(opener).co_freevars)}
    codes = [
        _kernel(function, body, used, used & shared, used & free) for body, used in zip(bodies, names, strict=True)
    ]
    return Kernels(opener, [(code, tuple(position[name] for name in code.co_freevars)) for code in codes])


def _names_in(body: Code) -> set[str]:
    parts = subtrees(*body)
    others = (part for part in parts if not isinstance(part, ast.expr))
    named = {part.id for part in parts if type(part) is ast.Name}
    return named.union(*(part.names if type(part) is ast.Nonlocal else names_bound_by(part) for part in others))


def _opener(function: Function, shared: set[str], free: set[str]) -> CodeType:
    """`def f(parameters): return lambda: (every, variable)`, so that Python itself binds the arguments."""
    signature = rewrite(function.tree.args, lambda part: ast.arg(part.arg) if isinstance(part, ast.arg) else None)
    signature.defaults, signature.kw_defaults = [], [None] * len(signature.kwonlyargs)
    everything = ast.Tuple([load(name) for name in sorted(shared | free)], ast.Load())
    body = _declare(shared.difference(function.parameters)) + fill("return lambda: X", X=everything)
    return _compile(function, signature, body, free)


def _kernel(function: Function, body: Code, used: set[str], shared: set[str], free: set[str]) -> CodeType:
    prologue: Code = [ast.Nonlocal(sorted(shared))] if shared else []
    if "_rr_clock" in used:
        prologue += fill("_rr_clock = _rr.clock")
    signature = ast.arguments([], [ast.arg("_rr")], None, [], [], None, [])
    return _compile(function, signature, prologue + body, shared | free)


def _declare(names: Iterable[str]) -> Code:
    """Makes the names variables of the function, and leaves them unbound."""
    targets: list[ast.expr] = [store(name) for name in sorted(names)]
    return fill("if 0:\n BODY", BODY=[ast.Assign(targets, ast.Constant(None))] if targets else [])


def _compile(function: Function, signature: ast.arguments, body: Code, free: set[str]) -> CodeType:
    original = function.original.__code__
    outer, inner = fill("def outer(): pass\ndef _rr_kernel(): pass")
    assert isinstance(outer, ast.FunctionDef) and isinstance(inner, ast.FunctionDef)
    inner.args, inner.body = signature, body
    outer.body = [*_declare(free), inner]
    module = ast.Module([outer], [])
    _locate(module, function.tree)
    flags = original.co_flags & future_flags.annotations.compiler_flag
    code = _inner(_inner(compile(module, original.co_filename, "exec", flags, dont_inherit=True)))
    return _requalified(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    """So that functions and classes made in a kernel have the names that the program would give them."""

    def rename(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _requalified(value, old, new)
        return new + value[len(old) :] if isinstance(value, str) and value.startswith(old) else value

    return code.replace(co_qualname=rename(code.co_qualname), co_consts=tuple(map(rename, code.co_consts)))


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _locate(tree: ast.AST, around: ast.AST) -> None:
    """Gives each generated tree the position of the source around it."""
    if "lineno" in vars(tree):
        around = tree
    elif tree._attributes:
        vars(tree).update({name: getattr(around, name) for name in tree._attributes})
    for child in children(tree):
        _locate(child, around)
