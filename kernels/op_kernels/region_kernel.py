"""The op that runs a region of an ONNX model. It is constructed on its actor, with only its own weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from op_kernels.backend import Choice
from op_kernels.build import build
from op_kernels.descriptor import Descriptor
from op_kernels.identity import Array, cast
from op_kernels.signature import Signature
from op_kernels.value_type import dtype_name, numpy_dtype


class KernelError(RuntimeError):
    """An ONNX op failed on the values that it was given."""


@dataclass(frozen=True)
class Region:
    descriptor: Descriptor
    constants: tuple[Array, ...]
    defaults: Mapping[int, Array]  # by position, for the inputs that callers may leave out

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in (*self.constants, *self.defaults.values()))

    def complete(self, arguments: Sequence[Any], first: int = 0) -> Sequence[Any]:
        """Fills in the defaults. `arguments` are the inputs from `first` on."""
        if not self.defaults:
            return arguments
        return [self.defaults.get(k) if given is None else given for k, given in enumerate(arguments, first)]

    def failure(self, error: Exception) -> KernelError:
        """Equal kernels are shared, so a back end knows ops only by id. This puts the model's names back."""
        ops = {op.id: op for op in self.descriptor.all_ops()}
        named = [ops[id] for id in re.findall(r"Name:'(\w+)'", str(error)) if id in ops]
        cause = str(error).rpartition("Status Message: ")[2].strip()
        if not named and len(ops) > 1:
            return KernelError(f"ONNX region failed: {cause}")
        op = named[-1] if named else self.descriptor.ops[0]
        return KernelError(f"ONNX node {op.name!r} ({op.type}) failed: {cause}")


@dataclass(frozen=True)
class Unchecked:
    """The model's inputs that come to a kernel straight from the caller."""

    signature: Signature
    positions: Mapping[int, int]  # among the kernel's inputs, to among the model's

    def check(self, arguments: Sequence[Any]) -> list[Any]:
        values = self.signature.check(list(self.positions.values()), *(arguments[k] for k in self.positions))
        checked = dict(zip(self.positions, values, strict=True))
        return [checked.get(k, argument) for k, argument in enumerate(arguments)]


class RegionKernel:
    def __init__(self, region: Region, choice: Choice, unchecked: Unchecked | None) -> None:
        self._region, self._unchecked = region, unchecked
        self._inward = _converter(choice.casts, choice.layout)
        dtypes = [port.type.dtype or "" for port in region.descriptor.outputs]
        self._outward = [_converter({choice.casts.get(dtype, ""): dtype}, "C") for dtype in dtypes]
        self._converts = bool(choice.casts) or choice.layout != "C"
        constants = [self._inward(array) for array in region.constants] if self._converts else region.constants
        self._built = build(choice.backend, choice.adapt(region.descriptor), constants)

    def __call__(self, *inputs: Any) -> Any:
        arguments = self._region.complete(self._unchecked.check(inputs) if self._unchecked else inputs)
        try:
            results = self._built.run(*(map(self._inward, arguments) if self._converts else arguments))
            if not isinstance(results, list | tuple) or len(results) != len(self._outward):
                raise TypeError(f"its back end must return a list of {len(self._outward)} outputs")
        except Exception as error:
            raise self._region.failure(error) from error
        if self._converts:
            results = [convert(result) for convert, result in zip(self._outward, results, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)


def _converter(casts: Mapping[str, str], layout: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if not isinstance(value, np.ndarray | np.generic):
            return value
        wanted = casts.get(dtype_name(value.dtype))
        array = cast(np.asarray(value), numpy_dtype(wanted) if wanted else value.dtype)
        return array if layout == "C" else np.asarray(array, order="F")

    return convert
