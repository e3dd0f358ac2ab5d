"""Compiled loop bodies against onnxruntime, which runs the same body one iteration at a time.

Compiling is what takes the time here, so each body holds many ops and is called with many inputs.
"""

import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from op_kernels.backend import Declined
from op_kernels.descriptor import LoopForm
from op_kernels.numba_loops import check, load, loops, translate
from op_kernels.value_type import Type

F32, F64, I32, I64 = map(np.dtype, ("float32", "float64", "int32", "int64"))
EDGES = [
    0.0,
    -0.0,
    1,
    -1,
    0.3,
    -0.5,
    1.5,
    2.5,
    -2.5,
    7.25,
    -20,
    88,
    100,
    -100,
    1e-5,
    1e-40,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]


def parse(inputs, outputs, nodes, opset=21):
    """A body. `{1, 2}` in the place of a name is an int64 constant, as is `{1}s` for a scalar."""
    constants = ["bool go = {1}"]

    def name(match):
        values, is_scalar = match[1], match[2]
        constants.append(f"int64{'' if is_scalar else [values.count(',') + 1]} k{len(constants)} = {{{values}}}")
        return f"k{len(constants) - 1}"

    nodes = re.sub(r"(?<=[(,]) ?\{([-\d, ]+)\}(s?)", name, nodes)
    header = f'<ir_version: 10, opset_import: ["": {opset}]> body (i, {inputs}) => ({outputs})'
    return onnx.parser.parse_model(f"{header} <{', '.join(constants)}> {{ again = Identity(go) {nodes} }}")


def emitting(inputs, *calls, opset=21):
    """A body with one scan output for each call."""
    outputs = ", ".join(["again", *(f"y{k}" for k in range(len(calls)))])
    return parse(inputs, outputs, " ".join(f"y{k} = {call}" for k, call in enumerate(calls)), opset)


def signature(values):
    return [(value.dtype, value.ndim) for value in values]


def floats(*shape, dtype=F32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def declared(body, types):
    model = onnx.ModelProto.FromString(body.SerializeToString())
    for info, (dtype, rank) in zip(model.graph.input, [(I64, 0), *types], strict=True):
        info.type.CopyFrom(Type(dtype.name, (None,) * rank).to_proto())
    return model


def translated(body, types, carried=0, scanned=0):
    """The inputs after the carried ones that are `scanned` come whole, and the body takes their rows."""
    model = declared(body, types)
    for info in model.graph.input[1 + carried : 1 + carried + scanned]:
        model.graph.node.insert(0, onnx.helper.make_node("Gather", [f"all {info.name}", "i"], [info.name]))
        info.name = f"all {info.name}"
    return translate(model, LoopForm(carried, (False,) * (len(body.graph.output) - 1 - carried), may_stop=True))


def session(body, values):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(declared(body, signature(values)).SerializeToString(), options)


class Loop:
    def __init__(self, body, *example, carried=0, scanned=0):
        self.body, self.carried, self.scanned = body, carried, scanned
        self.chunk = load(translated(body, signature(example), carried, scanned), seconds=60)
        self.session = session(body, self.arguments(0, example))

    def arguments(self, i, values):
        scanned = range(self.carried, self.carried + self.scanned)
        return [np.array(value[i]) if k in scanned else value for k, value in enumerate(values)]

    def expected(self, start, stop, values):
        values, rows, going = list(values), [], True
        names = [info.name for info in self.body.graph.input]
        while going and start < stop:
            feed = zip(names, [np.array(start), *self.arguments(start, values)], strict=True)
            going, *results = self.session.run(None, dict(feed))
            values[: self.carried], start = results[: self.carried], start + 1
            rows.append(results[self.carried :])
        return [start, going.item(), *values[: self.carried], *map(np.stack, zip(*rows, strict=True))]

    def agrees(self, *values, start=0, stop=1):
        results, expected = self.chunk(start, stop, *values), self.expected(start, stop, values)
        assert results[:2] == expected[:2]
        for output, result, wanted in zip(self.body.graph.output[1:], results[2:], expected[2:], strict=True):
            assert type(result) is np.ndarray
            if wanted.dtype.kind == "f":
                tolerance = 200 * np.finfo(wanted.dtype).eps
                np.testing.assert_allclose(result, wanted, tolerance, tolerance, err_msg=output.name, strict=True)
            else:
                np.testing.assert_array_equal(result, wanted, err_msg=output.name, strict=True)
        return results

    def declines(self, reason, *values, stop=1):
        """It declines the last iteration, after running those before it."""
        before = [value.copy() for value in values]
        assert stop == 1 or self.chunk(0, stop, *values)[0] == stop - 1
        with pytest.raises(Declined, match=reason):
            self.chunk(stop - 1, stop, *values)
        np.testing.assert_equal(values, before)


COLLATZ = parse(
    "n",
    "more, next, seen",
    """rest = Mod(n, {2}s) odd = Equal(rest, {1}s)
    next = If(odd) <then_branch = up () => (a) { triple = Mul(n, {3}s) a = Add(triple, {1}s) },
                    else_branch = down () => (b) { b = Div(n, {2}s) }>
    more = Greater(next, {1}s) seen = Identity(i)""",
)


@pytest.fixture(scope="module")
def collatz():
    return Loop(COLLATZ, np.array(27), carried=1)


@pytest.fixture(scope="module")
def distances():
    nodes = "same = Identity(x) gap = Sub(x, row) d = ReduceSumSquare<keepdims=0>(gap, {1})"
    return Loop(parse("x, row", "again, same, d", nodes), floats(3, 5), floats(7, 5), carried=1, scanned=1)


def test_a_loop_ends_at_its_condition_or_at_stop(collatz):
    assert collatz.agrees(np.array(27), stop=2**63 - 1)[:2] == [111, False]
    assert collatz.agrees(np.array(27), start=5, stop=9)[:2] == [9, True]


def test_a_chunk_ends_once_it_has_emitted_much(monkeypatch):
    monkeypatch.setattr(loops, "CHUNK_BYTES", 64)
    assert Loop(COLLATZ, np.array(27), carried=1).chunk(0, 1000, np.array(27))[:2] == [9, True]


@pytest.mark.parametrize(("x", "rows"), [((3, 70), (7, 70)), ((3, 1), (7, 4)), ((3, 4), (7, 1)), ((3000, 9), (7, 9))])
def test_one_compilation_serves_every_shape(distances, x, rows):
    distances.agrees(floats(*x), floats(*rows), start=2, stop=7)


def test_inputs_may_be_read_only_strided_or_unaligned(distances):
    frozen = np.broadcast_to(floats(5), (3, 5))
    unaligned = np.frombuffer(b"\0" + floats(7, 5).tobytes(), F32, offset=1).reshape(7, 5)
    for x, rows in ((frozen, floats(5, 7).T), (floats(6, 10)[::2, ::-2], unaligned)):
        same = distances.agrees(x, rows, stop=7)[2]
        assert same.flags.writeable and not np.shares_memory(same, x)


def test_bad_inputs_are_declined(distances):
    distances.declines("shape", floats(3, 5), floats(7, 4))
    distances.declines("index", floats(3, 5), floats(7, 5), stop=8)
    distances.declines("dtypes or ranks", floats(3, 5, dtype=F64), floats(7, 5))
    distances.declines("dtypes or ranks", floats(5), floats(7, 5))


def test_threads_share_a_chunk(distances):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: distances.agrees(floats(n, 8), floats(20, 8), stop=20), range(1, 400, 25)))


def test_carried_values_swap_grow_and_outlive_branches():
    body = parse(
        "a, b, m, n, log, kept",
        "again, b2, a2, n2, m2, longer, kept2",
        """a2 = Identity(a) b2 = Identity(b) m2 = Identity(m) n2 = Identity(n) longer = Concat<axis=0>(log, a)
        rest = Mod(i, {5}s) is_due = Equal(rest, {0}s)
        kept2 = If(is_due) <then_branch = t () => (x) { x = Neg(longer) },
                            else_branch = e () => (y) { y = Identity(kept) }>""",
    )
    values = floats(300), floats(2), np.array(1), np.array(2), floats(0), floats(4)
    loop = Loop(body, *values, carried=6)
    for stop in (1, 2, 39):
        loop.agrees(*values, stop=stop)


def test_an_untaken_branch_cannot_fail_and_a_taken_one_is_checked():
    body = parse(
        "table, at, by",
        "again, y",
        """is_late = Greater(i, {0}s)
        y = If(is_late) <then_branch = t () => (q) { v = Gather(table, at) q = Div(v, by) },
                         else_branch = e () => (z) { z = Identity(by) }>""",
    )
    table = np.array([-7, 7, -(2**63)])
    loop = Loop(body, table, np.array(0), np.array(1))
    loop.agrees(table, np.array(3), np.array(0))
    loop.agrees(table, np.array(-3), np.array(2), stop=2)
    for reason, at, by in (("index", 3, 1), ("index", -4, 1), ("division", 0, 0), ("division", 2, -1)):
        loop.declines(reason, table, np.array(at), np.array(by), stop=2)


def test_a_scan_output_must_keep_its_shape():
    body = parse("x", "again, y", "end = Unsqueeze(i, {0}) y = Slice(x, {0}, end)")
    loop = Loop(body, floats(3))
    loop.agrees(floats(3), start=3, stop=6)
    assert loop.chunk(0, 9, floats(3))[0] == 1


def test_a_squeeze_written_as_a_branch_is_assumed_to_happen():
    body = parse(
        "x",
        "again, y",
        """rows = Shape<end=1>(x) is_one = Equal(rows, {1})
        y = If(is_one) <then_branch = t () => (a) { a = Squeeze(x, {0}) },
                        else_branch = e () => (b) { b = Identity(x) }>""",
    )
    loop = Loop(body, floats(1, 3))
    loop.agrees(floats(1, 3))
    loop.declines("shape", floats(2, 3))


def test_a_recurrent_cell():
    body = parse(
        "h, x, w, u, bias",
        "again, h2, best",
        """xw = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, bias) hu = MatMul(h, u) both = Add(xw, hu)
        g, c = Split<axis=-1, num_outputs=2>(both) gate = Sigmoid(g) new = Tanh(c) h2 = Mul(gate, new)
        best = ArgMax<axis=1>(h2)""",
    )

    def values(batch, hidden):
        weights = floats(2 * hidden, 3), floats(hidden, 2 * hidden) / hidden, floats(2 * hidden)
        return floats(batch, hidden), floats(4, batch, 3), *weights

    loop = Loop(body, *values(1, 1), carried=1, scanned=1)
    for batch, hidden in ((1, 1), (2, 5), (4, 32), (7, 43)):
        loop.agrees(*values(batch, hidden), stop=4)
    loop.declines("large", *values(64, 256))


@pytest.mark.parametrize("dtype", [F64, I32])
def test_matmul_broadcasts_and_takes_vectors(dtype):
    def values(*shapes):
        return [(floats(*shape) * 9).astype(dtype) for shape in shapes]

    loop = Loop(emitting("a, b, v", "MatMul(a, b)", "MatMul(a, v)"), *values((1, 1, 1), (1, 1, 1), (1,)))
    loop.agrees(*values((2, 5, 3), (1, 3, 37), (3,)))
    loop.agrees(*values((1, 5, 3), (2, 3, 4), (3,)))
    loop.declines("shape", *values((2, 5, 3), (2, 4, 4), (3,)))


def test_float_ops_on_edge_values():
    unary = """Neg Abs Sign Reciprocal Floor Ceil Round IsNaN IsInf Sqrt Exp Log Erf Tanh Sigmoid Sin Relu LeakyRelu
    Elu Selu Softplus Softsign HardSigmoid Clip Cast<to=9> Cast<to=11>"""
    binary = "Add Sub Mul Div Min Max Pow Mod<fmod=1> Equal Less GreaterOrEqual"
    calls = [f"{op}(a)" for op in unary.split()] + [f"{op}(a, b)" for op in binary.split()]
    a, b = (grid.ravel().astype(F32) for grid in np.meshgrid(EDGES, EDGES))
    Loop(emitting("a, b", *calls, "Clip(b, a, a)"), a, b, scanned=2).agrees(a, b, stop=len(a))


def test_float32_functions_are_accurate_to_a_few_units_in_the_last_place():
    x = np.geomspace(1e-30, 80, 20_000, dtype=F32)
    results = Loop(emitting("x", "Exp(x)", "Tanh(x)", "Log(x)"), x).chunk(0, 1, x)[2:]
    for (result,), function in zip(results, (np.exp, np.tanh, np.log), strict=True):
        np.testing.assert_array_max_ulp(result, function(x.astype(F64)).astype(F32), maxulp=4)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integers_wrap_around_and_divide_towards_zero(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([v for v in (limits.min + 1, -7, -2, 1, 3, 100, limits.max) if v >= limits.min], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    binary = ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "BitwiseXor")
    calls = [f"{op}(a, b)" for op in binary] + [f"{op}(a)" for op in ("Abs", "Sign", "Cast<to=2>", "Cast<to=1>")]
    Loop(emitting("a, b", *calls), a, b, scanned=2).agrees(a, b, stop=len(a))


def test_values_that_onnxruntime_treats_in_its_own_way_are_declined():
    x, n = np.array([1.5, -2.5], F32), np.array([-7, 3])
    calls = "Cast<to=6>(x)", "ReduceSum(n)", "Pow(n, {3}s)", "Mod<fmod=1>(n, {4}s)"
    loop = Loop(emitting("x, n", *calls), x, n)
    loop.agrees(x, n)
    for values in ((x * np.nan, n), (x * 2**31, n), (x, n * 2**55), (x, n * 2**20)):
        loop.declines("well defined", *values)


def test_reductions():
    calls = """ReduceMean(x, {0}); ReduceMax<keepdims=0>(x, {-1}); ReduceL2(x); ReduceProd(x, {1}); Softmax(x);
    ArgMin<select_last_index=1>(x); CumSum<reverse=1, exclusive=1>(x, {1}s)"""
    loop = Loop(emitting("x", *calls.split(";")), floats(1, 1))
    loop.agrees(floats(3, 70))
    loop.agrees(floats(5, 3).round())
    loop.declines("well defined", floats(2, 2) * np.nan)
    loop.declines("shape", floats(0, 2))


def test_top_k_puts_the_earlier_of_equals_first():
    loop = Loop(parse("x", "again, values, places", "values, places = TopK(x, {3})"), floats(2, 9))
    loop.agrees(floats(4, 20).round())
    loop.declines("shape", floats(4, 2))


def test_old_opsets_take_attributes():
    calls = "Slice<starts=[1], ends=[9], axes=[1]>(x)", "Unsqueeze<axes=[0]>(x)", "Clip<min=0.5>(x)"
    Loop(emitting("x", *calls, "LogSoftmax<axis=0>(x)", opset=9), floats(3, 4)).agrees(floats(3, 4))


def test_writing_a_row_as_torch_exports_it():
    body = parse(
        "out, row",
        "again, written",
        """shape = Shape(out) tail = Slice(shape, {1}, {9223372036854775807}) wanted = Concat<axis=0>({1}, tail)
        update = Reshape(row, wanted) place = Unsqueeze(i, {0, 1}) written = ScatterND(out, place, update)""",
    )
    loop = Loop(body, floats(4, 3), floats(5, 3), carried=1, scanned=1)
    loop.agrees(floats(4, 3), floats(5, 3), stop=4)
    loop.declines("index", floats(4, 3), floats(5, 3), stop=5)


def test_a_rank_may_be_computed_from_constants():
    nodes = "n = Sub({3}, {1}s) shape = ConstantOfShape<value = int64[1] {2}>(n) y = Expand(x, shape)"
    Loop(parse("x", "again, y", nodes), floats(2)).agrees(floats(2))


def test_masks():
    calls = """NonZero(x); Compress<axis=1>(x, keep); Trilu(x, {1}s); Trilu<upper=0>(x); EyeLike<k=-1, dtype=7>(x);
    OneHot<axis=0>({0, -1, 2}, {3}s, pair)"""
    values = floats(2, 3).round(), np.array([True, False, True]), floats(2)
    loop = Loop(emitting("x, keep, pair", *calls.split(";")), *values)
    loop.agrees(*values)
    loop.agrees(np.zeros((4, 2), F32), np.zeros(2, bool), floats(2))
    loop.declines("shape", floats(2, 2), *values[1:])


def test_einsum():
    calls = [f'Einsum<equation="{equation}">(a, b)' for equation in ("ij,jk->ki", "ij, jk -> ijk", "ij,jk->")]
    loop = Loop(emitting("a, b", *calls, 'Einsum<equation="jj->j">(b)'), floats(2, 3), floats(3, 3))
    loop.agrees(floats(2, 5), floats(5, 5))
    loop.declines("shape", floats(2, 4), floats(5, 5))


def test_convolution():
    body = emitting("x, w, b", "Conv<pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]>(x, w, b)")
    loop = Loop(body, floats(1, 1, 1, 1), floats(1, 1, 1, 1), floats(1))
    loop.agrees(floats(2, 3, 7, 6), floats(4, 3, 3, 2), floats(4))
    loop.agrees(floats(1, 1, 2, 4), floats(1, 1, 3, 3), floats(1))
    loop.declines("shape", floats(1, 1, 2, 3), floats(1, 1, 3, 3), floats(1))


@pytest.mark.parametrize(
    ("gates", "nodes"),
    [
        (1, "y, z = RNN<hidden_size=5>(x, w, r)"),
        (3, 'y, z = GRU<hidden_size=5>(x, w, r, b, "", h)'),
        (3, 'y, z = GRU<hidden_size=5, linear_before_reset=1>(x, w, r, b, "", h)'),
        (4, 'c = Neg(h) y, "", z = LSTM<hidden_size=5>(x, w, r, b, "", h, c)'),
    ],
    ids=["RNN", "GRU", "GRU as in torch", "LSTM"],
)
def test_one_step_of_a_recurrent_layer(gates, nodes):
    values = floats(1, 5 * gates, 3), floats(1, 5 * gates, 5), floats(1, 10 * gates), floats(1, 2, 5)
    loop = Loop(parse("x, w, r, b, h", "again, y, z", nodes), floats(1, 2, 3), *values)
    loop.agrees(floats(1, 2, 3), *values)
    loop.declines("shape", floats(2, 2, 3), *values)


def test_state_is_overwritten_only_once_nothing_can_see_it():
    body = parse(
        "a, b, c",
        "again, a3, b2, c2, old, late",
        """at = Unsqueeze(i, {0}) old = Slice(a, {0}, {3}) first = Gather(a, {0}) a2 = ScatterElements(a, at, first)
        last = Gather(a2, at) bigger = Add(last, last) a3 = ScatterElements(a2, {0}, bigger)
        b2 = ScatterElements<reduction="add">(b, {1}, first)
        c2 = ScatterElements(c, at, last) late = Neg(c)""",
    )
    values = floats(6), floats(2), floats(7)
    Loop(body, *values, carried=3).agrees(*values, stop=6)
    np.testing.assert_equal(values, (floats(6), floats(2), floats(7)))


def random_call(rng, values):
    """An op on earlier values, which may well be invalid."""
    x, y = list(values)[-1], rng.choice(list(values))
    rank = values[x].ndim
    axis, (a, b), n = rng.integers(-rank, max(rank, 1)), rng.integers(-4, 5, 2), rng.integers(1, 4)
    calls = f"""Add({x}, {y}); Mul({y}, {x}); Max({x}, {y}); MatMul({x}, {y}); Concat<axis={axis}>({x}, {y});
    Transpose({x}); Flatten<axis={axis}>({x}); Reshape({x}, {{{n - 1}, -1}}); Unsqueeze({x}, {{{axis}}});
    Squeeze({x}, {{{axis}}}); Expand({x}, {{{n}, 1, 1}}); Tile({x}, {{{", ".join([str(n)] * max(rank, 1))}}});
    Slice({x}, {{{a}}}, {{{b}}}, {{{axis}}}, {{{rng.choice([-2, -1, 1, 2])}}}); Slice({x}, {{{a}}}, {{9}}, {{{axis}}});
    Gather<axis={axis}>({x}, {{{a}, {b}}}); Gather<axis={axis}>({x}, i); ReduceSum<keepdims={n % 2}>({x}, {{{axis}}});
    Pad({x}, {{{n}, 1}}, "", {{{axis}}})"""
    return rng.choice(calls.split(";"))


def random_body(rng, inputs, length):
    values, nodes = dict(inputs), ""
    while len(values) < len(inputs) + length:
        name = f"t{len(values)}"
        candidate = f"{nodes} {name} = {random_call(rng, values)}"
        body = parse(", ".join(inputs), f"again, {name}", candidate)
        try:
            (result,) = session(body, inputs.values()).run([name], {"i": np.array(1), **inputs})
        except Exception:
            continue
        if 0 < result.size < 500:
            values[name], nodes, accepted = result, candidate, body
    return accepted


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_views(seed):
    rng = np.random.default_rng(seed)
    inputs = {"a": floats(3, dtype=F64), "b": floats(3, 3, dtype=F64), "c": floats(2, 1, 3, dtype=F64)}
    loop = Loop(random_body(rng, inputs, length=8), *inputs.values())
    loop.agrees(*inputs.values(), start=1, stop=2)
    for _ in range(30):
        others = [floats(*rng.choice([0, 1, 1, 2, 3, 3, 3, 3], value.ndim), dtype=F64) for value in inputs.values()]
        try:
            loop.agrees(*others, start=1, stop=2)
        except Declined:
            continue


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (emitting("x", "Det(x)", "Unique(x)"), "no translation for Det, Unique"),
        (emitting("x", "com.example.Relu(x)"), "no translation for Relu"),
        (emitting("x", "Relu(x)", opset=6), "opset 6"),
        (emitting("x", "Gelu(x)", opset=13), "not in opset 13"),
        (emitting("x", "Relu<alpha=1.0>(x)"), "schema"),
        (emitting("x", "Cast<to=10>(x)"), "float32 and float64"),
        (emitting("optional(float) x", "Identity(x)"), "optionals"),
        (emitting("x", *["Relu(x)"] * 201), "more than 200 nodes"),
    ],
)
def test_check_gives_the_reason(body, reason):
    assert reason in check(body)
    with pytest.raises(Declined, match=reason):
        translate(body, None)


@pytest.mark.parametrize(
    ("call", "dtype", "reason"),
    [
        ("Relu(x)", "float16", "float16"),
        ("Add(x, i)", "float32", "Add: input 1 cannot be int64"),
        ("Cast<to=7>(x)", "float32", "changes its dtype or rank"),
        ("Unsqueeze(x, {0})", "float32", "changes its dtype or rank"),
        ("Reshape(x, x)", "int64", "not known until run time"),
        ("ReduceSum(x, {1})", "float32", "do not fit rank 1"),
        ("Relu(ghost)", "float32", "'ghost' is not defined"),
    ],
)
def test_translate_gives_the_reason(call, dtype, reason):
    assert check(emitting("x", call)) is None
    with pytest.raises(Declined, match=reason):
        translated(emitting("x", call), [(np.dtype(dtype), 1)], carried=1)


def test_names_do_not_reach_the_source():
    def source(name):
        return translated(emitting(name, f"Relu({name})"), [(F32, 1)]).source

    assert source("x") == source('"import os # x"')


def test_translating_does_not_import_numba():
    script = "import sys, op_kernels.numba_loops; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_disk_cache_is_reused_and_rebuilt_when_damaged(tmp_path):
    translation = pickle.loads(pickle.dumps(translated(COLLATZ, [(I64, 0)], carried=1)))

    def build():
        assert load(translation, tmp_path, seconds=60)(0, 200, np.array(27))[0] == 111
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}

    written = build()
    assert written and build() == written
    for path in written:
        path.write_bytes(b"damaged")
    assert all(path.read_bytes() != b"damaged" for path in build())
