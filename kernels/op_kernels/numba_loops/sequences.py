"""A sequence at translation time: a table with a row for each item, and a length.

Tables and items lie in a heap that lasts for the whole call. A sequence never changes, but one that ends where its
table's filled rows do may be extended in place, so appending takes constant time on average.
"""

from collections.abc import Callable
from dataclasses import dataclass

from op_kernels.backend import Declined
from op_kernels.numba_loops.code import Code, Expr, plus, times
from op_kernels.numba_loops.tensors import INT64, VARYING, Tensor, copy_to, stored, write
from op_kernels.numba_loops.translation import ROW_CELLS, DType, Status

_ROW_BYTES = 8 * ROW_CELLS
_FILLED_CELL = -1  # just before a table: how many of its rows are in use


@dataclass(frozen=True, eq=False)
class Items:
    dtype: DType
    rank: int  # a guess, which is checked whenever an item is read
    table: Expr = 0
    length: Expr = 0
    level: int = VARYING  # as for a tensor


Value = Tensor | Items


def item_at(code: Code, items: Items, position: Expr) -> Tensor:
    """`position` must be in range."""
    row = stored(code, INT64, [ROW_CELLS], code.let(plus(items.table, times(position, _ROW_BYTES))))
    code.require(f"{row.at([1])} == {items.rank}", Status.SHAPE)
    return stored(code, items.dtype, [row.at([2 + axis]) for axis in range(items.rank)], row.at([0]))


def each_item(code: Code, items: Items, visit: Callable[[Tensor], None]) -> None:
    code.each([items.length], lambda index: visit(item_at(code, items, index[0])))


class Builder:
    """A sequence in variables, for code that may append to it many times."""

    def __init__(self, code: Code, dtype: DType, rank: int, before: Items | None = None) -> None:
        self._code = code
        self._table, self._length = map(code.variable, (before.table, before.length) if before else (0, 0))
        self.result = Items(dtype, rank, self._table, self._length)

    def append(self, item: Tensor) -> None:
        address = self._code.take(self._code.sequence_heap(), (*item.dims, item.dtype.itemsize), alignment=8)
        copy_to(self._code, item, address)
        self.refer(stored(self._code, item.dtype, item.dims, address))

    def refer(self, item: Tensor) -> None:
        """Appends an item that is in the heap already."""
        code, table, length = self._code, self._table, self._length
        if item.dtype != self.result.dtype or item.rank > ROW_CELLS - 2:
            raise Declined(f"the sequence cannot hold {item.dtype} of rank {item.rank}")
        # A table has room up to the next power of two.
        with code.nested(f"if ({length} & ({length} - 1)) == 0 or read(int64, {table}, {_FILLED_CELL}) != {length}:"):
            larger = code.take(code.sequence_heap(), (f"(2 * {length} + 2)", _ROW_BYTES))
            code.emit(f"copy({larger} + {_ROW_BYTES}, {table}, {length} * {_ROW_BYTES})")
            code.emit(f"{table} = {larger} + {_ROW_BYTES}")
        for cell, value in enumerate((item.address or 0, item.rank, *item.dims)):
            write(code, INT64, table, plus(times(length, ROW_CELLS), cell), value)
        code.emit(f"{length} += 1")
        write(code, INT64, table, _FILLED_CELL, length)
