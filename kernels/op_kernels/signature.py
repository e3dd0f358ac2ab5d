"""Matches a call's arguments to a model's inputs, and holds each to its declared type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from op_kernels.identity import Array, cast
from op_kernels.value_type import Type, dtype_name, numpy_dtype

_LITERAL_KINDS = {"b": "b", "i": "biu", "u": "biu", "O": "U", "c": "biufc"}  # what Python values fit each kind of dtype


@dataclass(frozen=True)
class Input:
    name: str
    type: Type
    has_default: bool = False

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.type.dtype or "")

    @cached_property
    def _fixed(self) -> list[tuple[int, int]]:
        return [(axis, dim) for axis, dim in enumerate(self.type.shape or ()) if isinstance(dim, int)]

    @property
    def required(self) -> bool:
        return not self.has_default and self.type.containers[:1] != ("optional",)

    def accept(self, value: Any, containers: tuple[str, ...]) -> Any:
        if not containers:
            tensor = self._tensor(value)
            # onnxruntime does not hold the items of a sequence to a shape either, and exporters rely on that.
            return tensor if self.type.containers else self._check_shape(tensor)
        if containers[0] == "optional":
            return self.accept(value, containers[1:])
        if not isinstance(value, list | tuple if containers[0] == "sequence" else dict):
            raise TypeError(f"input {self.name!r} must be a {self.type}, not {type(value).__name__}")
        if isinstance(value, dict):
            return value
        return [self.accept(item, containers[1:]) for item in value] if containers[1:] else [*map(self._tensor, value)]

    def _tensor(self, value: Any) -> Array:
        return value if type(value) is np.ndarray and value.dtype == self.dtype else self._convert(value)

    def _convert(self, value: Any) -> Array:
        """Python's numbers and lists have no dtype, so they take the input's. Arrays are never cast silently."""
        try:
            array = np.asarray(value)
            if not isinstance(value, int | float | complex | str | list | tuple) or isinstance(value, np.generic):
                fits = dtype_name(array.dtype) == self.type.dtype
            else:
                fits = not array.size or array.dtype.kind in _LITERAL_KINDS.get(self.dtype.kind, "biuf")
            if fits:
                return cast(array.astype(str) if array.dtype.kind == "S" else value, self.dtype)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"input {self.name!r} is not a {self.type.dtype} tensor: {error}") from None
        found = dtype_name(array.dtype) if array.dtype.kind != "O" else type(value).__name__
        raise TypeError(f"input {self.name!r} must be {self.type.dtype}, not {found}. Convert it with astype().")

    def _check_shape(self, tensor: Array) -> Array:
        wanted, shape = self.type.shape, tensor.shape
        if wanted is not None and len(shape) != len(wanted):
            raise ValueError(f"input {self.name!r} must have rank {len(wanted)}, {self.type}, but has shape {shape}")
        for axis, dim in self._fixed:
            if shape[axis] != dim:
                raise ValueError(f"input {self.name!r} must be {self.type}, but has shape {shape}: see axis {axis}")
        return tensor


@dataclass(frozen=True)
class Signature:
    """None stands for an input that was left out: a default, an empty optional, or a mistake."""

    model: str
    inputs: tuple[Input, ...]

    def arrange(self, given: Sequence[Any], extra: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Puts the named arguments among those `given` by position."""
        if extra:
            raise self._error(f"was given {len(given) + len(extra)} inputs")
        values = list(given)
        for name, value in named.items():
            position = self._positions.get(name)
            if position is None:
                raise self._error(f"has no input {name!r}")
            if values[position] is not None:
                raise self._error(f"was given input {name!r} twice")
            values[position] = value
        return values

    def check(self, positions: Sequence[int], *values: Any) -> list[Any]:
        """The values of the inputs at `positions`, as kernels need them."""
        checked = []
        for position, value in zip(positions, values, strict=True):
            input = self.inputs[position]
            if value is None and input.required:
                raise self._error(f"is missing input {input.name!r}")
            checked.append(None if value is None else input.accept(value, input.type.containers))
        return checked

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {input.name: position for position, input in enumerate(self.inputs)}

    def _error(self, fault: str) -> TypeError:
        shown = [input for input in self.inputs if input.required or len(self.inputs) <= 16]
        takes = ", ".join(f"{input.name}: {input.type}" for input in shown) or "nothing"
        return TypeError(f"model {self.model!r} {fault}. It takes {takes}.")
