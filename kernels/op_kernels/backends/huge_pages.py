"""Moves the memory that a library allocates for weights into huge pages.

A decoder reads all of its weights for each token, and in small pages about a tenth of that time goes on address
translation. NumPy asks Linux for huge pages, but onnxruntime does not, and does not tell where its memory is.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from op_kernels import background

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # it changes no contents. Before Linux 6.1, or short of memory, it fails and nothing happens.
_FROM_BYTES = 2**22

Span = tuple[int, int]


@contextmanager
def in_huge_pages() -> Iterator[None]:
    """For what is mapped meanwhile. The copying is done afterwards, in the background."""
    before = _spans()
    yield
    if spans := _spans() - before:
        background.submit(_collapse, spans)


def _spans() -> set[Span]:
    """This process's large anonymous mappings, or none unless the system gives huge pages just to those who ask."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines() if "[madvise]" in _POLICY.read_text() else []
    except OSError:
        return set()
    bounds = [fields[0].split(b"-") for fields in map(bytes.split, lines) if (fields[1], fields[4]) == (b"rw-p", b"0")]
    return {(int(start, 16), int(end, 16)) for start, end in bounds if int(end, 16) - int(start, 16) >= _FROM_BYTES}


def _collapse(spans: set[Span]) -> None:
    for start, end in spans:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
