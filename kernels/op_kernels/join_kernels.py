"""The ops that make one value of what a loop emitted, on the actor that holds the parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from op_kernels.identity import Array
from op_kernels.region_kernel import KernelError


class Stack:
    """Joins what a loop emitted into a tensor. If `chunked`, each part is a stack already."""

    def __init__(self, name: str, dtype: np.dtype[Any], chunked: bool, axis: int, reverse: bool) -> None:
        self._name, self._dtype, self._chunked, self._axis, self._reverse = name, dtype, chunked, axis, reverse

    def __call__(self, parts: list[Array], item_shape: tuple[int, ...], length: int = 0) -> Array:
        """`item_shape` is used if there are no parts. Zeros fill the result up to `length`."""
        stacked = self._join(parts) if parts else np.empty((0, *item_shape), self._dtype)
        if self._reverse:
            stacked = stacked[::-1]
        if length > len(stacked):
            padding = np.full((length - len(stacked), *stacked.shape[1:]), "" if self._dtype.kind == "O" else 0)
            stacked = np.concatenate([stacked, padding.astype(stacked.dtype)])
        # With no parts the rank may be unknown, and then any axis is too high.
        return np.moveaxis(stacked, 0, self._axis) if self._axis and (parts or item_shape) else stacked

    def _join(self, parts: list[Array]) -> Array:
        if self._chunked and len(parts) == 1:
            return np.asarray(parts[0])
        try:
            return np.concatenate(parts) if self._chunked else np.stack(parts)
        except ValueError:
            shapes = sorted({np.shape(part)[self._chunked :] for part in parts})
            raise KernelError(f"loop output {self._name!r} changes shape between iterations: {shapes}") from None


class Extend:
    """Joins what a loop appended to a sequence. If `chunked`, each part is a list."""

    def __init__(self, chunked: bool) -> None:
        self._chunked = chunked

    def __call__(self, parts: list[Any], before: Sequence[Array] = ()) -> list[Array]:
        return [*before, *(item for part in parts for item in part)] if self._chunked else [*before, *parts]


class Concatenate:
    """Joins what a loop emitted along an axis that it has already."""

    def __init__(self, name: str, axis: int) -> None:
        self._name, self._axis = name, axis

    def __call__(self, parts: list[Array]) -> Array:
        try:
            return np.concatenate(parts, self._axis)
        except ValueError as error:
            raise KernelError(f"loop output {self._name!r} cannot be concatenated: {error}") from None
