"""Writes a loop: the state that it carries, what it emits, and the look at the clock that keeps it cancellable.

Each loop has a pool of memory, whose halves its iterations use in turn. An iteration leaves the state in its own
half, where the next one reads it, so nothing is allocated or freed, and shapes may change from one iteration to the
next. What a loop gives stays valid until it runs again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from op_kernels.backend import Declined
from op_kernels.numba_loops.code import Block, Code, Expr, Heap, Pool
from op_kernels.numba_loops.in_place import Overwrites
from op_kernels.numba_loops.node import Walk
from op_kernels.numba_loops.sequences import Builder, Items, Value
from op_kernels.numba_loops.slots import Slot
from op_kernels.numba_loops.tensors import (
    BOOL,
    INT64,
    Tensor,
    copied,
    copy_to,
    fits_in_registers,
    only_element,
    scalar,
    stored,
)
from op_kernels.numba_loops.translation import ITERATION_CELL, Status
from op_kernels.value_type import Type

CHUNK_BYTES = 2**23  # a chunk ends once an output has grown past this


class Repetition:
    """The body takes (iteration, *carried) and gives (again, *carried, *emitted)."""

    def __init__(
        self, code: Code, body: onnx.GraphProto, initial: Sequence[Value], first: Expr, limit: Expr, going: Expr
    ) -> None:
        if min(len(body.input), len(body.output)) <= len(initial):
            raise Declined("the body's inputs and outputs do not match the loop's")
        self._code, self._body, self._first, self._limit = code, body, first, limit
        self.iteration, self.going = code.variable(first), code.variable(going)
        self._overwrites = Overwrites()
        self._states = [self._state(position, value) for position, value in enumerate(initial, 1)]

    def write(self, walk: Walk, listed: Sequence[bool], *, is_chunk: bool) -> list[Value]:
        """Returns (*carried, *emitted). A chunk ends when its time is up; any other loop gives up soon after."""
        code, outside = self._code, self._code.block
        condition = f"{self.going} & ({self.iteration} < {self._limit})"
        if not all(listed):
            code.require(condition, Status.SHAPE)  # only the front end knows the shape of an empty stack
        # The `if` is for what is hoisted out of the body, which may fail where the loop would not have begun.
        with code.nested(f"if {condition}:"):
            with code.inside(self._iteration()) as block:
                inputs = [replace(value, level=code.depth) for value in (scalar(INT64, self.iteration), *self._carried)]
                again, *results = walk(self._body, inputs, self._overwrites)
                items = zip(results[len(self._states) :], listed, strict=True)
                collected = [self._collect(outside, item, is_listed) for item, is_listed in items]
                self._advance(again, results)
                if is_chunk:
                    self._end_chunk_when_due([part.heap for part in collected if isinstance(part, _Stack)])
                else:
                    code.emit(f"if clock() > deadline + patience: return {Status.TOO_LONG.value}")
            code.attach(f"while {condition}:", block)
        return [*self._carried, *(part.result for part in collected)]

    @property
    def _carried(self) -> list[Value]:
        return [state.value if isinstance(state, Slot) else state for state in self._states]

    def _state(self, position: int, initial: Value) -> Slot | Tensor:
        """A tensor is the loop's own copy of state that it changes in place."""
        code, current, following = self._code, self._body.input[position], self._body.output[position]
        if (
            isinstance(initial, Tensor)
            and not fits_in_registers(initial.dtype, initial.dims)
            and self._overwrites.admit(self._body, current.name, following.name)
        ):
            return copied(code, initial)
        slot = Slot(code, initial, Type.from_proto(current.type).fixed_sizes)
        code.assign(slot.filled(initial))
        return slot

    def _iteration(self) -> Block:
        code, pool = self._code, self._code.new_pool()
        half, top, limit = code.once(f"({pool.limit} - {pool.start}) >> 1"), code.name(), code.name()
        lines = [f"{top} = {pool.start} + {half} * ({self.iteration} & 1)", f"{limit} = {top} + {half}"]
        return Block(top, Pool(pool.number, top, limit), code.depth + 1, code.block.floor, lines)

    def _collect(self, outside: Block, item: Value, is_listed: bool) -> _Stack | Builder:
        code, length = self._code, f"({self.iteration} - {self._first})"
        if isinstance(item, Items):
            raise Declined("a sequence cannot be emitted")
        with code.inside(outside):
            collected = Builder(code, item.dtype, item.rank) if is_listed else _Stack(code, item, length)
        collected.append(item)
        return collected

    def _advance(self, again: Value, results: Sequence[Value]) -> None:
        code = self._code
        if isinstance(again, Items) or again.dtype != BOOL:
            raise Declined("the condition is not boolean")
        updates = {self.going: only_element(code, again), self.iteration: f"{self.iteration} + 1"}
        for state, result in zip(self._states, results, strict=False):
            if isinstance(state, Slot):
                updates |= state.filled(result, lasting=True)
        # New values may be each other's old ones, so all are read before any is assigned.
        code.assign({name: code.variable(value) for name, value in updates.items()})

    def _end_chunk_when_due(self, stacks: Sequence[Heap]) -> None:
        code = self._code
        code.report(ITERATION_CELL, self.iteration)
        heaps = [*stacks, *([code.heap] if code.heap else [])]
        tests = ["(clock() > deadline)", *(f"({heap.top} - {heap.pool.start} > {CHUNK_BYTES})" for heap in heaps)]
        code.emit(f"if {' | '.join(tests)}: break")


class _Stack:
    """Rows of one shape, back to back in a pool of their own."""

    def __init__(self, code: Code, row: Tensor, length: Expr) -> None:
        pool = code.new_pool()
        self._code, self.heap = code, Heap(pool, code.variable(pool.start))
        self._dims = [dim if isinstance(dim, int) else code.variable(0) for dim in row.dims]
        self.result = stored(code, row.dtype, (length, *self._dims), pool.start)
        code.allocated[pool.start] = None

    def append(self, row: Tensor) -> None:
        code, is_first = self._code, f"({self.result.dims[0]} == 0)"
        for kept, dim in zip(self._dims, row.dims, strict=True):
            if isinstance(kept, str):
                code.require(f"{is_first} | ({kept} == {dim})", Status.SHAPE)
                code.assign({kept: dim})
        copy_to(code, row, code.take(self.heap, (*row.dims, row.dtype.itemsize)))
