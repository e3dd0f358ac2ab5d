"""An inline model runs on its caller's thread, and must behave as it does on its actor's."""

from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import ray_runtime as rr
from faults.support import wait_until
from onnx_models.support import f32, parse
from op_kernels.region_kernel import KernelError
from ray_runtime.direct_runs import DirectRun

COUNT = """count (int64 n, float[2] x) => (y) <float[2] w = {1, 2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, u) { u = Add(s, w) }>
}"""


def test_outputs_are_the_callers_own(runtime):
    rt, x = runtime(rr.load_onnx(parse(COUNT))), f32([1, 1])
    for steps in (0, 3):
        (y,) = rt.run(steps, x=x)
        np.testing.assert_array_equal(y, rt.submit(steps, x).result()[0])
        y += 1
        np.testing.assert_array_equal(x, [1, 1])


def test_an_error_reads_the_same(runtime):
    rt = runtime(rr.load_onnx(parse("g (float[2] x, int64 i) => (y) { y = Gather(x, i) }")))
    with pytest.raises(KernelError) as here:
        rt.run([1, 2], 7)
    there = rt.submit([1, 2], 7).exception()
    assert (str(here.value), here.value.__notes__) == (str(there), there.__notes__)


def test_closing_ends_an_endless_loop(runtime, monkeypatch):
    rt, calls, call = runtime(rr.load_onnx(parse(COUNT))), [], DirectRun.call_blocking
    monkeypatch.setattr(DirectRun, "call_blocking", lambda *args: calls.append(1) or call(*args))
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(rt.run, 2**62, [0, 0])
        wait_until(lambda: calls)
        rt.close()
        assert isinstance(endless.exception(), CancelledError)
