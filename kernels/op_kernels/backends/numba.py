"""The numba back end: `numba_loops`, behind select, check and build."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from op_kernels import numba_loops
from op_kernels.backend import Backend, Built, Declined, Offer, Target
from op_kernels.descriptor import Descriptor, Op, Port
from op_kernels.identity import Array
from op_kernels.numba_loops.tensors import DTYPES
from op_kernels.to_onnx import to_onnx
from op_kernels.value_type import Type, numpy_dtype

_LITERAL_UP_TO = 2**14  # elements: the shapes of constants up to this size are compiled in


class Numba(Backend):
    name = "numba"

    @property
    def version(self) -> str:
        return importlib.metadata.version("numba")

    def select(self, descriptor: Descriptor) -> Offer:
        return Offer(DTYPES if descriptor.loop else None)

    def check(self, descriptor: Descriptor) -> str | None:
        if descriptor.loop is None:
            return "runs only loops"
        if importlib.util.find_spec("numba") is None:
            return "is not installed"
        return numba_loops.check(_Body(descriptor).model(None))

    def rehearse(self, descriptor: Descriptor, constants: Sequence[Array]) -> str | None:
        """The rest of `check`, which takes the constants' values. Without the ranks it has to wait for a run."""
        try:
            if all(port.type.shape is not None for port in descriptor.inputs):
                _Body(descriptor).translate(constants)
        except Declined as reason:
            return str(reason)
        return None

    def build(self, descriptor: Descriptor, constants: Sequence[Array], target: Target) -> Built:
        """The ranks of the descriptor's inputs must be known."""
        body = _Body(descriptor)
        translation = body.translate(constants)
        with target.folder() as folder:
            return body.as_chunk(numba_loops.load(translation, folder), constants)


class _Body:
    """The descriptor in the form of a Loop's body. Rows taken by the iteration number become scanned inputs."""

    def __init__(self, descriptor: Descriptor) -> None:
        form = descriptor.loop
        assert form is not None
        self._descriptor, self._form = descriptor, form
        carried, captured = descriptor.inputs[1 : 1 + form.carried], descriptor.inputs[1 + form.carried :]
        self._large = [port for port in descriptor.constants if _size(port) > _LITERAL_UP_TO]
        self._outer = {port.id: port for port in (*captured, *self._large)}
        self.scans = [op for op in descriptor.ops if self._is_scan(op)]
        self.arguments = [*carried, *(self._outer[op.inputs[0]] for op in self.scans), *self._outer.values()]

    def _is_scan(self, op: Op) -> bool:
        takes_row = (op.domain, op.type, op.attributes.get("axis", 0)) == ("", "Gather", 0)
        return takes_row and op.inputs[0] in self._outer and op.inputs[1] == self._descriptor.inputs[0].id

    def model(self, constants: Sequence[Array] | None) -> onnx.ModelProto:
        old = self._descriptor
        rows = [Port(op.outputs[0], self._outer[op.inputs[0]].type.with_shape(None)) for op in self.scans]
        going, carried = Port("going", Type("bool", ())), self.arguments[: self._form.carried]
        small = [index for index, port in enumerate(old.constants) if port not in self._large]
        body = replace(
            old,
            inputs=(old.inputs[0], going, *carried, *rows, *self._outer.values()),
            ops=tuple(op for op in old.ops if not self._is_scan(op)),
            constants=tuple(old.constants[index] for index in small),
        )
        return to_onnx(body, None if constants is None else [constants[index] for index in small])

    def translate(self, constants: Sequence[Array]) -> numba_loops.Translation:
        types = [(numpy_dtype(port.type.dtype or ""), len(port.type.shape or ())) for port in self.arguments]
        try:
            return numba_loops.translate(self.model(constants), self._form.carried, len(self.scans), types)
        except numba_loops.Declined as declined:
            raise Declined(declined.reason) from None

    def as_chunk(self, compiled: numba_loops.Chunk, constants: Sequence[Array]) -> Built:
        old, first_emitted = self._descriptor, 2 + self._form.carried
        large = [array for port, array in zip(old.constants, constants, strict=True) if port in self._large]
        given = [port.id for port in (*old.inputs[1:], *self._large)]
        positions = [given.index(port.id) for port in self.arguments]
        lists = [index for index, listed in enumerate(self._form.listed, first_emitted) if listed]

        def chunk(start: int, stop: int, *inputs: Array) -> Sequence[Any]:
            values = (*inputs, *large)
            try:
                results = list(compiled(start, stop, True, *[values[position] for position in positions]))
            except numba_loops.Declined as declined:
                raise Declined(declined.reason) from None
            for index in lists:
                results[index] = [np.array(row) for row in results[index]]
            return results

        return chunk


def _size(port: Port) -> int:
    return math.prod(dim for dim in port.type.shape or () if isinstance(dim, int))
