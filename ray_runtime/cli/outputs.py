"""One run's result, on the terminal or in a file."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import click
import msgspec
import numpy as np

from ray_runtime.cli.errors import Mistake, one_line
from ray_runtime.files import check_writable, replacing

TABLES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")
STDOUT = Path("-")
Named = dict[str, Any]


def check(path: Path) -> None:
    if path != STDOUT:
        if path.suffix.lower() not in _WRITERS:
            raise Mistake(f"--output must end in .npy, .npz, .json, .parquet or .arrow, or be -, not {path.name!r}")
        check_writable(path)


def deliver(named: Named, path: Path | None, terminal: TextIO) -> None:
    """A result that cannot be saved is printed whole, since it may have taken long to make."""
    if path is None:
        click.echo(_text(named), terminal)
        return
    try:
        _save(named, path, terminal)
    except (OSError, TypeError, ValueError) as error:
        with np.printoptions(threshold=2**62, floatmode="unique"):
            click.echo(_text(named), terminal)
        raise Mistake(f"the result was printed, since it cannot be saved as {path}: {one_line(error)}") from None


def portable(array: Any) -> Any:
    """No format here has ml_dtypes' types, and float32 holds every value of each. Strings lose their objects."""
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.float32)
    is_text = array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat)
    return np.array(array.tolist(), str).reshape(array.shape) if is_text else array


def _save(named: Named, path: Path, terminal: TextIO) -> None:
    if path == STDOUT:
        click.echo(_json(named).decode(), terminal)
        return
    with replacing(path) as draft:
        _WRITERS[path.suffix.lower()](named, draft, path.suffix.lower())


def _text(named: Named) -> str:
    if list(named) == ["result"] and not isinstance(named["result"], np.ndarray):
        return str(named["result"])
    return "\n".join(f"{name}: {_shown(value)}" for name, value in named.items())


def _shown(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    gap = "\n" if "\n" in (body := np.array2string(value, separator=", ")) else " "
    return f"{value.dtype}{list(value.shape)}{gap}{body}"


def _json(named: Named) -> bytes:
    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"JSON cannot hold a {type(value).__name__}")
        return portable(value).tolist()

    return msgspec.json.encode(named["result"] if list(named) == ["result"] else named, enc_hook=plain)


def _array(name: str, value: Any) -> Any:
    array = portable(np.asarray(value))
    if array.dtype.hasobject:
        raise TypeError(f"{name} is a {type(value).__name__}, which NumPy would pickle. Use .json or .parquet.")
    return array


def _write_npy(named: Named, path: Path, suffix: str) -> None:
    if len(named) != 1:
        raise ValueError(f"it has {len(named)} parts, and .npy holds one. Use .npz.")
    with path.open("wb") as file:
        np.lib.format.write_array(file, _array(*next(iter(named.items()))))


def _write_npz(named: Named, path: Path, suffix: str) -> None:
    """`np.savez` would take an output that is named `file` for its own parameter."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in named.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _array(name, value))


def _write_json(named: Named, path: Path, suffix: str) -> None:
    path.write_bytes(_json(named) + b"\n")


def _write_table(named: Named, path: Path, suffix: str) -> None:
    from ray_runtime.cli.table_writer import Spool

    with Spool(path.parent) as spool:
        spool.add(named)
        spool.write(path, suffix)


_WRITERS: dict[str, Callable[[Named, Path, str], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".json": _write_json,
    **dict.fromkeys(TABLES, _write_table),
}
