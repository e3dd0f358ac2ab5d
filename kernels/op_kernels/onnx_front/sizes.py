"""Estimates the bytes of every value, by following made-up input sizes through the model's shape arithmetic."""

from __future__ import annotations

import math

import numpy as np

from op_kernels.identity import Array
from op_kernels.onnx_front.folding import evaluate
from op_kernels.onnx_front.inference import SMALL, infer_node
from op_kernels.onnx_front.tree import Branch, Loop, Model, Node, Value, Visitor, makes, reads
from op_kernels.value_type import Type, numpy_dtype

_LENGTH = 64  # of a dynamic axis other than the first, which is taken for a batch of one
_GROWN = 256  # of an axis that grows from one iteration to the next
_ITEMS = 16  # in a sequence


def estimate_sizes(model: Model) -> dict[Value, int]:
    estimate = _Estimate(model)
    estimate.block(model.steps)
    return estimate.sizes


class _Estimate(Visitor):
    def __init__(self, model: Model) -> None:
        self.sizes: dict[Value, int] = {}
        self._opsets = model.opsets
        self._types: dict[Value, Type] = {}
        self._data: dict[Value, Array] = {}
        for value in model.inputs:
            self._set(value, value.type)

    def _type(self, value: Value) -> Type:
        return self._types.get(value, value.type)

    def _set(self, value: Value, type: Type, otherwise: int = _LENGTH) -> None:
        """`otherwise` is the size to assume if even the rank is unknown."""
        self._data.pop(value, None)
        if type.shape is None or type.dtype is None:
            self._types[value], self.sizes[value] = value.type.with_shape(None), otherwise
            return
        shape = tuple(dim if isinstance(dim, int) else _LENGTH if axis else 1 for axis, dim in enumerate(type.shape))
        self._types[value] = type.with_shape(shape)
        self.sizes[value] = abs(math.prod(shape)) * numpy_dtype(type.dtype).itemsize * _ITEMS ** len(type.containers)

    def node(self, node: Node) -> None:
        inputs = reads(node)
        data = {value: self._data[value] for value in inputs if value in self._data}
        data |= {v: v.data for v in inputs if v.data is not None and v.data.size <= SMALL}
        types = infer_node(node, {value: self._type(value) for value in inputs}, data, self._opsets)
        largest = max((self.sizes.get(value, 0) for value in inputs), default=0)
        for value, type in zip(makes(node), types, strict=True):
            self._set(value, type, largest)
        if node.op_type == "Shape" and (shape := self._type(inputs[0]).shape) is not None:
            data[inputs[0]] = np.broadcast_to(
                np.False_, [dim if isinstance(dim, int) and dim > 0 else 0 for dim in shape]
            )
        if len(data) == len(inputs) and all(self.sizes[value] <= 8 * SMALL for value in makes(node)):
            self._evaluate(node, data)

    def _evaluate(self, node: Node, data: dict[Value, Array]) -> None:
        if any(value.type.containers or self._type(value).shape is None for value in makes(node)):
            return
        for value, result in zip(makes(node), evaluate(node, data, self._opsets) or (), strict=False):
            self._set(value, Type.of(result))
            if result.size <= SMALL:
                self._data[value] = result

    def branch(self, branch: Branch) -> None:
        for arm in branch.arms:
            self.block(arm.steps)
        for output, *results in zip(branch.outputs, *(arm.results for arm in branch.arms), strict=True):
            self._copy(max(results, key=lambda value: self.sizes.get(value, 0)), output)

    def loop(self, loop: Loop) -> None:
        self._set(loop.iteration, loop.iteration.type)
        for carried in loop.carried:
            self._copy(carried.initial, carried.current)
        self.block(loop.steps)
        later = [_later(self._type(c.current), self._type(c.next)) for c in loop.carried]
        for carried, type in zip(loop.carried, later, strict=True):
            self._set(carried.current, type, self.sizes[carried.current])
        self.block(loop.steps)
        for carried in loop.carried:
            self._copy(carried.next, carried.final)
        for emitted in loop.emitted:
            self._set(emitted.whole, Type(), self.sizes.get(emitted.item, 0) * _LENGTH)

    def _copy(self, source: Value, target: Value) -> None:
        self._set(target, self._type(source), self.sizes.get(source, 0))


def _later(first: Type, second: Type) -> Type:
    """The state's type well into the loop, from its types in the first two iterations."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return first if second.shape is None else second
    pairs = [
        (a, b) for a, b in zip(first.shape, second.shape, strict=True) if isinstance(a, int) and isinstance(b, int)
    ]
    return second.with_shape(tuple(max(b, _GROWN) if b > a else b for a, b in pairs))
