"""What a model's file and a call's arguments may look like, and what is said when they are wrong."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ray_runtime as rr
from onnx_models.cases import SUMS
from onnx_models.support import assert_same, f32, i64, normal, oracle, parse
from op_kernels.backends import ort_session
from op_kernels.onnx_front.errors import ModelError
from op_kernels.region_kernel import KernelError

WEIGHT = normal(32, 32)
LINEAR = "linear (float[N, 32] x, int64 k) => (y) { h = MatMul(x, w)  y = Gather(h, k) }"


@pytest.fixture(scope="module")
def linear():
    return rr.load_onnx(parse(LINEAR, w=WEIGHT))


@pytest.fixture
def saved(tmp_path):
    """A model whose weight is in `weights.bin` beside it."""
    path = tmp_path / "folder" / "linear.onnx"
    path.parent.mkdir()
    onnx.save(parse(LINEAR, w=WEIGHT), path, save_as_external_data=True, location="weights.bin")
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())


def test_inputs_go_by_position_or_name_and_python_values_take_the_inputs_dtype(linear):
    x = normal(2, 32)
    for results in (linear(x, 1), linear(k=np.int64(1), x=x.tolist()), linear(x.astype(">f4"), k=i64(1))):
        assert type(results) is tuple
        assert_same(results, [x[1] @ WEIGHT])
    assert (linear.input_names, linear.output_names, linear.places) == (("x", "k"), ("y",), ("linear",))


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ([normal(2, 32)], {}, TypeError, r"is missing input 'k'. It takes x: float32\[N, 32\], k: int64\[\]"),
        ([normal(2, 32)], {"kk": 0}, TypeError, "has no input 'kk'"),
        ([normal(2, 32), 0, 0], {}, TypeError, "was given 3 inputs"),
        ([normal(2, 32), 0], {"k": 0}, TypeError, "input 'k' twice"),
        ([np.ones((2, 32)), 0], {}, TypeError, "input 'x' must be float32, not float64"),
        ([normal(2, 32), 0.5], {}, TypeError, "input 'k' must be int64, not float64"),
        ([normal(2, 32), "0"], {}, TypeError, "input 'k' must be int64, not string"),
        ([normal(32), 0], {}, ValueError, r"input 'x' must have rank 2, .* but has shape \(32,\)"),
        ([normal(2, 31), 0], {}, ValueError, r"input 'x' must be float32\[N, 32\], but has shape \(2, 31\)"),
        ([[[1], [1, 2]], 0], {}, ValueError, "input 'x' is not a float32 tensor"),
        ([normal(2, 32), 5], {}, KernelError, r"node 'y' \(Gather\) failed: .*idx=5"),
    ],
)
def test_a_bad_call_names_its_cause(linear, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        linear(*args, **kwargs)


@pytest.mark.parametrize("fuse", [True, False])
def test_an_initializer_is_the_default_of_its_input(fuse):
    text = """g (int64 n = {2}, float x, float step = {10}) => (y, step) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float s) => (go, t) { t = Add(s, step) }>
    }"""
    model = rr.load_onnx(parse(text)).variant(fuse)
    assert model.input_names == ("x", "n", "step")
    assert_same(model(1), [f32(21), f32(10)])
    assert_same(model(1, step=5), [f32(11), f32(5)])
    assert_same(model(1, 3), [f32(31), f32(10)])


def test_scanned_inputs_must_have_one_length():
    text = """g (float[A] x, float[B] y) => (z) {
        z = Scan(x, y) <num_scan_inputs = 2, body = b (float u, float v) => (w) { w = Add(u, v) }>
    }"""
    with pytest.raises(ValueError, match=r"must have one length, not \[2, 3\]"):
        rr.load_onnx(parse(text))([1, 2], [1, 2, 3])


def test_a_stacked_output_must_keep_its_shape():
    text = """g (int64 n, float[N] x) => (all) {
        y, all = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, t, t) { t = Concat<axis = 0>(s, s) }>
    }"""
    with pytest.raises(KernelError, match=r"'all' changes shape between iterations: \[\(2,\), \(4,\)\]"):
        rr.load_onnx(parse(text)).variant(fuse=False)(2, [1])


def test_external_data_is_read_from_beside_the_model(saved):
    assert_same(rr.load_onnx(saved)(np.eye(32, dtype=np.float32), 3), [WEIGHT[3]])


def test_a_download_cache_may_link_the_model_and_its_data(saved, tmp_path):
    for name in ("linear.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(saved.parent / name)
    assert_same(rr.load_onnx(tmp_path / "snapshot" / "linear.onnx")(np.eye(32, dtype=np.float32), 3), [WEIGHT[3]])


def test_large_weights_bypass_the_protobuf(saved, monkeypatch):
    monkeypatch.setattr(ort_session, "_CACHED_UP_TO_BYTES", 0)
    monkeypatch.setattr(numpy_helper, "from_array", None)
    assert_same(rr.load_onnx(saved)(np.eye(32, dtype=np.float32), 3), [WEIGHT[3]])


def test_external_data_that_is_missing_or_short(saved):
    (saved.parent / "weights.bin").write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"tensor 'w', 'weights\.bin', is truncated"):
        rr.load_onnx(saved)
    (saved.parent / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"tensor 'w', 'weights\.bin', is missing"):
        rr.load_onnx(saved)
    with pytest.raises(ModelError, match="give load_onnx the model's path"):
        rr.load_onnx(onnx.load(saved, load_external_data=False))


def test_external_data_may_not_leave_the_folder(saved, tmp_path):
    outside = (saved.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (saved.parent / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        relocate(saved, location)
        with pytest.raises(ModelError, match="is outside the model's folder"):
            rr.load_onnx(saved)


def test_a_truncated_or_foreign_file(tmp_path):
    whole, path = parse(SUMS % "scan_input_axes = [0]").SerializeToString(), tmp_path / "model.onnx"
    for content in (b"", b"hello, world\n", b"PK\x03\x04" + bytes(50), *(whole[:end] for end in range(1, 300, 7))):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"model\.onnx is truncated or is not an ONNX model"):
            rr.load_onnx(path)
    with pytest.raises(FileNotFoundError):
        rr.load_onnx(tmp_path / "absent.onnx")


def test_every_unknown_op_is_listed_at_load():
    text = """g (bool c, float x) => (y) {
        a = local.Twist(x)  b = local.Twist(a)
        y = If(c) <then_branch = t () => (d) { d = Shout(b) }, else_branch = e () => (x) {}>
    }"""
    with pytest.raises(ModelError, match=r"(?s)local\.Twist \(opset 1\), node 'a' and 1 more.*Shout.*register_backend"):
        rr.load_onnx(parse(text))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(ghost)", "nothing produces the value 'ghost'"),
        ("y = Neg(z)  z = Neg(y)", "has a cycle"),
        ("y = Add(x, n)", r"node 'y', Add\(float32, int64\), is invalid"),
        ('y = Loop(n, "", x) <body = b (i, go) => (go, x) {}>', "its body has 2 inputs, not 3"),
        ('y = Loop(n, "", x) <body = b (i, go, s) => (go, i) {}>', "'s' begins as float32 and becomes int64"),
        ("y = If(c) <then_branch = t () => (x) {}>", "it has no else_branch"),
        ("y = If(c) <then_branch = t () => (x) {}, else_branch = e () => (n) {}>", "its arms give float32"),
        ("y = If(x) <then_branch = t () => (x) {}, else_branch = e () => (x) {}>", "'x' must be bool"),
        ("y = Scan(x) <num_scan_inputs = 1, body = b (e) => (e) {}>", "'x' has no axis 0"),
    ],
)
def test_an_invalid_graph(body, message):
    with pytest.raises(ModelError, match=message):
        rr.load_onnx(parse(f"g (float x, int64 n, bool c) => (y) {{ {body} }}"))


def test_nodes_may_be_out_of_order():
    assert_same(rr.load_onnx(parse("g (float x) => (y) { y = Neg(z)  z = Add(x, x) }"))(1), [f32(-2)])


def test_a_contrib_op_gets_its_types_from_onnxruntime():
    proto = parse("g (float[3] x) => (y) { h = com.microsoft.Gelu(x)  y = Neg(h) }")
    assert_same(rr.load_onnx(proto, split=2)(normal(3)), oracle(proto, normal(3)))


def test_a_classifier_may_return_maps():
    proto = parse(
        "g (float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(x) }"
    )
    assert rr.load_onnx(proto)([[0.25, 0.75]]) == ([{4: 0.25, 7: 0.75}],)


def test_a_sparse_initializer():
    proto = parse("g (float[2, 2] x) => (y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(f32([5]), "w"), numpy_helper.from_array(i64([[1, 0]]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert_same(rr.load_onnx(proto)([[0, 0], [1, 1]]), [f32([[0, 0], [6, 1]])])


def test_without_the_extra_the_message_says_how_to_install_it():
    script = """if True:
        import sys
        sys.modules.update(onnx=None, onnx_ir=None, onnxruntime=None, numba=None)
        import ray_runtime as rr
        assert rr.op(abs)(-1) == 1
        rr.load_onnx("model.onnx")"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert errors.strip().endswith('pip install "ray-runtime[onnx]"')
