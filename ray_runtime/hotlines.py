"""Lets the thread that waits for a lone run talk to its actor itself, since waking a thread costs more than a run.

A hotline is a second link to an actor, which carries only a call and its answer. The dispatcher knows the run as
it knows any other, and deals with everything but a plain success. Ctrl-C may cut a read or write short, so a line
that an exception has passed through is thrown away.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident

from ray_runtime.dispatcher import Dispatcher
from ray_runtime.fleet import Life, Member
from ray_runtime.launchers.base import Died, in_thread
from ray_runtime.results import Reply
from ray_runtime.runs import Run
from ray_runtime.transport.endpoint import Endpoint

SPIN = 0.0005  # seconds that a caller polls for its answer, if the last one came as soon


@dataclass(eq=False)
class _Hotline:
    member: Member
    life: Life
    endpoint: Endpoint
    caller: int = 0  # the thread that holds it
    spin: float = 0.0

    def ring(self) -> None:
        if get_ident() != self.caller:
            self.endpoint.wake()


class Hotlines:
    def __init__(self, dispatcher: Dispatcher, on_broken: Callable[[int], None]) -> None:
        self.is_tapped = False  # a timeline watches the dispatcher's mail, so every run goes that way
        self._dispatcher = dispatcher
        self._fleet = dispatcher.fleet
        self._on_broken = on_broken
        self._spin = SPIN if dispatcher.fleet.launcher.has_own_processes else 0.0  # a thread would want the GIL
        self._idle: dict[Member, _Hotline] = {}  # whoever takes one out owns it
        self._opened: dict[Member, Life] = {}

    def run(self, run: Run, reply: Reply) -> bool:
        """Returns once the reply is settled, or False at once if the run has to go through the dispatcher."""
        dispatcher, line = self._dispatcher, None
        try:
            with dispatcher.turn:
                if self.is_tapped or not dispatcher.could_start_alone(run) or not (line := self._take(run)):
                    return False
                call = dispatcher.start_alone(run, line.endpoint.own.host)
            line.endpoint.send(line.member.index, [call])
            self._wait(line, reply)
            done, line = line, None  # once it is back, it may be another thread's
            self._put_back(done)
        except BaseException:
            self._opened.clear()
            if line is not None:
                line.endpoint.close()
            raise
        return True

    def close(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._idle.popitem()[1].endpoint.close()

    def _wait(self, line: _Hotline, reply: Reply) -> None:
        patience, began, line.caller = self._dispatcher.timeout, time.perf_counter(), get_ident()
        reply.wake = line.ring
        while not reply.is_settled:
            if not line.endpoint.drain(patience, line.spin):
                self._dispatcher.endpoint.wake()  # it fell asleep before there was this deadline to keep
        line.spin = self._spin if time.perf_counter() - began < SPIN else 0.0

    def _take(self, run: Run) -> _Hotline | None:
        member = self._fleet.members[run.home]
        line = self._idle.pop(member, None)
        if line is not None:
            if line.life is member.life:
                return line
            line.endpoint.close()
        if self._opened.get(member) is not member.life:
            self._opened[member] = member.life
            in_thread(self._open, member, member.life)
        return None

    def _open(self, member: Member, life: Life) -> None:
        """Where no link can be made, as from a Ray client, the dispatcher goes on carrying every run."""
        endpoint = self._fleet.new_endpoint()
        endpoint.on_messages, endpoint.on_broken = self._dispatcher.on_answer, self._on_broken
        with contextlib.suppress(Died):
            if self._fleet.connect(endpoint, member, life):
                self._put_back(_Hotline(member, life, endpoint))
                return
        endpoint.close()

    def _put_back(self, line: _Hotline) -> None:
        if self._idle.setdefault(line.member, line) is not line:
            line.endpoint.close()
        if self._dispatcher.is_closed:
            self.close()
