"""Settles at load what exporters leave to run time: arithmetic on constant shapes, and sequences used as tuples.

onnxruntime does the first within a region. Doing it here lets the result cross regions and reach numba.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from op_kernels.backend import Target
from op_kernels.backends.reference import Reference
from op_kernels.identity import Array
from op_kernels.onnx_front.describe import describe, region_inputs
from op_kernels.onnx_front.inference import SMALL, infer_node
from op_kernels.onnx_front.tree import Model, Node, Step, Value, blocks, constant, makes, nodes, reads
from op_kernels.value_type import Type

# On integers, every back end agrees about these.
_EXACT = frozenset(
    {"Add", "Sub", "Mul", "Equal", "Where", "Cast", "Concat", "Gather", "Slice", "Shape"}
    | {"Reshape", "Squeeze", "Unsqueeze", "Expand", "ConstantOfShape"}
)
_SPLIT_TAKES_SIZES_FROM_OPSET = 13


def evaluate(node: Node, data: Mapping[Value, Array], opsets: Mapping[str, int]) -> Sequence[Array] | None:
    """The node's outputs, or None if it fails. `data` holds those of its inputs that are not constants."""
    region = describe([node], makes(node), opsets)
    try:
        run = Reference().build(region.descriptor, region.constants, Target())
        return run(*(data[value] for value in region_inputs([node])))
    except Exception:  # if the node ever runs, the error comes then
        return None


def fold_constants(model: Model) -> None:
    """Makes constants of the outputs. Pruning then drops the nodes."""
    for node in nodes(model.steps):
        if not node.domain and node.op_type in _EXACT and _is_small_and_constant(node, model.opsets):
            for value, array in zip(makes(node), evaluate(node, {}, model.opsets) or (), strict=False):
                value.data, value.type = constant(array).data, Type.of(array)


def _is_small_and_constant(node: Node, opsets: Mapping[str, int]) -> bool:
    data = {v: v.data for v in reads(node) if v.data is not None and v.is_constant and _is_small_integer(v.type)}
    try:
        return len(data) == len(reads(node)) and all(
            map(_is_small_integer, infer_node(node, {value: value.type for value in data}, data, opsets))
        )
    except onnx.checker.ValidationError:  # inference reports it
        return False


def _is_small_integer(type: Type) -> bool:
    return type.dtype in ("bool", "int32", "int64") and type.most_elements <= SMALL


def unpack_splits(steps: list[Step], opset: int) -> bool:
    """A constant pick from a SplitToSequence, as `chunk` and `split` export, becomes an output of a Split."""
    changed = False
    for step in list(steps):
        changed |= sum(unpack_splits(block.steps, opset) for block in blocks(step)) > 0
        if isinstance(step, Node) and step.is_a("SplitToSequence"):
            changed |= opset >= _SPLIT_TAKES_SIZES_FROM_OPSET and _unpack(step, steps)
    return changed


def _unpack(node: Node, steps: list[Step]) -> bool:
    axis = tuple(attribute for attribute in node.attributes if attribute.name == "axis")
    sizes = _sizes(node, axis[0].i if axis else 0)
    match sizes and sizes.type.shape:
        case (int(count),) if 0 < count <= SMALL:
            parts = [Value(node.name) for _ in range(count)]
        case _:
            return False
    picks = {other: k for other in nodes(steps) if (k := _pick(other, node)) is not None and -count <= k < count}
    steps.insert(steps.index(node), Node("Split", [node.inputs[0], sizes], list(parts), axis, name=node.name))
    for pick, position in picks.items():
        pick.op_type, pick.inputs = "Identity", [parts[position]]
    return True


def _sizes(node: Node, axis: int) -> Value | None:
    whole, split = [*node.inputs, None][:2]
    if whole is None or split is None or split.type.dtype != "int64":
        return None
    if split.type.shape != ():
        return split
    shape, size = whole.type.shape or (), _integer(split) or 0
    length = shape[axis] if -len(shape) <= axis < len(shape) else None
    if not isinstance(length, int) or not 0 < length <= size * SMALL:
        return None
    return constant(np.diff([*range(0, length, size), length]).astype(np.int64))


def _pick(node: Node, split: Node) -> int | None:
    is_pick = node.is_a("SequenceAt") and node.inputs[0] is split.outputs[0]
    return _integer(node.inputs[1]) if is_pick else None


def _integer(value: Value | None) -> int | None:
    if value is None or value.data is None or value.is_input or value.data.size != 1:
        return None
    return int(value.data.item())
