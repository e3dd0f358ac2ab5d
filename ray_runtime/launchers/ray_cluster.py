"""Finds the Ray cluster to use, or starts an embedded one that nothing outside this machine can see or hear."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from unittest import mock

import ray
from ray._private import node, ray_constants, services

_lock = threading.Lock()
_embedded_job: str | None = None


def connect() -> bool:
    """Returns whether the cluster is the embedded one, which lasts until this process exits."""
    global _embedded_job
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        if not ray.is_initialized():
            # Under `uv run`, Ray would ship the whole working directory. Users' code travels by value anyway.
            with mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
                if os.environ.get("RAY_ADDRESS", "") not in ("", "local") or _was_started_here():
                    ray.init(logging_level=logging.WARNING)
                else:
                    _start_embedded()
                    _embedded_job = _session()
        return _embedded_job is not None and not is_client() and _embedded_job == _session()


def is_client() -> bool:
    """Whether the driver is outside the cluster, on a `ray://` address."""
    return bool(ray.util.client.ray.is_connected())


def _session() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _was_started_here() -> bool:
    """`ray start` leaves its address in a file, which outlives a cluster that was killed."""
    return (
        os.environ.get("RAY_ADDRESS") != "local"
        and services.find_bootstrap_address(None) in services.find_gcs_addresses()
    )


def _start_embedded() -> None:
    quiet = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in quiet}
    os.environ.update(quiet)
    try:
        # Ray has no option for either. The first makes it take the loopback address. The second leaves out the
        # process that asks cloud metadata addresses where it is, even with statistics and the dashboard off.
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            ray.init("local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
