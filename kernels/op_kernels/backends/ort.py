"""The onnxruntime back end. It checks a kernel by loading it, so the answer is onnxruntime's own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from op_kernels.backend import Backend, Built, Offer, Target
from op_kernels.backends.ort_chunk import as_chunk, chunk_descriptor
from op_kernels.backends.ort_gaps import known_gap
from op_kernels.backends.ort_session import make_session, onnxruntime, trial_session
from op_kernels.descriptor import Descriptor
from op_kernels.identity import Array, hand_over
from op_kernels.to_onnx import retyped
from op_kernels.value_type import Type

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = frozenset(["bool", "string", "float16", "float32", "float64", *_INTEGERS])  # what its NumPy binding takes
_REMEMBERED = 4096
_trials: dict[str, str | tuple[Type, ...]] = {}


class OnnxRuntime(Backend):
    name = "onnxruntime"

    @property
    def version(self) -> str:
        return str(onnxruntime().__version__)

    def select(self, descriptor: Descriptor) -> Offer:
        return Offer(_DTYPES)

    def check(self, descriptor: Descriptor) -> str | None:
        for port in descriptor.inputs:
            if port.type.dtype is None:
                return "the type of an input is unknown"
        for op in descriptor.all_ops():
            if op.version > _newest_opsets().get(op.domain, op.version):
                return f"{op.type} changed in opset {op.version}, and it knows only {_newest_opsets()[op.domain]}"
        outcome = known_gap(descriptor) or _trial(descriptor)
        return outcome if isinstance(outcome, str) else None

    def infer(self, descriptor: Descriptor) -> Sequence[Type] | None:
        outcome = _trial(descriptor)
        return None if isinstance(outcome, str) else outcome

    def build(self, descriptor: Descriptor, constants: Sequence[Array], target: Target) -> Built:
        loadable = _loadable(descriptor)
        try:
            session = make_session(loadable, constants, target)
        except Exception:  # an arm that never runs may contradict the shapes
            session = make_session(_shapeless(loadable), constants, target)
        run = _runner(session, loadable)
        return as_chunk(run, descriptor.loop) if descriptor.loop else run


def _runner(session: Any, descriptor: Descriptor) -> Built:
    inputs, outputs = [port.id for port in descriptor.inputs], [output.name for output in session.get_outputs()]
    # Control flow and sequences pass buffers along. Any other output is allocated for the caller, a constant too.
    is_plain = not any(op.has_graph for op in descriptor.ops)
    fresh = [k for k, port in enumerate(descriptor.outputs) if is_plain and port.type.is_tensor]

    def run(*arguments: Any) -> Any:
        # `session.run` only adds checks of the feed, which take longer than a small model does.
        results = session._sess.run(outputs, dict(zip(inputs, arguments, strict=True)), None)
        for position in fresh:
            results[position] = hand_over(results[position])
        return results

    return run


def _loadable(descriptor: Descriptor) -> Descriptor:
    """A model for a newer opset loads under an older one, given that none of its ops changed in between."""
    if descriptor.loop:
        descriptor = chunk_descriptor(descriptor, descriptor.loop)
    used = {"", *(op.domain for op in descriptor.all_ops())}
    opsets = {domain: version for domain, version in descriptor.opsets.items() if domain in used}
    return replace(descriptor, opsets={d: min(v, _newest_opsets().get(d, v)) for d, v in opsets.items()})


def _shapeless(descriptor: Descriptor) -> Descriptor:
    inputs = tuple(replace(port, type=port.type.with_shape(None)) for port in descriptor.inputs)
    return replace(descriptor, inputs=inputs)


def _trial(descriptor: Descriptor) -> str | tuple[Type, ...]:
    """The output types, or why it does not load. Sizes do not matter to that, so a model needs few trials."""
    ranked = retyped(descriptor, Type.rank_only)
    key = ranked.fingerprint()
    outcome = _trials.get(key)
    if outcome is None:
        outcome = _load(_loadable(ranked))
        if isinstance(outcome, str):
            outcome = _load(retyped(_loadable(ranked), lambda type: type.with_shape(None)))
        if len(_trials) >= _REMEMBERED:
            _trials.clear()
        _trials[key] = outcome
    return outcome


def _load(descriptor: Descriptor) -> str | tuple[Type, ...]:
    try:
        return tuple(Type.parse(output.type) for output in trial_session(descriptor).get_outputs())
    except Exception as error:  # its exceptions share no other base
        return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : | (node )?with name '\w*'", "", str(error)).strip()


@cache
def _newest_opsets() -> dict[str, int]:
    newest = {"": 1, "ai.onnx.ml": 1}
    for schema in onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema():
        if schema.domain in newest:
            newest[schema.domain] = max(newest[schema.domain], schema.since_version)
    return newest
