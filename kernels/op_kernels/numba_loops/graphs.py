"""Walks a body's nodes in order, checking each against its ONNX schema and writing its code."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from op_kernels.numba_loops.code import Block, Code, Expr
from op_kernels.numba_loops.node import Node
from op_kernels.numba_loops.ops import OPS
from op_kernels.numba_loops.tensors import (
    DTYPES,
    Tensor,
    address_of,
    constant,
    evaluated,
    fits_in_registers,
    in_registers,
    listed,
    only_element,
    stored,
)
from op_kernels.numba_loops.translation import Declined, Status
from op_kernels.to_onnx import graphs_in

OLDEST_OPSET = 7  # the first with NumPy's broadcasting
NEWEST_DEFINITION = 28  # an op redefined after this opset may mean something else
MAX_NODES = 200

_DOMAINS = ("", "ai.onnx")
_ELEMENT_TYPES = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
# These may leave a branch that is never taken, because they cannot fail.
_ALWAYS_HOISTED = ("Constant", "Identity", "Transpose")

Scope = Mapping[str, Tensor]


def check(body: onnx.ModelProto) -> str | None:
    """Why no dtypes and ranks would let this body be translated, or None if some might."""
    try:
        require_translatable(body)
    except Declined as declined:
        return declined.reason
    return None


def require_translatable(body: onnx.ModelProto) -> None:
    graphs, opset = list(graphs_in(body.graph)), _opset(body)
    nodes = [node for graph in graphs for node in graph.node]
    if unknown := sorted({n.op_type for n in nodes if n.domain not in _DOMAINS or n.op_type not in {*OPS, "If"}}):
        raise Declined(f"no translation for {', '.join(unknown)}")
    if sum(node.op_type not in ("Constant", "Identity") for node in nodes) > MAX_NODES:
        raise Declined(f"the body has more than {MAX_NODES} nodes")
    for node in nodes:
        _schema(node, opset)
    for graph in graphs:
        _require_plain_tensors(graph)


def _opset(body: onnx.ModelProto) -> int:
    opset = max((entry.version for entry in body.opset_import if entry.domain in _DOMAINS), default=0)
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise Declined(f"opset {opset} is not supported")
    return int(opset)


def _require_plain_tensors(graph: onnx.GraphProto) -> None:
    if any(value.type.WhichOneof("value") not in (None, "tensor_type") for value in (*graph.input, *graph.output)):
        raise Declined("sequences, maps and optionals are not supported")
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute if a.HasField("t"))]
    if graph.sparse_initializer or any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise Declined("sparse and external constants are not supported")
    casts = [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    if not {*casts, *(tensor.data_type for tensor in tensors)} <= set(_ELEMENT_TYPES.values()):
        raise Declined("only booleans, integers, float32 and float64 are supported")


def _schema(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema:
    if not onnx.defs.has(node.op_type, opset):
        raise Declined(f"{node.op_type} is not in opset {opset}")
    schema = onnx.defs.get_schema(node.op_type, opset)
    given = {attribute.name: attribute.type for attribute in node.attribute}
    declared: dict[str, Any] = schema.attributes
    allowed = {name: int(attribute.type) for name, attribute in declared.items()}
    if schema.since_version > NEWEST_DEFINITION:
        raise Declined(f"{node.op_type} as defined in opset {schema.since_version} is not supported")
    if not (
        schema.min_input <= len(node.input) <= schema.max_input
        and schema.min_output <= len(node.output) <= schema.max_output
        and given.items() <= allowed.items()
        and all(name in given for name, attribute in declared.items() if attribute.required)
    ):
        raise Declined(f"a {node.op_type} node does not follow its schema")
    return schema


def _require_dtypes(schema: onnx.defs.OpSchema, inputs: Sequence[Tensor | None]) -> None:
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    bound: dict[str, str] = {}
    for position, tensor in enumerate(inputs):
        if tensor is not None:
            parameter = schema.inputs[min(position, len(schema.inputs) - 1)].type_str
            found = f"tensor({onnx.TensorProto.DataType.Name(_ELEMENT_TYPES[tensor.dtype]).lower()})"
            if found not in allowed.get(parameter, [parameter]) or bound.setdefault(parameter, found) != found:
                raise Declined(f"input {position} cannot be {tensor.dtype}")


def _attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> dict[str, Any]:
    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in (*defaults, *node.attribute)}


def _lookup(scope: Scope, name: str) -> Tensor:
    if name not in scope:
        raise Declined(f"{name!r} is not defined")
    return scope[name]


class Walker:
    def __init__(self, code: Code, body: onnx.ModelProto) -> None:
        self._code, self._opset = code, _opset(body)
        self._reads: Counter[str] = Counter()
        for graph in graphs_in(body.graph):
            self._reads.update(name for n in graph.node if n.op_type not in ("Shape", "Size") for name in n.input)
            self._reads.update(output.name for output in graph.output)

    def walk(self, graph: onnx.GraphProto, outer: Scope, *, in_branch: bool = False) -> list[Tensor]:
        values = {tensor.name: constant(self._code, onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        values.update({value.name: _lookup(outer, value.name) for value in graph.input})
        scope = ChainMap(values, dict(outer))
        for node in graph.node:
            try:
                values.update(self._node(node, scope, in_branch))
            except Declined as declined:
                raise Declined(f"{node.op_type}: {declined.reason}") from None
        return [_lookup(scope, output.name) for output in graph.output]

    def _node(self, proto: onnx.NodeProto, scope: Scope, in_branch: bool) -> dict[str, Tensor]:
        schema, inputs = _schema(proto, self._opset), [_lookup(scope, name) if name else None for name in proto.input]
        _require_dtypes(schema, inputs)
        node = Node(
            self._code, proto.op_type, schema.since_version, inputs, _attributes(proto, schema), len(proto.output)
        )
        movable = node.op in _ALWAYS_HOISTED or not (in_branch or node.op == "If")
        invariant = movable and all(tensor.invariant for tensor in inputs if tensor)
        with self._code.hoisted(invariant):
            results = self._branch(node, scope) if node.op == "If" else OPS[node.op](node)
            results = [results] if isinstance(results, Tensor) else results
            self._code.same(len(results), node.outputs)
            return {
                name: self._settle(name, result, invariant) for name, result in zip(proto.output, results, strict=True)
            }

    def _settle(self, name: str, tensor: Tensor, invariant: bool) -> Tensor:
        reused = invariant or self._reads[name] > 1
        return replace((evaluated if reused else in_registers)(self._code, tensor), invariant=invariant)

    def _branch(self, node: Node, scope: Scope) -> list[Tensor]:
        code = self._code
        condition = only_element(code, node[0])
        blocks, arms = (Block(code.block.top), Block(code.block.top)), []
        for block, attribute in zip(blocks, ("then_branch", "else_branch"), strict=True):
            with code.inside(block):
                arms.append(self.walk(node.attributes[attribute], scope, in_branch=True))
        code.same(len(arms[0]), len(arms[1]))
        if any(first.rank != second.rank for first, second in zip(*arms, strict=True)):
            # This is how torch exports `squeeze`, and the axis nearly always has length 1.
            code.require(str(condition), Status.SHAPE)
            code.block.lines.extend(blocks[0].lines)
            code.block.top = blocks[0].top
            return arms[0]
        results = [_merge(code, blocks, pair) for pair in zip(*arms, strict=True)]
        code.block.top = _join(code, blocks, [block.top for block in blocks])
        code.attach(f"if {condition}:", blocks[0])
        code.attach("else:", blocks[1])
        return results


def _merge(code: Code, blocks: Sequence[Block], pair: Sequence[Tensor]) -> Tensor:
    """One tensor that stands for whichever of the arms' results was made."""
    first, second = pair
    if first.dtype != second.dtype:
        raise Declined("the branches give different dtypes")
    as_items = first.dims == second.dims and fits_in_registers(first.dtype, first.dims)
    parts: list[Sequence[Expr]] = []
    for block, tensor in zip(blocks, pair, strict=True):
        with code.inside(block):
            parts.append(tensor.items() if as_items else (address_of(code, tensor), *tensor.dims))
    joined = [_join(code, blocks, values) for values in zip(*parts, strict=True)]
    return (
        listed(code, first.dtype, first.dims, joined) if as_items else stored(code, first.dtype, joined[1:], joined[0])
    )


def _join(code: Code, blocks: Sequence[Block], values: Sequence[Expr]) -> Expr:
    if values[0] == values[1]:
        return values[0]
    name = code.name()
    for block, value in zip(blocks, values, strict=True):
        block.lines.append(f"{name} = {value}")
    return name
