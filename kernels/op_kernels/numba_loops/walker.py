"""Walks a graph's nodes in order, and writes the code of each as far out of its loops as its inputs allow."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from op_kernels.backend import Declined
from op_kernels.numba_loops.checks import attributes_of, require_dtypes, schema_of
from op_kernels.numba_loops.code import Code
from op_kernels.numba_loops.in_place import Overwrites, names_read
from op_kernels.numba_loops.node import Node
from op_kernels.numba_loops.ops import OPS
from op_kernels.numba_loops.sequences import Items, Value
from op_kernels.numba_loops.tensors import Tensor, constant, detached, evaluated, in_registers

# These may leave a branch that is never taken, because they cannot fail.
_ALWAYS_HOISTED = ("Constant", "Identity", "Transpose")


class Walker:
    """Walks graphs that see the values of one scope."""

    def __init__(self, code: Code, opset: int, outer: Mapping[str, Value]) -> None:
        self.code, self._opset, self._outer = code, opset, outer

    def walk(
        self, graph: onnx.GraphProto, inputs: Sequence[Value] = (), overwrites: Overwrites | None = None
    ) -> list[Value]:
        """`inputs` are the first of the graph's. The scope holds any others."""
        scope = {**self._outer, **{info.name: value for info, value in zip(graph.input, inputs, strict=False)}}
        scope |= {tensor.name: constant(self.code, onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        reads, overwrites = _count_reads(graph), overwrites or Overwrites()
        for proto in graph.node:
            try:
                scope.update(self._node(proto, scope, reads, overwrites))
            except Declined as reason:
                raise Declined(f"{proto.op_type}: {reason}") from None
        return [_lookup(scope, output.name) for output in graph.output]

    def _node(
        self, proto: onnx.NodeProto, scope: Mapping[str, Value], reads: Counter[str], overwrites: Overwrites
    ) -> dict[str, Value]:
        code, schema = self.code, schema_of(proto, self._opset)
        inputs = [_lookup(scope, name) if name else None for name in proto.input]
        if schema and proto.op_type != "Identity":  # the front end passes sequences through it in any opset
            require_dtypes(schema, inputs)
        version, attributes = schema.since_version if schema else 1, attributes_of(proto, schema)
        walk, in_place = Walker(code, self._opset, scope).walk, proto.output[0] in overwrites.writers
        node = Node(code, proto.op_type, version, inputs, attributes, len(proto.output), walk, in_place)
        level = self._level(proto, inputs)
        is_hoisted = level < code.depth
        with code.hoisted(level):
            results = OPS[node.op](node)
            results = [results] if isinstance(results, Tensor | Items) else results
            code.same(len(results), node.outputs)
            return {
                name: replace(
                    self._settle(result, is_hoisted or reads[name] > 1, name in overwrites.readers), level=level
                )
                for name, result in zip(proto.output, results, strict=True)
                if name
            }

    def _level(self, proto: onnx.NodeProto, inputs: Sequence[Value | None]) -> int:
        if any(attribute.HasField("g") for attribute in proto.attribute):
            return self.code.depth
        floor = 0 if proto.op_type in _ALWAYS_HOISTED else self.code.block.floor
        return max([floor, *(value.level for value in inputs if value)])

    def _settle(self, value: Value, is_reused: bool, outlives_its_source: bool) -> Value:
        if isinstance(value, Items):
            return value
        return (detached if outlives_its_source else evaluated if is_reused else in_registers)(self.code, value)


def _lookup(scope: Mapping[str, Value], name: str) -> Value:
    if name not in scope:
        raise Declined(f"{name!r} is not defined")
    return scope[name]


def _count_reads(graph: onnx.GraphProto) -> Counter[str]:
    """How often the elements of each value are read. A read by a loop counts as many."""
    reads = Counter(output.name for output in graph.output)
    for node in graph.node:
        reads.update(names_read(node) * (2 if any(a.name == "body" for a in node.attribute) else 1))
    return reads
