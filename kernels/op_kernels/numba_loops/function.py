"""Writes the function around a graph: its inputs, its outputs and, for a chunk, the loop that repeats it."""

from dataclasses import replace

import onnx

from op_kernels.backend import Declined
from op_kernels.descriptor import LoopForm
from op_kernels.numba_loops.checks import opset_of, require_translatable
from op_kernels.numba_loops.code import Code, Expr, Index, plus, times
from op_kernels.numba_loops.loops import Repetition
from op_kernels.numba_loops.sequences import Builder, Items, Value
from op_kernels.numba_loops.tensors import copied, in_registers, stored, supported
from op_kernels.numba_loops.translation import (
    CONDITION_CELL,
    FUNCTION,
    ITERATION_CELL,
    Input,
    Output,
    Status,
    Translation,
)
from op_kernels.numba_loops.walker import Walker
from op_kernels.value_type import Type, numpy_dtype


def translate(model: onnx.ModelProto, form: LoopForm | None) -> Translation:
    """The graph is run once or, with a `form`, repeated. Its inputs must declare their dtypes and ranks."""
    require_translatable(model)
    code, graph = Code(), model.graph
    declared = graph.input[1:] if form else graph.input
    types = [Type.from_proto(value.type) for value in declared]
    inputs = tuple(map(_input, types))
    code.report(ITERATION_CELL, "start")
    values = [_argument(code, f"input{k}", input, types[k]) for k, input in enumerate(inputs)]
    scope = {value.name: argument for value, argument in zip(declared, values, strict=True)}
    walker = Walker(code, opset_of(model), scope)
    results = _chunk(walker, graph, form, values[: form.carried]) if form else walker.walk(graph, values)
    outputs = tuple(_output(code, result) for result in results)
    source = _source(code, inputs)
    return Translation(source, form is not None, inputs, outputs, code.cells, code.constants, tuple(code.pools))


def _input(type: Type) -> Input:
    if type.dtype is None or (type.shape is None and not type.containers):
        raise Declined("the type of an input is unknown")
    return Input(supported(numpy_dtype(type.dtype)), len(type.shape or ()), bool(type.containers))


def _argument(code: Code, name: str, input: Input, type: Type) -> Value:
    if input.is_sequence:
        return replace(_unflattened(code, name, input), level=0)
    dims = [code.let(f"{name}.shape[{axis}]") for axis in range(input.rank)]
    dims = [
        dim if size is None else code.same(dim, size) for dim, size in zip(dims, type.fixed_sizes or (), strict=True)
    ]
    tensor = stored(code, input.dtype, dims, code.let(f"address({name})"))
    return replace(in_registers(code, tensor), level=0)


def _unflattened(code: Code, name: str, input: Input) -> Items:
    address, items = code.variable(f"address({name})"), Builder(code, input.dtype, input.rank)

    def visit(index: Index) -> None:
        dims = [code.let(f"{name}_shapes[{index[0]}, {axis}]") for axis in range(input.rank)]
        item = stored(code, input.dtype, dims, address)
        items.append(item)
        code.emit(f"{address} = {plus(address, times(item.size, input.dtype.itemsize))}")

    code.each([f"{name}_shapes.shape[0]"], visit)
    return items.result


def _chunk(walker: Walker, body: onnx.GraphProto, form: LoopForm, initial: list[Value]) -> list[Value]:
    loop = Repetition(walker.code, body, initial, "start", "stop", "True")
    results = loop.write(walker.walk, form.listed, is_chunk=True)
    walker.code.report(ITERATION_CELL, loop.iteration)
    walker.code.report(CONDITION_CELL, loop.going)
    return results


def _output(code: Code, value: Value) -> Output:
    if isinstance(value, Items):
        parts: list[Expr] = [value.table, value.length]
    else:
        tensor = value if value.address in code.allocated else copied(code, value)  # the caller reads only the arena
        parts = [tensor.address or 0, *tensor.dims]
    first = code.new_cells(len(parts))
    for cell, part in enumerate(parts, first):
        code.report(cell, part)
    return Output(value.dtype, first, first + len(parts), isinstance(value, Items))


def _source(code: Code, inputs: tuple[Input, ...]) -> str:
    names = [f"input{k}, input{k}_shapes" if input.is_sequence else f"input{k}" for k, input in enumerate(inputs)]
    lines = [*code.preamble, *code.block.lines, f"return {Status.DONE.value}"]
    parameters = ", ".join(["start", "stop", "patience", "arena", *names])
    return f"def {FUNCTION}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
