"""Loops with small bodies, of the kinds that people export, as ONNX text with inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

_CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}, int64 last = {-1},
    int64[1] axis0 = {0}, int64[1] axis1 = {1}, int64[2] axes01 = {0, 1}, bool true = {1}, float half = {0.5},
    float rate = {0.1}, float tolerance = {1e-5}, float nothing = {0}>"""

COLLATZ = """collatz (int64 x) => (int64 steps) CONSTANTS {
    go = Greater(x, one)
    end, steps = Loop("", go, x, zero) <body =
        step (int64 i, bool on, int64 n, int64 count) => (bool again, int64 m, int64 more) {
            rest = Mod(n, two)
            even = Equal(rest, zero)
            m = If(even) <then_branch = halve () => (int64 down) { down = Div(n, two) },
                          else_branch = raise () => (int64 up) { triple = Mul(n, three)  up = Add(triple, one) }>
            more = Add(count, one)
            again = Greater(m, one)
        }>
}"""
AVERAGE = """moving_average (float[8] start, float[N, 8] rows) => (float[N, 8] means) CONSTANTS {
    end, means = Scan(start, rows) <num_scan_inputs = 1, body =
        step (float[8] mean, float[8] row) => (float[8] next, float[8] out) {
            gap = Sub(row, mean)  change = Mul(gap, rate)  next = Add(mean, change)  out = Identity(next)
        }>
}"""
RNN = """rnn (float[16] start, float[N, 16] rows, float[16, 16] w) => (float[N, 16] states) {
    end, states = Scan(start, rows) <num_scan_inputs = 1, body =
        step (float[16] h, float[16] row) => (float[16] next, float[16] out) {
            mixed = MatMul(h, w)  sum = Add(mixed, row)  next = Tanh(sum)  out = Identity(next)
        }>
}"""
NEWTON = """newton_for_each_row (float[N, 4] rows) => (float[N, 4] roots) CONSTANTS {
    roots = Scan(rows) <num_scan_inputs = 1, body = solve (float[4] a) => (float[4] root) {
        root = Loop("", true, a) <body = step (int64 i, bool on, float[4] x) => (bool again, float[4] next) {
            ratio = Div(a, x)  sum = Add(x, ratio)  next = Mul(sum, half)
            change = Sub(next, x)  size = Abs(change)  worst = ReduceMax<keepdims = 0>(size)
            again = Greater(worst, tolerance)
        }>
    }>
}"""
SORT = """bubble_sort (float[N] x) => (float[N] sorted) CONSTANTS {
    n = Size(x)
    sorted = Loop(n, "", x) <body = pass (int64 i, bool go, float[N] before) => (bool go2, float[N] after) {
        go2 = Identity(go)  left = Sub(n, i)  pairs = Sub(left, one)
        after = Loop(pairs, "", before) <body = step (int64 j, bool on, float[N] v) => (bool on2, float[N] w) {
            on2 = Identity(on)  places = Add(j, axes01)  pair = Gather(v, places)
            a = Gather(pair, zero)  b = Gather(pair, one)  wrong = Greater(a, b)
            w = If(wrong) <else_branch = keep () => (float[N] same) { same = Identity(v) },
                then_branch = swap () => (float[N] swapped) {
                    next = Add(j, one)  other = Sub(next, axes01)  swapped = ScatterElements(v, other, pair)
                }>
        }>
    }>
}"""
VITERBI = """viterbi (float[T, 12] emissions, float[12, 12] moves, float[12] start) => (int64[T] path) CONSTANTS {
    final, pointers = Scan(start, emissions) <num_scan_inputs = 1, body =
        forward (float[12] score, float[12] emitted) => (float[12] next, int64[12] from) {
            column = Unsqueeze(score, axis1)  all = Add(column, moves)
            best = ReduceMax<keepdims = 0>(all, axis0)  from = ArgMax<keepdims = 0>(all)  next = Add(best, emitted)
        }>
    end = ArgMax<keepdims = 0>(final)
    first, path = Scan(end, pointers) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_directions = [1],
        body = back (int64 tag, int64[12] row) => (int64 before, int64 out) {
            before = Gather(row, tag)  out = Identity(tag)
        }>
}"""
CTC = """greedy_ctc (float[T, 30] logits, int64[0] none) => (int64[L] text) CONSTANTS {
    shape = Shape(logits)  n = Gather(shape, zero)
    end, text = Loop(n, "", zero, none) <body =
        step (int64 t, bool go, int64 previous, int64[A] old) => (bool on, int64 token, int64[B] new) {
            on = Identity(go)  row = Gather(logits, t)  token = ArgMax<keepdims = 0>(row)
            repeats = Equal(token, previous)  blank = Equal(token, zero)  skip = Or(repeats, blank)
            new = If(skip) <then_branch = keep () => (int64[A] same) { same = Identity(old) },
                else_branch = add () => (int64[B] longer) {
                    item = Unsqueeze(token, axis0)  longer = Concat<axis = 0>(old, item)
                }>
        }>
}"""
KALMAN = """kalman (float[4] x0, float[4, 4] p0, float[N] zs, float[4, 4] f, float[4] h) => (float[N, 4] xs) CONSTANTS {
    x1, p1, xs = Scan(x0, p0, zs) <num_scan_inputs = 1, body =
        step (float[4] x, float[4, 4] p, float z) => (float[4] x2, float[4, 4] p2, float[4] out) {
            guess = MatMul(f, x)  fp = MatMul(f, p)  eye = EyeLike(p)  doubt = Gemm<transB = 1, beta = 0.1>(fp, f, eye)
            ph = MatMul(doubt, h)  hph = MatMul(h, ph)  s = Add(hph, half)  gain = Div(ph, s)
            expected = MatMul(h, guess)  surprise = Sub(z, expected)  change = Mul(gain, surprise)
            x2 = Add(guess, change)  out = Identity(x2)
            less = Einsum<equation = "i,j->ij">(gain, ph)  p2 = Sub(doubt, less)
        }>
}"""
BEAM = """beam_search (float[50, 50] table, float[4] start, int64[4, 1] first, int64 n) => (int64[4, L] beams)
    <int64 last = {-1}, int64 words = {50}, int64[1] axis1 = {1}, int64[1] flat = {-1}, int64[1] width = {4}> {
    end, beams = Loop(n, "", start, first) <body =
        step (int64 i, bool go, float[4] score, int64[4, A] old) => (bool on, float[4] best, int64[4, B] new) {
            on = Identity(go)  tokens = Gather<axis = 1>(old, last)  logits = Gather(table, tokens)
            odds = LogSoftmax(logits)  column = Unsqueeze(score, axis1)  all = Add(odds, column)
            line = Reshape(all, flat)  best, places = TopK(line, width)
            parents = Div(places, words)  chosen = Mod(places, words)
            kept = Gather(old, parents)  added = Unsqueeze(chosen, axis1)  new = Concat<axis = 1>(kept, added)
        }>
}"""
NMS = """suppression (float[N] starts, float[N] ends, int64[N] order) => (int64[K] kept) CONSTANTS {
    none, kept = Loop("", true, order) <body =
        step (int64 i, bool go, int64[A] left) => (bool again, int64[B] rest, int64 top) {
            top = Gather(left, zero)
            start = Gather(starts, top)  end = Gather(ends, top)
            lows = Gather(starts, left)  highs = Gather(ends, left)
            low = Max(lows, start)  high = Min(highs, end)  shared = Sub(high, low)  apart = Less(shared, nothing)
            found = NonZero(apart)  places = Squeeze(found, axis0)  rest = Gather(left, places)
            count = Size(rest)  again = Greater(count, zero)
        }>
}"""
BUFFER = """writes_rows (float[N, 64] rows, float[64] start) => (float[N, 64] out) CONSTANTS {
    shape = Shape(rows)  n = Gather(shape, zero)  empty = ConstantOfShape(shape)
    end, out = Loop(n, "", start, empty) <body =
        step (int64 i, bool go, float[64] h, float[N, 64] old) => (bool on, float[64] next, float[N, 64] new) {
            on = Identity(go)  row = Gather(rows, i)  sum = Add(h, row)  next = Tanh(sum)
            place = Unsqueeze(i, axes01)  update = Unsqueeze(next, axis0)  new = ScatterND(old, place, update)
        }>
}"""
HISTORY = """reads_its_list (float[8] a, float[8] b, int64 n) => (float[M, 8] all)
    <int64 last = {-1}, int64 prior = {-2}> {
    first = SequenceConstruct(a, b)
    items = Loop(n, "", first) <body = step (int64 i, bool go, seq(float[8]) old) => (bool on, seq(float[8]) new) {
        on = Identity(go)  x = SequenceAt(old, last)  y = SequenceAt(old, prior)
        gap = Sub(x, y)  z = Tanh(gap)  new = SequenceInsert(old, z)
    }>
    all = ConcatFromSequence<axis = 0, new_axis = 1>(items)
}"""
MAP = """sequence_map (seq(float[N]) items) => (seq(float[N]) scaled) {
    scaled = SequenceMap(items) <body = each (float[N] x) => (float[N] y) {
        mean = ReduceMean(x)  centred = Sub(x, mean)  norm = ReduceL2(centred)  y = Div(centred, norm)
    }>
}"""


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def loops() -> Iterator[tuple[onnx.ModelProto, dict[str, Any]]]:
    starts, eye = normal(300) * 50, np.eye(4, dtype=np.float32)
    for text, inputs in [
        (COLLATZ, [np.array(63_728_127)]),  # 949 steps
        (AVERAGE, [normal(8), normal(10_000, 8)]),
        (RNN, [normal(16), normal(1000, 16), normal(16, 16) / 8]),
        (NEWTON, [abs(normal(200, 4)) + 1]),
        (SORT, [normal(40)]),
        (VITERBI, [normal(200, 12), normal(12, 12), normal(12)]),
        (CTC, [normal(200, 30), np.zeros(0, np.int64)]),
        (KALMAN, [normal(4), eye, normal(200), eye + normal(4, 4) / 20, eye[0]]),
        (BEAM, [normal(50, 50), normal(4), np.arange(4)[:, None], np.array(40)]),
        (NMS, [starts, starts + 1, np.arange(300)]),
        (BUFFER, [normal(500, 64), normal(64)]),
        (HISTORY, [normal(8), normal(8) / 2, np.array(200)]),
        (MAP, [[normal(10 + k % 7) for k in range(100)]]),
    ]:
        header = '<ir_version: 10, opset_import: ["": 21]>\n'
        model = onnx.parser.parse_model(header + text.replace("CONSTANTS", _CONSTANTS))
        yield model, {info.name: value for info, value in zip(model.graph.input, inputs, strict=True)}
