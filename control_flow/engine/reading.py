"""Pure reads, done where the value lives: `logits.argmax()` sends an integer. And their opposite, packing."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from control_flow.messages import PACK, READ

UNREADABLE: Any = object()
BRING_BELOW = 2048  # bytes; so small a value comes whole, which saves a trip if it is needed again
_FOR_ANY_TYPE = ("lambda value: value is None", "lambda value: value is not None")
_SCALARS = (bool, int, float, complex, np.number, np.bool_, type(None))


@lru_cache(maxsize=4096)
def _reader(source: str) -> Callable[..., Any]:
    return eval(source, {"np": np})  # type: ignore[no-any-return]


def can_send(extras: tuple[Any, ...]) -> bool:
    return all(isinstance(extra, _SCALARS) for extra in extras)


def is_tiny(value: Any) -> bool:
    return bool(value.nbytes < BRING_BELOW) if value.__class__ is ndarray else isinstance(value, _SCALARS)


def try_read(value: Any, source: str, extras: Any) -> Any:
    """The read's result, if it cannot differ from reading the program's own copy."""
    if (value.__class__ is not ndarray or value.dtype.kind in "OV") and source not in _FOR_ANY_TYPE:
        return UNREADABLE
    try:
        result = _reader(source)(value, *extras)
    except Exception:
        return UNREADABLE  # the program repeats it, and raises from its own line
    is_view = result.__class__ is ndarray and (result.base is not None or result is value)
    return UNREADABLE if is_view else result


def _read(value: Any, source: str, is_metadata: bool, *extras: Any) -> tuple[bool, Any]:
    """Returns whether the result is the whole value, and the result."""
    result = UNREADABLE if is_tiny(value) and not is_metadata else try_read(value, source, extras)
    return (True, value) if result is UNREADABLE else (False, result)


def _pack(is_tuple: bool, *items: Any) -> Any:
    return items if is_tuple else list(items)


class _Builtin:
    """An op that every host has. It changes nothing, so its values need no protection."""

    batch: int | None = None

    def __init__(self, where: str, function: Callable[..., Any]) -> None:
        self.where = where
        self._function = function

    def __call__(self, args: list[Any], keywords: tuple[str, ...] = (), on_heap: bool = True) -> Any:
        return self._function(*args)

    def call_many(self, calls: list[tuple[list[Any], tuple[str, ...]]]) -> list[Any]:
        return [self(*call) for call in calls]


BUILTIN_KERNELS = {READ: _Builtin("a read", _read), PACK: _Builtin("a tuple or list", _pack)}
