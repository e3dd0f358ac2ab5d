"""Records what one host does. It wraps the host's parts while it is on, so that it costs nothing when off."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections import deque
from time import time_ns
from types import FrameType
from typing import Any, NamedTuple, cast

from control_flow import messages
from control_flow.actors import KernelActor, Step
from control_flow.engine.host import Host
from control_flow.engine.records import Kernel
from control_flow.engine.strand import Strand
from control_flow.errors import Line, is_ours
from op_kernels.python_op import PythonOp
from ray_runtime.transport.endpoint import Endpoint

MOST_EVENTS = 200_000  # for each actor; the oldest are dropped
_HOUSEKEEPING = (messages.Output, messages.Ended, messages.Unreachable)  # these belong to no run


class Mail(NamedTuple):
    """What a packet held. Its sender and its receiver describe it alike, which is how the two ends are paired."""

    peer: int
    contents: tuple[tuple[str, int, int, int | None], ...]  # each message's type, run, id and op
    tensor_bytes: int


class Event(NamedTuple):
    """Times are nanoseconds by the node's own clock."""

    kind: str  # "op", "program", "send" or "receive"
    name: str
    start: int
    end: int
    run: int | None
    line: Line | None
    calls: int = 1  # that a batch made as one
    mail: Mail | None = None


class MailTracer:
    """Records the packets that pass through an endpoint. That is all there is to record of the driver."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self._endpoint = endpoint
        self._send, self._receive = endpoint.send, endpoint.on_messages
        vars(endpoint).update(send=self.send, on_messages=self.receive)

    def stop(self) -> list[Event]:
        del vars(self._endpoint)["send"]
        self._endpoint.on_messages = self._receive
        return list(self.events)

    def send(self, to: int, batch: list[Any]) -> None:
        start, mail, line = time_ns(), _mail(to, batch), self.cause(batch)
        self._send(to, batch)
        self._note("send", start, mail, line)

    def receive(self, sender: int, batch: list[Any]) -> None:
        start, mail = time_ns(), _mail(sender, batch)
        self._receive(sender, batch)
        self._note("receive", start, mail, None)

    def cause(self, batch: list[Any]) -> Line | None:
        """The user's line that these messages are sent for."""
        return None

    def _note(self, kind: str, start: int, mail: Mail, line: Line | None) -> None:
        if mail.contents:
            self.events.append(Event(kind, "", start, time_ns(), mail.contents[0][1], line, mail=mail))


class Tracer(MailTracer):
    """Records a host's ops and its programs' statements too."""

    def __init__(self, host: Host) -> None:
        super().__init__(cast(Endpoint, host.port))
        self.host = host
        self.latest: Line | None = None  # of whatever ran last
        self.entered: Line | None = None  # the first block of the stretch that is running
        self._left_at: weakref.WeakKeyDictionary[Strand, Line | None] = weakref.WeakKeyDictionary()
        self._kernels, self._resume = dict(host.executor.kernels), host.resume
        self._blocks = {id: actor for id, actor in host.actors.items() if isinstance(actor, KernelActor)}
        host.executor.kernels.update({index: _TracedOp(kernel, self) for index, kernel in self._kernels.items()})
        host.actors.update({id: cast(KernelActor, _TracedBlock(block, self)) for id, block in self._blocks.items()})
        vars(host)["resume"] = self.resume

    def stop(self) -> list[Event]:
        self.host.executor.kernels.update(self._kernels)
        self.host.actors.update(self._blocks)
        del vars(self.host)["resume"]
        return super().stop()

    def resume(self, strand: Strand) -> None:
        """One stretch of a program's statements, from where it had to wait until it has to again."""
        self.entered, self.latest = _waiting_at(strand), self._left_at.get(strand)
        start = time_ns()
        self._resume(strand)
        end, line = time_ns(), self.entered or self.latest
        self.events.append(Event("program", line.function if line else "program", start, end, strand.scope.run, line))
        self._left_at[strand] = self.latest = _waiting_at(strand) or self.latest

    def cause(self, batch: list[Any]) -> Line | None:
        for message in batch:
            job = self.host.issuer.awaited.get(message.id) if type(message) is messages.Call else None
            if job and job.line:
                return Line(*job.line)
            if type(message) is messages.Token and self.host.actors:
                return (self.host.actors.get(message.actor) or next(iter(self.host.actors.values()))).line
        return _users_line(sys._getframe()) or self.latest


class _TracedBlock:
    def __init__(self, block: KernelActor, tracer: Tracer) -> None:
        self.line = block.line
        self._block = block
        self._tracer = tracer

    def receive(self, strand: Strand, value: int) -> Step:
        self._tracer.entered, self._tracer.latest = self._tracer.entered or self.line, self.line
        return self._block.receive(strand, value)


class _TracedOp:
    def __init__(self, kernel: Kernel, tracer: Tracer) -> None:
        self.where, self.batch = kernel.where, kernel.batch
        self._kernel = kernel
        self._tracer = tracer
        self._name = kernel.op.name if isinstance(kernel, PythonOp) else "read"
        self._line = _defined_at(kernel.function) if isinstance(kernel, PythonOp) else None

    def __call__(self, args: list[Any], keywords: tuple[str, ...] = (), on_heap: bool = True) -> Any:
        start = time_ns()
        try:
            return self._kernel(args, keywords, on_heap)
        finally:
            self._note(start, 1)

    def call_many(self, calls: list[Any]) -> list[Any]:
        start = time_ns()
        try:
            return self._kernel.call_many(calls)
        finally:
            self._note(start, len(calls))

    def _note(self, start: int, calls: int) -> None:
        tracer = self._tracer
        tracer.latest = self._line or tracer.latest
        tracer.events.append(Event("op", self._name, start, time_ns(), tracer.host.running, self._line, calls))


def _mail(peer: int, batch: list[Any]) -> Mail:
    of_runs = [message for message in batch if not isinstance(message, _HOUSEKEEPING)]
    contents = tuple(
        (type(m).__name__, m.run, getattr(m, "id", getattr(m, "strand", 0)), m.op if type(m) is messages.Call else None)
        for m in of_runs
    )
    return Mail(peer, contents, _tensor_bytes(of_runs))


def _tensor_bytes(part: Any) -> int:
    match part:
        case messages.Call(args=parts) | messages.Done(values=parts) | messages.Tree(items=parts) | list(parts):
            return sum(map(_tensor_bytes, parts))
        case messages.Value(value=value) | messages.Item(value=value):
            return _tensor_bytes(value)
        case messages.SmallTensor(data=buffer) | messages.Tensor(buffer=buffer):
            return len(buffer)
        case messages.Pickled(buffers=buffers):
            return sum(map(len, buffers[1:]))
    return 0


def _waiting_at(strand: Strand) -> Line | None:
    return _users_line(strand.greenlet.gr_frame) if strand.greenlet else None


def _users_line(frame: FrameType | None) -> Line | None:
    while frame is not None and (is_ours(file := frame.f_code.co_filename) or file == threading.__file__):
        frame = frame.f_back
    return frame and Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _defined_at(function: Any) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno, code.co_name) if code and not is_ours(code.co_filename) else None
