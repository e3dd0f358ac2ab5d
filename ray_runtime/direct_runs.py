"""Runs an inline ONNX model on the thread that waits for it, with the kernels of its actor.

Handing a run to the actor's thread and back takes as long as a short model does. A model's kernels keep no state,
suit any thread and return soon, so nothing but the time can tell the difference.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import Context
from types import FrameType
from typing import Any

from control_flow.engine.host import Host
from control_flow.errors import annotate, record
from control_flow.specs import OpSpec
from op_kernels.identity import take
from op_kernels.python_op import caller
from ray_runtime.plan import Entry


class DirectRun:
    """Takes the place of a strand, for a program whose every op is on one host."""

    def __init__(self, host: Host, is_cancelled: Callable[[], bool]) -> None:
        self._host = host
        self._is_cancelled = is_cancelled

    def run(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return Context().run(self._run, entry, args, kwargs)  # free of the caller's `np.errstate`, as an actor is

    def _run(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller.set(self)
        try:
            box = [entry.target.function(*args, **kwargs)]
        except Exception as error:
            record(error, f'program `{entry.route.name}` (place "{entry.route.place}")')
            annotate(error)
            raise
        return take(box, 0)

    def call_blocking(self, op: OpSpec, args: list[Any], keywords: tuple[str, ...], frame: FrameType) -> Any:
        if self._is_cancelled():
            raise CancelledError
        kernel = self._host.executor.kernels[self._host.routes[op.key].index]
        try:
            return kernel(args, keywords)
        except Exception as error:
            record(error, kernel.where)
            raise
