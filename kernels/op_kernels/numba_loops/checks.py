"""What the translator takes: the ops that it knows, used as their ONNX schemas say."""

from collections.abc import Sequence
from typing import Any

import onnx

from op_kernels.backend import Declined
from op_kernels.descriptor import NESTED_LOOP
from op_kernels.numba_loops.ops import OPS
from op_kernels.numba_loops.sequences import Items, Value
from op_kernels.numba_loops.tensors import DTYPES
from op_kernels.to_onnx import graphs_in
from op_kernels.value_type import Type

OLDEST_OPSET = 7  # the first with NumPy's broadcasting
NEWEST_DEFINITION = 28  # an op redefined after this opset may mean something else
MAX_NODES = 200

_DOMAINS = ("", "ai.onnx")
_ELEMENT_TYPES = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}


def check(body: onnx.ModelProto) -> str | None:
    """Why no dtypes and ranks would let this body be translated, or None if some might."""
    try:
        require_translatable(body)
    except Declined as reason:
        return str(reason)
    return None


def require_translatable(body: onnx.ModelProto) -> None:
    graphs, opset = list(graphs_in(body.graph)), opset_of(body)
    nodes = [node for graph in graphs for node in graph.node]
    if unknown := sorted({n.op_type for n in nodes if not _is_known(n)}):
        raise Declined(f"no translation for {', '.join(unknown)}")
    if sum(node.op_type not in ("Constant", "Identity") for node in nodes) > MAX_NODES:
        raise Declined(f"the body has more than {MAX_NODES} nodes")
    for node in nodes:
        schema_of(node, opset)
    for graph in graphs:
        _require_plain_tensors(graph)


def _is_known(node: onnx.NodeProto) -> bool:
    return node.op_type in OPS and node.domain in ((NESTED_LOOP[0],) if node.op_type == NESTED_LOOP[1] else _DOMAINS)


def opset_of(body: onnx.ModelProto) -> int:
    opset = max((entry.version for entry in body.opset_import if entry.domain in _DOMAINS), default=0)
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise Declined(f"opset {opset} is not supported")
    return int(opset)


def _require_plain_tensors(graph: onnx.GraphProto) -> None:
    if any(Type.from_proto(v.type).containers not in ((), ("sequence",)) for v in (*graph.input, *graph.output)):
        raise Declined("maps, optionals and nested sequences are not supported")
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute if a.HasField("t"))]
    if graph.sparse_initializer or any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise Declined("sparse and external constants are not supported")
    casts = [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    if not {*casts, *(tensor.data_type for tensor in tensors)} <= set(_ELEMENT_TYPES.values()):
        raise Declined("only booleans, integers, float32 and float64 are supported")


def schema_of(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    if (node.domain, node.op_type) == NESTED_LOOP:
        return None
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


def require_dtypes(schema: onnx.defs.OpSchema, inputs: Sequence[Value | None]) -> None:
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    bound: dict[str, str] = {}
    for position, tensor in enumerate(inputs):
        if tensor is not None:
            parameter = schema.inputs[min(position, len(schema.inputs) - 1)].type_str
            found = f"tensor({onnx.TensorProto.DataType.Name(_ELEMENT_TYPES[tensor.dtype]).lower()})"
            found = f"seq({found})" if isinstance(tensor, Items) else found
            if found not in allowed.get(parameter, [parameter]) or bound.setdefault(parameter, found) != found:
                raise Declined(f"input {position} cannot be {tensor.dtype}")


def attributes_of(node: onnx.NodeProto, schema: onnx.defs.OpSchema | None) -> dict[str, Any]:
    declared = schema.attributes.values() if schema else ()
    defaults = [attribute.default_value for attribute in declared if attribute.default_value.name]
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in (*defaults, *node.attribute)}
