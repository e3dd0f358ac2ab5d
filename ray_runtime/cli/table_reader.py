"""Reads a Parquet or Arrow IPC file a batch at a time, and turns its cells into values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from ray_runtime.cli.errors import Mistake, mistakes

PARQUET = (".parquet", ".pq")
_IPC = (".arrow", ".arrows", ".feather", ".ipc")
_BATCH_ROWS, _BATCH_BYTES = 256, 2**22


class Table:
    """`count` is None for an IPC stream, which does not say how many rows it has."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in PARQUET + _IPC:
            raise Mistake(f"--rows takes a .parquet or an .arrow file, not {path.name!r}")
        path.open("rb").close()  # for the plainest error
        self.path = path
        with self._reading():
            self.schema, self.count = self._describe()

    def rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        """Each row's cells, as Arrow scalars."""
        with self._reading():
            for batch in self._batches(columns):
                arrays = {name: batch.column(name) for name in columns}
                for index in range(batch.num_rows):
                    yield {name: array[index] for name, array in arrays.items()}

    def check_readable(self, column: str) -> None:
        if self.schema.names.count(column) > 1:
            raise Mistake(f"{self.path} has two columns named {column!r}")
        field = self.schema.field(column)
        kind = (
            getattr(field.type, "extension_name", "")
            or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        )
        if "tensor" in kind and not isinstance(field.type, pa.FixedShapeTensorType):  # it would be read as flat
            raise Mistake(f"column {column!r} is a {kind}. Store it as nested lists or arrow.fixed_shape_tensor.")
        # pyarrow writes a permutation as the inverse of the one that it reads, so only some are beyond doubt.
        order = getattr(field.type, "permutation", None) or []
        if order != np.argsort(order).tolist():
            raise Mistake(f"column {column!r} has its axes permuted, {order}. Store it from np.ascontiguousarray.")

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return mistakes(f"{self.path} cannot be read: ", pa.ArrowException, OSError)

    def _describe(self) -> tuple[pa.Schema, int | None]:
        with pa.OSFile(str(self.path)) as file:
            if self.path.suffix.lower() in PARQUET:
                parquet = pq.ParquetFile(file)
                return parquet.schema_arrow, parquet.metadata.num_rows
            reader = _open_ipc(file)
            is_stream = isinstance(reader, pa.RecordBatchReader)
            return reader.schema, None if is_stream else pyarrow.dataset.dataset(self.path, format="ipc").count_rows()

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.path)) as file:
            if self.path.suffix.lower() in PARQUET:
                parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20)  # or it holds what it has read
                yield from parquet.iter_batches(_rows_in_a_batch(parquet.metadata), columns=columns, use_threads=False)
            elif isinstance(reader := _open_ipc(file), pa.RecordBatchReader):
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))


def value_of(cell: Any) -> Any:
    """A list of numbers is an array of the column's dtype, as is a tensor. Anything else is plain Python."""
    if not cell.is_valid:
        return None
    if isinstance(cell.type, pa.FixedShapeTensorType):
        stored = _numbers(cell.value.values).reshape(cell.type.shape)
        return stored.transpose(cell.type.permutation)
    if isinstance(cell, pa.MapScalar):
        return dict(cell.as_py())
    if isinstance(cell, pa.StructScalar):
        return {name: value_of(part) for name, part in cell.items()}
    return _list(cell.values) if isinstance(cell, pa.ListScalar) else cell.as_py()


def _list(items: pa.Array) -> Any:
    if pa.types.is_integer(items.type) or pa.types.is_floating(items.type) or pa.types.is_boolean(items.type):
        return _numbers(items)
    values = [value_of(item) for item in items]
    shapes = {value.shape if isinstance(value, np.ndarray) else None for value in values}
    return np.stack(values) if len(shapes) == 1 and None not in shapes else values


def _numbers(items: pa.Array) -> Any:
    if items.null_count:  # NumPy would make it NaN, and integers floats
        raise ValueError("it has a null among its numbers")
    return items.to_numpy(zero_copy_only=False)


def _open_ipc(file: Any) -> Any:
    """Both of Arrow's IPC formats go by the name .arrow."""
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)


def _rows_in_a_batch(metadata: Any) -> int:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)  # a dictionary hides bytes
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * int(metadata.num_rows) // (int(size) or 1)))
