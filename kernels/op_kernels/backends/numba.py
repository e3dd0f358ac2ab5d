"""The numba back end: `numba_loops`, behind select, check and build."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Sequence

from op_kernels import numba_loops
from op_kernels.backend import Backend, Built, Declined, Offer, Target
from op_kernels.descriptor import NESTED_LOOP, Descriptor
from op_kernels.identity import Array
from op_kernels.numba_loops.tensors import DTYPES
from op_kernels.to_onnx import to_onnx


class Numba(Backend):
    name = "numba"

    @property
    def version(self) -> str:
        return importlib.metadata.version("numba")

    def select(self, descriptor: Descriptor) -> Offer:
        return Offer(DTYPES if _has_loop(descriptor) else None)

    def check(self, descriptor: Descriptor) -> str | None:
        if not _has_loop(descriptor):
            return "runs only loops"
        if importlib.util.find_spec("numba") is None:
            return "is not installed"
        return numba_loops.check(to_onnx(descriptor))

    def rehearse(self, descriptor: Descriptor, constants: Sequence[Array]) -> str | None:
        """The rest of `check`, which takes the constants' values. Without the ranks it has to wait for a run."""
        try:
            if all(port.type.shape is not None for port in descriptor.inputs):
                numba_loops.translate(to_onnx(descriptor, constants), descriptor.loop)
        except Declined as reason:
            return str(reason)
        return None

    def build(self, descriptor: Descriptor, constants: Sequence[Array], target: Target) -> Built:
        """The ranks of the descriptor's inputs must be known. What it builds may raise `Declined` too."""
        translation = numba_loops.translate(to_onnx(descriptor, constants), descriptor.loop)
        with target.folder() as folder:
            return numba_loops.load(translation, folder)


def _has_loop(descriptor: Descriptor) -> bool:
    return descriptor.loop is not None or any((op.domain, op.type) == NESTED_LOOP for op in descriptor.all_ops())
