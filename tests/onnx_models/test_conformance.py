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


@pytest.mark.parametrize("options", [{}, {"mode": "inline", "fuse": False}], ids=["direct", "unfused"])
def test_all_with_control_flow_pass(cases, options):
    chosen = list(filter(suite["has_control_flow"], cases))
    assert len(chosen) >= 81
    assert suite["failures"](chosen, **options) == {}


def test_nearly_all_others_pass(cases):
    failures = suite["failures"]([case for case in cases if not suite["has_control_flow"](case)])
    assert len(failures) <= 0.03 * len(cases), failures
    assert [name for name, error in failures.items() if not isinstance(error, AssertionError | RuntimeError)] == []


def test_run_node():
    outputs = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [f32([3]), f32([1])])
    assert_same(outputs["c"], np.array([2], np.float32))
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:0")
