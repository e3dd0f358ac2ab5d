"""Chooses a back end for every node, and reports at once all the ops that none has."""

from __future__ import annotations

from collections.abc import Sequence

from op_kernels.backend import Backend, Choice, ask
from op_kernels.descriptor import Descriptor
from op_kernels.onnx_front.describe import describe
from op_kernels.onnx_front.errors import ModelError
from op_kernels.onnx_front.tree import Model, Node, makes, nodes


def select_backends(model: Model, backends: Sequence[Backend]) -> None:
    lacking: dict[str, list[tuple[Node, dict[str, str]]]] = {}
    for node in nodes(model.steps):
        node.choice, declined = choose(describe([node], makes(node), model.opsets).descriptor, backends)
        if node.choice is None:
            lacking.setdefault(_title(node, model), []).append((node, declined))
    if lacking:
        lines = [line for title, found in lacking.items() for line in _report(title, found)]
        fix = "Export the model without them, or add a back end with rr.register_backend."
        raise ModelError("\n".join([f"no back end can run these ops of {model.name!r}:", *lines, fix]))


def choose(descriptor: Descriptor, backends: Sequence[Backend]) -> tuple[Choice | None, dict[str, str]]:
    """The first back end that accepts, and the reasons of those before it."""
    declined: dict[str, str] = {}
    for backend in backends:
        answer = ask(backend, descriptor)
        if isinstance(answer, Choice):
            return answer, declined
        declined[backend.name] = answer
    return None, declined


def _title(node: Node, model: Model) -> str:
    prefix = f"{node.domain}." if node.domain else ""
    return f"{prefix}{node.op_type} (opset {model.opsets.get(node.domain, 'not imported')})"


def _report(title: str, found: list[tuple[Node, dict[str, str]]]) -> list[str]:
    (first, declined), others = found[0], len(found) - 1
    where = f"node {first.name!r}" + (f" and {others} more" if others else "")
    return [f"  {title}, {where}", *(f"    {backend}: {reason}" for backend, reason in declined.items())]
