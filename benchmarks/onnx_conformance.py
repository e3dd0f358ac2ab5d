"""Runs ONNX's own node tests through the `onnx.backend` adapter, and lists the failures.

python benchmarks/onnx_conformance.py [--control-flow] [--no-fuse] [--mode inline] [--split 2]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from ray_runtime import onnx_backend

CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}


def node_tests() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):  # the cases overflow on purpose
        return load_model_tests(kind="node")


def has_control_flow(case: TestCase) -> bool:
    return any(node.op_type in CONTROL_FLOW for node in case.model.graph.node)


def failures(cases: Sequence[TestCase], **options: Any) -> dict[str, Exception]:
    failed = {}
    for case in cases:
        try:
            run_case(case, **options)
        except Exception as error:
            failed[case.name] = error
    return failed


def run_case(case: TestCase, **options: Any) -> None:
    prepared = onnx_backend.prepare(case.model, **options)
    try:
        for inputs, expected in case.data_sets:
            compare(prepared.run([as_array(value) for value in inputs]), expected, case)
    finally:
        prepared.close()


def compare(found: Sequence[Any], expected: Sequence[Any], case: TestCase) -> None:
    """ONNX's comparison, tensor by tensor. On a whole sequence it takes `len` of each item, which a scalar lacks."""
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        if isinstance(other, list):
            compare(one, other, case)
        else:
            Runner.assert_similar_outputs([as_array(other)], [one], case.rtol, case.atol)


def as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--control-flow", action="store_true", help="only the cases with If, Loop, Scan or SequenceMap")
    parser.add_argument("--no-fuse", dest="fuse", action="store_false")
    parser.add_argument("--mode", help="a runtime's mode; by default models are called directly")
    parser.add_argument("--split", type=int, default=1)
    options = parser.parse_args()
    cases = [case for case in node_tests() if has_control_flow(case) or not options.control_flow]
    failed = failures(cases, fuse=options.fuse, mode=options.mode, split=options.split)
    for name, error in failed.items():
        print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    print(f"{len(cases) - len(failed)} of {len(cases)} pass")


if __name__ == "__main__":
    main()
