"""Makes the descriptor of some steps, and gathers their constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count

import numpy as np
import onnx
from onnx import helper

from op_kernels.descriptor import NESTED_LOOP, Body, Descriptor, LoopForm, Op, Port
from op_kernels.onnx_front.tree import Branch, Emitted, Loop, Step, Value, captures, constant, free, makes
from op_kernels.region_kernel import Region


@cache
def find_schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def region_inputs(steps: Sequence[Step], outputs: Sequence[Value] = ()) -> list[Value]:
    return [value for value in free(steps, outputs) if not value.is_constant]


def loop_captures(loop: Loop) -> list[Value]:
    return [value for value in captures(loop) if not value.is_constant]


def describe(steps: Sequence[Step], outputs: Sequence[Value], opsets: Mapping[str, int]) -> Region:
    return _Describer(opsets).region(region_inputs(steps, outputs), steps, outputs, None)


def describe_loop(loop: Loop, opsets: Mapping[str, int]) -> Region:
    inputs, outputs = _body_ports(loop)
    form = LoopForm(len(loop.carried), tuple(e.listed for e in loop.emitted), may_stop=loop.again is not None)
    return _Describer(opsets).region([*inputs, *loop_captures(loop)], loop.steps, outputs, form)


def _body_ports(loop: Loop) -> tuple[list[Value], list[Value]]:
    inputs = [loop.iteration, *(c.current for c in loop.carried)]
    return inputs, loop.results if loop.again else [constant(np.True_), *loop.results]


def _join_name(emitted: Emitted) -> str:
    if emitted.listed:
        return "concatenate" if emitted.concatenated else "list"
    return "reverse" if emitted.reverse else "stack"


class _Describer:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._ids: dict[Value, str] = {}
        self._symbols: dict[str, str] = {}
        self._ops = count()

    def region(
        self, inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value], loop: LoopForm | None
    ) -> Region:
        body = self._body(inputs, steps, outputs)
        constants = {self._port(v): v.data for v in self._ids if v.data is not None and not v.is_input}
        domains = {"", *(op.domain for op in body.all_ops())}
        opsets = {domain: self._opsets.get(domain, 1) for domain in sorted(domains)}
        descriptor = Descriptor(body.inputs, body.ops, body.outputs, tuple(constants), opsets, loop)
        defaults = {index: value.data for index, value in enumerate(inputs) if value.data is not None}
        return Region(descriptor, tuple(constants.values()), defaults)

    def _body(self, inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value]) -> Body:
        return Body(tuple(map(self._port, inputs)), tuple(map(self._op, steps)), tuple(map(self._port, outputs)))

    def _op(self, step: Step) -> Op:
        id = f"n{next(self._ops)}"
        if isinstance(step, Branch):
            condition = self._all([step.condition])
            then, otherwise = (self._body([], arm.steps, arm.results) for arm in step.arms)
            bodies = {"then_branch": then, "else_branch": otherwise}
            return Op(id, "If", condition, self._all(step.outputs), bodies=bodies, name=step.name)
        if isinstance(step, Loop):
            return self._nested_loop(id, step)
        opset = self._opsets.get(step.domain, 1)
        schema = find_schema(step.op_type, step.domain, opset)
        version = schema.since_version if schema else opset
        aliases = dict(zip(step.aliases, self._all(step.aliases.values()), strict=True))
        inputs, outputs = self._all(step.inputs), self._all(step.outputs)
        return Op(id, step.op_type, inputs, outputs, step.domain, version, step.attributes, {}, aliases, step.name)

    def _nested_loop(self, id: str, loop: Loop) -> Op:
        header = [loop.limit, loop.condition, *(c.initial for c in loop.carried), *(e.before for e in loop.emitted)]
        inputs, (current, results) = self._all([*header, *(e.value for e in loop.extents)]), _body_ports(loop)
        attributes: dict[str, Sequence[int | str]] = {
            "extent_axes": [extent.axis or 0 for extent in loop.extents],
            "joins": [_join_name(emitted) for emitted in loop.emitted],
            "join_axes": [emitted.axis for emitted in loop.emitted],
        }
        protos = tuple(helper.make_attribute(key, values) for key, values in attributes.items() if values)
        bodies, (domain, type) = {"body": self._body(current, loop.steps, results)}, NESTED_LOOP
        return Op(id, type, inputs, self._all(makes(loop)), domain, 1, protos, bodies, name=loop.name)

    def _all(self, values: Iterable[Value | None]) -> tuple[str, ...]:
        return tuple("" if value is None else self._ids.setdefault(value, f"v{len(self._ids)}") for value in values)

    def _port(self, value: Value) -> Port:
        type = value.type
        if type.shape is not None:
            type = type.with_shape(tuple(self._symbol(dim) if isinstance(dim, str) else dim for dim in type.shape))
        return Port(self._all([value])[0], type, value.name, has_default=value.is_input and value.data is not None)

    def _symbol(self, name: str) -> str:
        return self._symbols.setdefault(name, f"d{len(self._symbols)}")
