"""For a running cluster whose nodes have separate network stacks, and the resources `host_a` and `host_b`."""

import os

import pytest

import ray_runtime as rr
from cluster import programs
from cluster.programs import call_at_b, grow, links_at_b, nodes_of

APART = {"a": {"resources": {"host_a": 1}}, "b": {"resources": {"host_b": 1}}}


@pytest.fixture(scope="module")
def hosts():
    if os.environ.get("RAY_ADDRESS", "local") == "local":
        pytest.skip("RAY_ADDRESS names no cluster")
    import ray

    ray.init(ignore_reinit_error=True)
    hosts = {name: node for node in ray.nodes() for name in ("host_a", "host_b") if name in node["Resources"]}
    if len(hosts) < 2:
        pytest.skip("the cluster lacks the resources host_a and host_b")
    return hosts


def test_actors_link_by_tcp_at_their_nodes_own_addresses(hosts):
    with rr.Runtime(grow, call_at_b, places=APART) as rt:
        assert nodes_of(rt) == {"a": hosts["host_a"]["NodeID"], "b": hosts["host_b"]["NodeID"]}
        programs.check_small_and_large_tensors(rt)
        assert links_at_b(rt) == [hosts["host_a"]["NodeManagerAddress"]]


def test_a_program_runs_far_from_the_driver_and_is_relinked_after_a_restart(hosts):
    with rr.Runtime(grow, call_at_b, places={"a": APART["b"], "b": APART["a"]}) as rt:
        rt.restart()
        programs.check_small_and_large_tensors(rt)
        assert links_at_b(rt) == [hosts["host_b"]["NodeManagerAddress"]]


def test_a_switch_and_its_exit_work_on_different_hosts(hosts):
    programs.check_switch_and_exit_apart(APART)
