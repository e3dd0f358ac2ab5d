"""Models on real actors. One runtime for each mode serves every test.

Set ONNX_TEST_MODELS to a folder of NAME.onnx and NAME.npz (`in_` + each input's name, `out_0`, ...) to add those.
"""

import os
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest

import ray_runtime as rr
from onnx_models.cases import CASES, Case
from onnx_models.support import assert_same, decoder, f32, i64, normal, parse
from op_kernels import backend
from op_kernels.region_kernel import KernelError

FOLDER = os.environ.get("ONNX_TEST_MODELS")
COUNT = """count (int64 n, float[2] x) => (y) <float[2] w = {1, 2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, u) { t = Add(s, w)  u = Abs(t) }>
}"""
STEP = """step (float[1, 64] x, float[A, 64] c0, float[B, 64] c1) => (y, d0, d1) <int64[1] zero = {0}> {
    k0 = MatMul(x, w0)  d0 = Concat<axis = 0>(c0, k0)  m0 = ReduceMean(d0, zero)  h = Tanh(m0)
    k1 = MatMul(h, w1)  d1 = Concat<axis = 0>(c1, k1)  m1 = ReduceMean(d1, zero)  y = Tanh(m1)
}"""


def generator(step):
    @rr.program(place="left")
    def generate(x, steps):
        first = second = np.zeros((0, 64), np.float32)
        for _ in range(steps):
            x, first, second = step(x, first, second)
        return (x,)

    return generate


def stored_cases():
    for path in sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else ():
        arrays, model = np.load(path.with_suffix(".npz")), rr.load_onnx(path)
        inputs = tuple(arrays[f"in_{name}"] for name in model.input_names)
        yield path.stem, Case(path, inputs, tuple(arrays[f"out_{k}"] for k in range(len(model.output_names))))


ALL_CASES = CASES | dict(stored_cases())


def on_two_places(source, split):
    model = rr.load_onnx(source, split=split)
    return model.on(*("left", "right")[: len(model.places)])


@pytest.fixture(scope="module")
def models():
    class Pid(backend.Backend):
        name = "pid"

        def check(self, descriptor):
            return None if [op.type for op in descriptor.ops] == ["Pid"] else "runs only Pid"

        def build(self, descriptor, constants, target):
            return lambda x: [i64(os.getpid())]

    loaded = {(name, split): on_two_places(case.model, split) for name, case in ALL_CASES.items() for split in (1, 2)}
    loaded |= {("count", split): on_two_places(parse(COUNT), split) for split in (1, 2)}
    loaded["decoder"] = on_two_places(decoder(), 2)
    loaded["steps"] = generator(on_two_places(parse(STEP, w0=normal(64, 64) / 8, w1=normal(64, 64, seed=1) / 8), 2))
    loaded["gather"] = on_two_places(parse("g (float[2] x, int64 i) => (y) { n = Neg(x)  y = Gather(n, i) }"), 2)
    rr.register_backend(Pid())
    loaded["pid"] = rr.load_onnx(parse("g (int64 x) => (int64 y) { y = local.Pid(x) }")).on("right")
    backend.unregister("pid")
    return loaded


@pytest.fixture(scope="module", params=["multiprocessing", "ray"])
def runtime(request, models):
    with rr.Runtime(*models.values(), mode=request.param) as started:
        yield started


@pytest.mark.parametrize("split", [1, 2])
def test_every_case(runtime, models, split):
    for name, case in ALL_CASES.items():
        assert_same(runtime[models[name, split]].run(*case.inputs), case.outputs())


@pytest.mark.parametrize("loop", ["decoder", "steps"], ids=["an ONNX loop", "a Python loop"])
def test_no_cache_crosses(runtime, models, loop):
    before, inputs = runtime.stats(), (normal(1, 64), i64(200))
    assert_same(runtime[models[loop]].run(*inputs), models[loop](*inputs))
    sent = sum(runtime.stats()[key] - before[key] for key in ("inline_bytes", "store_bytes"))
    assert sent < 200 * 1024  # an activation is 256 bytes, and each cache grows to 50 KiB


@pytest.mark.parametrize("split", [1, 2])
def test_an_endless_loop_lets_others_run_and_can_be_cancelled(runtime, models, split):
    count = runtime[models["count", split]]
    endless = count.submit(2**62, [0, 0])
    assert_same(count.run(3, [0, 0]), [f32([3, 6])])
    assert endless.cancel()
    with pytest.raises(CancelledError):
        endless.result()
    assert_same(count.run(2, [0, 0]), [f32([2, 4])])


def test_errors_reach_the_caller(runtime, models):
    with pytest.raises(KernelError, match=r"node 'y' \(Gather\) failed"):
        runtime[models["gather"]].run([1, 2], 7)
    with pytest.raises(TypeError, match="input 'i' must be int64"):
        runtime[models["gather"]].run([1, 2], f32(1))


def test_a_users_backend_runs_on_the_actor(runtime, models):
    (pid,) = runtime[models["pid"]].run(0)
    assert [actor.place for actor in runtime.actors if actor.pid == pid] == ["right"]
