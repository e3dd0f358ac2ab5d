"""Calls a compiled loop: checks its inputs, lends it memory, and reads its outputs back.

The loop writes only to memory that it was lent, so when that runs out it simply runs again with more.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from op_kernels.numba_loops.translation import (
    CONDITION_CELL,
    NEXT_ITERATION_CELL,
    REASONS,
    Array,
    Declined,
    Status,
    Translation,
)

FIRST_ARENA_CELLS = 2**12
MAX_ARENA_CELLS = 2**25
STACK_BYTES = 2**26  # lent at a time, since a loop may end long before `stop`


def load(translation: Translation, cache_dir: Path | None = None) -> "Chunk":
    """Compiles a translation, which takes seconds unless `cache_dir` already holds its machine code."""
    from op_kernels.numba_loops.native.compiler import compile_loop

    return Chunk(translation, compile_loop(translation, cache_dir))


class Chunk:
    """Runs consecutive iterations of one loop, without the GIL. Threads may share it."""

    def __init__(self, translation: Translation, function: Callable[..., int]) -> None:
        self._translation, self._function = translation, function
        # What the last call needed. These are only guesses, so a race between threads is harmless.
        self._arena_cells = FIRST_ARENA_CELLS + translation.report_cells
        self._row_sizes = [1] * len(translation.stacked)

    def __call__(self, start: int, stop: int, condition: bool, *inputs: Array) -> tuple[Any, ...]:
        """Takes (*carried, *scanned, *captured); returns (next iteration, condition, *carried, *stacked)."""
        if not (start < stop and condition):
            raise ValueError("a chunk runs at least one iteration: it needs start < stop and a true condition")
        arrays, count = self._accepted(inputs), len(self._translation.carried)
        pieces = []
        while condition and start < stop:
            start, condition, arrays[:count], stacks = self._run(int(start), int(stop), arrays)
            pieces.append(stacks)
        return start, condition, *arrays[:count], *(pieces[0] if len(pieces) == 1 else _joined(pieces))

    def _accepted(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = [np.asarray(value, order="C") for value in inputs]
        if tuple([(array.dtype, array.ndim) for array in arrays]) != self._translation.inputs:
            raise Declined("the loop was compiled for other dtypes or ranks")
        return [array if array.flags.aligned else array.copy() for array in arrays]

    def _run(self, start: int, stop: int, arrays: list[Array]) -> tuple[int, bool, list[Array], list[Array]]:
        translation, cells, sizes = self._translation, self._arena_cells, self._row_sizes
        while True:
            rows = min(stop - start, max(1, STACK_BYTES // (8 * sum(sizes) or 1))) if sizes else stop - start
            arena = np.empty(cells, np.int64)
            stacks = [np.empty(rows * size, out.dtype) for out, size in zip(translation.stacked, sizes, strict=True)]
            status = self._function(start, start + rows, arena, *arrays, *translation.constants, *stacks)
            report = arena[: translation.report_cells].tolist()
            if status == Status.DONE:
                end = report[NEXT_ITERATION_CELL]
                self._row_sizes = self._reported_sizes(report)
                carried = self._carried(arena, report, arrays)
                return end, bool(report[CONDITION_CELL]), carried, self._stacked(stacks, report, end - start)
            if status == Status.ARENA_FULL:
                cells = self._arena_cells = _within_limit(cells * 4)
            elif status == Status.STACKS_FULL:
                sizes = self._reported_sizes(report)
            else:
                raise Declined(REASONS[Status(status)])

    def _reported_sizes(self, report: list[int]) -> list[int]:
        return [_within_limit(math.prod(out.shape(report))) for out in self._translation.stacked]

    def _carried(self, arena: Array, report: list[int], arrays: list[Array]) -> list[Array]:
        return [
            (array if out is None else np.ndarray(out.shape(report), out.dtype, arena, report[out.cell])).copy()
            for out, array in zip(self._translation.carried, arrays, strict=False)
        ]

    def _stacked(self, stacks: list[Array], report: list[int], rows: int) -> list[Array]:
        results = []
        for out, stack in zip(self._translation.stacked, stacks, strict=True):
            filled = np.ndarray((rows, *out.shape(report)), out.dtype, stack)
            results.append(filled if filled.size == stack.size else filled.copy())
        return results


def _within_limit(size: int) -> int:
    if size > MAX_ARENA_CELLS:
        raise Declined(REASONS[Status.TOO_LARGE])
    return size


def _joined(pieces: list[list[Array]]) -> list[Array]:
    outputs = list(zip(*pieces, strict=True))
    if any(stack.shape[1:] != stacks[0].shape[1:] for stacks in outputs for stack in stacks):
        raise Declined(REASONS[Status.SHAPE])
    return [np.concatenate(stacks) for stacks in outputs]
