"""Runs a bounded number of a loop's iterations in one call of onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from op_kernels.backend import Built
from op_kernels.descriptor import Body, Descriptor, LoopForm, Op, Port
from op_kernels.value_type import Type, onnx_dtype

_INDEX, _FLAG, _ANY_FLAG = Type("int64", ()), Type("bool", ()), Type("bool")


def chunk_descriptor(step: Descriptor, form: LoopForm) -> Descriptor:
    """(start, count, *carried, *captured) to (*carried, *lists, *progress, *stacks).

    Progress is the last iteration and its `again`, and is left out of a loop that cannot stop early.
    """
    carried, captured = step.inputs[1 : 1 + form.carried], step.inputs[1 + form.carried :]
    initial = [Port(f"initial_{port.id}", port.type) for port in carried]
    body, items = _body(step, form), _emitted(step, form, listed=True)
    ops = [_op("Constant", [], "true", value=numpy_helper.from_array(np.array(True)))]
    for k, item in enumerate(items):
        ops.append(_op("SequenceEmpty", [], f"empty{k}", dtype=onnx_dtype(item.type.dtype or "float32")))
    state = [*(port.id for port in initial), *(op.id for op in ops[1:]), *(["start", "true"] * form.may_stop)]
    results = tuple(Port(f"result{k}", port.type) for k, port in enumerate(body.outputs[1:]))
    ops.append(Op("loop", "Loop", ("count", "true", *state), tuple(port.id for port in results), bodies={"body": body}))
    inputs = (Port("start", _INDEX), Port("count", _INDEX), *initial, *captured)
    return replace(step, inputs=inputs, ops=tuple(ops), outputs=results, loop=None)


def as_chunk(run: Built, form: LoopForm) -> Built:
    """Gives a built `chunk_descriptor` the signature that `LoopForm` promises."""
    carried, listed, may_stop = form.carried, form.listed, form.may_stop
    kept = carried + sum(listed)

    def chunk(start: int, stop: int, *arguments: Any) -> Sequence[Any]:
        results = run(np.array(start, np.int64), np.array(stop - start, np.int64), *arguments)
        progress = (results[kept].item() + 1, results[kept + 1].item()) if may_stop else (stop, True)
        lists, stacks = iter(results[carried:kept]), iter(results[kept + 2 * may_stop :])
        return *progress, *results[:carried], *[next(lists if is_list else stacks) for is_list in listed]

    return chunk


def _body(step: Descriptor, form: LoopForm) -> Body:
    iteration, again = step.inputs[0], step.outputs[0]
    inputs = [Port("offset", _INDEX), Port("going", _FLAG), *step.inputs[1 : 1 + form.carried]]
    outputs = [again if form.may_stop else Port("going", _FLAG), *step.outputs[1 : 1 + form.carried]]
    ops = list(step.ops)
    for k, item in enumerate(_emitted(step, form, listed=True)):
        sequence = item.type.with_shape(None).inside("sequence")
        inputs.append(Port(f"list{k}", sequence))
        ops.append(_op("SequenceInsert", [f"list{k}", item.id], f"longer{k}"))
        outputs.append(Port(f"longer{k}", sequence))
    if form.may_stop:
        inputs += [Port("previous", _INDEX), Port("went", _ANY_FLAG)]
        outputs += [iteration, again]
    outputs += _emitted(step, form, listed=False)
    return Body(tuple(inputs), (_op("Add", ["start", "offset"], iteration.id), *ops), tuple(outputs))


def _emitted(step: Descriptor, form: LoopForm, listed: bool) -> list[Port]:
    ports = step.outputs[1 + form.carried :]
    return [port for port, is_listed in zip(ports, form.listed, strict=True) if is_listed == listed]


def _op(type: str, inputs: list[str], output: str, **attributes: Any) -> Op:
    protos = tuple(helper.make_attribute(key, value) for key, value in attributes.items())
    return Op(output, type, tuple(inputs), (output,), protos=protos)
