"""Makes onnxruntime sessions: with telemetry off, fitted to the actor, and optimised once."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from op_kernels.backend import Target
from op_kernels.backends.huge_pages import in_huge_pages
from op_kernels.descriptor import Descriptor
from op_kernels.identity import Array
from op_kernels.to_onnx import to_onnx

_GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")
_CACHED_FROM_OPS = 16  # fewer are optimised faster than a cache entry is checked
_CACHED_UP_TO_BYTES = 2**25  # the optimised model holds the weights, and more take longer to read than to optimise
_EXTERNAL_FROM_BYTES = 2**12  # shape inference cannot read external constants, so small ones stay inside
_TINY = 2**10  # elements
_SILENT = 4  # errors are raised, so logging them only repeats them


@cache
def onnxruntime() -> Any:
    """The module. It reads the switch as it loads, so the user's environment is left as it was."""
    switch = "ORT_DISABLE_TELEMETRY"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        module = importlib.import_module("onnxruntime")
        module.disable_telemetry_events()
    finally:
        if not was_set:
            del os.environ[switch]
    return module


def providers(target: Target, installed: Sequence[str]) -> list[str]:
    gpu = [provider for provider in _GPU_PROVIDERS if target.gpus and provider in installed]
    return [*gpu[:1], "CPUExecutionProvider"]


def trial_session(descriptor: Descriptor) -> Any:
    """One that is never run: onnxruntime finds a kernel for every op, or raises."""
    return _session(to_onnx(descriptor).SerializeToString(), _options(threads=1, optimise=False), Target())


def make_session(descriptor: Descriptor, constants: Sequence[Array], target: Target) -> Any:
    tiny = all(p.type.most_elements <= _TINY for p in (*descriptor.inputs, *descriptor.outputs, *descriptor.constants))
    threads = 1 if tiny else target.threads  # every session has a pool of its own
    if sum(constant.nbytes for constant in constants) > _CACHED_UP_TO_BYTES:
        return _with_external_weights(descriptor, constants, _options(threads), target)
    if target.gpus or sum(1 for _ in descriptor.all_ops()) < _CACHED_FROM_OPS:
        return _session(to_onnx(descriptor, constants).SerializeToString(), _options(threads), target)
    with target.folder() as folder:
        return _cached(descriptor, constants, threads, folder / "optimised.onnx")


def _cached(descriptor: Descriptor, constants: Sequence[Array], threads: int, path: Path) -> Any:
    if path.exists():
        with suppress(Exception):  # it cannot load every model that it saves
            return _session(path.read_bytes(), _options(threads, optimise=False), Target())
    model, options = to_onnx(descriptor, constants).SerializeToString(), _options(threads)
    options.optimized_model_filepath = str(path)
    try:
        return _session(model, options, Target())
    except Exception:  # perhaps only the saving failed
        path.unlink(missing_ok=True)
        return _session(model, _options(threads), Target())


def _with_external_weights(descriptor: Descriptor, constants: Sequence[Array], options: Any, target: Target) -> Any:
    """Weights bypass the protobuf, which saves copies and lifts its 2 GB limit."""
    weights = {
        port.id: onnxruntime().OrtValue.ortvalue_from_numpy(np.require(array, requirements=("C", "A")))
        for port, array in zip(descriptor.constants, constants, strict=True)
        if array.nbytes >= _EXTERNAL_FROM_BYTES and array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2
    }
    options.add_external_initializers(list(weights), list(weights.values()))
    with in_huge_pages():
        session = _session(to_onnx(descriptor, constants, frozenset(weights)).SerializeToString(), options, target)
    session.weights = weights  # it may go on reading them
    return session


def _session(model: bytes, options: Any, target: Target) -> Any:
    chosen = providers(target, onnxruntime().get_available_providers())
    return onnxruntime().InferenceSession(model, options, providers=chosen, enable_fallback=False)


def _options(threads: int, optimise: bool = True) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _SILENT
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next kernel needs those cores
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")  # a new pool spins too
    if not optimise:
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
