"""Groups steps into kernels that are as large as their places and back ends allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from op_kernels.backend import Backend, Choice, ask
from op_kernels.backends.numba import Numba
from op_kernels.join_kernels import Concatenate, Extend, Stack
from op_kernels.loop_kernel import Joins, LoopKernel, Shortcut
from op_kernels.onnx_front.describe import describe, describe_loop, loop_captures, region_inputs
from op_kernels.onnx_front.tree import Branch, Emitted, Loop, Model, Node, Step, Value, loops, makes, nodes, reads, walk
from op_kernels.region_kernel import Region, RegionKernel, Unchecked
from op_kernels.signature import Signature
from op_kernels.value_type import numpy_dtype

# A heavier iteration dwarfs the cost of a call, and would pay for copying its state in and out of a chunk.
_CHUNKED_UP_TO_BYTES = 2**24
_SHORTCUT_UP_TO_BYTES = 2**22  # a shortcut holds its own copy of the weights
_NOT_INTERRUPTIBLE = "could not be cancelled within these loops. It runs them in other kernels until this is compiled"


@dataclass(frozen=True)
class Backends:
    for_nodes: Sequence[Backend]  # in order of preference
    base: Backend  # the one that may be given branches and chunks of loops
    compiler: Numba  # takes over hot chunks


@dataclass(frozen=True)
class Kernel:
    """A class op that is yet to be made."""

    role: str
    target: type
    arguments: tuple[Any, ...]
    place: int
    describe: partial[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Group:
    steps: list[Step]
    place: int
    backend: Backend


class Regions:
    def __init__(self, model: Model, signature: Signature, backends: Backends, fuse: bool) -> None:
        self._opsets, self._signature, self._backends, self._fuse = model.opsets, signature, backends, fuse
        self.direct_inputs = _direct_inputs(model)

    def schedule(self, steps: Sequence[Step], alone: Sequence[Step] = ()) -> list[Group | Step]:
        """Groups in running order, among the steps that the program runs itself. Those include `alone`."""
        homes = {step: None if step in alone else self._home(step) for step in steps}
        needs = {step: reads(step) for step in steps}
        pending = list(steps)
        order: list[Group | Step] = []
        while pending:
            home = homes[pending[0]]
            if home is None:
                order.append(pending.pop(0))
                continue
            taken, left, late = [], [], set[Value]()
            for step in pending:
                if homes[step] == home and late.isdisjoint(needs[step]):
                    taken.append(step)
                else:
                    left.append(step)
                    late.update(makes(step))
            order += self._groups(taken, *home[:2])
            pending = left
        return order

    def kernel(self, group: Group, outputs: Sequence[Value]) -> Kernel:
        region = describe(group.steps, outputs, self._opsets)
        first = group.steps[0]
        choice = first.choice if isinstance(first, Node) else Choice(group.backend)
        assert choice is not None
        direct = {k: self.direct_inputs[v] for k, v in enumerate(region_inputs(group.steps)) if v in self.direct_inputs}
        arguments = (region, choice, Unchecked(self._signature, direct) if direct else None)
        return Kernel("region", RegionKernel, arguments, group.place, partial(self._report, region, choice))

    def chunked(self, loop: Loop) -> Kernel | None:
        """The kernel that runs this loop's iterations in chunks, if it may have one."""
        place, base, compiler = self._base_place(loop.steps), self._backends.base, self._backends.compiler
        if place is None or loops(loop.steps):
            return None
        region = describe_loop(loop, self._opsets)
        if region.weight_bytes > _CHUNKED_UP_TO_BYTES or self._objection(base, region):
            return None
        compiles = self._objection(compiler, region) is None
        report = partial(self._report, region, Choice(compiler if compiles else base))
        return Kernel("loop", LoopKernel, (region, base, compiler if compiles else None, _joins(loop)), place, report)

    def nest(self, loop: Loop) -> Kernel | None:
        """The shortcut through the iterations of a loop that has loops inside, if it may have one."""
        # It would be handed all of a sequence for each iteration that it then left to the program.
        if any(value.type.containers for value in (*loop_captures(loop), *(c.current for c in loop.carried))):
            return None
        return self._shortcut(loop.steps, partial(describe_loop, loop, self._opsets), _joins(loop))

    def whole(self, model: Model) -> Kernel | None:
        """The shortcut through a model that has loops, if it may have one."""
        return self._shortcut(model.steps, partial(describe, model.steps, model.outputs, self._opsets), {})

    def _shortcut(self, steps: Sequence[Step], make_region: Callable[[], Region], joins: Joins) -> Kernel | None:
        place, inner, compiler = self._base_place(steps), loops(steps), self._backends.compiler
        if place is None or not inner or any(emitted.padded for loop in inner for emitted in loop.emitted):
            return None
        region = make_region()
        if region.weight_bytes > _SHORTCUT_UP_TO_BYTES or self._objection(compiler, region):
            return None
        report = partial(_summary, region, Choice(compiler), {self._backends.base.name: _NOT_INTERRUPTIBLE})
        return Kernel("shortcut", Shortcut, (region, compiler, joins), place, report)

    def joiner(self, loop: Loop, emitted: Emitted, chunked: bool) -> Kernel:
        """The kernel that makes one value of what a loop emitted, at the place that has the items."""
        makers = [step for step in loop.steps if emitted.item in makes(step)] or loop.steps
        place = [node.place for node in nodes(makers)][-1:] or [0]
        if emitted.concatenated:
            return Kernel("concatenate", Concatenate, (emitted.whole.name, emitted.axis), place[0])
        if emitted.listed:
            return Kernel("extend", Extend, (chunked,), place[0])
        name = emitted.item.type.dtype
        dtype = numpy_dtype(name) if name else np.dtype(np.float32)
        return Kernel("stack", Stack, (emitted.whole.name, dtype, chunked, emitted.axis, emitted.reverse), place[0])

    def _home(self, step: Step) -> tuple[int, Backend, Step | None] | None:
        """Steps with equal homes may share a kernel."""
        if isinstance(step, Node):
            assert step.choice is not None
            return step.place, step.choice.backend, step if step.choice.casts else None
        if isinstance(step, Branch) and not loops([step]) and (place := self._base_place([step])) is not None:
            return (place, self._backends.base, None) if self._accepts(self._backends.base, [step]) else None
        return None

    def _base_place(self, steps: Sequence[Step]) -> int | None:
        """The one place at which the base back end may run all these steps."""
        plain = Choice(self._backends.base)
        places = {node.place if node.choice == plain else None for node in nodes(steps)}
        return places.pop() if self._fuse and len(places) == 1 else None

    def _groups(self, steps: list[Step], place: int, backend: Backend) -> list[Group]:
        if len(steps) == 1 or self._accepts(backend, steps):
            return [Group(steps, place, backend)]
        return [Group([step], place, backend) for step in steps]

    def _accepts(self, backend: Backend, steps: Sequence[Step]) -> bool:
        outputs = [value for step in steps for value in makes(step)]
        return isinstance(ask(backend, describe(steps, outputs, self._opsets).descriptor), Choice)

    def _objection(self, backend: Backend, region: Region) -> str | None:
        answer, compiler = ask(backend, region.descriptor), self._backends.compiler
        if isinstance(answer, str):
            return answer
        return compiler.rehearse(region.descriptor, region.constants) if backend is compiler else None

    def _report(self, region: Region, choice: Choice) -> dict[str, Any]:
        declined = {}
        for other in (*self._backends.for_nodes, self._backends.compiler):
            if other is not choice.backend:
                declined[other.name] = self._objection(other, region) or f"{choice.backend.name} is preferred"
        if choice.backend is self._backends.compiler:
            declined[self._backends.base.name] = "is second choice: it runs the loop until that is compiled"
        return _summary(region, choice, declined)


def _summary(region: Region, choice: Choice, declined: dict[str, str]) -> dict[str, Any]:
    return {
        "backend": choice.backend.name,
        "declined": declined,
        "casts": dict(choice.casts),
        "weight_bytes": region.weight_bytes,
        "descriptor": choice.adapt(region.descriptor).to_json(),
    }


def _joins(loop: Loop) -> Joins:
    emitted = enumerate(loop.emitted, len(loop.carried))
    return {position: Concatenate(e.whole.name, e.axis) for position, e in emitted if e.concatenated}


def _direct_inputs(model: Model) -> dict[Value, int]:
    """The inputs, with their positions, that go from the caller straight to the kernels, which check them.

    A split model with no loop is often one step of its caller's loop, whose state must not pass through one place.
    """
    if loops(model.steps) or not any(node.place for node in nodes(model.steps)):
        return {}
    direct = {value for node in nodes(model.steps) for value in reads(node)}.difference(model.outputs)
    for branch in (step for step in walk(model.steps) if isinstance(step, Branch)):
        direct.difference_update([branch.condition], *(arm.results for arm in branch.arms))
    return {value: position for position, value in enumerate(model.inputs) if value in direct}
