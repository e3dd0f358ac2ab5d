"""Lets compiled code take over a kernel's work once that is hot, and for as long as it saves time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from op_kernels import background
from op_kernels.backend import Backend, Declined
from op_kernels.build import Shared, build
from op_kernels.descriptor import Port
from op_kernels.region_kernel import Region

HOT = 0.02  # seconds spent on the work before compiling it seems worth a core
CREDIT = 0.01  # seconds that compiled code may lose, out of what it has saved, before it has to rest
_FIRST_REST, _LONGEST_REST = 20, 20 * 2**10  # times what it lost


class Takeover:
    def __init__(self, region: Region, compiler: Backend) -> None:
        self._region, self._compiler = region, compiler
        self._built: dict[tuple[int, ...], Shared | None] = {}  # by the inputs' ranks; None until it is built
        self._spent, self._credit, self._rest, self._rests_until = 0.0, CREDIT, _FIRST_REST, 0.0

    def heat(self, seconds: float) -> None:
        self._spent += seconds

    def attempt(self, span: tuple[int, ...], inputs: Sequence[Any], rival: float) -> Sequence[Any] | None:
        """The results, or None if the caller has to do the work, for its result or its error.

        `span` is a chunk's start and stop, or empty. `rival` is the caller's seconds for an iteration, or for it all.
        """
        began = perf_counter()
        built = self._built_for(inputs) if self._spent >= HOT and began >= self._rests_until else None
        if built is None:
            return None
        try:
            results = built.run(*span, *inputs)
        except Declined:
            self._account(began, 0.0)
            return None
        self._account(began, rival * (results[0] - span[0]) if span else rival)
        return results

    def _account(self, began: float, worth: float) -> None:
        """Rests double while the losses go on, so that they come to almost nothing. No input rules it out for good."""
        now = perf_counter()
        self._credit += worth - (now - began)
        if self._credit > CREDIT:
            self._credit, self._rest = CREDIT, _FIRST_REST
        elif self._credit < 0:
            self._rests_until = now - self._credit * self._rest
            self._credit, self._rest = 0.0, min(2 * self._rest, _LONGEST_REST)

    def _built_for(self, inputs: Sequence[Any]) -> Shared | None:
        ranks = tuple([(value[0].ndim if value else 0) if type(value) is list else value.ndim for value in inputs])
        if ranks not in self._built:
            self._built[ranks] = None
            background.submit(self._compile, ranks)
        return self._built[ranks]

    def _compile(self, ranks: tuple[int, ...]) -> None:
        descriptor = self._region.descriptor
        inputs = tuple(map(_ranked, descriptor.inputs, (0, *ranks) if descriptor.loop else ranks))
        self._built[ranks] = build(self._compiler, replace(descriptor, inputs=inputs), self._region.constants)


def _ranked(port: Port, rank: int) -> Port:
    is_known = port.type.is_tensor and port.type.shape is not None
    return port if is_known else replace(port, type=port.type.with_shape((None,) * rank))
