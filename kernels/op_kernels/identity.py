"""The identity kernel: the one boundary of an op, whether its call is direct, fused or remote.

Invariant: no buffer that one side of the boundary can write is visible from the other. A buffer that
nobody else holds is moved, one that nobody writes meanwhile is borrowed, and any other is copied.
Arrays cross in C order, so that arithmetic cannot depend on the route.
"""

from __future__ import annotations

from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

from control_flow.engine.records import SOLE
from op_kernels.value_kinds import ATOMS, Watch, everything_in, kind_of, rebuild

Array = np.ndarray[Any, Any]

_FLAT = ATOMS | {ndarray}
BORROW_FROM = 16 * 1024  # below this many bytes a copy costs about what a view does
_HAND_OVER_FROM = 64 * 1024  # likewise, for the cost of `hand_over`


class _HandedOver:
    """The base of an array whose memory a library has given up. A capsule alone does not say that."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


def hand_over(array: Array) -> Array:
    """Lets `take` move an array that does not own its memory. The caller vouches that nobody else can reach it."""
    return array if array.nbytes < _HAND_OVER_FROM or array.base is None else np.asarray(_HandedOver(array))


def cast(array: Array, dtype: Any) -> Array:
    """The array as a kernel that was selected with `dtype` needs it."""
    return np.asarray(array, dtype=dtype, order="C")


def own(value: Any) -> Any:
    """A copy that shares nothing writable with `value`."""
    kind = type(value)
    if kind is ndarray:
        return value.copy()
    return value if kind in ATOMS else rebuild(kind_of(kind), value, _own_item)


def take(box: Any, key: Any) -> Any:
    """`box[key]`, for a caller that is done with the box: moved if nobody else holds it, else copied."""
    if getrefcount(box[key]) != SOLE:
        return own(box[key])
    value = box[key]
    kind = type(value)
    if kind is ndarray:
        return value if value.flags.carray and (value.base is None or _has_sole_base(value)) else value.copy()
    if kind is tuple and _FLAT.issuperset(map(type, value)):  # the usual result of several values
        return tuple([take(value, index) for index in range(len(value))])
    return value if kind in ATOMS else rebuild(kind_of(kind), value, take)


def is_sole(box: Any, key: Any) -> bool:
    """Whether `box[key]` is an array, or a plain container of them, that nobody else can reach."""
    if type(box[key]) in ATOMS:
        return True
    if getrefcount(box[key]) != SOLE:
        return False
    value = box[key]
    if type(value) is ndarray:
        return value.flags.carray and (value.base is None or _has_sole_base(value))
    if hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__"):
        value = vars(value)
    keys = value if type(value) is dict else range(len(value)) if isinstance(value, list | tuple) else None
    return keys is not None and all(is_sole(value, inner) for inner in keys)


def lend(value: Any, watch: Watch, may_borrow: bool) -> Any:
    """`value` as an op sees it: arrays are read-only, and `watch` gains a check for anything else that can change."""
    kind = type(value)
    if kind is ndarray:
        borrowed = may_borrow and value.nbytes >= BORROW_FROM and value.flags.c_contiguous
        lent = value.view() if borrowed else value.copy()
        lent.setflags(False)
        return lent
    if kind in ATOMS:
        return value
    shape = kind_of(kind)
    lent = rebuild(shape, value, lambda box, key: lend(box[key], watch, may_borrow))
    shape.guard(lent, watch)
    return lent


def size_of(value: Any) -> int:
    """Roughly the bytes that `own` would copy."""
    if type(value) is ndarray:
        return value.nbytes
    return sum(part.nbytes if isinstance(part, ndarray) else 8 for part in everything_in(value))


def _own_item(box: Any, key: Any) -> Any:
    return own(box[key])


def _has_sole_base(view: Array) -> bool:
    if getrefcount(view.base) != SOLE:
        return False
    base: Any = view.base
    if type(base) is _HandedOver:
        return True
    # A small view of a large array is copied, so that it does not keep the rest alive.
    return type(base) is ndarray and base.base is None and base.nbytes <= 2 * view.nbytes
