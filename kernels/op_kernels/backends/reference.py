"""The `onnx.reference` back end: NumPy, for single ops that nothing faster has. Its control flow is not trusted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from op_kernels.backend import Backend, Built, Target
from op_kernels.descriptor import Descriptor, Port
from op_kernels.identity import Array, cast
from op_kernels.to_onnx import to_onnx
from op_kernels.value_type import numpy_dtype


class Reference(Backend):
    name = "reference"
    version = onnx.__version__

    def check(self, descriptor: Descriptor) -> str | None:
        if descriptor.loop or any(op.bodies for op in descriptor.ops):
            return "does not run control flow"
        if len(descriptor.ops) != 1:
            return "runs only single ops"
        try:
            _evaluator(descriptor)
        except Exception as error:  # it raises many kinds for an op that it lacks
            return str(error).partition("\n")[0][:120]
        return None

    def build(self, descriptor: Descriptor, constants: Sequence[Array], target: Target) -> Built:
        evaluator = _evaluator(descriptor)
        names = [port.id for port in (*descriptor.inputs, *descriptor.constants)]

        def run(*arguments: Any) -> Sequence[Any]:
            with np.errstate(all="ignore"):  # ONNX's arithmetic is IEEE's, with no warnings
                results = evaluator.run(None, dict(zip(names, (*arguments, *constants), strict=True)))
            return [_conform(result, port) for result, port in zip(results, descriptor.outputs, strict=True)]

        return run


class Optional(OpRun):
    """The stock one wraps its element in a list, which no other op unwraps."""

    op_domain = ""

    def _run(self, x: Any = None, type: Any = None) -> tuple[Any]:
        return (x,)


def _evaluator(descriptor: Descriptor) -> ReferenceEvaluator:
    return ReferenceEvaluator(to_onnx(descriptor), new_ops=[Optional])


def _conform(result: Any, port: Port) -> Any:
    """NumPy promotes dtypes and makes scalars where ONNX does not."""
    if port.type.containers or port.type.dtype is None:
        return result
    return cast(result, numpy_dtype(port.type.dtype))
