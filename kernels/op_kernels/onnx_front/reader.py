"""Reads onnx-ir's graph into steps: functions are inlined, constants become data, and Identity disappears."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from op_kernels.identity import Array
from op_kernels.onnx_front import control
from op_kernels.onnx_front.errors import ModelError
from op_kernels.onnx_front.files import Opened, invalid
from op_kernels.onnx_front.tree import Model, Node, Step, Value, constant
from op_kernels.value_type import Type

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}
_DEFAULTS_FROM_IR_VERSION = 4  # before it, every initializer had to be listed as an input


def read(opened: Opened) -> Model:
    try:
        return _read(opened)
    except (TypeError, RuntimeError, AssertionError, UnicodeError) as error:  # onnx-ir's, on a malformed part
        raise invalid(opened.path or opened.name, error) from error


def _read(opened: Opened) -> Model:
    model, graph = opened.model, opened.model.graph
    for top in (graph, *(function.graph for function in model.functions.values())):
        _resolve_outputs(top, {})
    _inline_functions(model)
    reader = Reader(opened)
    inputs = {value: reader.input(value) for value in graph.inputs}
    steps: list[Step] = []
    outputs = reader.read_graph(graph, list(inputs.values()), steps)
    by_position = sorted((value for value in inputs.values() if value.is_input), key=lambda v: v.data is not None)
    return Model(opened.name, by_position, steps, outputs, [v.name or "" for v in graph.outputs], reader.opsets)


class Reader:
    def __init__(self, opened: Opened) -> None:
        self.opsets = {"": 1} | {_domain(str(name)): version for name, version in opened.model.opset_imports.items()}
        self._opened = opened
        self._values: dict[ir.Value, Value] = {}
        self._aliases = count()

    def input(self, value: ir.Value) -> Value:
        name = value.name or ""
        data = None if value.const_value is None else self._array(value.const_value)
        if data is not None and self._opened.model.ir_version < _DEFAULTS_FROM_IR_VERSION:
            return constant(data, name)
        type = self._opened.input_types[name]
        if data is not None:
            type = type.union(Type.of(data))
        if type.dtype is None:
            raise ModelError(f"input {name!r} has no type, or one that is not supported")
        return Value(name, type, data=data, is_input=True)

    def read_graph(self, graph: ir.Graph, inputs: Sequence[Value], steps: list[Step]) -> list[Value]:
        """Adds the graph's steps, and returns its results."""
        self._values.update(zip(graph.inputs, inputs, strict=True))
        for node in self._in_order(graph):
            results = self._read_node(node, steps)
            for output, result in zip(node.outputs, results, strict=True):
                if result is not None:
                    self._values[output] = result
                    if result.declared.dtype is None:
                        result.declared = declared_type(output)
        return [self.value(output) for output in graph.outputs]

    def value(self, value: ir.Value) -> Value:
        if value not in self._values:
            if value.const_value is None:
                raise ModelError(f"nothing produces the value {value.name!r}")
            self._values[value] = constant(self._array(value.const_value), value.name or "")
        return self._values[value]

    def _array(self, tensor: ir.TensorProtocol) -> Array:
        array = self._opened.array(tensor).view()
        array.setflags(write=False)
        return array

    def _in_order(self, graph: ir.Graph) -> ir.Graph:
        if graph is self._opened.model.graph and not _is_sorted(graph):
            try:
                graph.sort()
            except ValueError:
                raise ModelError("the graph has a cycle") from None
        return graph

    def _read_node(self, node: ir.Node, steps: list[Step]) -> Sequence[Value | None]:
        inputs = [None if value is None else self.value(value) for value in node.inputs]
        name = node.name or (node.outputs[0].name if node.outputs else "") or node.op_type
        if not all(isinstance(text, str) for text in (node.op_type, node.domain, *node.attributes)):
            raise ModelError(f"node {name!r} is damaged: a name in it is not text")
        standard = node.op_type if not _domain(node.domain) else None
        if standard in control.LOWERINGS:
            return control.lower(control.Site(node, name, inputs, self), steps)
        if standard == "Identity" and len(inputs) == len(node.outputs) == 1:
            return inputs
        if standard == "Constant" and len(node.attributes) == len(node.outputs) == 1:
            return [constant(self._literal(*node.attributes.values()), node.outputs[0].name or "")]
        outputs = [Value(output.name) if output.name else None for output in node.outputs]
        aliases = self._alias_captures(node)
        attributes = tuple(map(self._attribute, node.attributes.values()))
        steps.append(Node(node.op_type, inputs, outputs, attributes, _domain(node.domain), name, aliases))
        return outputs

    def _literal(self, attribute: ir.Attr) -> Array:
        if attribute.type == ir.AttributeType.TENSOR:
            return self._array(attribute.as_tensor())
        dtype = _LITERALS.get(attribute.name.removeprefix("value_").removesuffix("s"))
        if dtype is None:
            raise ModelError(f"a Constant has the unknown attribute {attribute.name!r}")
        return np.array(attribute.value, dtype)

    def _attribute(self, attribute: ir.Attr) -> onnx.AttributeProto:
        if attribute.type == ir.AttributeType.TENSOR:  # its data may be external
            return onnx.helper.make_attribute(attribute.name, onnx.numpy_helper.from_array(self._literal(attribute)))
        return ir.serde.serialize_attribute(attribute)

    def _alias_captures(self, node: ir.Node) -> dict[str, Value]:
        """Graphs of other ops stay as they are, and read outer values by names that are unique in the model."""
        graphs = list(_subgraphs(node))
        inner = {graph for top in graphs for graph in (top, *top.subgraphs())}
        used = [value for graph in graphs for child in graph.all_nodes() for value in child.inputs if value]
        aliases = {}
        for value in dict.fromkeys(value for value in used if value.graph not in inner):
            captured = self.value(value)
            value.name = f"outer:{next(self._aliases)}"
            aliases[value.name] = captured
        return aliases


def declared_type(value: ir.Value) -> Type:
    return Type() if value.type is None else Type.from_proto(ir.serde.serialize_value(value, name="value").type)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (attribute.as_graph() for attribute in node.attributes.values() if isinstance(attribute.value, ir.Graph))


def _is_sorted(graph: ir.Graph) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in graph.all_nodes():
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        seen.add(node)
    return True


def _resolve_outputs(graph: ir.Graph, outer: dict[str | None, ir.Value]) -> None:
    """onnx-ir leaves a subgraph's output dangling if it names a value of an outer graph."""
    own = [*graph.inputs, *graph.initializers.values(), *(output for node in graph for output in node.outputs)]
    scope = outer | {value.name: value for value in own}
    for index, output in enumerate(graph.outputs):
        if scope.get(output.name, output) is not output:
            copy = ir.node("Identity", [scope[output.name]])
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]
    for node in graph:
        for subgraph in _subgraphs(node):
            _resolve_outputs(subgraph, scope)


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():  # ONNX lets versions differ only where the ops that are used do not
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error.__cause__ or error}") from None
