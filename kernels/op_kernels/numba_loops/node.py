"""One ONNX node as an op's translator sees it, and the table of translators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from op_kernels.backend import Declined
from op_kernels.numba_loops.code import Code, Expr
from op_kernels.numba_loops.in_place import Overwrites
from op_kernels.numba_loops.sequences import Items, Value
from op_kernels.numba_loops.tensors import Tensor, as_int64, only_element

T = TypeVar("T")
Walk = Callable[[onnx.GraphProto, Sequence[Value], Overwrites | None], list[Value]]


@dataclass(frozen=True)
class Node:
    code: Code
    op: str
    version: int  # the opset in which the op's definition last changed
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]  # with the schema's defaults
    outputs: int
    walk: Walk  # writes the code of one of its graphs
    may_overwrite: bool  # its first input

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.value(position)
        if not isinstance(tensor, Tensor):
            raise Declined(f"input {position} is not a tensor")
        return tensor

    def sequence(self, position: int) -> Items:
        items = self.value(position)
        if not isinstance(items, Items):
            raise Declined(f"input {position} is not a sequence")
        return items

    def value(self, position: int) -> Value:
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is None:
            raise Declined(f"input {position} is missing")
        return value

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def optional(self, position: int) -> Tensor | None:
        return self[position] if position < len(self.inputs) and self.inputs[position] else None

    def integers(self, position: int, attribute: str) -> list[Expr] | None:
        """A list that is an input in newer opsets and an attribute in older ones."""
        tensor = self.optional(position)
        if tensor is None:
            return self.attributes.get(attribute)
        if tensor.rank != 1:
            raise Declined(f"`{attribute}` is not a vector")
        return as_int64(self.code, tensor).items()

    def constants(self, position: int, attribute: str) -> list[int] | None:
        values = self.integers(position, attribute)
        return None if values is None else [known(value, attribute) for value in values]

    def integer(self, position: int) -> Expr:
        return only_element(self.code, as_int64(self.code, self[position]))

    def axis(self, rank: int) -> int:
        return normalise_axes([self.attributes["axis"]], rank)[0]

    def choice(self, attribute: str, options: Mapping[bytes, T]) -> T:
        """Looks a string attribute up, so that the string itself never reaches the source."""
        value = self.attributes.get(attribute, b"none")
        if value not in options:
            raise Declined(f"{attribute}={value!r} is not supported")
        return options[value]


Translator = Callable[[Node], Value | Sequence[Value]]
OPS: dict[str, Translator] = {}


def translates(*ops: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        OPS.update(dict.fromkeys(ops, translator))
        return translator

    return register


def known(value: Expr, what: str) -> int:
    if not isinstance(value, int):
        raise Declined(f"`{what}` is not a constant")
    return value


def normalise_axes(axes: Sequence[int], rank: int) -> list[int]:
    if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise Declined(f"axes {list(axes)} do not fit rank {rank}")
    return [axis % rank for axis in axes]


def replaced(values: Sequence[Expr], axis: int, *new: Expr) -> tuple[Expr, ...]:
    return (*values[:axis], *new, *values[axis + 1 :])
