"""Products of small C-order matrices, with no BLAS.

A tile of the result stays in vector registers while the whole inner dimension goes by. LLVM does
not find that form by itself, so a tile is written as IR.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils, codegen

from op_kernels.numba_loops.native.primitives import INTERNAL, Typed, element_pointer, primitive

_FEATURES = codegen.get_host_cpu_features().split(",")
_REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
# A tile takes half of the registers: AVX-512 and ARM have 32, older x86 has 16.
_TILE_REGISTERS = 2 if "+sse2" in _FEATURES and "+avx512f" not in _FEATURES else 4
_TILE_ROWS = 4


class _Vectors:
    """Loads and stores `lanes` elements, or only those before column `width`."""

    def __init__(self, builder: Any, element: Any, lanes: int, width: Any | None) -> None:
        self.builder, self.type = builder, ir.VectorType(element, lanes)
        self._suffix = f"v{lanes}{element.intrinsic_name}"
        self._mask = None
        if width is not None:
            columns = ir.Constant(ir.VectorType(width.type, lanes), list(range(lanes)))
            self._mask = builder.icmp_signed("<", columns, self.splat(width))

    def splat(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, self.type.count), None)
        first = self.builder.insert_element(empty, value, cgutils.int32_t(0))
        return self.builder.shuffle_vector(
            first, empty, ir.Constant(ir.VectorType(cgutils.int32_t, self.type.count), None)
        )

    def load(self, address: Any, position: Any) -> Any:
        pointer = self._pointer(address, position)
        if self._mask is None:
            return self.builder.load(pointer, align=1)
        arguments = pointer, cgutils.int32_t(1), self._mask, self.type(None)
        return self._call(f"llvm.masked.load.{self._suffix}.p0", self.type, *arguments)

    def store(self, value: Any, address: Any, position: Any) -> None:
        pointer = self._pointer(address, position)
        if self._mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self._call(
                f"llvm.masked.store.{self._suffix}.p0", ir.VoidType(), value, pointer, cgutils.int32_t(1), self._mask
            )

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"llvm.fmuladd.{self._suffix}", self.type, a, b, c)

    def _pointer(self, address: Any, position: Any) -> Any:
        pointer = element_pointer(self.builder, self.type.element, address, position)
        return self.builder.bitcast(pointer, self.type.as_pointer())

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)


def _tile(dtype: Any, rows: int, lanes: int, *, masked: bool) -> Any:
    """An intrinsic that computes `rows` by `lanes` elements of c = a @ b, given the address of each corner."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (a, b, c, depth, columns, width), element = args, context.get_value_type(dtype)
        vectors = _Vectors(builder, element, lanes, width if masked else None)
        sums = [cgutils.alloca_once_value(builder, vectors.type(None)) for _ in range(rows)]
        with cgutils.for_range(builder, depth) as loop:
            right = vectors.load(b, builder.mul(loop.index, columns))
            for row, total in enumerate(sums):
                position = builder.add(builder.mul(depth, depth.type(row)), loop.index)
                left = vectors.splat(builder.load(element_pointer(builder, element, a, position)))
                builder.store(vectors.multiply_add(left, right, builder.load(total)), total)
        for row, total in enumerate(sums):
            vectors.store(builder.load(total), c, builder.mul(columns, columns.type(row)))

    def tile(typing: Any, a: Any, b: Any, c: Any, depth: Any, columns: Any, width: Any) -> Typed:
        return types.void(*[types.int64] * 6), generate

    return primitive(tile)


def _matmul(dtype: Any) -> Any:
    size = dtype.bitwidth // 8
    narrow = _REGISTER_BYTES // size
    wide = narrow * _TILE_REGISTERS
    wide_block, wide_row = (_tile(dtype, rows, wide, masked=False) for rows in (_TILE_ROWS, 1))
    narrow_block, narrow_row = (_tile(dtype, rows, narrow, masked=True) for rows in (_TILE_ROWS, 1))

    def matmul(a: int, b: int, c: int, rows: int, depth: int, columns: int) -> None:
        column = 0
        while column < columns:
            width, row = columns - column, 0
            while row < rows:
                left, right, out = a + row * depth * size, b + column * size, c + (row * columns + column) * size
                is_block = rows - row >= _TILE_ROWS
                if is_block and width >= wide:
                    wide_block(left, right, out, depth, columns, width)
                elif is_block:
                    narrow_block(left, right, out, depth, columns, width)
                elif width >= wide:
                    wide_row(left, right, out, depth, columns, width)
                else:
                    narrow_row(left, right, out, depth, columns, width)
                row += _TILE_ROWS if is_block else 1
            column += wide if width >= wide else narrow

    # Machine code from two processes may meet in one, where only the names keep the dtypes apart.
    matmul.__qualname__ = f"matmul_{dtype}"
    compiled: Callable[..., Any] = njit(**INTERNAL)(matmul)
    return compiled


matmul_float32, matmul_float64 = _matmul(types.float32), _matmul(types.float64)
