"""Descriptors, and select, check and build."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ray_runtime as rr
from onnx_models.support import assert_same, f32, normal, op_types, oracle, parse, reports
from op_kernels import backend
from op_kernels.backend import Backend, Offer, Target
from op_kernels.backends import ort_session


class Softsign(Backend):
    """Has only float32, and reads matrices by column."""

    name = "softsign"

    def __init__(self):
        self.built, self.seen = [], []

    def select(self, descriptor):
        return Offer(dtypes=["float32"], layouts=["F"])

    def check(self, descriptor):
        return None if [op.type for op in descriptor.ops] == ["Softsign"] else "runs one Softsign"

    def build(self, descriptor, constants, target):
        def run(x):
            self.seen.append((x.dtype, x.flags.f_contiguous))
            return [x / (1 + abs(x))]

        self.built.append(target)
        return run


@pytest.fixture
def softsign():
    mine = Softsign()
    rr.register_backend(mine)
    yield mine
    backend.unregister(mine.name)


def fingerprint(text, **weights):
    (kernel,) = rr.load_onnx(parse(text, **weights)).kernels.values()
    (region, *_), _ = kernel.__definition__.constructor
    return region.descriptor.fingerprint(region.constants)


def test_a_descriptor_is_json():
    text = """g (float[N, 2] x, seq(float) s, float k = {1}) => (y, n) {
        h = LeakyRelu<alpha = inf>(x)  y = Mul(h, k)  n = SequenceLength(s)
    }"""
    (report,) = reports(rr.load_onnx(parse(text)))
    descriptor = json.loads(json.dumps(report["descriptor"], allow_nan=False))
    assert descriptor["inputs"][0] == {
        "id": "v0",
        "name": "x",
        "dtype": "float32",
        "shape": [{"symbol": "d0", "min": 0, "max": None}, 2],
        "layout": "C",
        "presence": "required",
    }
    assert [port["presence"] for port in descriptor["inputs"]] == ["required", "optional", "variadic"]
    assert descriptor["ops"][0]["attributes"] == {"alpha": "inf"}


def test_the_fingerprint_ignores_names_and_nothing_else():
    text, w = "g (float[N, 2] x) => (y) { h = Elu<alpha = 2.0>(x)  y = Sub(h, w) }", f32([1, 2])
    renamed = "other (float[M, 2] a) => (b) { c = Elu<alpha = 2.0>(a)  b = Sub(c, v) }"
    assert fingerprint(renamed, v=w) == fingerprint(text, w=w)
    changes = [("", ""), ("2.0", "3.0"), ("Sub(h, w)", "Sub(w, h)"), ("Sub", "Add"), ("N", "3"), ("2.0", "inf")]
    prints = [fingerprint(text.replace(old, new), w=w) for old, new in changes] + [fingerprint(text, w=w + 1)]
    assert len(set(prints)) == len(prints)


def test_the_reference_runs_only_the_op_that_onnxruntime_lacks():
    model = rr.load_onnx(parse("g (int16[2] x) => (y) { a = Neg(x)  b = Max(a, x)  c = Abs(b)  y = Neg(c) }"))
    assert [(report["backend"], op_types(report)) for report in reports(model)] == [
        ("onnxruntime", ["Neg"]),
        ("reference", ["Max"]),
        ("onnxruntime", ["Abs", "Neg"]),
    ]
    assert "Could not find an implementation for Max" in reports(model)[1]["declined"]["onnxruntime"]
    assert_same(model([-3, 4]), [np.array([-3, -4], np.int16)])


def test_bfloat16_runs_as_float32_and_is_rounded_after_each_op():
    model = rr.load_onnx(parse("g (bfloat16 x, bfloat16 y) => (z) { s = Add(x, y)  z = Sub(s, x) }"))
    assert [report["casts"] for report in reports(model)] == [{"bfloat16": "float32"}] * 2
    assert_same(model(1024, 1), [np.array(0, ml_dtypes.bfloat16)])


def test_a_users_backend_comes_first_with_the_dtype_and_layout_that_it_selected(softsign):
    model = rr.load_onnx(parse("g (float16[2, 2] x) => (y) { h = Softsign(x)  y = Neg(h) }"))
    assert_same(model([[1, 3], [0, -1]]), [np.array([[-0.5, -0.75], [0, 0.5]], np.float16)])
    assert softsign.seen == [(np.float32, True)]
    mine, other = reports(model)
    assert (mine["backend"], mine["descriptor"]["inputs"][0]["layout"]) == ("softsign", "F")
    assert (other["backend"], other["declined"]["softsign"]) == ("onnxruntime", "runs one Softsign")


def test_a_backend_is_never_given_a_narrower_dtype(softsign):
    text = "g (int32[2] x) => (y) { y = local.Softsign(x) }"
    with pytest.raises(ValueError, match="softsign: does not offer int32"):
        rr.load_onnx(parse(text))


def test_equal_kernels_are_built_once(softsign):
    model = rr.load_onnx(parse("g (float[3] x) => (y) { a = Softsign(x)  b = Softsign(a)  y = Softsign(b) }"))
    model(normal(3))
    model.on("elsewhere")(normal(3))
    assert (len(model.kernels), len(softsign.built)) == (3, 1)


def test_a_kernel_is_fitted_to_its_actor(softsign, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("RAY_RUNTIME_GPUS", "0.5")
    rr.load_onnx(parse("g (float x) => (y) { y = Softsign(x) }"))(1)
    assert [(target.threads, target.gpus) for target in softsign.built] == [(3, 0.5)]


def test_the_gpu_provider_needs_both_a_gpu_and_to_be_installed():
    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    assert ort_session.providers(Target(gpus=1), [cuda, cpu]) == [cuda, cpu]
    assert ort_session.providers(Target(gpus=0), [cuda, cpu]) == [cpu]
    assert ort_session.providers(Target(gpus=1), [cpu]) == [cpu]


def test_only_a_backend_can_be_registered():
    with pytest.raises(TypeError, match="a back end is an instance of"):
        rr.register_backend(Softsign)


def test_the_examples_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    shown, code = (re.search(f"(?s)```{language}\n(.*?)```", page)[1] for language in ("json", "python"))
    (report,) = reports(rr.load_onnx(parse("g (float[N, 2] x) => (y) { y = LeakyRelu<alpha = 0.5>(x) }")))
    assert report["descriptor"] == json.loads(shown)
    exec(code, {})
    try:
        model = rr.load_onnx(parse("g (float16[N] x) => (y) { m = example.Median(x)  y = Sub(x, m) }"))
    finally:
        backend.unregister("median")
    assert_same(model([1, 9, 2]), [np.array([-1, 7, 0], np.float16)])
    assert [report["backend"] for report in reports(model)] == ["median", "onnxruntime"]


def test_large_results_are_moved_and_share_nothing():
    text = "g (float[N] x) => (a, b, c, d) { a = Neg(x)  b = Flatten(a)  c = Flatten(x)  d = Flatten(w) }"
    proto = parse(text, w=normal(2**15))
    model, x = rr.load_onnx(proto), normal(2**15, seed=1)
    for _ in range(2):
        results = model(x)
        assert not results[0].flags.owndata
        for result, expected in zip(results, oracle(proto, normal(2**15, seed=1)), strict=True):
            assert_same(result, expected)
            result[...] = 0
