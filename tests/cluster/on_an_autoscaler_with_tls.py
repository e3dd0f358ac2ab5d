"""Ray's own autoscaler, which adds nodes on this machine. TLS is on too, to save starting another cluster."""

import json

import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

import ray_runtime as rr
from cluster import programs
from cluster.programs import call_at_b, grow, links_at_b, nodes_of
from cluster.support import free_port, head_node

WORKER = {"CPU": 1, "extra": 1, "object_store_memory": 200_000_000}
LIKE_RAY_UP = {
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
    "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}


def configuration(address):
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    return {f"{kind}_commands": [] for kind in commands} | {
        "cluster_name": "test",
        "cluster_synced_files": [],
        "file_mounts": {},
        "max_workers": 1,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": WORKER, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    (folder / "cluster.yaml").write_text(json.dumps(configuration(f"127.0.0.1:{port}")))
    options = ["--num-cpus=1", '--resources={"head": 1}', f"--autoscaling-config={folder / 'cluster.yaml'}"]
    with head_node(port, "--include-dashboard=false", *options, **LIKE_RAY_UP):
        yield
        ray.shutdown()


def test_a_request_waits_visibly_until_the_start_timeout(caplog):
    with pytest.raises(rr.Unschedulable, match=r"needs tpu=1.*Gave up after 1 s \(start_timeout\)"):
        rr.Runtime(grow, places={"b": {"resources": {"tpu": 1}}}, start_timeout=1)
    assert 'Waiting up to 1 s for the autoscaler: place "b" needs tpu=1' in caplog.text


def test_a_node_is_added_for_a_place_and_nothing_reaches_it_in_clear_text(caplog):
    places = {"a": {"resources": {"head": 1}}, "b": {"resources": {"extra": 1}}}
    with rr.Runtime(grow, call_at_b, places=places, start_timeout=300) as rt:
        assert 'for the autoscaler: place "b" needs extra=1' in caplog.text
        assert len(set(nodes_of(rt).values())) == 2
        programs.check_small_and_large_tensors(rt)
        assert links_at_b(rt) == []
