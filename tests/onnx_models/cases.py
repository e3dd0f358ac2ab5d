"""Control flow that has broken other runtimes, with the right results. None means onnxruntime's."""

from typing import NamedTuple

import numpy as np
import onnx

from onnx_models.support import f32, i64, normal, oracle, parse


class Case(NamedTuple):
    model: onnx.ModelProto
    inputs: tuple
    expected: tuple | None = None

    def outputs(self):
        return self.expected or oracle(self.model, *self.inputs)


EMIT_STATE = parse("""g (int64 n, bool c, float[A, B] x) => (y, all) {
    y, all = Loop(n, c, x) <body = b (int64 i, bool go, s) => (go, t, t2) { t = Add(s, s)  t2 = Identity(s) }>
}""")
SQUARE, TRUE = f32([[1, 2], [3, 4]]), np.array(True)

SUMS = """g (float[2] s, float[A, B] x) => (y, all) {
    y, all = Scan(s, x) <num_scan_inputs = 1, %s, body = b (float[2] a, float[2] e) => (float[2] t, float[2] u) {
        t = Add(a, e)  u = Mul(t, e)
    }>
}"""

BATCHED = """g (int64[2] lengths, float[2, 2] s, float[2, 3, 2] x) => (float[2, 2] y, float[2, 3, 2] all) {
    y, all = Scan(lengths, s, x) <num_scan_inputs = 1, directions = [%d], body =
        b (float[2] a, float[2] e) => (float[2] t, float[2] u) { t = Add(a, e)  u = Mul(t, e) }>
}"""

CASES = {
    "zero trips": Case(EMIT_STATE, (i64(0), TRUE, SQUARE), (SQUARE, np.empty((0, 2, 2), np.float32))),
    "negative trips": Case(EMIT_STATE, (i64(-2), TRUE, SQUARE), (SQUARE, np.empty((0, 2, 2), np.float32))),
    "false condition": Case(EMIT_STATE, (i64(3), ~TRUE, SQUARE), (SQUARE, np.empty((0, 2, 2), np.float32))),
    "emits a matrix": Case(EMIT_STATE, (i64(3), TRUE, SQUARE), (8 * SQUARE, f32([SQUARE, 2 * SQUARE, 4 * SQUARE]))),
    "no condition, emitting a scalar": Case(
        parse("""g (int64 n, float x) => (y, all) {
            y, all = Loop(n, "", x) <body = b (int64 i, bool go, float s) => (go, t, t) { t = Add(s, s) }>
        }"""),
        (i64(3), f32(1)),
        (f32(8), f32([2, 4, 8])),
    ),
    "no condition, but the body says stop": Case(
        parse("""g (int64 n, float x) => (y) {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float s) => (stop, t) { t = Add(s, s)  stop = Not(go) }>
        }"""),
        (i64(3), f32(1)),
        (f32(2),),
    ),
    "a body input hides an outer value": Case(
        parse("""g (int64 n, float b) => (y) {
            y = Loop(n, "", b) <body = body (int64 i, bool go, float b) => (go, t) { t = Add(b, b) }>
        }"""),
        (i64(3), f32(1)),
        (f32(8),),
    ),
    "emits the index": Case(
        parse("""g (int64 n) => (all) {
            all = Loop(n, "") <body = b (int64 i, bool go) => (go, j) { j = Identity(i) }>
        }"""),
        (i64(3),),
        (i64([0, 1, 2]),),
    ),
    "the index is declared as a vector": Case(
        parse("""g (int64[1] n, bool[1] c) => (all) {
            all = Loop(n, c) <body = b (int64[1] i, bool[1] go) => (bool[1] on, int64[1] j) {
                on = Identity(go)  j = Add(i, i)
            }>
        }"""),
        (i64([3]), np.array([True])),
    ),
    "an empty arm gives an outer value": Case(
        parse("""g (bool c, float x) => (y) {
            z = Neg(x)
            y = If(c) <then_branch = t () => (z) {}, else_branch = e () => (w) { w = Abs(x) }>
        }"""),
        (TRUE, f32(5)),
        (f32(-5),),
    ),
    "arms give constants of different ranks": Case(
        parse("""g (bool c) => (y) <float one = {1}, float[2] two = {1, 2}> {
            y = If(c) <then_branch = t () => (one) {}, else_branch = e () => (two) {}>
        }"""),
        (~TRUE,),
        (f32([1, 2]),),
    ),
    "a scan with two outputs": Case(
        parse("""g (float s, float[N] x) => (y, sums, squares) {
            y, sums, squares = Scan(s, x) <num_scan_inputs = 1, body = b (float a, float e) => (t, t, q) {
                t = Add(a, e)  q = Mul(e, e)
            }>
        }"""),
        (f32(0), f32([1, 2, 3])),
        (f32(6), f32([1, 3, 6]), f32([1, 4, 9])),
    ),
    "a scan along axis 1": Case(parse(SUMS % "scan_input_axes = [1]"), (normal(2), normal(2, 5))),
    "a scan in reverse": Case(parse(SUMS % "scan_input_directions = [1]"), (normal(2), normal(5, 2))),
    "a scan in reverse along the last axis, both ways": Case(
        parse(
            SUMS % "scan_input_axes = [-1], scan_input_directions = [1], "
            "scan_output_axes = [-1], scan_output_directions = [1]"
        ),
        (normal(2), normal(2, 5)),
    ),
    "a scan of nothing": Case(
        parse(SUMS % "scan_output_axes = [1]"), (f32([1, 2]), normal(0, 2)), (f32([1, 2]), normal(2, 0))
    ),
    "an opset 8 scan of ragged rows": Case(parse(BATCHED % 0, 8), (i64([3, 2]), normal(2, 2), normal(2, 3, 2))),
    "an opset 8 scan in reverse": Case(parse(BATCHED % 1, 8), (i64([1, 3]), normal(2, 2), normal(2, 3, 2))),
    "a body declares a false shape": Case(
        parse("""g (int64 n, float[1, 1] x) => (y) {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float[1, 1] s) => (go, float[1, 1] t) {
                shape = Shape(s)
                more = Expand(x, shape)
                t = Concat<axis = 1>(s, more)
            }>
        }"""),
        (i64(4), f32([[7]])),
        (np.full((1, 16), 7, np.float32),),
    ),
    "state changes rank": Case(
        parse("""g (int64 n, float x) => (y) <int64[1] zero = {0}> {
            y = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, t) { t = Unsqueeze(s, zero) }>
        }"""),
        (i64(3), f32(1)),
        (f32([[[1]]]),),
    ),
    "two states swap": Case(
        parse("""g (int64 n, float x, float y) => (p, q) {
            p, q = Loop(n, "", x, y) <body = b (int64 i, bool go, float u, float v) => (go, v, u) {}>
        }"""),
        (i64(3), f32(1), f32(2)),
        (f32(2), f32(1)),
    ),
    "one tensor is both state and captured": Case(
        parse("""g (int64 n, float x) => (y) {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float s) => (go, t) { t = Add(s, x) }>
        }"""),
        (i64(3), f32(2)),
        (f32(8),),
    ),
    "2 by 3 nested loops": Case(
        parse("""g (float x) => (y) <int64 two = {2}, int64 three = {3}, float one = {1}> {
            y = Loop(two, "", x) <body = outer (int64 i, bool go, float s) => (go, t) {
                t = Loop(three, "", s) <body = inner (int64 j, bool on, float u) => (on, v) { v = Add(u, one) }>
            }>
        }"""),
        (f32(0),),
        (f32(6),),
    ),
    "adds 1 while the sum is under 10": Case(
        parse("""g (float[2] x) => (y) <float one = {1}, float ten = {10}> {
            sum = ReduceSum<keepdims = 0>(x)
            c = Less(sum, ten)
            y = Loop("", c, x) <body = b (int64 i, bool go, float[2] s) => (again, t) {
                t = Add(s, one)  total = ReduceSum<keepdims = 0>(t)  again = Less(total, ten)
            }>
        }"""),
        (f32([2.2, 3.3]),),
        (f32([5.2, 6.3]),),
    ),
    "a function calls another, which loops": Case(
        parse("""g (float[2] x) => (float[2] y) { y = local.outer<gain = 3.0>(x) }
            <domain: "local", opset_import: ["": 21, "local": 1]>
            outer <gain> (a) => (b) { k = Constant<value_float: float = @gain>()  c = Mul(a, k)  b = local.inner(c) }
            <domain: "local", opset_import: ["": 21]>
            inner (a) => (b) {
                n = Constant<value_int = 2>()
                b = Loop(n, "", a) <body = l (int64 i, bool go, float[2] s) => (bool on, float[2] t) {
                    on = Identity(go)  t = Add(s, a)
                }>
            }"""),
        (f32([1, 2]),),
    ),
    "appends items that grow to a sequence": Case(
        parse("""g (int64 n, float[N] x, seq(float[N]) before) => (after) {
            y, after = Loop(n, "", x, before) <body = b (int64 i, bool go, s, items) => (go, t, more) {
                t = Concat<axis = 0>(s, x)
                more = SequenceInsert(items, t)
            }>
        }"""),
        (i64(2), f32([1]), [f32([0])]),
        ([f32([0]), f32([1, 1]), f32([1, 1, 1])],),
    ),
    "stacks the sequence that it appended to": Case(
        parse("""g (int64 n, float[2] x) => (all) {
            none = SequenceEmpty()
            y, items = Loop(n, "", x, none) <body = b (int64 i, bool go, s, old) => (go, t, new) {
                t = Add(s, s)  new = SequenceInsert(old, t)
            }>
            all = ConcatFromSequence<axis = -1, new_axis = 1>(items)
        }"""),
        (i64(3), f32([1, 3])),
        (f32([[2, 4, 8], [6, 12, 24]]),),
    ),
    "concatenates the items that grew": Case(
        parse("""g (int64 n, float[1, N] x) => (all) {
            none = SequenceEmpty()
            y, items = Loop(n, "", x, none) <body = b (int64 i, bool go, s, old) => (go, t, new) {
                t = Concat<axis = 1>(s, x)  new = SequenceInsert(old, s)
            }>
            all = ConcatFromSequence<axis = 1>(items)
        }"""),
        (i64(3), f32([[1, 2]])),
        (f32([[1, 2] * 6]),),
    ),
    "reads the sequence that it appends to": Case(
        parse(
            """g (int64 n, seq(float) before) => (after) <int64 last = {-1}> {
            after = Loop(n, "", before) <body = b (int64 i, bool go, items) => (go, more) {
                s = SequenceAt(items, last)  t = Add(s, s)  more = SequenceInsert(items, t)
            }>
        }""",
            opset=13,
        ),
        (i64(2), [f32(1)]),
        ([f32(1), f32(2), f32(4)],),
    ),
    "an arm passes a sequence on, in an opset whose Identity cannot": Case(
        parse(
            """g (bool c, seq(float) s, float x) => (y) {
            y = If(c) <then_branch = t () => (s) {}, else_branch = e () => (more) { more = SequenceInsert(s, x) }>
        }""",
            opset=13,
        ),
        (TRUE, [f32(1)], f32(2)),
        ([f32(1)],),
    ),
    "maps a sequence with a constant": Case(
        parse("""g (seq(float[N]) s) => (t) <float two = {2}> {
            t = SequenceMap(s, two) <body = b (float[N] e, float k) => (float[N] u) { u = Mul(e, k) }>
        }"""),
        ([f32([1]), f32([2, 3])],),
        ([f32([2]), f32([4, 6])],),
    ),
    "an optional is empty": Case(
        parse("""g (optional(float) maybe, float x) => (y) {
            has = OptionalHasElement(maybe)
            y = If(has) <then_branch = t () => (v) { v = OptionalGetElement(maybe) }, else_branch = e () => (x) {}>
        }"""),
        (None, f32(2)),
        (f32(2),),
    ),
    "a scan of strings": Case(
        parse("""g (string s, string[N] x) => (all) {
            y, all = Scan(s, x) <num_scan_inputs = 1, body = b (a, e) => (t, t) { t = StringConcat(a, e) }>
        }"""),
        (np.array("", object), np.array(["a", "b"], object)),
        (np.array(["a", "ab"], object),),
    ),
    "an op that only the reference has, in a loop": Case(
        parse("""g (int16 s, int16[N] x) => (y) {
            y = Scan(s, x) <num_scan_inputs = 1, body = b (int16 a, int16 e) => (t) { t = Max(a, e) }>
        }"""),
        (np.array(0, np.int16), np.array([3, 9, 4], np.int16)),
        (np.array(9, np.int16),),
    ),
}
