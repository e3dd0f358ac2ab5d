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
            tensor = value if type(value) is np.ndarray and value.dtype == self.dtype else self._convert(value)
            # onnxruntime does not hold the items of a sequence to a shape either, and exporters rely on that.
            return tensor if self.type.containers else self._check_shape(tensor)
        if containers[0] == "optional":
            return self.accept(value, containers[1:])
        if not isinstance(value, list | tuple if containers[0] == "sequence" else dict):
            raise TypeError(f"input {self.name!r} must be a {self.type}, not {type(value).__name__}")
        return value if isinstance(value, dict) else [self.accept(item, containers[1:]) for item in value]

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
    model: str
    inputs: tuple[Input, ...]

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each input. None stands for a default or an empty optional."""
        if kwargs or len(args) != len(self.inputs):
            args = self._arrange(args, kwargs)
        return [
            input.accept(value, input.type.containers) if value is not None else self._absent(input, args)
            for input, value in zip(self.inputs, args, strict=True)
        ]

    def _arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = [input.name for input in self.inputs]
        if len(args) > len(names):
            raise self._error(f"was given {len(args)} inputs")
        for name in kwargs:
            if name not in names:
                raise self._error(f"has no input {name!r}")
            if name in names[: len(args)]:
                raise self._error(f"was given input {name!r} twice")
        return [*args, *(kwargs.get(name) for name in names[len(args) :])]

    def _absent(self, input: Input, args: Sequence[Any]) -> Any:
        if input.required:
            missing = [i.name for i, value in zip(self.inputs, args, strict=True) if value is None and i.required]
            raise self._error(f"is missing input {' and '.join(map(repr, missing))}")

    def _error(self, fault: str) -> TypeError:
        shown = [input for input in self.inputs if input.required or len(self.inputs) <= 16]
        takes = ", ".join(f"{input.name}: {input.type}" for input in shown) or "nothing"
        return TypeError(f"model {self.model!r} {fault}. It takes {takes}.")
