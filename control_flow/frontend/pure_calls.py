"""Which library functions and methods change nothing."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import math
from typing import Any

import numpy as np

QUICK = frozenset(
    {"abs", "bool", "divmod", "enumerate", "float", "int", "isinstance", "len", "range", "reversed", "round", "slice"}
    | {"str", "zip"}
)
_BUILTINS = QUICK | {"all", "any", "callable", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
_IMPURE_NUMPY = (
    *("apply_", "copyto", "errstate", "fill_", "from", "genfrom", "info", "load", "memmap", "nd", "piecewise"),
    *("place", "print", "put", "save", "set_", "setbuf", "seterr", "show_", "test", "vectorize"),
)
_ONE_ARGUMENT = (
    *("all", "any", "argmax", "argmin", "argsort", "astype", "conj", "copy", "cumsum", "dot", "endswith", "flatten"),
    *("item", "items", "keys", "max", "mean", "min", "nonzero", "prod", "ravel", "round", "squeeze", "startswith"),
    *("std", "sum", "tolist", "values", "var"),
)
# Each with the most positional arguments that it takes before an `out`.
_METHODS = dict.fromkeys(_ONE_ARGUMENT, 1) | {"clip": 2, "repeat": 2, "swapaxes": 2, "reshape": 9, "transpose": 9}


def pure_name(function: Any, call: ast.Call) -> str | None:
    """The canonical name of a library function, if this call of it changes nothing."""
    name, most = _by_identity().get(id(function), (None, 0))
    if name is None and isinstance(function, np.ufunc):  # such as SciPy's
        name, most = f"ufunc.{function.__name__}", function.nin
    return name if _fills_no_output(call, most) else None


def is_pure_method(call: ast.Call, name: str) -> bool:
    return _fills_no_output(call, _METHODS.get(name, -1))


def _fills_no_output(call: ast.Call, most: int) -> bool:
    risky = (None, "out", "key", "copy", "overwrite_input")
    return len(call.args) <= most and not any(keyword.arg in risky for keyword in call.keywords)


@functools.cache
def _by_identity() -> dict[int, tuple[str, int]]:
    table = {id(getattr(builtins, name)): (name, 9) for name in _BUILTINS} | {id(functools.partial): ("partial", 99)}
    table |= {id(function): (f"math.{name}", 9) for name, function in vars(math).items() if callable(function)}
    for prefix, module in (("np", np), ("np.linalg", np.linalg)):
        for name, function in vars(module).items():
            if callable(function) and not name.startswith(("_", *_IMPURE_NUMPY)):
                table.setdefault(id(function), (f"{prefix}.{getattr(function, '__name__', name)}", _most(function)))
    return table


def _most(function: Any) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return 3 if function is np.where else 2
    names = code.co_varnames[: code.co_argcount]
    return next((index for index, name in enumerate(names) if name in ("out", "copy", "overwrite_input")), 9)
