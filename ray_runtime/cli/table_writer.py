"""Writes results as the rows of a Parquet or Arrow IPC file.

A column's type is known only after its last row: `None` or `0` may come before floats, and shapes may differ.
So rows wait on disk in chunks, and the file is written from those at the end.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_runtime.cli.outputs import portable
from ray_runtime.cli.table_reader import PARQUET
from ray_runtime.cli.target import fields_of

_CHUNK_ROWS, _CHUNK_BYTES = 4096, 2**23


class Spool:
    def __init__(self, folder: Path, schema: pa.Schema | None = None) -> None:
        """`schema` has the columns that the file is to have even with no rows."""
        self.count = 0
        self._schema = schema or pa.schema([])
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it has no name, so even a kill leaves nothing)
        self._sizes: list[int] = []  # of the chunks in it
        self._rows: list[pa.Table] = []
        self._bytes = 0
        self._shapes: dict[str, tuple[int, ...] | None] = {}  # None unless all of the column is tensors of one shape

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, named: dict[str, Any]) -> None:
        """Raises TypeError, and adds nothing, if a value cannot be stored or does not fit the rows before it."""
        row = pa.table({name: _checked_cell(name, value) for name, value in named.items()})
        if row.schema != self._schema:
            self._schema = _widened(self._schema, row.schema)
        for name in self._schema.names:
            shape = _tensor_shape(named.get(name))
            self._shapes[name] = shape if not self.count or self._shapes.get(name) == shape else None
        self._rows.append(row)
        self.count += 1
        self._bytes += row.get_total_buffer_size()
        if len(self._rows) >= _CHUNK_ROWS or self._bytes >= _CHUNK_BYTES:
            self._spill()

    def write(self, path: Path, suffix: str) -> None:
        schema = self._with_tensors(self._schema.empty_table()).schema
        with (pq.ParquetWriter if suffix.lower() in PARQUET else pa.ipc.new_file)(str(path), schema) as writer:
            for chunk in self._chunks():
                writer.write_table(self._with_tensors(self._conformed(chunk)))

    def _joined(self) -> pa.Table:
        return pa.concat_tables(map(self._conformed, self._rows)).combine_chunks()

    def _spill(self) -> None:
        chunk, sink = self._joined(), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, chunk.schema) as writer:
            writer.write_table(chunk)
        size = self._file.write(sink.getvalue())
        self._sizes, self._rows, self._bytes = [*self._sizes, size], [], 0

    def _chunks(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        yield from (pa.ipc.open_stream(self._file.read(size)).read_all() for size in self._sizes)
        if self._rows:
            yield self._joined()

    def _conformed(self, table: pa.Table) -> pa.Table:
        if table.schema == self._schema:
            return table
        given = dict(zip(table.column_names, table.columns, strict=True))
        columns = [given.get(field.name, pa.nulls(len(table))).cast(field.type, safe=False) for field in self._schema]
        return pa.table(columns, schema=self._schema)

    def _with_tensors(self, table: pa.Table) -> pa.Table:
        for index, name in enumerate(table.column_names):
            if shape := self._shapes.get(name):
                values = table[index].combine_chunks()
                for _ in shape:
                    values = values.flatten()
                storage = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
                tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)
                table = table.set_column(index, name, tensors)
        return table


def _widened(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    try:
        return pa.unify_schemas([schema, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(f"its result does not fit those of the rows before: {error}") from None


def _tensor_shape(value: Any) -> tuple[int, ...] | None:
    """Vectors stay lists, which more tools read."""
    is_tensor = isinstance(value, np.ndarray) and value.ndim > 1 and value.size and value.dtype.kind not in "OUST"
    return value.shape if is_tensor else None


def _checked_cell(name: str, value: Any) -> pa.Array:
    try:
        return _cell(value)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(f"Arrow cannot store {name!r}, a {type(value).__name__}: {error}") from None


def _cell(value: Any) -> pa.Array:
    """An array whose one item is `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return _nested(portable(np.asarray(value)))
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    if (fields := fields_of(value)) is not None:
        return _cell(fields)
    if isinstance(value, dict):
        if value and all(isinstance(key, str) for key in value):
            return pa.StructArray.from_arrays([_cell(part) for part in value.values()], list(value))
        return _cell([{"key": key, "value": part} for key, part in value.items()])
    if isinstance(value, list | tuple) and value:
        items = pa.concat_tables([pa.table({"item": _cell(item)}) for item in value], promote_options="permissive")
        return pa.ListArray.from_arrays([0, len(value)], items[0].combine_chunks())
    return pa.array([value])


def _nested(array: Any) -> pa.Array:
    values = pa.array(array.reshape(-1))
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values
