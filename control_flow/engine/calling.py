"""The upper layer of a strand: calling ops, from a kernel or from plain Python, and keeping effects in order."""

from __future__ import annotations

import dis
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from control_flow import messages
from control_flow.actors import MAX_DEPTH, apply, too_deep
from control_flow.engine.heap import Heap
from control_flow.engine.records import HELD, PENDING, Cell, Failure, Job, Route
from control_flow.errors import Line, record
from control_flow.specs import OpSpec, ProgramSpec, unwrapped

WINDOW = 64  # calls that one program may have in flight
OVERLAPPING_HOPS = 6  # deeper than this, calls of programs at other places go one at a time


class Calling(Heap):
    def issue(
        self, callee: Any, args: list[Any], keywords: tuple[str, ...], line: Line, parts: int | None, group: Any
    ) -> Any:
        """Starts a call. Returns its cell, or with `parts` one cell for each."""
        if not isinstance(callee, OpSpec):
            callee, keywords = self.unwrap(callee, args, keywords)
            if not isinstance(callee, OpSpec | ProgramSpec) or not self.is_elsewhere(callee):
                return self.call_plainly(callee, args, keywords)
        route = self.host.routes.get(callee.key) or self._unknown(callee)
        if route.has_effects:
            self._take_turn(route, group)
        if self.scope.outstanding >= WINDOW:
            self.wait_for_calls(WINDOW // 2)
        job = self._send(route, args, keywords, parts, line)
        outputs = job.outputs
        if route.is_program and (route.has_effects or self.scope.context.hops >= OVERLAPPING_HOPS):
            self.wait_for_calls(0)
        return outputs[0] if parts is None else outputs

    def call_now(self, callee: Any, args: list[Any], keywords: tuple[str, ...]) -> Any:
        """A fused call: the op is here, and so are its arguments."""
        if not isinstance(callee, OpSpec):
            callee, keywords = self.unwrap(callee, args, keywords)
            if not isinstance(callee, OpSpec):
                return self.call_plainly(callee, args, keywords)
        route = self.host.routes.get(callee.key) or self._unknown(callee)
        kernel = self.host.executor.kernels.get(route.index)
        if kernel is None or kernel.batch:
            return self._call_and_wait(route, args, keywords)
        if route.has_effects:
            self._take_turn(route, None)
        try:
            return kernel(args, keywords)
        except Exception as error:
            record(error, kernel.where)
            raise

    def call_awaited(self, callee: Any, args: list[Any], keywords: tuple[str, ...]) -> Any:
        """A fused call whose arguments may be cells. Their values are lent to the op, and stay off the heap."""
        for index in range(len(args)):
            if args[index].__class__ is Cell:
                if args[index].state == PENDING:
                    self.await_cell(args[index])
                is_lent = args[index].state == HELD and args[index].value.__class__ is not Failure
                args[index] = args[index].value if is_lent and isinstance(callee, OpSpec) else self.force(args[index])
        if self.scope.run in self.host.runs_with_mail:
            self.host.flush()
        return self.call_now(callee, args, keywords)

    def call_blocking(self, op: OpSpec, args: list[Any], keywords: tuple[str, ...], caller: FrameType) -> Any:
        """An op call that the compiler did not see: it ends, or raises, before the statement goes on."""
        self.barrier()
        if self.clock.due:
            self.pause()
        if caller.f_lasti in _discarding_offsets(caller.f_code):
            self.note_effect(op)
        return self.call_now(op, args, keywords)

    def call_plainly(self, callee: Any, args: list[Any], keywords: tuple[str, ...]) -> Any:
        self.force_all(args)
        self.barrier()
        try:
            return apply(callee, args, keywords)
        finally:
            args.clear()

    def note_effect(self, callee: Any) -> None:
        """The driver hears of an effect before it happens, so that it never replays one."""
        if not self.scope.has_effects:
            self.scope.has_effects = True
            name = callee.name if isinstance(callee, OpSpec | ProgramSpec | Route) else repr(callee)
            self.host.port.send(messages.DRIVER, [messages.Effect(self.scope.run, name)])

    def is_elsewhere(self, callee: OpSpec | ProgramSpec) -> bool:
        if isinstance(callee, OpSpec):
            return True
        route = self.host.routes.get(callee.key) if callee.place else None
        return route is not None and route.index not in self.host.programs and not callee.is_generator

    @staticmethod
    def spread(*args: Any, **kwargs: Any) -> tuple[list[Any], tuple[str, ...]]:
        return [*args, *kwargs.values()], tuple(kwargs)

    def unwrap(self, callee: Any, args: list[Any], keywords: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
        """Moves what partials and methods have bound into `args`."""
        while not isinstance(callee, OpSpec | ProgramSpec | FunctionType):
            if isinstance(callee, partial):
                named = [name for name in callee.keywords if name not in keywords]
                args[:] = [*callee.args, *args, *(callee.keywords[name] for name in named)]
                keywords = (*keywords, *named)
            elif isinstance(callee, MethodType):
                args.insert(0, callee.__self__)
            elif isinstance(callee, type):
                break
            inner = unwrapped(callee)
            if inner is None:
                break
            callee = inner
        return callee, keywords

    def _call_and_wait(self, route: Route, args: list[Any], keywords: tuple[str, ...]) -> Any:
        if route.has_effects:
            self._take_turn(route, None)
        job = self._send(route, args, keywords, None, None)
        job.catches = True
        cell: Cell = job.outputs[0]
        self.await_cell(cell)
        self.borrowed = False
        if cell.state == HELD and cell.value.__class__ is Failure:
            box, cell.value = [cell.value.error], None
            raise box.pop()  # a traceback must not lead back to its own error
        return self.force(cell)

    def _send(
        self, route: Route, args: list[Any], keywords: tuple[str, ...], parts: int | None, line: Line | None
    ) -> Job:
        scope = self.scope
        context = scope.context
        to = context.replicas.get(route.host, route.host) if context.replicas else route.host
        self.detach(args, to)
        if scope.aborted:
            self.abort()
        self.unsettled = True
        if not route.is_program:
            return self.host.issuer.call(scope, route.index, to, args, keywords, parts, line)
        depth = self.depth + len(self.frames)
        if depth >= MAX_DEPTH:
            raise too_deep(line or Line("", 0, route.name))
        job = self.host.issuer.call(scope, route.index, to, args, keywords, parts, line)
        job.context = messages.Context(context.replicas, depth, context.hops + 1)
        return job

    def _take_turn(self, route: Route, group: list[str] | None) -> None:
        """Calls on class ops keep program order, except one comprehension's on different instances."""
        if not group or route.owner in group:
            self.barrier()
            if group:
                group.clear()
        if group is not None:
            group.append(route.owner)
        if not route.is_program:
            self.note_effect(route)

    def _unknown(self, callee: OpSpec | ProgramSpec) -> Route:
        raise RuntimeError(
            f"op `{callee.name}` has no actor in this runtime. "
            "Make and import ops, and their instances, outside the program and before the Runtime."
        )


@lru_cache(maxsize=1024)
def _discarding_offsets(code: CodeType) -> frozenset[int]:
    """Where a frame stands while it makes a call whose result it throws away."""
    steps = list(dis.get_instructions(code))
    pairs = [(before, after) for before, after in pairwise(steps) if after.opname == "POP_TOP"]
    return frozenset(offset for before, after in pairs for offset in range(before.offset, after.offset))
