"""Lowers If to a `Branch`, and Loop, Scan and SequenceMap to the one kind of `Loop`.

A scanned input becomes a Gather inside the body, so that it stays whole at the place that reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from op_kernels.onnx_front.errors import ModelError
from op_kernels.onnx_front.tree import Arm, Branch, Carried, Emitted, Extent, Loop, Step, Value, add_node, constant

if TYPE_CHECKING:
    from op_kernels.onnx_front.reader import Reader


@dataclass(frozen=True)
class Site:
    """A control-flow node that is being read."""

    node: ir.Node
    name: str
    inputs: list[Value | None]
    reader: Reader

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            raise ModelError(f"{self.node.op_type} node {self.name!r} is invalid: {fault}")

    def given(self, start: int = 0) -> list[Value]:
        self.require(None not in self.inputs[start:], "an input is left out")
        return [value for value in self.inputs[start:] if value is not None]

    def graph(self, key: str, inputs: int, outputs: int) -> ir.Graph:
        self.require(key in self.node.attributes, f"it has no {key}")
        graph = self.node.attributes[key].as_graph()
        self.require(len(graph.inputs) == inputs, f"its {key} has {len(graph.inputs)} inputs, not {inputs}")
        self.require(len(graph.outputs) == outputs, f"its {key} has {len(graph.outputs)} outputs, not {outputs}")
        return graph

    def numbers(self, key: str, count: int) -> Sequence[int]:
        found = self.node.attributes.get_ints(key) or [0] * count
        self.require(len(found) == count, f"{key} has {len(found)} entries, not {count}")
        return found

    def outputs(self) -> list[Value]:
        return [Value(output.name or "") for output in self.node.outputs]


def lower(site: Site, steps: list[Step]) -> list[Value]:
    return LOWERINGS[site.node.op_type](site, steps)


def _if(site: Site, steps: list[Step]) -> list[Value]:
    site.require(len(site.given()) == 1, "it needs one condition")
    outputs, arms = site.outputs(), (Arm([], []), Arm([], []))
    for arm, key in zip(arms, ("then_branch", "else_branch"), strict=True):
        arm.results = site.reader.read_graph(site.graph(key, 0, len(outputs)), [], arm.steps)
    steps.append(Branch(site.name, site.given()[0], arms, outputs))
    return outputs


def _loop(site: Site, steps: list[Step]) -> list[Value]:
    limit, condition = [*site.inputs, None, None][:2]
    initial, loop = site.given(2), Loop(site.name, limit=limit, condition=condition)
    site.require(len(initial) <= len(site.node.outputs), "it has fewer outputs than carried values")
    body = site.graph("body", 2 + len(initial), 1 + len(site.node.outputs))
    # As in onnxruntime, a body may take these two as vectors, and a false `again` always ends the loop.
    iteration, going = loop.iteration, constant(np.full((1,) * _declared_rank(body.inputs[1]), True))
    if _declared_rank(body.inputs[0]):
        iteration = add_node(loop.steps, "Reshape", iteration, constant(np.ones(1, np.int64)), name=site.name)
    current = _current(initial, body.inputs[2:], body.outputs[1:])
    again, *results = site.reader.read_graph(body, [iteration, going, *current], loop.steps)
    loop.again = None if _is_true(again) else again
    loop.condition = None if _is_true(condition) else condition
    steps.append(loop)
    return _close(loop, initial, current, results, site.outputs())


def _scan(site: Site, steps: list[Step]) -> list[Value]:
    if site.reader.opsets[""] < 9:
        return _batched_scan(site, steps)
    initial, scanned = _split_scan_inputs(site, site.given())
    loop = Loop(site.name)
    axes, backwards = site.numbers("scan_input_axes", len(scanned)), site.numbers("scan_input_directions", len(scanned))
    items = [_item(loop, *way) for way in zip(scanned, axes, backwards, strict=True)]
    outputs = _scan_body(site, loop, initial, items)
    axes, backwards = (site.numbers(f"scan_output_{key}", len(loop.emitted)) for key in ("axes", "directions"))
    for emitted, axis, reverse in zip(loop.emitted, axes, backwards, strict=True):
        emitted.axis, emitted.reverse = axis, bool(reverse)
    steps.append(loop)
    return outputs


def _batched_scan(site: Site, steps: list[Step]) -> list[Value]:
    """Opset 8: a loop over the batch, around a scan of each row up to that row's length."""
    batch, row = Loop(site.name), Loop(site.name)
    initial, scanned = _split_scan_inputs(site, [_item(batch, value) for value in site.given(1)])
    if site.inputs[0] is not None:
        row.limit = _item(batch, site.inputs[0])
    backwards = site.numbers("directions", len(scanned))
    items = [_item(row, value, 0, reverse) for value, reverse in zip(scanned, backwards, strict=True)]
    results = _scan_body(site, row, initial, items)
    for emitted in row.emitted:
        emitted.padded = row.extents[0]
    batch.steps.append(row)
    steps.append(batch)
    return _close(batch, [], [], results, site.outputs())


def _sequence_map(site: Site, steps: list[Step]) -> list[Value]:
    inputs, outputs, loop = site.given(), site.outputs(), Loop(site.name)
    site.require(inputs, "it has no inputs")
    # Types are not known yet. Inference removes the pick from any input that turns out to be a tensor.
    items = [add_node(loop.steps, "SequenceAt", value, loop.iteration, name=site.name) for value in inputs]
    loop.extents = [Extent(value) for value in inputs]
    results = site.reader.read_graph(site.graph("body", len(inputs), len(outputs)), items, loop.steps)
    loop.emitted = [Emitted(item, whole, listed=True) for item, whole in zip(results, outputs, strict=True)]
    steps.append(loop)
    return outputs


def _split_scan_inputs(site: Site, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
    scanned = site.node.attributes.get_int("num_scan_inputs") or 0
    site.require(0 < scanned <= len(inputs), f"num_scan_inputs is {scanned}, with {len(inputs)} inputs")
    site.require(len(inputs) - scanned <= len(site.node.outputs), "it has fewer outputs than carried values")
    return inputs[:-scanned], inputs[-scanned:]


def _scan_body(site: Site, loop: Loop, initial: list[Value], items: list[Value]) -> list[Value]:
    body = site.graph("body", len(initial) + len(items), len(site.node.outputs))
    current = _current(initial, body.inputs, body.outputs)
    results = site.reader.read_graph(body, [*current, *items], loop.steps)
    return _close(loop, initial, current, results, site.outputs())


def _item(loop: Loop, whole: Value, axis: int = 0, backwards: int = 0) -> Value:
    loop.extents.append(Extent(whole, axis))
    index = loop.iteration
    if backwards:
        last = constant(np.int64(-1))
        if loop.limit is not None:
            last = add_node(loop.steps, "Add", loop.limit, last, name=loop.name)
        index = add_node(loop.steps, "Sub", last, index, name=loop.name)
    return add_node(loop.steps, "Gather", whole, index, name=loop.name, axis=axis)


def _current(initial: list[Value], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> list[Value]:
    """State that the body only passes along is not carried: exporters thread weights through loops that way."""
    return [
        first if _through_identities(output) is input else Value(input.name or "")
        for first, input, output in zip(initial, inputs, outputs, strict=False)
    ]


def _close(
    loop: Loop, initial: list[Value], current: list[Value], results: list[Value], outputs: list[Value]
) -> list[Value]:
    for index, (first, inner) in enumerate(zip(initial, current, strict=True)):
        if inner is first:
            outputs[index] = first
        else:
            loop.carried.append(Carried(first, inner, results[index], outputs[index]))
    loop.emitted = [Emitted(item, whole) for item, whole in zip(results, outputs, strict=True)][len(initial) :]
    return outputs


def _through_identities(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value is not None else None
    if node is not None and (node.domain, node.op_type, len(node.inputs)) == ("", "Identity", 1):
        return _through_identities(node.inputs[0])
    return value


def _declared_rank(value: ir.Value) -> int:
    return int(value.shape is not None and value.shape.rank() == 1)


def _is_true(value: Value | None) -> bool:
    return value is not None and value.is_constant and bool(np.all(np.asarray(value.data)))


LOWERINGS: dict[str | None, Callable[[Site, list[Step]], list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
