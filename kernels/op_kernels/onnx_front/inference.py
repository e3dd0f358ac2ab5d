"""Gives every value a type that is sure to hold.

Only the inputs' declarations are believed, since callers are held to them. A loop's state gets the widest
shape that it takes in any iteration, so a false shape inside a body never reaches a back end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import onnx
from onnx import helper, numpy_helper, shape_inference

from op_kernels.backend import Backend
from op_kernels.identity import Array
from op_kernels.onnx_front.describe import describe, find_schema
from op_kernels.onnx_front.errors import ModelError
from op_kernels.onnx_front.tree import Branch, Emitted, Loop, Model, Node, Value, Visitor, makes, present, reads
from op_kernels.value_type import Type

SMALL = 64  # elements: constants up to this size may be shapes, axes or pads


def infer_types(model: Model, backends: Sequence[Backend]) -> None:
    inference = _Inference(model.opsets, backends)
    for value in model.inputs:
        value.type = inference.with_symbols(value.type)
    inference.block(model.steps)


def infer_node(
    node: Node, types: Mapping[Value, Type], data: Mapping[Value, Array], opsets: Mapping[str, int]
) -> list[Type]:
    """ONNX's inference for the outputs that are present. Raises if the node is invalid for any shapes."""
    schema, outputs = find_schema(node.op_type, node.domain, opsets.get(node.domain, 1)), makes(node)
    if schema is None or any(type.dtype is None for type in types.values()):
        return [Type()] * len(outputs)
    names: dict[Value | None, str] = {value: f"v{k}" for k, value in enumerate([*types, *outputs])} | {None: ""}
    names |= {value: alias for alias, value in node.aliases.items()}
    proto = helper.make_node(node.op_type, [names[v] for v in node.inputs], [names[v] for v in node.outputs])
    proto.domain = node.domain
    proto.attribute.extend(node.attributes)
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        given = {names[value]: type.to_proto() for value, type in types.items()}
        known = {names[value]: numpy_helper.from_array(array) for value, array in data.items()}
        found = shape_inference.infer_node_outputs(schema, proto, given, known, opset_imports=imports)
    except shape_inference.InferenceError:  # it may be in an arm that these shapes never take
        if not data and all(type.shape is None for type in types.values()):
            return [Type()] * len(outputs)
        return infer_node(node, {value: type.with_shape(None) for value, type in types.items()}, {}, opsets)
    return [Type.from_proto(found.get(names[value], onnx.TypeProto())) for value in outputs]


class _Inference(Visitor):
    def __init__(self, opsets: Mapping[str, int], backends: Sequence[Backend]) -> None:
        self._opsets, self._backends = opsets, backends
        self._symbols = count()

    def with_symbols(self, type: Type) -> Type:
        """Names the unknown dimensions, so that they can be traced to where they end up."""
        if type.shape is None or type.containers:
            return type
        return type.with_shape(tuple(f"?{next(self._symbols)}" if dim is None else dim for dim in type.shape))

    def node(self, node: Node) -> None:
        types = {value: value.type for value in reads(node)}
        data = {v: v.data for v in types if v.data is not None and v.is_constant and v.data.size <= SMALL}
        try:
            found: Sequence[Type] = infer_node(node, types, data, self._opsets)
        except onnx.checker.ValidationError as error:
            given = ", ".join(str(value.type.with_shape(None)) for value in present(node.inputs))
            raise ModelError(f"node {node.name!r}, {node.op_type}({given}), is invalid: {error}") from None
        if any(type.dtype is None for type in found):
            found = self._ask_backends(node) or found
        for value, type in zip(makes(node), found, strict=True):
            value.type = type if type.dtype else value.declared.with_shape(None)

    def _ask_backends(self, node: Node) -> Sequence[Type] | None:
        descriptor = describe([node], makes(node), self._opsets).descriptor
        return next(filter(None, (backend.infer(descriptor) for backend in self._backends)), None)

    def branch(self, branch: Branch) -> None:
        _require_dtype(branch, branch.condition, "bool")
        for arm in branch.arms:
            self.block(arm.steps)
        for output, one, other in zip(branch.outputs, branch.arms[0].results, branch.arms[1].results, strict=True):
            if None not in (one.type.dtype, other.type.dtype) and one.type.dtype != other.type.dtype:
                raise ModelError(f"If node {branch.name!r} is invalid: its arms give {one.type} and {other.type}")
            output.type = one.type.union(other.type)

    def loop(self, loop: Loop) -> None:
        _pass_tensors_whole(loop)
        _require_axes(loop)
        widest, before = [c.initial.type for c in loop.carried], None
        while widest != before:
            for carried, type in zip(loop.carried, widest, strict=True):
                carried.current.type = self.with_symbols(type)
            self.block(loop.steps)
            before, widest = widest, [type.union(c.next.type) for c, type in zip(loop.carried, widest, strict=True)]
        for carried, type in zip(loop.carried, widest, strict=True):
            if carried.next.type.dtype not in (None, type.dtype):
                fault = f"{carried.current.name!r} begins as {type.dtype} and becomes {carried.next.type.dtype}"
                raise ModelError(f"loop {loop.name!r} is invalid: {fault}")
            carried.final.type = replace(type, containers=carried.next.type.containers)
        for emitted in loop.emitted:
            emitted.whole.type = _whole_type(emitted)
        for value, dtype in ((loop.limit, "int64"), (loop.condition, "bool"), (loop.again, "bool")):
            _require_dtype(loop, value, dtype)


def _require_dtype(step: Branch | Loop, value: Value | None, dtype: str) -> None:
    if value is not None and value.type.dtype not in (None, dtype):
        raise ModelError(f"node {step.name!r} is invalid: {value.name!r} must be {dtype}, not {value.type.dtype}")


def _require_axes(loop: Loop) -> None:
    for extent in loop.extents:
        shape = extent.value.type.shape
        if shape is not None and extent.axis is not None and not -len(shape) <= extent.axis < len(shape):
            raise ModelError(f"node {loop.name!r} is invalid: {extent.value.name!r} has no axis {extent.axis}")


def _whole_type(emitted: Emitted) -> Type:
    item = emitted.item.type
    if emitted.concatenated:
        return item.rank_only()
    if emitted.listed:
        return item.with_shape(None).inside("sequence")
    if item.fixed_sizes is None:
        return item
    shape = list(item.fixed_sizes)  # a symbol may hold for one iteration only
    shape.insert(emitted.axis % (len(shape) + 1), None)
    return item.with_shape(tuple(shape))


def _pass_tensors_whole(loop: Loop) -> None:
    """SequenceMap gives its body an item of each sequence, but all of each tensor."""
    for extent in [e for e in loop.extents[1:] if e.axis is None and not e.value.type.containers]:
        loop.extents.remove(extent)
        for step in loop.steps:
            if isinstance(step, Node) and step.op_type == "SequenceAt" and step.inputs[0] is extent.value:
                step.op_type, step.inputs = "Identity", [extent.value]
