"""The identity kernel: the one boundary of an op, whether its call is direct, fused or remote.

Invariant: no buffer that one side of the boundary can write is visible from the other. A buffer that
nobody else holds is moved, one that nobody writes meanwhile is borrowed, and any other is copied.
Arrays cross in C order, so that arithmetic cannot depend on the route.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
import zlib
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

Array = np.ndarray[Any, Any]
Watch = list[Callable[[], bool]]  # each says whether a lent value is unchanged

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, np.bool_, np.int64, np.float32, np.float64}
)
BORROW_FROM = 16 * 1024  # below this many bytes a copy costs about what a view does
_SOLE = 2  # the reference count of `box[key]` when only the box holds it


def cast(array: Array, dtype: Any) -> Array:
    """The array as a kernel that was selected with `dtype` needs it."""
    return np.asarray(array, dtype=dtype, order="C")


def own(value: Any) -> Any:
    """A copy that shares nothing writable with `value`."""
    kind = type(value)
    if kind is ndarray:
        return value.copy()
    return value if kind in ATOMS else _shape_of(kind).rebuild(value, _own_item)


def take(box: Any, key: Any) -> Any:
    """`box[key]`, for a caller that is done with the box: moved if nobody else holds it, else copied."""
    if getrefcount(box[key]) != _SOLE:
        return own(box[key])
    value = box[key]
    kind = type(value)
    if kind is ndarray:
        return value if value.flags.carray and (value.base is None or _has_sole_base(value)) else value.copy()
    return value if kind in ATOMS else _shape_of(kind).rebuild(value, take)


def is_sole(box: Any, key: Any) -> bool:
    """Whether `box[key]` is an array, or a plain container of them, that nobody else can reach."""
    if type(box[key]) in ATOMS:
        return True
    if getrefcount(box[key]) != _SOLE:
        return False
    value = box[key]
    if type(value) is ndarray:
        return value.flags.carray and (value.base is None or _has_sole_base(value))
    keys = value if type(value) is dict else range(len(value)) if type(value) in (list, tuple) else None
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
    shape = _shape_of(kind)
    lent = shape.rebuild(value, lambda box, key: lend(box[key], watch, may_borrow))
    shape.guard(lent, watch)
    return lent


def by_reference(value: Any) -> bool:
    """Whether `value` holds an object that no copy protects."""
    kind = type(value)
    if kind is ndarray or kind in ATOMS:
        return False
    shape = _shape_of(kind)
    return shape is _OBJECT or any(map(by_reference, shape.parts(value)))


def size_of(value: Any) -> int:
    """Roughly the bytes that `own` would copy."""
    if isinstance(value, ndarray):
        return value.nbytes
    return 8 + sum(map(size_of, _shape_of(type(value)).parts(value)))


def fingerprint(value: Any, running: int = 0) -> int:
    """A checksum of the contents that is the same in every process, which a pickle is not."""
    running = zlib.crc32(type(value).__name__.encode(), running)
    with contextlib.suppress(TypeError, RuntimeError):  # a tensor on a GPU refuses
        if hasattr(type(value), "__array__") and not (array := np.asarray(value)).dtype.hasobject:
            return zlib.crc32(array.tobytes(), zlib.crc32(repr((array.dtype, array.shape)).encode(), running))
    parts: list[Any]
    if isinstance(value, set | frozenset):
        parts = sorted(map(fingerprint, value))
    elif isinstance(value, ndarray):
        parts = list(value.flat)
    elif isinstance(shape := _shape_of(type(value)), _Container):
        parts = shape.parts(value)
    elif shape is _OBJECT and hasattr(value, "__dict__") and not callable(value):
        parts = [part for part in vars(value).values() if not by_reference(part)]  # objects may form cycles
    else:
        return running if callable(value) else zlib.crc32(pickle.dumps(value), running)
    for part in parts:
        running = fingerprint(part, running)
    return running


def _own_item(box: Any, key: Any) -> Any:
    return own(box[key])


def _has_sole_base(view: Array) -> bool:
    if getrefcount(view.base) != _SOLE:
        return False
    base = view.base
    # A small view of a large array is copied, so that it does not keep the rest alive.
    return type(base) is ndarray and base.base is None and base.nbytes <= 2 * view.nbytes


Item = Callable[[Any, Any], Any]


class _Shape:
    """How one kind of value crosses. This base passes it by reference."""

    def rebuild(self, value: Any, item: Item) -> Any:
        return value

    def parts(self, value: Any) -> list[Any]:
        return []

    def guard(self, value: Any, watch: Watch) -> None:
        pass


class _Container(_Shape):
    def guard(self, value: Any, watch: Watch) -> None:
        before = self.parts(value)
        watch.append(lambda: list(map(id, self.parts(value))) == list(map(id, before)))


class _Sequence(_Container):
    def __init__(self, make: Callable[[Any, list[Any]], Any]) -> None:
        self.make = make

    def rebuild(self, value: Any, item: Item) -> Any:
        if ATOMS.issuperset(map(type, value)):
            return self.make(value, list(value))
        return self.make(value, [item(value, index) for index in range(len(value))])

    def parts(self, value: Any) -> list[Any]:
        return list(value)


class _Mapping(_Container):
    def rebuild(self, value: Any, item: Item) -> Any:
        items = [(key, item(value, key)) for key in value]
        rebuilt = copy.copy(value)
        for key, part in items:
            rebuilt[key] = part
        return rebuilt

    def parts(self, value: Any) -> list[Any]:
        return [*value, *value.values()]


class _Dataclass(_Container):
    @staticmethod
    def _fields(value: Any) -> dict[str, Any]:
        if hasattr(value, "__dict__"):
            return vars(value)  # type: ignore[no-any-return]
        return {name: getattr(value, name) for name in value.__dataclass_fields__ if hasattr(value, name)}

    def rebuild(self, value: Any, item: Item) -> Any:
        fields = self._fields(value)
        items = [(name, item(fields, name)) for name in fields]
        rebuilt = copy.copy(value)
        for name, part in items:
            object.__setattr__(rebuilt, name, part)
        return rebuilt

    def parts(self, value: Any) -> list[Any]:
        return list(self._fields(value).values())


class _Copied(_Shape):
    """A mutable value with no arrays of its own to move, compared by `state`."""

    def __init__(self, state: Callable[[Any], Any]) -> None:
        self.state = state

    def rebuild(self, value: Any, item: Item) -> Any:
        return copy.deepcopy(value)

    def guard(self, value: Any, watch: Watch) -> None:
        before = self.state(value)
        watch.append(lambda: self.state(value) == before)


class _Set(_Copied):
    def rebuild(self, value: Any, item: Item) -> Any:
        return copy.copy(value)  # members keep their identity, which may be their hash


class _ArrayLike(_Shape):
    def rebuild(self, value: Any, item: Item) -> Any:
        return value.copy()

    def guard(self, value: Any, watch: Watch) -> None:
        if isinstance(value, ndarray):
            value.setflags(write=False)


def _refill(original: Any, items: list[Any]) -> Any:
    rebuilt = copy.copy(original)
    rebuilt.clear()
    rebuilt.extend(items)
    return rebuilt


_OBJECT = _Shape()
_IMMUTABLE = _Shape()


def _classify(kind: type) -> _Shape:
    if kind is list:
        return _Sequence(lambda _, items: items)
    if kind is tuple:
        return _Sequence(lambda _, items: tuple(items))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _Sequence(lambda _, items: tuple.__new__(kind, items))
    if issubclass(kind, list | deque):
        return _Sequence(_refill)
    if issubclass(kind, dict):
        return _Mapping()
    if hasattr(kind, "__dataclass_fields__"):
        return _Dataclass()
    if issubclass(kind, ndarray | np.void):
        return _ArrayLike()
    if issubclass(kind, set | bytearray):
        return _Set(copy.copy)
    if kind.__module__.startswith("numpy.random") or (
        issubclass(kind, random.Random) and kind is not random.SystemRandom
    ):
        return _Copied(pickle.dumps)
    return _IMMUTABLE if kind in ATOMS or issubclass(kind, np.generic | frozenset | slice | np.dtype) else _OBJECT


_shape_of: Callable[[type], _Shape] = lru_cache(maxsize=1024)(_classify)
