"""Pure reads, done where the value lives: `logits.argmax()` sends an integer."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

UNREADABLE: Any = object()
BRING_BELOW = 2048  # bytes; so small a value comes whole, which saves a trip if it is needed again
_SCALARS = (bool, int, float, complex, np.number, np.bool_, type(None))


@lru_cache(maxsize=4096)
def _reader(source: str) -> Callable[..., Any]:
    return eval(source, {"np": np})  # type: ignore[no-any-return]


def can_send(extras: tuple[Any, ...]) -> bool:
    return all(isinstance(extra, _SCALARS) for extra in extras)


def try_read(value: Any, source: str, extras: Any) -> Any:
    """The read's result, if it cannot differ from reading the program's own copy."""
    if value.__class__ is not ndarray or value.dtype.kind in "OV":
        return value is None if source == "lambda value: value is None" else UNREADABLE
    try:
        result = _reader(source)(value, *extras)
    except Exception:
        return UNREADABLE  # the program repeats it, and raises from its own line
    is_view = result.__class__ is ndarray and (result.base is not None or result is value)
    return UNREADABLE if is_view else result


class ReadKernel:
    """Takes a value, the read's source, whether it reads only metadata, and its extras. Returns (is_whole, result)."""

    where = "a read"
    batch: int | None = None

    def __call__(self, args: list[Any], keywords: tuple[str, ...] = (), on_heap: bool = True) -> Any:
        value, source, is_metadata, *extras = args
        is_tiny = value.__class__ is ndarray and value.nbytes < BRING_BELOW and not is_metadata
        result = UNREADABLE if is_tiny else try_read(value, source, extras)
        return (True, value) if result is UNREADABLE else (False, result)

    def call_many(self, calls: list[tuple[list[Any], tuple[str, ...]]]) -> list[Any]:
        return [self(*call) for call in calls]
