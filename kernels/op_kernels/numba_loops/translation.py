"""What the translator hands to the loader, and the convention that the generated function follows.

It is called as `loop(start, stop, arena, *inputs, *constants, *stacks)` and returns a `Status`. The
arena is all the memory it may use. It begins with a report of int64 cells: the next iteration, the
condition, then each output's byte offset in the arena and its shape.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

FUNCTION = "loop"
NEXT_ITERATION_CELL, CONDITION_CELL, FIRST_OUTPUT_CELL = range(3)


class Declined(Exception):
    """The compiled loop cannot promise onnxruntime's result. The message says why."""

    @property
    def reason(self) -> str:
        return str(self)


class Status(IntEnum):
    DONE = 0
    ARENA_FULL = 1
    STACKS_FULL = 2
    SHAPE = 3
    INDEX = 4
    DIVISION = 5
    VALUE = 6
    TOO_LARGE = 7


REASONS = {
    Status.SHAPE: "a shape does not fit its op",
    Status.INDEX: "an index is out of range",
    Status.DIVISION: "an integer division by zero, or one that overflows",
    Status.VALUE: "a value is outside the range where the result is well defined",
    Status.TOO_LARGE: "the tensors are large enough for onnxruntime to do better",
}


class Output(NamedTuple):
    """A carried value or one row of a scan output, reported from `cell` onwards."""

    dtype: DType
    rank: int
    cell: int

    def shape(self, report: list[int]) -> list[int]:
        return report[self.cell + 1 : self.cell + 1 + self.rank]


@dataclass(frozen=True, eq=False)
class Translation:
    """A loop as Python text. Constants of more than a few elements are arguments, not part of the text."""

    source: str
    inputs: tuple[tuple[DType, int], ...]
    constants: tuple[Array, ...]
    carried: tuple[Output | None, ...]  # None where the body hands the value on unchanged
    stacked: tuple[Output, ...]
    report_cells: int
