"""Every form of a model, whole or split and fused or not, gives the right result."""

import itertools
import random

import numpy as np
import pytest

import ray_runtime as rr
from onnx_models.cases import CASES, EMIT_STATE, SUMS
from onnx_models.support import assert_same, f32, i64, normal, op_types, oracle, parse, reports


def run_inline(model, fuse, *inputs):
    with rr.Runtime(model, mode="inline", fuse=fuse) as runtime:
        results = runtime.run(*inputs)
        assert runtime.stats()["live_frames"] == 0
    return results


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("split", [1, 2])
def test_case(name, split):
    case = CASES[name]
    model, expected = rr.load_onnx(case.model, split=split), case.outputs()
    assert_same(model(*case.inputs), expected)
    for fuse in (True, False):
        assert_same(run_inline(model, fuse, *case.inputs), expected)


class RandomModel:
    """Nested If, Loop and Scan over vectors, which read values from any enclosing scope."""

    def __init__(self, seed):
        self.random, self.serial = random.Random(seed), itertools.count()
        body, (y, z) = self.block(["x", "w"], depth=3, results=2)
        constants = "<float[3] w = {0.5, -1, 2}, float zero = {0}, float five = {5}, int64[1] first = {0}>"
        self.text = f"g (float[3] x, float[N, 3] rows, int64 n) => (float[3] {y}, float[3] {z}) {constants} {{{body}}}"

    def names(self, count):
        return [f"t{next(self.serial)}" for _ in range(count)]

    def pick(self, scope):
        return self.random.choice(scope[-3:] if self.random.random() < 0.7 else scope)

    def block(self, scope, depth, results):
        scope, text = list(scope), ""
        for _ in range(self.random.randint(1, 3)):
            kinds = [self.node, *([self.branch, self.loop, self.scan] if depth else [])]
            lines, made = self.random.choice(kinds)(scope, depth - 1)
            text, scope = f"{text}{lines}\n", scope + made
        outputs, chosen = self.names(results), [scope[-1], *(self.pick(scope) for _ in range(results - 1))]
        return text + "".join(f"{a} = Identity({b})\n" for a, b in zip(outputs, chosen, strict=True)), outputs

    def node(self, scope, depth):
        (a, b), op = self.names(2), self.random.choice(["Add", "Sub", "Mul", "Max"])
        return f"{a} = {op}({self.pick(scope)}, {self.pick(scope)})  {b} = Sin({a})", [b]

    def compare(self, value, op, bound):
        total, flag = self.names(2)
        return f"{total} = ReduceSum<keepdims = 0>({value})  {flag} = {op}({total}, {bound})\n", flag

    def branch(self, scope, depth):
        (test, flag), made = self.compare(self.pick(scope), "Greater", "zero"), self.names(2)
        arms = [self.block(scope, depth, 2) for _ in range(2)]
        then, otherwise = (f"arm () => (float[3] {a}, float[3] {b}) {{{text}}}" for text, (a, b) in arms)
        return f"{test}{', '.join(made)} = If({flag}) <then_branch = {then}, else_branch = {otherwise}>", made

    def loop(self, scope, depth):
        i, go, a, b, last_a, last_b, stack, total = self.names(8)
        text, (next_a, next_b, item) = self.block([*scope, a, b], depth, 3)
        test, again = self.compare(next_a, "Less", "five")
        inputs = f"int64 {i}, bool {go}, float[3] {a}, float[3] {b}"
        body = f"b ({inputs}) => (bool {again}, float[3] {next_a}, float[3] {next_b}, float[3] {item}) {{{text}{test}}}"
        call = f'{last_a}, {last_b}, {stack} = Loop(n, "", {self.pick(scope)}, {self.pick(scope)}) <body = {body}>'
        return f"{call}\n{total} = ReduceSum<keepdims = 0>({stack}, first)", [last_a, last_b, total]

    def scan(self, scope, depth):
        state, row, last, stack, top = self.names(5)
        text, (after, item) = self.block([*scope, state, row], depth, 2)
        body = f"b (float[3] {state}, float[3] {row}) => (float[3] {after}, float[3] {item}) {{{text}}}"
        way = f"num_scan_inputs = 1, scan_input_directions = [{self.random.randint(0, 1)}]"
        call = f"{last}, {stack} = Scan({self.pick(scope)}, rows) <{way}, body = {body}>"
        return f"{call}\n{top} = ReduceMax<keepdims = 0>({stack}, first)", [last, top]


@pytest.mark.parametrize("seed", range(16))
def test_random_nestings_agree_with_onnxruntime(seed):
    proto, inputs = parse(RandomModel(seed).text), (normal(3, seed=seed), normal(2, 3), i64(seed % 4))
    model, expected = rr.load_onnx(proto, split=1 + seed % 3), oracle(proto, *inputs)
    assert_same(model.variant(fuse=False)(*inputs), expected)
    assert_same(run_inline(model, True, *inputs), expected)


def test_unfused_no_kernel_holds_control_flow():
    model = rr.load_onnx(parse(RandomModel(0).text)).variant(fuse=False)
    assert "while" in model.source
    for report in reports(model):
        assert "loop" not in report["descriptor"]
        assert {"If", "Loop", "Scan"}.isdisjoint(op_types(report))


def test_an_arm_not_taken_never_runs():
    model = rr.load_onnx(
        parse("""g (bool c, float[2] x, int64 i) => (y) {
            y = If(c) <then_branch = t () => (a) { a = Gather(x, i) }, else_branch = e () => (b) { b = Neg(x) }>
        }""")
    )
    for fuse in (True, False):
        assert_same(model.variant(fuse)(False, [1, 2], 99), [f32([-1, -2])])


def test_a_loop_that_never_runs_returns_a_copy_of_its_state():
    state = f32([[1, 2], [3, 4]])
    result, _ = rr.load_onnx(EMIT_STATE)(0, True, state)
    result += 1
    assert state[0, 0] == 1


def test_a_python_program_calls_a_model_in_its_loop():
    scan = rr.load_onnx(parse(SUMS % "scan_input_axes = [0]")).on("scanner")

    @rr.program(place="caller")
    def settle(state, rows):
        while state.sum() < 20:
            state, _ = scan(state, x=rows)
        return state

    for fuse in (True, False):
        assert_same(run_inline(settle, fuse, f32([0, 1]), np.ones((3, 2), np.float32)), f32([12, 13]))


def test_the_source_holds_no_text_from_the_model():
    proto = parse('g (float "a b") => ("import os") { "import os" = Neg("a b") }')
    proto.graph.name = proto.graph.node[0].name = "import os"
    model = rr.load_onnx(proto)
    assert "import" not in model.source
    assert_same(model(**{"a b": 1.0}), [f32(-1)])
