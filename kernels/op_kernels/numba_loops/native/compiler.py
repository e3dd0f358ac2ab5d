"""Compiles a translation's source, through numba's disk cache if there is a folder for it."""

import functools
import hashlib
import inspect
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types

from op_kernels.backend import Declined
from op_kernels.numba_loops.native import maths, matmul, primitives
from op_kernels.numba_loops.tensors import DTYPES, INT64, type_name
from op_kernels.numba_loops.translation import FUNCTION, DType, Translation

_LIBRARY = (primitives, maths, matmul)
_GLOBALS = {
    **{name: value for module in _LIBRARY for name, value in vars(module).items() if name[0] != "_"},
    **{type_name(dtype): numba.from_dtype(dtype) for dtype in DTYPES},
    **{"math": math, "np": np, "inf": math.inf, "nan": math.nan},
    "__name__": __name__,  # numba imports this when it loads from its cache
}


def compile_function(translation: Translation, cache_dir: Path | None) -> Callable[..., int]:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise Declined("NUMBA_DISABLE_JIT is set")
    source, signature = translation.source, _signature(translation)
    digest = hashlib.sha256(f"{source}{signature}{_own_source()}".encode()).hexdigest()
    name = f"{FUNCTION}_{digest[:32]}"
    if cache_dir is not None:
        path = cache_dir / f"{name}.py"
        # A damaged entry can fail in any way. An error that is not the cache's comes up again below.
        with suppress(Exception):
            return _compile(source, name, signature, _saved(source, path))
        with suppress(OSError, RuntimeError):
            for stale in cache_dir.glob(f"__pycache__/{name}.*"):
                stale.unlink(missing_ok=True)
            return _compile(source, name, signature, _saved(source, path))
    return _compile(source, name, signature, None)


def _compile(source: str, name: str, signature: Any, path: Path | None) -> Callable[..., int]:
    scope = dict(_GLOBALS)
    exec(compile(source, str(path or "<onnx loop>"), "exec"), scope)
    function: Any = scope[FUNCTION]
    function.__name__ = function.__qualname__ = name
    options: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "cache": path is not None}
    # The entry point skips numba's dispatch on the arguments' types, which the caller has checked.
    compiled: Callable[..., int] = numba.njit(signature, **options)(function).get_overload(signature)
    return compiled


def _signature(translation: Translation) -> Any:
    def array(dtype: DType, rank: int) -> Any:
        return types.Array(numba.from_dtype(dtype), rank, "C", readonly=True)

    inputs = []
    for dtype, rank, is_sequence in translation.inputs:
        inputs += [array(dtype, 1), array(INT64, 2)] if is_sequence else [array(dtype, rank)]
    return types.int64(types.int64, types.int64, types.int64, array(INT64, 1), *inputs)


@functools.cache
def _own_source() -> str:
    """numba does not notice when a function that cached code calls has changed."""
    return "".join(inspect.getsource(module) for module in _LIBRARY)


def _saved(source: str, path: Path) -> Path:
    """numba caches only functions that have a file, and beside it. The file itself is never run."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(source)
        os.replace(file.name, path)
    return path
