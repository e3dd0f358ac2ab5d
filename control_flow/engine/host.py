"""The fusion actor: any number of ops and control actors as one op actor. Messages in, messages out.

It only dispatches; arrows between its members are plain calls. Whoever owns it feeds `receive`, calls `step`
while it is `busy`, and carries what it hands to its port. It keeps nothing for a run but what is in flight.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from greenlet import getcurrent, greenlet

from control_flow import messages
from control_flow.actors import Actor, EntranceActor, ExitActor, SwitchActor
from control_flow.engine.executor import Executor
from control_flow.engine.fiber import Fiber
from control_flow.engine.issuer import Issuer
from control_flow.engine.reading import BUILTIN_KERNELS
from control_flow.engine.records import Boundary, Clock, Job, Port, Route
from control_flow.engine.scope import Scope
from control_flow.engine.strand import Strand
from control_flow.messages import ID_BITS, Context, Message
from control_flow.specs import ProgramSpec

IDLE_GREENLETS = 128  # kept for reuse, since making one costs more than a short run
_NO_CONTEXT = Context({}, 0, 0)


class Host:
    def __init__(self, index: int, serial: int, place: str, port: Port, boundary: Boundary, clock: Clock) -> None:
        self.index = index
        self.place = place
        self.port = port
        self.boundary = boundary
        self.clock = clock
        self.routes: dict[str, Route] = {}
        self.actors: dict[int, Actor] = {}
        self.entrances: dict[FunctionType | CodeType, EntranceActor] = {}
        self.programs: dict[int, ProgramSpec] = {}
        self.constants: dict[int, Any] = {}  # the programs' global tensors, by identity
        self.tiny_reads: set[str] = set()  # reads in the source whose value was tiny last time
        self.issuer = Issuer(self, serial << ID_BITS)
        self.executor = Executor(self)
        self.executor.kernels.update(BUILTIN_KERNELS)
        self.scopes: set[Scope] = set()
        self.streams: dict[int, Scope] = {}
        self.visiting: dict[int, Strand] = {}  # strands whose token is on another host
        self.runnable: deque[Fiber] = deque()
        self.paused: deque[Fiber] = deque()
        self.running: int | None = None
        self.runs_with_mail: set[int] = set()
        self.hub = getcurrent()
        self.outbox: dict[int, list[Message]] = {}
        self._drops: dict[int, list[Message]] = {}
        self._ended = messages.Ended(0, frozenset())
        self._idle: list[greenlet] = []
        self._starting: list[Fiber] = []
        self._handlers: dict[type, Callable[[int, Any], object]] = {
            messages.Call: self.executor.on_call,
            messages.Value: self.executor.on_value,
            messages.Forward: self.executor.on_forward,
            messages.Drop: self.executor.on_drop,
            messages.Done: self.issuer.on_done,
            messages.Token: self._on_token,
            messages.Credit: self._on_credit,
        }

    @property
    def busy(self) -> bool:
        return bool(self.runnable or self.executor.ready)

    @property
    def has_mail(self) -> bool:
        return bool(self.runs_with_mail or self.outbox or self.issuer.expired)

    def receive(self, sender: int, batch: list[Any]) -> None:
        for message in batch:
            if message.__class__ is messages.Ended:
                self._on_ended(sender, message)
            elif message.run >= self._ended.horizon or message.run in self._ended.live:
                self._handlers[message.__class__](sender, message)
        batch.clear()

    def step(self) -> None:
        """One round: the programs that can go on, then the ops that can run, then the mail."""
        runnable, clock = self.runnable, self.clock
        clock.due = False
        while runnable:
            self.resume(runnable.popleft())
            if clock.due:
                break
        if self.executor.ready:
            self.executor.run_ready()
        self.running = None
        self.flush(ends_round=True)

    def resume_paused(self) -> None:
        self.runnable.append(self.paused.popleft())

    def post(self, to: int, message: Any, is_urgent: bool = True) -> None:
        """Mail is urgent if another place could be working on it."""
        if is_urgent:
            self.runs_with_mail.add(message.run)
        if to in self.outbox:
            self.outbox[to].append(message)
        else:
            self.outbox[to] = [message]

    def flush(self, ends_round: bool = False) -> None:
        """Within a round, a drop goes only along with other mail."""
        if self.issuer.unsent:
            self.issuer.dispatch()
        expired = self.issuer.expired
        while expired:
            run, id, holders = expired.popleft()
            for holder in holders:
                self._drops.setdefault(holder, []).append(messages.Drop(run, id))
        if self._drops:
            for to in [to for to in self._drops if ends_round or to in self.outbox]:
                self.outbox.setdefault(to, []).extend(self._drops.pop(to))
        if self.outbox:
            outbox, self.outbox = self.outbox, {}
            for to, batch in outbox.items():
                self.port.send(to, batch)
        self.runs_with_mail.clear()

    def start_program(self, job: Job) -> None:
        strand = Strand(self, Scope(job.run, job.context or _NO_CONTEXT))
        strand.task = lambda: strand.serve(job, self.programs[job.op])
        self.scopes.add(strand.scope)
        self.resume(strand)

    def close(self) -> None:
        """Unwinds every strand. A suspended greenlet is never collected, and would keep the whole host alive."""
        self._on_ended(messages.DRIVER, messages.Ended(2**62, frozenset()))
        while self.runnable:
            self.resume(self.runnable.popleft())
        while self._idle:
            self._idle.pop().throw()

    def live_frames(self) -> int:
        """Open frames, and calls and values that are kept for one."""
        frames = sum(len(strand.frames) + 1 for scope in list(self.scopes) for strand in list(scope.strands))
        issued = len(self.issuer.unsent) + len(self.issuer.awaited)
        return frames + issued + len(self.executor.slots) + len(self.executor.ready)

    def resume(self, strand: Fiber) -> None:
        self.running = strand.scope.run
        if strand.greenlet is None:
            strand.greenlet = self._idle.pop() if self._idle else greenlet(self._run_strands, self.hub)
            self._starting.append(strand)
        strand.greenlet.switch()

    def _run_strands(self) -> None:
        while True:
            self._starting.pop().run()
            if len(self._idle) >= IDLE_GREENLETS:
                return
            self._idle.append(getcurrent())
            self.hub.switch()

    def _on_token(self, sender: int, token: messages.Token) -> None:
        strand = self.visiting.pop(token.strand, None)
        if strand is not None:
            strand.returned = token.actor, token.value
            strand.wake()
        elif isinstance(actor := self.actors.get(token.actor), SwitchActor | ExitActor):
            self.post(sender, messages.Token(token.run, token.strand, *actor.receive(token, token.value), token.branch))

    def _on_credit(self, sender: int, credit: messages.Credit) -> None:
        if (scope := self.streams.get(credit.run)) is not None:
            scope.credit += credit.items
            for strand in scope.strands:
                strand.wake()

    def _on_ended(self, sender: int, ended: messages.Ended) -> None:
        self._ended = ended
        for scope in self.scopes:
            if not self._lives(scope.run):
                scope.cancel()
        self.runnable += [strand for strand in self.paused if strand.scope.cancelled]
        self.paused = deque(strand for strand in self.paused if not strand.scope.cancelled)
        self._forget_ended_runs()
        if ended.ask:
            self.port.send(sender, [messages.Ended(ended.horizon, frozenset())])

    def _forget_ended_runs(self) -> None:
        issuer, executor, lives = self.issuer, self.executor, self._lives
        issuer.unsent = [job for job in issuer.unsent if lives(job.run)]
        issuer.awaited = {id: job for id, job in issuer.awaited.items() if lives(job.run)}
        executor.slots = {id: slot for id, slot in executor.slots.items() if lives(slot.run)}
        executor.ready = deque(job for job in executor.ready if lives(job.run))

    def _lives(self, run: int) -> bool:
        return run >= self._ended.horizon or run in self._ended.live
