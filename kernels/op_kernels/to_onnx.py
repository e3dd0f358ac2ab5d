"""Writes a descriptor as an ONNX model, for the back ends that take one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import onnx
from onnx import helper, numpy_helper

from op_kernels.descriptor import Body, Descriptor, Op, Port
from op_kernels.identity import Array
from op_kernels.value_type import Type, onnx_dtype

_FIRST_IR_VERSION = 4  # from here on, initializers need not be inputs


def to_onnx(
    descriptor: Descriptor, constants: Sequence[Array] | None = None, external: frozenset[str] = frozenset()
) -> onnx.ModelProto:
    """Without `constants`, they are further inputs. Those whose ids are in `external` are declared but left out."""
    graph = _graph(descriptor, count())
    if constants is None:
        graph.input.extend(map(_declare, descriptor.constants))
    else:
        for port, array in zip(descriptor.constants, constants, strict=True):
            graph.initializer.append(_stub(port) if port.id in external else numpy_helper.from_array(array, port.id))
    opsets = [helper.make_opsetid(domain, version) for domain, version in descriptor.opsets.items()]
    ir_version = max(_FIRST_IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def retyped(descriptor: Descriptor, change: Callable[[Type], Type]) -> Descriptor:
    def ports(old: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(replace(port, type=change(port.type)) for port in old)

    inputs, outputs, constants = ports(descriptor.inputs), ports(descriptor.outputs), ports(descriptor.constants)
    return replace(descriptor, inputs=inputs, outputs=outputs, constants=constants)


def _graph(body: Body, serial: Iterator[int]) -> onnx.GraphProto:
    nodes = [node for op in body.ops for node in _nodes(op, serial)]
    unclaimed = {output for op in body.ops for output in op.outputs}
    outputs = []
    for port in body.outputs:
        name = port.id
        if name not in unclaimed:  # an input, an outer value or a repeat: every output needs a node of its own
            name = f"copy{next(serial)}"
            nodes.append(helper.make_node("Identity", [port.id], [name]))
        unclaimed.discard(name)
        outputs.append(helper.make_value_info(name, port.type.with_shape(None).to_proto()))
    return helper.make_graph(nodes, f"graph{next(serial)}", [_declare(port) for port in body.inputs], outputs)


def _nodes(op: Op, serial: Iterator[int]) -> Iterator[onnx.NodeProto]:
    for alias, value in op.aliases.items():
        yield helper.make_node("Identity", [value], [alias])
    node = helper.make_node(op.type, op.inputs, op.outputs, op.id, domain=op.domain)
    node.attribute.extend(op.protos)
    node.attribute.extend(helper.make_attribute(key, _graph(body, serial)) for key, body in op.bodies.items())
    yield node


def _declare(port: Port) -> onnx.ValueInfoProto:
    return helper.make_value_info(port.id, port.type.to_proto())


def _stub(port: Port) -> onnx.TensorProto:
    assert port.type.dtype is not None and port.type.shape is not None
    return onnx.TensorProto(
        name=port.id,
        data_type=onnx_dtype(port.type.dtype),
        dims=[dim for dim in port.type.shape if isinstance(dim, int)],
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value="in-memory")],
    )


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and every body nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)
