"""What the translator hands to the loader, and the convention that the generated function follows.

It is called as `run(start, stop, patience, arena, *inputs)`, where a sequence is two inputs: all of its elements,
and its items' shapes. The arena is all the memory that it may write. That begins with a header of int64 cells,
through which it learns where its constants and pools of memory lie, and tells where its outputs do.
It returns a `Status`, or `~n` if pool `n` was too small.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from op_kernels.identity import Array

DType = np.dtype[Any]

FUNCTION = "run"
ITERATION_CELL, CONDITION_CELL, FIRST_FREE_CELL = range(3)
ALIGNMENT = 64
ROW_CELLS = 8  # a sequence is a table, and a row is an item's address, rank and shape


class Status(IntEnum):
    DONE = 0
    SHAPE = 1
    INDEX = 2
    DIVISION = 3
    VALUE = 4
    TOO_LARGE = 5
    TOO_LONG = 6


REASONS = {
    Status.SHAPE: "a shape does not fit its op",
    Status.INDEX: "an index is out of range",
    Status.DIVISION: "an integer division by zero, or one that overflows",
    Status.VALUE: "a value is outside the range where the result is well defined",
    Status.TOO_LARGE: "the tensors are large enough for onnxruntime to do better",
    Status.TOO_LONG: "an inner loop runs for too long to be left uninterrupted",
}


class Input(NamedTuple):
    dtype: DType
    rank: int  # of a sequence's items, or 0 if it has none
    is_sequence: bool


class Output(NamedTuple):
    """The header's cells from `cell` to `end` hold a tensor's address and shape, or a table's address and length."""

    dtype: DType
    cell: int
    end: int
    is_sequence: bool


@dataclass(frozen=True, eq=False)
class Translation:
    """A function as Python text. Constants of more than a few elements are not part of the text."""

    source: str
    is_chunk: bool
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    cells: int
    constants: Mapping[int, Array]  # by the cell for its address
    pools: tuple[int, ...]  # the first of two cells, for the start and the end of each
