import json
from collections import Counter

import numpy as np
import pytest

import ray_runtime as rr
from ray_runtime.timeline import Trace, Track
from ray_runtime.tracing import Event, Mail


@rr.op
def a(x):
    return x + 1


@rr.op
def b(x):
    if x[0] < 0:
        raise ValueError("negative")
    return x + 1


@rr.op(batch=4)
def each(xs):
    return xs


@rr.program
def count(x, n):
    while x[0] < n:
        x = b(a(x))
    return x


@rr.program
def guarded(x):
    try:
        return b(a(x))
    finally:
        pass


@rr.program
def fan(x):
    return [each(x + i) for i in range(4)]


class Recorded:
    def __init__(self, events):
        self.events = events
        self.tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.slices = [e for e in events if e["ph"] == "X"]

    def named(self, name):
        return [e for e in self.slices if e["name"] == name]

    def around(self, point):
        """The innermost slice, which is where a viewer attaches an arrow's end."""
        inside = [e for e in self.slices if e["tid"] == point["tid"] and e["ts"] < point["ts"] < e["ts"] + e["dur"]]
        return min(inside, key=lambda e: e["dur"])

    def flows(self):
        starts = {e["id"]: e for e in self.events if e["ph"] == "s"}
        return [(self.around(starts[e["id"]]), self.around(e)) for e in self.events if e["ph"] == "f"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def read(path):
    return Recorded(json.loads(path.read_text())["traceEvents"])


@pytest.mark.parametrize("mode", ["inline", "multiprocessing"])
def test_tracks_kernels_and_messages_with_their_lines(runtime, path, mode):
    rt = runtime(count, mode=mode)
    rt.run(np.zeros(4), 20)
    with rt.timeline(path):
        assert rt.run(np.zeros(4), 6)[0] == 6
    trace = read(path)
    assert sorted(trace.tracks.values()) == ["a", "b", "driver"]
    ops = Counter((trace.tracks[e["tid"]], e["name"]) for e in trace.slices if e["cat"] == "op")
    assert ops["a", "a"] == ops["b", "b"] == 3
    assert {e["args"]["source"] for e in trace.named("b")} == {
        f"{__file__}:{b.__wrapped__.__code__.co_firstlineno + 1}"
    }
    assert {e["args"]["code"] for e in trace.named("b")} == {"def b(x):"}
    assert "while x[0] < n:" in {e["args"]["code"] for e in trace.named("count")}
    calls = [(sent, got) for sent, got in trace.flows() if "call b" in sent["name"]]
    assert [(s["args"]["to"], g["args"]["from"], g["args"]["code"]) for s, g in calls] == [
        ("b", "a", "x = b(a(x))")
    ] * 3
    assert trace.named("send call count")[0]["args"]["tensor_bytes"] == 32


@pytest.mark.parametrize("fuse", [True, False])
def test_every_packet_is_an_arrow_and_slices_nest(runtime, path, fuse):
    rt = runtime(count, fuse=fuse)
    with rt.timeline(path):
        list(rt.map([np.zeros(1)] * 5, range(5)))
    trace = read(path)
    assert sorted(trace.tracks.values()) == sorted(["driver", *(actor.name for actor in rt.actors)])
    assert len(trace.flows()) == sum(e["cat"] == "receive" for e in trace.slices) > 0
    for sent, got in trace.flows():
        assert (sent["cat"], got["cat"], sent["args"]["to"]) == ("send", "receive", trace.tracks[got["tid"]])
        assert sent["ts"] < got["ts"]
        assert "source" in sent["args"] or trace.tracks[sent["tid"]] == "driver"
    spans = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in trace.slices]
    assert not [1 for t, s, e in spans for t2, s2, e2 in spans if t == t2 and s < s2 < e < e2]


def test_blocking_and_batched_calls(runtime, path):
    rt = runtime(guarded, fan)
    with rt.timeline(path):
        rt.run(np.zeros(1))
        rt[fan].run(np.zeros(1))
    assert read(path).named("send call b")[0]["args"]["code"] == "return b(a(x))"
    assert sum(e["args"].get("batch", 1) for e in read(path).named("each")) == 4


def test_nothing_of_it_is_left_when_it_is_off(runtime, path):
    rt = runtime(count)
    host = rt._session.fleet.members[0].life.handle.for_carrier.host

    def parts():
        return dict(host.executor.kernels), dict(host.actors), set(vars(host)), set(vars(host.port))

    before = parts(), host.port.on_messages, rt._session.endpoint.on_messages
    for _ in range(2):
        with rt.timeline(path):
            rt.run(np.zeros(1), 2)
        assert len(read(path).named("b")) == 1
    assert (parts(), host.port.on_messages, rt._session.endpoint.on_messages) == before


def test_a_failed_run_is_recorded(runtime, path):
    rt = runtime(count)
    with pytest.raises(ValueError, match="negative"), rt.timeline(path):
        rt.run(np.full(1, -5), 2)
    assert len(read(path).named("b")) == 1


def test_mistakes_are_refused_before_the_work(runtime, path):
    rt = runtime(count)
    with pytest.raises(FileNotFoundError, match="absent"):
        rt.timeline(path.parent / "absent" / "trace.json").__enter__()
    with rt.timeline(path), pytest.raises(RuntimeError, match="already recording"):
        rt.timeline(path).__enter__()
    with pytest.warns(UserWarning, match="lacks actors"), rt.timeline(path):
        rt.close()


def test_a_node_whose_clock_is_behind_gets_no_arrow_from_the_future():
    def event(kind, start, peer):
        return Event(kind, "", start, start + 100, 0, None, mail=Mail(peer, (("Value", 0, 1, None),), 0))

    tracks = {
        0: Track("a", "a", "one", [event("send", 50_000, 1), event("receive", 60_000, 1)]),
        1: Track("b", "b", "two", [event("receive", 1_000, 0), event("send", 2_000, 0)]),
    }
    assert [sent["ts"] < got["ts"] for sent, got in Recorded(list(Trace(tracks, {}).records())).flows()] == [True] * 2
