"""The op that runs a chunk of an ONNX loop's iterations.

Invariant: one call takes about `SLICE` seconds, or one iteration if that is longer. The program loops over
the calls, so a run can be cancelled, and other runs get their turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from op_kernels import background
from op_kernels.backend import Backend, Built, Declined
from op_kernels.build import Shared, build
from op_kernels.join_kernels import Concatenate
from op_kernels.region_kernel import Region
from op_kernels.value_type import Type

SLICE = 0.01
HOT = 0.02  # seconds spent in a loop before compiling it seems worth a core
_GROWTH = 16
_REMEMBERED = 1024
_TRIALS = 3  # chunks that the compiled loop gets to show its speed

Shapes = tuple[tuple[int, ...] | None, ...]


@dataclass
class _Pace:
    """What is known about this loop on inputs of one set of shapes. Times are the best seen, per iteration."""

    size: int = 0
    base: float = np.inf
    compiled: float = np.inf
    trials: int = 0

    def favours_compiled(self) -> bool:
        return self.trials < _TRIALS or self.compiled < self.base


class LoopKernel:
    def __init__(
        self, region: Region, backend: Backend, compiler: Backend | None, joins: Mapping[int, Concatenate]
    ) -> None:
        """`joins` is for the emitted lists, by position, that leave as one tensor."""
        self._region, self._compiler = region, compiler
        assert region.descriptor.loop is not None
        self._joins = {region.descriptor.loop.carried + position: join for position, join in joins.items()}
        self._base = build(backend, region.descriptor, region.constants)
        self._compiled: dict[tuple[int, ...], Shared | None] = {}  # by the inputs' ranks; None until built
        self._paces: dict[Shapes, _Pace] = {}
        self._spent = 0.0

    def __call__(self, start: int, size: int, limit: int, *inputs: Any) -> tuple[Any, ...]:
        """Returns (next start, next size, whether to go on, *carried, *emitted). A run begins with size 0."""
        arguments = self._region.complete(inputs, first=1) if self._region.defaults else inputs
        shapes = tuple([getattr(argument, "shape", None) for argument in arguments])
        pace = self._pace(shapes)
        size = pace.size or size or 1  # state that grows has new shapes each time
        began = perf_counter()
        stop, again, *results = self._run(start, min(start + size, limit), arguments, shapes, pace)
        seconds = perf_counter() - began
        self._spent += seconds
        pace.size = max(1, min(max(size, (stop - start) * _GROWTH), int((stop - start) * SLICE / max(seconds, 1e-7))))
        for position, join in self._joins.items():
            results[position] = join(results[position])
        return stop, pace.size, again and stop < limit, *results

    def _pace(self, shapes: Shapes) -> _Pace:
        pace = self._paces.get(shapes)
        if pace is None:
            if len(self._paces) >= _REMEMBERED:
                self._paces.clear()
            pace = self._paces[shapes] = _Pace()
        return pace

    def _run(self, start: int, stop: int, arguments: Sequence[Any], shapes: Shapes, pace: _Pace) -> Sequence[Any]:
        compiled = self._compiled_for(shapes) if pace.favours_compiled() else None
        if compiled is not None:
            try:
                results, seconds = _timed(compiled.run, start, stop, arguments)
                pace.compiled, pace.trials = min(pace.compiled, seconds), pace.trials + 1
                return results
            except Declined:
                pass  # the base back end gives the result, or the error
        try:
            results, seconds = _timed(self._base.run, start, stop, arguments)
        except Exception as error:
            raise self._region.failure(error) from error
        pace.base = min(pace.base, seconds)
        if compiled is not None:  # the input was good, so it would be declined again
            pace.compiled, pace.trials = np.inf, _TRIALS
        return results

    def _compiled_for(self, shapes: Shapes) -> Shared | None:
        if self._compiler is None or self._spent < HOT:
            return None
        ranks = tuple([len(shape or ()) for shape in shapes])
        if ranks not in self._compiled:
            self._compiled[ranks] = None
            background.submit(self._compile, self._compiler, ranks)
        return self._compiled[ranks]

    def _compile(self, compiler: Backend, ranks: tuple[int, ...]) -> None:
        descriptor = self._region.descriptor
        inputs = [
            replace(port, type=Type(port.type.dtype, (None,) * rank))
            for port, rank in zip(descriptor.inputs, (0, *ranks), strict=True)
        ]
        self._compiled[ranks] = build(compiler, replace(descriptor, inputs=tuple(inputs)), self._region.constants)


def _timed(chunk: Built, start: int, stop: int, arguments: Sequence[Any]) -> tuple[Sequence[Any], float]:
    began = perf_counter()
    results = chunk(start, stop, *arguments)
    return results, (perf_counter() - began) / (results[0] - start)
