"""Writes the loop around a body: its inputs, the state that it carries, and its outputs.

After the report and what the prologue keeps, the arena has two halves that iterations use in turn.
An iteration leaves its carried values in its own half, where the next one reads them, so nothing is
allocated or freed, and shapes may change from one iteration to the next.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from op_kernels.numba_loops.code import ALIGNMENT, Block, Code, Expr, plus, product, times, volume
from op_kernels.numba_loops.graphs import Walker, require_translatable
from op_kernels.numba_loops.tensors import (
    BOOL,
    INT64,
    Tensor,
    address_of,
    copied,
    copy_to,
    in_registers,
    only_element,
    scalar,
    stored,
    supported,
)
from op_kernels.numba_loops.translation import (
    CONDITION_CELL,
    FIRST_OUTPUT_CELL,
    FUNCTION,
    NEXT_ITERATION_CELL,
    Declined,
    DType,
    Output,
    Status,
    Translation,
)


def translate(body: onnx.ModelProto, carried: int, scanned: int, inputs: Sequence[tuple[DType, int]]) -> Translation:
    """Translates a loop whose body takes (iteration, condition, *carried, *scanned slices, *captured).

    `inputs` gives the dtype and rank of the carried values, the whole scanned inputs and the captured
    values. Shapes declared in the body are ignored, because exporters get them wrong.
    """
    require_translatable(body)
    if len(body.graph.input) != 2 + len(inputs) or carried + scanned > len(inputs) or len(body.graph.output) <= carried:
        raise Declined("the body's inputs and outputs do not match the loop's")
    return _Loop(body, carried, scanned, [(supported(np.dtype(dtype)), rank) for dtype, rank in inputs]).translate()


def _is_handed_on(graph: onnx.GraphProto, position: int) -> bool:
    aliases = {graph.input[2 + position].name}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in aliases:
            aliases.update(node.output)
    return graph.output[1 + position].name in aliases


class _Loop:
    def __init__(self, body: onnx.ModelProto, carried: int, scanned: int, inputs: Sequence[tuple[DType, int]]) -> None:
        self.body, self.carried, self.scanned, self.inputs = body, carried, scanned, tuple(inputs)
        self.code = Code()
        self.cells = FIRST_OUTPUT_CELL
        self.states: dict[int, list[str]] = {}  # a scalar, or an address and a shape

    def translate(self) -> Translation:
        code = self.code
        arguments = [self._argument(position) for position in range(len(self.inputs))]
        with code.inside(Block(top="top")) as iteration:
            condition, *results = self._walk(arguments)
            stacked = self._stack(results[self.carried :])
            self._advance(condition, results)
        self._repeat(iteration)
        carried = tuple(self._finish(arguments[k]) if k in self.states else None for k in range(self.carried))
        return Translation(self._source(len(stacked)), self.inputs, tuple(code.constants), carried, stacked, self.cells)

    def _argument(self, position: int) -> Tensor:
        code, (dtype, rank), name = self.code, self.inputs[position], f"input{position}"
        dims = [code.let(f"{name}.shape[{axis}]") for axis in range(rank)]
        tensor = in_registers(code, stored(code, dtype, dims, code.let(f"address({name})")))
        if position >= self.carried or _is_handed_on(self.body.graph, position):
            return replace(tensor, invariant=True)
        state = self.states[position] = [code.variable(part) for part in self._parts(tensor)]
        return stored(code, dtype, state[1:], state[0]) if rank else scalar(dtype, state[0])

    def _parts(self, tensor: Tensor) -> Sequence[Expr]:
        return (address_of(self.code, tensor), *tensor.dims) if tensor.rank else tensor.items()

    def _walk(self, arguments: list[Tensor]) -> list[Tensor]:
        scanned = range(self.carried, self.carried + self.scanned)
        values = [self._row(tensor) if k in scanned else tensor for k, tensor in enumerate(arguments)]
        names = [value.name for value in self.body.graph.input]
        scope = dict(zip(names, [scalar(INT64, "iteration"), scalar(BOOL, "True"), *values], strict=True))
        return Walker(self.code, self.body).walk(self.body.graph, scope)

    def _row(self, whole: Tensor) -> Tensor:
        if not whole.rank:
            raise Declined("a scalar cannot be scanned")
        code, (length, *dims) = self.code, whole.dims
        code.require(f"(iteration >= 0) & (iteration < {length})", Status.INDEX)
        address = plus(address_of(code, whole), times("iteration", product((*dims, whole.dtype.itemsize))))
        return in_registers(code, stored(code, whole.dtype, dims, code.let(address)))

    def _output(self, tensor: Tensor) -> Output:
        output = Output(tensor.dtype, tensor.rank, self.cells)
        self.cells += 1 + tensor.rank
        return output

    def _stack(self, rows: Sequence[Tensor]) -> tuple[Output, ...]:
        code, outputs = self.code, tuple(self._output(row) for row in rows)
        shapes = [
            (k, dim) for row, out in zip(rows, outputs, strict=True) for k, dim in enumerate(row.dims, out.cell + 1)
        ]
        # Only the first iteration can tell the caller how much room the rows need.
        with code.nested("if iteration == start:"):
            for cell, dim in shapes:
                self._report(cell, dim)
            for k, row in enumerate(rows):
                code.require(f"{volume((*row.dims, '(stop - start)'))} <= stack{k}.size", Status.STACKS_FULL)
        for cell, dim in shapes:
            code.same(f"read(int64, report, {cell})", dim)
        for k, row in enumerate(rows):
            position = times("(iteration - start)", times(row.size, row.dtype.itemsize))
            copy_to(code, row, code.let(plus(f"address(stack{k})", position)))
        return outputs

    def _advance(self, condition: Tensor, results: Sequence[Tensor]) -> None:
        code = self.code
        if condition.dtype != BOOL:
            raise Declined("the condition is not boolean")
        updates: dict[str, Expr] = {"condition": only_element(code, condition)}
        for position, state in self.states.items():
            result = results[position]
            if (result.dtype, result.rank) != self.inputs[position]:
                raise Declined(f"carried value {position} changes its dtype or rank")
            # Anything else may lie in the half that the next iteration overwrites.
            lasts = not result.rank or result.address in code.allocated
            updates.update(zip(state, self._parts(result if lasts else copied(code, result)), strict=True))
        # New values may be each other's old ones, so all are read before any is assigned.
        for name, value in [(name, code.variable(value)) for name, value in updates.items()]:
            code.emit(f"{name} = {value}")

    def _repeat(self, iteration: Block) -> None:
        code = self.code
        code.emit(f"half = ((limit - {code.block.top}) >> 1) & -{ALIGNMENT}")
        code.emit("iteration = start")
        code.emit("condition = True")
        turn = [f"top = {code.block.top} + half * (iteration & 1)", "limit = top + half"]
        iteration.lines = [*turn, *iteration.lines, "iteration += 1"]
        code.attach("while condition & (iteration < stop):", iteration)
        self._report(NEXT_ITERATION_CELL, "iteration")
        self._report(CONDITION_CELL, "condition")

    def _finish(self, tensor: Tensor) -> Output:
        output, address = self._output(tensor), tensor.address
        if address is None:
            address = f"report + {8 * self.cells}"  # a scalar gets a cell of its own
            self.cells += 1
            copy_to(self.code, tensor, address)
        for cell, value in enumerate((f"{address} - report", *tensor.dims), output.cell):
            self._report(cell, value)
        return output

    def _report(self, cell: int, value: Expr) -> None:
        self.code.emit(f"write(int64, report, {cell}, {value})")

    def _source(self, stacks: int) -> str:
        counts = {"input": len(self.inputs), "constant": len(self.code.constants), "stack": stacks}
        parameters = ["start", "stop", "arena", *(f"{kind}{k}" for kind, count in counts.items() for k in range(count))]
        lines = [
            "report = address(arena)",
            f"bottom = (report + {8 * self.cells + ALIGNMENT - 1}) & -{ALIGNMENT}",
            f"limit = (report + 8 * arena.size) & -{ALIGNMENT}",
            *self.code.prologue.lines,
            f"return {Status.DONE.value}",
        ]
        return f"def {FUNCTION}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
