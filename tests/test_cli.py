import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import numpy_helper

from ray_runtime.cli import main

PROGRAMS = """
import dataclasses, os, time
import ml_dtypes
import numpy as np
import ray_runtime as rr

@rr.op
def halve(x):
    if np.any(x < 0):
        raise ValueError("negative input")
    return x / 2

@rr.op
def norm(x):
    return float(np.linalg.norm(x))

@rr.program
def shrink(x, tol=1.0):
    steps = 0
    while norm(x) > tol:
        x = halve(x)
        steps += 1
    return {"x": x, "steps": steps}

@rr.program
def halves(x, n):
    for _ in range(n):
        x = halve(x)
        yield x

@rr.op
def echo(x):
    return x

@rr.op
def describe(x):
    return repr(x)

@rr.op
def annotated(tokens: list[int], text: str):
    return repr((tokens, text))

@rr.op
def pick(i):
    return [None, 1, 2.5, "text", np.ones((1, 2)), np.ones((2, 2)), np.ones(2, ml_dtypes.bfloat16), object()][i]

@dataclasses.dataclass(slots=True)
class Point:
    x: int

@rr.op
def nested():
    return {"point": Point(1)}

@rr.op
def stall(i):
    if i == 3:
        print("stalled", flush=True)
        time.sleep(600)
    return i

@rr.program
def chatty(n):
    for i in range(n):
        print("working")
        yield echo([i])

@rr.op
def wide(i):
    return np.full(2**16, i)

@rr.op
class Total:
    def __init__(self, total=0):
        self.total = 0 + total
    def add(self, i):
        if i == 99:
            os._exit(1)
        self.total += i
        return self.total

total, unbuildable = Total(), Total("text")
"""
MODELS = {
    "scale": "(float[N] x, float k) => (float[N] y, float sum) {"
    " y = Mul(x, k) r = Relu(y) sum = ReduceSum<keepdims = 0>(r) }",
    "join": "(seq(float[N]) parts) => (float[M] y) { y = ConcatFromSequence<axis = 0>(parts) }",
}
COMMAND = [sys.executable, "-m", "ray_runtime.cli"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("work.py").write_text(PROGRAMS)
    for name, text in MODELS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}'), f"{name}.onnx")
    np.save("x.npy", np.float32([3, 4]))


@pytest.fixture
def cli(capsys):
    """Takes a command as words, the first argument split at spaces. `run` is inline unless a mode is given."""

    def invoke(line, *more):
        words = [*line.split(), *more]
        code = main(words + ["--mode", "inline"] * (words[:1] == ["run"] and "--mode" not in words))
        return Outcome(code, *capsys.readouterr())

    return invoke


def run_rows(cli, target, columns, *more):
    pq.write_table(pa.table(columns), "in.parquet")
    outcome = cli(f"run {target} --rows in.parquet -o out.parquet", *more)
    return outcome, pq.read_table("out.parquet") if Path("out.parquet").exists() else None


def test_help_has_examples_and_imports_nothing_heavy():
    script = "import sys; from ray_runtime.cli import main; main(['run', '-h']); main([]); print(*sys.modules)"
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "ray-runtime run model.onnx --rows" in text and "Exit codes" in text
    assert not {"ray", "pyarrow", "onnx", "tqdm"} & set(text.splitlines()[-1].split())


def test_a_result_is_printed_with_its_names_and_types(cli):
    assert cli("run work.py:shrink x.npy tol=2") == (0, "x: float32[2] [0.75, 1.  ]\nsteps: 2\n", "")


@pytest.mark.parametrize(
    ("word", "seen"),
    [
        ("-1.5e-3", "-0.0015"),
        ("-inf", "-inf"),
        ("x=false", "False"),
        ("None", "None"),
        ("[[1, 2], [3, 4]]", "array([[1, 2],\n       [3, 4]])"),
        ("[[1], [2, 3]]", "[array([1]), array([2, 3])]"),
        ("(1, 2)", "(1, 2)"),
        ('{"a=b": null}', "{'a=b': None}"),
        ("two words", "'two words'"),
        ("x=a=b", "'a=b'"),
        ("'x.npy'", "'x.npy'"),
        ("print(1)", "'print(1)'"),
    ],
)
def test_literals(cli, word, seen):
    assert cli("run work.py:describe", word).out == f"{seen}\n"


def test_annotations_keep_lists_and_text(cli):
    assert cli("run work.py:annotated [1,2] 42").out == "([1, 2], '42')\n"


@pytest.mark.parametrize("inputs", ["named.npz", "plain.npz", "x.pb k=2", "k=2 x=[3,4]", "x.npy 2.0 --split 2"])
def test_a_model_takes_every_kind_of_input(cli, inputs):
    x, k = np.load("x.npy"), np.float32(2)
    np.savez_compressed("named.npz", k=k, x=x)
    np.savez("plain.npz", x, k)
    onnx.save_tensor(numpy_helper.from_array(x), "x.pb")
    assert cli(f"run scale.onnx {inputs} -o out.npz").code == 0
    with np.load("out.npz") as saved:
        assert (saved["y"].dtype, saved["y"].tolist(), saved["sum"]) == (np.float32, [6, 8], 14)


def test_a_pb_file_is_a_sequence_where_the_model_says_so(cli):
    Path("parts.pb").write_bytes(numpy_helper.from_list([np.float32([1]), np.float32([2, 3])]).SerializeToString())
    assert json.loads(cli("run join.onnx parts.pb -o -").out) == {"y": [1, 2, 3]}


def test_each_output_format(cli):
    for name in ("o.npy", "o.json", "o.parquet", "o.arrow"):
        assert cli(f"run work.py:halve x.npy -o {name}") == (0, "", "")
    assert np.load("o.npy").tolist() == json.loads(Path("o.json").read_text()) == [1.5, 2]
    assert pq.read_table("o.parquet").to_pylist() == [{"result": [1.5, 2]}]
    assert pa.ipc.open_file("o.arrow").read_all().to_pylist() == [{"result": [1.5, 2]}]
    assert cli("run work.py:pick 6 -o o.npy").code == 0 and np.load("o.npy").dtype == np.float32


def test_a_dataclass_with_slots_is_saved_as_a_struct(cli):
    assert cli("run work.py:nested -o o.parquet").code == 0
    assert pq.read_table("o.parquet").to_pylist() == [{"point": {"x": 1}}]


def test_a_result_that_cannot_be_saved_is_printed_and_the_old_file_stays(cli):
    before = sorted(os.listdir()), Path("x.npy").read_bytes()
    code, out, err = cli("run work.py:shrink [3.0] -o x.npy")
    assert (code, out) == (2, "x: float64[1] [0.75]\nsteps: 2\n") and "Use .npz" in err
    assert (sorted(set(os.listdir()) - {"__pycache__"}), Path("x.npy").read_bytes()) == before


def test_a_generator_prints_each_item_and_saves_them_all(cli):
    assert cli("run work.py:halves 8 3").out == "4.0\n2.0\n1.0\n"
    cli("run work.py:halves x.npy 2 -o all.npy")
    assert np.load("all.npy").tolist() == [[1.5, 2], [0.75, 1]]


def test_what_a_program_prints_stays_out_of_piped_json(cli):
    assert cli("run work.py:chatty 2 -o -") == (0, "[0]\n[1]\n", "working\nworking\n")


def test_a_timeout_fails_the_run(cli):
    code, _, err = cli("run work.py:shrink inf --timeout 0.05")
    assert code == 1 and "TimeoutError: `shrink` did not end within 0.05 s" in err


def test_a_target_imports_its_neighbours_and_needs_no_name_if_it_has_one_program(cli):
    Path("sub").mkdir()
    Path("sub/cli_neighbour.py").write_text("K = 7")
    Path("sub/json.py").write_text("import cli_neighbour, ray_runtime as rr\nf = rr.program(lambda: cli_neighbour.K)")
    assert cli("run sub/json.py").out == "7\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "Missing argument 'TARGET'"),
        ("run work", "must be file.py:name or model.onnx"),
        ("run absent.py:f", "absent.py: No such file"),
        ("run work.py", "name one as work.py:NAME: shrink, halves"),
        ("run work.py:shrnk", "Did you mean 'shrink'?"),
        ("run work.py:np", "is not a program or an op"),
        ("run work.py:total", "as in work.py:total.add"),
        ("run work.py:Total", "Make an instance"),
        ("run syntax.py:f", "syntax.py:1: SyntaxError"),
        ("run raises.py:f", "raises.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("run work.py:shrink", "missing a required argument: 'x'"),
        ("run work.py:shrink 1 toll=2", "unexpected keyword argument 'toll'"),
        ("run work.py:shrink x=1 x=2", "'x' is given twice"),
        ("run work.py:shrink [1,", "is not a literal"),
        ("run work.py:shrink absent.npy", "absent.npy: No such file"),
        ("run work.py:shrink x.pkl", "pickles are never read"),
        ("run work.py:shrink objects.npy", "holds pickled objects"),
        ("run work.py:shrink objects.npz", "x.npy in objects.npz holds pickled objects"),
        ("run work.py:shrink cut.npy", "not a whole .npy file"),
        ("run work.py:shrink cut.npz", "not a whole .npz file"),
        ("run work.py:shrink cut.pb", "not an ONNX TensorProto"),
        ("run work.py:shrink 1 --tol 2", "An input is written as tol=VALUE"),
        ("run work.py:shrink 1 --outpt a.npy", "Did you mean --output?"),
        ("run work.py:shrink 1 --mode rey", "'rey' is not one of"),
        ("run work.py:shrink 1 --address auto", "--mode inline does not use"),
        ("run work.py:shrink 1 --split 2", "--split is for model.onnx"),
        ("run work.py:shrink 1 --place halve", "--place takes NAME:OPTION=VALUE"),
        ("run work.py:shrink 1 --place half:num_cpus=1", "Did you mean 'halve'?"),
        ("run work.py:shrink 1 --place halve:cpus=1", "Did you mean 'num_cpus'?"),
        ("run work.py:shrink 1 -o out.txt", "--output must end in"),
        ("run work.py:shrink 1 -o absent/out.npz", "absent/out.npz: No such file"),
        ("run work.py:shrink 1 --keep id", "need --rows"),
        ("run work.py:shrink --rows t.parquet", "needs an --output"),
        ("run work.py:shrink --rows t.parquet -o t.parquet", "must be different files"),
        ("run work.py:shrink --rows t.csv -o o.parquet", "takes a .parquet or an .arrow file"),
        ("run work.py:shrink --rows cut.parquet -o o.parquet", "cut.parquet cannot be read"),
        ("run work.py:shrink --rows cut.arrow -o o.parquet", "cut.arrow cannot be read"),
        ("run work.py:shrink --rows t.parquet -o o.parquet", "no column for input 'x', only 'X'"),
        ("run work.py:shrink --rows t.parquet -o o.parquet --column x=Y", "unknown column 'Y'"),
        ("run work.py:shrink 1 --rows t.parquet -o o.parquet", "name the inputs"),
        ("run cut.onnx", "is not an ONNX model"),
        ("run scale.onnx x.npy", "missing input 'k'"),
        ("run scale.onnx [[1]] 2", "must have rank 1"),
        ("explain absent.onnx", "absent.onnx: No such file"),
        ("kernels scale.onnx --split 0", "--split"),
    ],
)
def test_a_mistake_gets_one_line(cli, line, message):
    Path("syntax.py").write_text("def f(:")
    Path("raises.py").write_text("\nimport absent")
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    pq.write_table(pa.table({"X": [1]}), "t.parquet")
    for suffix in ("npy", "npz", "pb", "parquet", "arrow", "onnx"):
        Path(f"cut.{suffix}").write_bytes(Path("x.npy").read_bytes()[:-1])
    code, out, err = cli(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_failed_run_shows_only_the_users_frames(cli):
    code, _, err = cli("run work.py:shrink [-9.0] -o out.npz")
    assert code == 1 and err.startswith("Error: ValueError: negative input\n")
    assert 'op `halve` (place "halve")' in err and "x = halve(x)" in err and "ray_runtime" not in err
    assert not Path("out.npz").exists()
    code, _, err = cli("run work.py:unbuildable.add 1")
    assert code == 1 and "the constructor of `Total`" in err


def test_a_run_on_ray_with_place_options_stats_and_a_timeline():
    line = "run work.py:shrink x.npy -o - --address local --place halve:num_cpus=0.5,replicas=2 --inline-limit 0"
    done = subprocess.run([*COMMAND, *line.split(), "--stats", "--timeline", "t.json"], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)) == (0, {"x": [0.375, 0.5], "steps": 3}), done.stderr
    assert "store_bytes=" in done.stderr and "store_bytes=0" not in done.stderr
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks == {"driver", "norm", "halve[0]", "halve[1]"}
    assert sum(event["name"] == "halve" for event in events) == 3
    assert sum(event.get("cat") == "send" for event in events) == sum(event["ph"] == "f" for event in events)


def test_explain_and_kernels(cli):
    assert "actor switch@shrink" in cli("explain work.py:shrink --no-fuse --svg plan.svg").out
    assert Path("plan.svg").read_text().startswith("<svg")
    listing = cli("kernels scale.onnx").out
    assert "on onnxruntime" in listing and "Mul, Relu, ReduceSum" in listing and "x: float32[" in listing
    (kernel,) = json.loads(cli("kernels scale.onnx --json").out)
    assert [op["op"] for op in kernel["descriptor"]["ops"]] == ["Mul", "Relu", "ReduceSum"]
    assert cli("kernels work.py:shrink").out.startswith("No ONNX kernels")


def test_bad_rows_are_reported_by_number_and_good_ones_kept(cli):
    columns = {
        "x": [[8.0], [-8.0], None, [1.0, None], [3.0, 4.0], [-2.0]],
        "tol": [None, 1, 1, 1, 3, 1],
        "id": pa.array("abcdef").dictionary_encode(),
        "other": range(6),
    }
    (code, _, err), table = run_rows(cli, "work.py:shrink", columns, "--keep", "id")
    assert table.to_pylist() == [
        {"row": 0, "id": "a", "x": [1], "steps": 3},
        {"row": 4, "id": "e", "x": [1.5, 2], "steps": 1},
    ]
    assert code == 3 and "6/6" in err and "4 failed" in err and "Not using the columns 'other'" in err
    assert "row 1: ValueError: negative input" in err and "row 5: ValueError: negative input" in err
    assert "row 2: ValueError: column 'x': it is null" in err and "row 3: ValueError: column 'x': it has a null" in err


@pytest.mark.parametrize("open_writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_tensor_columns_in_each_format(cli, open_writer):
    tensors = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    name = "in.parquet" if open_writer is pq.ParquetWriter else "in.arrow"
    with open_writer(name, table.schema) as writer:
        writer.write_table(table[:1])
        writer.write_table(table[1:])
    assert cli(f"run work.py:halve --rows {name} --column x=image -o out.arrow").code == 0
    found = pa.ipc.open_file("out.arrow").read_all()["result"].combine_chunks().to_numpy_ndarray()
    np.testing.assert_array_equal(found, tensors / 2, strict=True)


CUBES = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 3, 2, 1)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([[[1, 2], [3, 4]]], pa.list_(pa.list_(pa.int8()))), np.int8([[1, 2], [3, 4]])),
        (pa.array([[1, 2]], pa.large_list(pa.float32())), np.float32([1, 2])),
        (pa.array([[True]], pa.list_(pa.bool_(), 1)), np.array([True])),
        (pa.array([[[1], [2, 3]]]), [np.array([1]), np.array([2, 3])]),
        (pa.array([["a", "b"]]), ["a", "b"]),
        (pa.array([{"a": [1.5], "b": "c"}]), {"a": np.array([1.5]), "b": "c"}),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())), {"k": 1}),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES)[:1], CUBES[0]),
    ],
)
def test_what_a_cell_becomes(cli, column, value):
    assert run_rows(cli, "work.py:describe", {"x": column})[1]["result"].to_pylist() == [repr(value)]


def test_a_tensor_column_whose_layout_is_in_doubt_is_refused(cli):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES.transpose(0, 2, 1, 3))
    assert "axes permuted" in run_rows(cli, "work.py:describe", {"x": column})[0].err


def test_a_columns_type_suits_all_of_its_rows(cli):
    (code, _, err), table = run_rows(cli, "work.py:pick", {"i": [0] * 4100 + [1, 2, 3, 7]})
    assert table["result"].type == pa.float64() and table["result"].to_pylist()[-3:] == [None, 1, 2.5]
    assert code == 3 and "row 4102: TypeError: its result does not fit" in err and "row 4103: " in err
    ragged = run_rows(cli, "work.py:pick", {"i": [4, 5, 0]})[1]["result"]
    assert ragged.to_pylist() == [[[1, 1]], [[1, 1], [1, 1]], None]


def test_rows_for_a_model_a_generator_and_none_at_all(cli):
    table = run_rows(cli, "scale.onnx", {"x": [[1.0, 2.0], [3.0]]}, "k=2")[1]
    assert table.to_pydict() == {"row": [0, 1], "y": [[2, 4], [6]], "sum": [6, 6]}
    assert run_rows(cli, "work.py:halves", {"x": [8, 2], "n": [2, 0]})[1]["result"].to_pylist() == [[4, 2], []]
    outcome, table = run_rows(cli, "work.py:echo", {"x": pa.array([], pa.int64())})
    assert (outcome.code, table.num_rows) == (0, 0)


def test_when_every_row_fails_an_older_output_stays(cli):
    run_rows(cli, "work.py:halve", {"x": [2]})
    outcome, table = run_rows(cli, "work.py:halve", {"x": [-2]})
    assert outcome.code == 1 and table["result"].to_pylist() == [1]


def test_rows_stop_when_an_op_has_lost_its_state(cli):
    options = ["--mode", "multiprocessing", "--in-flight", "1"]
    (code, _, err), table = run_rows(cli, "work.py:total.add", {"i": [1, 2, 99, 3, 4]}, *options)
    assert (code, table) == (1, None) and "ActorLostError" in err
    assert pq.read_table("out.partial.parquet")["result"].to_pylist() == [1, 3]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_keeps_the_finished_rows_under_another_name(stop):
    pq.write_table(pa.table({"i": range(9)}), "in.parquet")
    line = "run work.py:stall --rows in.parquet -o out.parquet --in-flight 1 --mode multiprocessing"
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"stalled\n"
        process.send_signal(stop)
    assert process.returncode == 130 and not Path("out.parquet").exists()
    assert pq.read_table("out.partial.parquet")["result"].to_pylist() == [0, 1, 2]


def test_memory_does_not_grow_with_the_table():
    script = """
        import numpy as np, pyarrow as pa, pyarrow.parquet as pq
        from ray_runtime.cli import main
        pq.write_table(pa.table({"i": range(400)}), "in.parquet")
        main("run work.py:wide --rows in.parquet -o wide.parquet --mode inline --in-flight 4".split())
        main("run work.py:norm --rows wide.parquet --column x=result -o out.parquet --mode inline".split())
        print(pa.default_memory_pool().max_memory())
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, check=True)
    assert pq.read_table("out.parquet")["result"].to_pylist() == [256 * i for i in range(400)]
    assert int(done.stdout) < 400 * 2**16 * 8 / 2
