"""Records what one host does. It wraps the host's parts while it is on, so that it costs nothing when off."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, NamedTuple

from control_flow import messages
from control_flow.engine.host import Host
from control_flow.errors import Line

MOST_EVENTS = 500_000  # for each actor; the oldest are dropped


class Event(NamedTuple):
    """Times are the node's own clock, in microseconds."""

    kind: str  # "op", "program" or "message"
    name: str
    start: float
    duration: float
    line: Line | None
    details: dict[str, Any]


def _now() -> float:
    return time.time_ns() / 1000


class Tracer:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self._kernels, self._port = dict(host.executor.kernels), host.port
        self._resume = host.resume
        self._names = {route.index: route.name for route in host.routes.values()}
        host.executor.kernels.update({index: _TracedKernel(kernel, self) for index, kernel in self._kernels.items()})
        host.port = self
        host.resume = self.resume  # type: ignore[method-assign]
        self.pack, self.unpack = self._port.pack, self._port.unpack

    def stop(self) -> list[Event]:
        self.host.executor.kernels.update(self._kernels)
        self.host.port = self._port
        del self.host.resume
        return list(self.events)

    def resume(self, strand: Any) -> None:
        """One stretch of a program's statements, up to the line where it has to wait."""
        start, line = _now(), self._where(strand)
        self._resume(strand)
        line = self._where(strand) or line
        self.events.append(
            Event(
                "program", line.function if line else "program", start, _now() - start, line, {"run": strand.scope.run}
            )
        )

    def send(self, to: int, batch: list[messages.Message]) -> None:
        start = _now()
        self._port.send(to, batch)
        calls = [message for message in batch if isinstance(message, messages.Call)]
        job = self.host.issuer.awaited.get(calls[0].id) if calls else None
        line = Line(*job.line) if job and job.line else self.events[-1].line if self.events else None
        contents = [f"call {self._names.get(m.op, 'read')}" if m in calls else type(m).__name__.lower() for m in batch]  # type: ignore[union-attr]
        self.events.append(
            Event("message", ", ".join(dict.fromkeys(contents)), start, _now() - start, line, {"to": to})
        )

    def _where(self, strand: Any) -> Line | None:
        frame = strand.greenlet.gr_frame if strand.greenlet and strand.frames else None
        codes = {kernel.code for kernel in strand.frames[-1].kernels} if frame else set()
        while frame is not None and frame.f_code not in codes:
            frame = frame.f_back
        return frame and Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


class _TracedKernel:
    def __init__(self, kernel: Any, tracer: Tracer) -> None:
        self.where, self.batch = kernel.where, kernel.batch
        self._kernel = kernel
        self._tracer = tracer
        self._name = kernel.op.name if hasattr(kernel, "op") else "read"
        code = getattr(getattr(kernel, "function", None), "__code__", None)
        self._line = code and Line(code.co_filename, code.co_firstlineno, code.co_name)

    def __call__(self, args: list[Any], keywords: tuple[str, ...] = (), on_heap: bool = True) -> Any:
        return self._timed(self._kernel, args, keywords, on_heap)

    def call_many(self, calls: list[Any]) -> Any:
        return self._timed(self._kernel.call_many, calls)

    def _timed(self, function: Any, *args: Any) -> Any:
        start = _now()
        try:
            return function(*args)
        finally:
            details = {"run": self._tracer.host.running}
            self._tracer.events.append(Event("op", self._name, start, _now() - start, self._line, details))
