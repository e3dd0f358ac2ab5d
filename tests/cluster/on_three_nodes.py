"""A head and two workers from `ray.cluster_utils`, and further nodes that are removed."""

import importlib.util
import os
import socket
import sys

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import ray_runtime as rr
from cluster import programs
from cluster.programs import add_one, call_at_b, double, grow, links_at_b, nodes_of
from cluster.support import wait_until

APART = {"a": {"resources": {"east": 1}}, "b": {"resources": {"west": 1}}}
NOTICE_DEATHS_SOON = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 2, "include_dashboard": False, "_system_config": NOTICE_DEATHS_SOON}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.east = cluster.add_node(resources={"east": 4}, labels={"zone": "east"}).node_id
    cluster.west = cluster.add_node(resources={"west": 4}, labels={"zone": "west"}, num_gpus=2).node_id
    cluster.connect()
    yield cluster
    ray.shutdown()
    for node in list(cluster.list_all_nodes())[::-1]:
        cluster.remove_node(node, allow_graceful=False)


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"})
    wait_until(lambda: {actor["State"] for actor in ray._private.state.actors().values()} <= {"DEAD"})


def test_places_go_where_their_options_say_and_link_by_tcp(cluster):
    options = {"label_selector": {"zone": "in(west, north)"}, "runtime_env": {"env_vars": {"COLOUR": "red"}}}
    with rr.Runtime(grow, call_at_b, places=APART | {"b": options}) as rt:
        assert nodes_of(rt) == {"a": cluster.east, "b": cluster.west}
        programs.check_small_and_large_tensors(rt)
        assert links_at_b(rt) == ["127.0.0.1"]
        assert rt[call_at_b].run(lambda: os.environ["COLOUR"]) == "red"


@pytest.mark.parametrize(("spread", "nodes"), [(False, 1), (True, 2)])
def test_places_are_packed_unless_spread(spread, nodes):
    with rr.Runtime(grow, spread=spread) as rt:
        assert len(set(nodes_of(rt).values())) == nodes
        assert rt.run(np.zeros(1), 5) == 7


def test_a_switch_and_its_exit_work_on_different_nodes():
    programs.check_switch_and_exit_apart(APART)


def test_unfused_ops_share_their_places_resources(cluster):
    def resources():
        return ray.get_runtime_context().get_assigned_resources(), os.environ["CUDA_VISIBLE_DEVICES"]

    first, second = (rr.op(lambda: resources(), place="b") for _ in range(2))
    with rr.Runtime(first, second, fuse=False, places={"b": {"num_gpus": 2, "num_cpus": 1}}) as rt:
        amounts, devices = zip(rt[first].run(), rt[second].run(), strict=True)
    assert [(amount["CPU"], amount["GPU"]) for amount in amounts] == [(0.5, 1)] * 2
    assert sorted(devices) == ["0", "1"]


def test_ray_calls_carry_the_messages_where_no_link_can_be_made():
    def behind_a_firewall():
        def refuse(*args, **kwargs):
            raise TimeoutError

        socket.create_connection = refuse

    firewall = rr.op(behind_a_firewall)
    at_a, at_b = firewall.on("a"), firewall.on("b")
    with rr.Runtime(grow, call_at_b, at_a, at_b, places=APART) as rt:
        rt[at_a].run(), rt[at_b].run()
        programs.check_small_and_large_tensors(rt)
        assert links_at_b(rt) == []


MODEL = """
import numpy as np
import only_here_helpers
import ray_runtime as rr

@rr.op(frozen=True)
class Layer:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, x):
        return only_here_helpers.Box(only_here_helpers.relu(self.weights @ x))

layer = Layer(np.random.default_rng(0).normal(size=(600, 600))).on("b")

@rr.program(place="a")
def forward(x):
    return only_here_helpers.Box(layer(x).value + 1)
"""
HELPERS = """
import dataclasses

@dataclasses.dataclass
class Box:
    value: object

def relu(x):
    return x.clip(0)
"""


def test_code_and_weights_arrive_though_no_node_can_import_them(tmp_path, monkeypatch):
    for name, source in (("only_here_helpers", HELPERS), ("only_here_model", MODEL)):
        (path := tmp_path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, model := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(model)
    with rr.Runtime(model.forward, call_at_b, places=APART) as rt:
        assert rt[call_at_b].run(lambda: importlib.machinery.PathFinder.find_spec("only_here_model")) is None
        result, expected = rt.run(np.ones(600)), model.forward(np.ones(600))
    assert type(result) is type(expected)
    np.testing.assert_allclose(result.value, expected.value)


@pytest.mark.parametrize(
    ("places", "text"),
    [
        ({"b": {"resources": {"tpu": 1}}}, 'place "b" needs tpu=1, and no node has that. The most is tpu=0'),
        ({"b": {"num_cpus": 3}}, 'place "b" needs CPU=3, and no node has that. The most is CPU=2'),
        ({"b": {"label_selector": {"zone": "north"}}}, "needs a node with the labels {'zone': 'north'}"),
        ({"b": {"label_selector": {"zone": "!west"}, "num_gpus": 1}}, "GPU=1, and no node with the labels"),
        ({"b": {"num_gpus": 1, "replicas": 3}}, 'GPU=3 is needed in all for place "b", and the cluster has 2'),
    ],
)
def test_a_request_that_no_node_can_meet_fails_without_waiting(places, text, caplog):
    with pytest.raises(rr.Unschedulable, match=text):
        rr.Runtime(grow, places=places)
    assert "Waiting" not in caplog.text


def test_resources_that_stay_in_use_are_named():
    taken = ray.util.placement_group([{"east": 4}])
    ray.get(taken.ready())
    with pytest.raises(rr.Unschedulable, match=r"no room for .* east=1"):
        rr.Runtime(double, places={"a": APART["a"]}, start_timeout=0.5)
    ray.util.remove_placement_group(taken)


@pytest.mark.parametrize("options", [{"label_selector": {"a b": "c"}}, {"runtime_env": {"env_vars": {"A": 1}}}])
def test_options_that_ray_refuses_name_their_place(options):
    with pytest.raises(ValueError, match='Ray refuses the options of place "b"'):
        rr.Runtime(add_one, places={"b": options})


def test_a_node_that_lacks_a_dependency_says_so(tmp_path):
    (tmp_path / "greenlet.py").write_text("raise ModuleNotFoundError('no greenlet here')")
    with pytest.raises(rr.ActorLostError, match=r'"b".*cannot import ray_runtime \(.*no greenlet here\). Install'):
        rr.Runtime(add_one, places={"b": {"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}}})


def test_runs_survive_a_nodes_removal_until_no_node_is_left(cluster):
    spares = {node.node_id: node for node in (cluster.add_node(resources={"spare": 1}) for _ in range(2))}
    rows = [np.full(300_000 if row % 10 == 0 else 4, float(row)) for row in range(100)]

    def remove_the_node_of_b():
        cluster.remove_node(spares.pop(nodes_of(rt)["b"]), allow_graceful=False)

    with rr.Runtime(grow, double, places={"b": {"resources": {"spare": 1}}}) as rt:
        assert nodes_of(rt)["a"] == nodes_of(rt)["b"]
        endless = rt.submit(-np.ones(1), 0)
        results = rt.map(rows, [1e4] * len(rows))
        for index, (row, result) in enumerate(zip(rows, results, strict=True)):
            np.testing.assert_array_equal(result, grow(row, 1e4))
            if index == 5:
                remove_the_node_of_b()
        assert rt.run(np.zeros(1), 5) == 7
        assert nodes_of(rt)["b"] in spares and rt.stats()["restarts"] >= 1 and not endless.done()

        remove_the_node_of_b()
        for attempt in (endless.result, lambda: rt.run(np.zeros(1), 5)):
            with pytest.raises(rr.ActorLostError, match='place "b" needs spare=1, and no node has that'):
                attempt()
        assert rt[double].run(2) == 4

        cluster.add_node(resources={"spare": 1})
        rt.restart()
        assert rt.run(np.zeros(1), 5) == 7
