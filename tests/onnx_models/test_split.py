"""Where `split` cuts."""

import pytest

import ray_runtime as rr
from onnx_models.support import assert_same, decoder, i64, normal, op_types, oracle, parse, reports


def chain(*widths):
    body = "".join(f"m{k} = MatMul(h{k}, w{k})  h{k + 1} = Tanh(m{k})\n" for k in range(len(widths) - 1))
    weights = {f"w{k}": normal(*widths[k : k + 2], seed=k) for k in range(len(widths) - 1)}
    return parse(f"chain (float[64, {widths[0]}] h0) => (h{len(widths) - 1}) {{ {body} }}", **weights)


def weights_by_place(model):
    return [sum(r["weight_bytes"] for r in reports(model) if r["place"] == place) for place in model.places]


@pytest.mark.parametrize("split", [2, 3, 6])
def test_weights_are_balanced_and_none_is_held_twice(split):
    model = rr.load_onnx(chain(*[64] * 7), split=split)
    assert weights_by_place(model) == [6 * 64 * 64 * 4 // split] * split


def test_among_balanced_cuts_the_narrowest_wins():
    model = rr.load_onnx(chain(256, 256, 256, 4, 256, 256, 256), split=2)
    (crossing,) = reports(model)[0]["descriptor"]["outputs"]
    assert crossing["shape"] == [64, 4]


def test_a_giant_weight_leaves_the_others_balanced():
    model = rr.load_onnx(chain(8192, *[512] * 5), split=3)
    assert weights_by_place(model) == [2**24, 2**21, 2**21]


def test_a_loop_is_cut_inside_and_each_cache_is_used_at_one_place():
    proto, inputs = decoder(), (normal(1, 64), i64(5))
    model = rr.load_onnx(proto, split=2)
    assert_same(model(*inputs), oracle(proto, *inputs))
    assert [size // (64 * 64 * 4) for size in weights_by_place(model)] == [2, 2]
    for layer in range(4):
        ports = {r["place"]: [] for r in reports(model)}
        for report in reports(model):
            ports[report["place"]] += report["descriptor"]["inputs"] + report["descriptor"]["outputs"]
        users = [place for place in ports if any(p["name"] in (f"c{layer}", f"d{layer}") for p in ports[place])]
        assert users == [f"decoder.{layer // 2}"]


def test_the_program_runs_where_a_cut_loop_decides():
    text = """g (float[64] x) => (y) <float zero = {0}> {
        y = Loop("", "", x) <body = b (int64 i, bool go, s) => (again, t) {
            h = MatMul(s, u)  t = MatMul(h, v)  sum = ReduceSum<keepdims = 0>(t)  again = Less(sum, zero)
        }>
    }"""
    assert rr.load_onnx(parse(text, u=normal(64, 64), v=normal(64, 64, seed=1)), split=2).place == "g.1"


def test_the_arms_of_a_branch_go_to_different_places():
    text = """g (bool c, float[64] x) => (y) {
        y = If(c) <then_branch = t () => (a) { a = MatMul(x, u) }, else_branch = e () => (b) { b = MatMul(x, v) }>
    }"""
    model = rr.load_onnx(parse(text, u=normal(64, 64), v=normal(64, 64, seed=1)), split=2)
    assert [(report["place"], op_types(report)) for report in reports(model)] == [
        ("g.0", ["MatMul"]),
        ("g.1", ["MatMul"]),
    ]


def test_places_are_numbered_or_named():
    model = rr.load_onnx(chain(8, 8, 8), split=2)
    assert model.on("gpu").places == ("gpu.0", "gpu.1")
    assert [report["place"] for report in reports(model.on("left", "right"))] == ["left", "right"]
    with pytest.raises(ValueError, match="has 2 places"):
        model.on("a", "b", "c")


def test_a_place_needs_a_node():
    assert rr.load_onnx(chain(8, 8), split=5).places == ("chain.0", "chain.1")
    with pytest.raises(ValueError, match="split must be a positive integer"):
        rr.load_onnx(chain(8, 8), split=0)
