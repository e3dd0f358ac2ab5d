"""ONNX's own node tests, through the `onnx.backend` adapter. docs/onnx.md lists those that fail."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_models.support import assert_same, f32
from ray_runtime import onnx_backend

suite = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "onnx_conformance.py"))


@pytest.fixture(scope="module")
def cases():
    return suite["node_tests"]()


@pytest.mark.parametrize("fuse", [True, False])
def test_all_with_control_flow_pass(cases, fuse):
    chosen = list(filter(suite["has_control_flow"], cases))
    assert len(chosen) >= 81
    assert suite["failures"](chosen, fuse=fuse) == {}


def test_control_flow_passes_on_unfused_actors(cases):
    """The expansions of one function are alike, and need dozens of actors each, so one stands for all."""
    chosen = filter(suite["has_control_flow"], cases)
    distinct = {case.name.split("_")[1] if "_expanded" in case.name else case.name: case for case in chosen}
    assert suite["failures"](list(distinct.values()), mode="inline", fuse=False) == {}


def test_nearly_all_others_pass(cases):
    failures = suite["failures"]([case for case in cases if not suite["has_control_flow"](case)])
    assert len(failures) <= 0.03 * len(cases), failures
    assert [name for name, error in failures.items() if not isinstance(error, AssertionError | RuntimeError)] == []


def test_run_node():
    outputs = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [f32([3]), f32([1])])
    assert_same(outputs["c"], np.array([2], np.float32))
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:0")
