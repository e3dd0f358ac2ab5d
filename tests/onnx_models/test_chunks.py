"""Loops that run in chunks, first on onnxruntime and then compiled."""

import threading

import numpy as np
import pytest

import ray_runtime as rr
from onnx_models.support import assert_same, f32, i64, normal, oracle, parse, reports
from op_kernels import background, loop_kernel
from op_kernels.backend import Declined
from op_kernels.backends.numba import Numba
from op_kernels.region_kernel import KernelError

WALK = parse(
    """g (int64 n, float[N, 2] rows, float[2] x) => (y, all, items) <float zero = {0}, float limit = {1e6}> {
    none = SequenceEmpty()
    y, items, all = Loop(n, "", x, none) <body =
        b (int64 i, bool go, float[2] s, seq(float[2]) old) => (bool again, t, seq(float[2]) new, float total) {
            row = Gather(rows, i)
            total = ReduceSum<keepdims = 0>(row)
            up = Greater(total, zero)
            t = If(up) <then_branch = p () => (a) { a = Add(s, row) }, else_branch = q () => (m) { m = Sub(s, row) }>
            new = SequenceInsert(old, t)
            again = Less(total, limit)
        }>
    }"""
)
INPUTS = i64(300), normal(300, 2), f32([0, 0])


@pytest.fixture
def chunks(monkeypatch):
    """Makes every loop hot, and records the chunks that numba completes."""
    monkeypatch.setattr(loop_kernel, "HOT", 0)
    monkeypatch.setattr(loop_kernel, "_TRIALS", 10**6)
    completed, build = [], Numba.build

    def recording_build(*arguments):
        run = build(*arguments)
        return lambda start, *rest: (run(start, *rest), completed.append(start))[0]

    monkeypatch.setattr(Numba, "build", recording_build)
    monkeypatch.setattr("op_kernels.build._memory", {})
    return completed


def compiled_model():
    model = rr.load_onnx(WALK)
    model(*INPUTS)
    background.wait()
    return model


def test_the_compiled_loop_takes_over_and_agrees(chunks):
    model = compiled_model()
    assert reports(model)[0]["backend"] == "numba"
    chunks.clear()
    assert_same(model(*INPUTS), oracle(WALK, *INPUTS))
    assert chunks[0] == 0


def test_the_compiled_loop_stops_early(chunks):
    rows = normal(300, 2)
    rows[40] = 1e9
    results = compiled_model()(300, rows, [0, 0])
    assert len(results[1]) == 41
    assert_same(results, oracle(WALK, i64(300), rows, f32([0, 0])))


def test_an_index_out_of_range_is_the_same_error_once_compiled(chunks):
    with pytest.raises(KernelError, match=r"node 'row' \(Gather\) failed: .*idx=300"):
        compiled_model()(301, *INPUTS[1:])


def test_no_run_waits_for_the_compiler(chunks, monkeypatch):
    finished = threading.Event()

    def slow_build(*arguments):
        finished.wait()
        raise Declined("too slow")

    monkeypatch.setattr(Numba, "build", slow_build)
    model = rr.load_onnx(WALK)
    try:
        assert_same(model(*INPUTS), oracle(WALK, *INPUTS))
    finally:
        finished.set()
    background.wait()
    assert_same(model(*INPUTS), oracle(WALK, *INPUTS))


@pytest.mark.parametrize("seconds", [0, 1e-4, 1])
def test_the_result_does_not_depend_on_where_chunks_end(monkeypatch, seconds):
    monkeypatch.setattr(loop_kernel, "SLICE", seconds)
    monkeypatch.setattr(loop_kernel, "HOT", np.inf)
    assert_same(rr.load_onnx(WALK)(*INPUTS), oracle(WALK, *INPUTS))


@pytest.mark.parametrize(
    ("op", "reason"), [("Trilu(s)", "no translation for Trilu"), ('Pad<mode = "edge">(s, pads)', "Pad: ")]
)
def test_explain_says_why_a_loop_is_not_compiled(op, reason):
    text = f"""g (int64 n, float[2, 2] x) => (y) <int64[4] pads = {{0, 0, 0, 1}}> {{
        y = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, t) {{ t = {op} }}>
    }}"""
    (report,) = reports(rr.load_onnx(parse(text)))
    assert report["backend"] == "onnxruntime"
    assert report["declined"]["reference"] == "does not run control flow"
    assert report["declined"]["numba"].startswith(reason)


@pytest.mark.parametrize("sizes", ["Identity(two)", "Concat<axis = 0>(twos, one)"])
def test_a_body_that_picks_from_a_split_can_be_compiled(sizes):
    text = f"""g (int64 n, float[5] x) => (y) <int64 two = {{2}}, int64[2] twos = {{2, 2}}, int64[1] one = {{1}}> {{
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[5] s) => (bool on, float[5] t) {{
            on = Identity(go)
            sizes = {sizes}
            parts = SplitToSequence(s, sizes)
            last = SequenceAt(parts, two)
            t = Add(s, last)
        }}>
    }}"""
    model = rr.load_onnx(parse(text))
    assert [report["backend"] for report in reports(model)] == ["numba"]
    assert_same(model(3, normal(5)), oracle(parse(text), i64(3), normal(5)))
