"""Run tensor programs with loops, branches and recursion across Ray actors."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from control_flow.errors import ActorLostError, CompileError, RemoteError
from ray_runtime.decorators import op, program

if TYPE_CHECKING:
    from ray_runtime.explain_plan import explain
    from ray_runtime.launchers.base import Unschedulable
    from ray_runtime.onnx_model import load_onnx, register_backend
    from ray_runtime.runtime import Runtime

__all__ = [
    "ActorLostError",
    "CompileError",
    "RemoteError",
    "Runtime",
    "Unschedulable",
    "explain",
    "load_onnx",
    "op",
    "program",
    "register_backend",
]

# Actors import this package too, and start faster without the compiler.
_ON_DEMAND = {
    "Runtime": "runtime",
    "Unschedulable": "launchers.base",
    "explain": "explain_plan",
    "load_onnx": "onnx_model",
    "register_backend": "onnx_model",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'ray_runtime' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ray_runtime.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return __all__
