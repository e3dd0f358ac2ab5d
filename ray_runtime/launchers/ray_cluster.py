"""Finds the Ray cluster to use. One that the user started is theirs: we attach, and change nothing."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
import warnings
from unittest import mock

import ray
from ray._private import ray_constants, services
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

from ray_runtime.launchers import ray_embedded

_REACH_SECONDS = 5
_UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_lock = threading.Lock()


def connect() -> bool:
    """Returns whether the cluster is the embedded one, which lasts until this process exits."""
    with _lock:
        if not ray.is_initialized():
            _initialise(os.environ.get("RAY_ADDRESS") or _address_started_here() or "local")
        return not is_client() and ray_embedded.is_current()


def is_client() -> bool:
    """Whether the driver is outside the cluster, on a `ray://` address."""
    return bool(ray.util.client.ray.is_connected())


def _initialise(address: str) -> None:
    with mock.patch.object(ray_constants, _UV_SWITCH, _ships_uv_project()), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        if address == "local":
            ray_embedded.start()
        else:
            _check(address)
            _attach(address)


def _attach(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except ConnectionAbortedError:  # a `ray://` server sometimes fails to fork its process for a client
        ray.shutdown()
        ray.init(address, logging_level=logging.WARNING)


def _ships_uv_project() -> bool:
    """Under `uv run`, Ray ships the whole working directory. Only a job, or a user who says so, means that."""
    is_meant = _UV_SWITCH in os.environ or RAY_JOB_CONFIG_JSON_ENV_VAR in os.environ
    return is_meant and bool(getattr(ray_constants, _UV_SWITCH))


def _address_started_here() -> str | None:
    """`ray start` leaves its address in a file, which outlives a cluster that was killed."""
    address = services.find_bootstrap_address(None)
    return str(address) if address and address in services.find_gcs_addresses() and _refusal(address) is None else None


def _check(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    if address.startswith(("http://", "https://")):
        raise ConnectionError(
            f"the Ray address {address} is a dashboard's, which only `ray job` can use. "
            "Give HOST:6379 on a node of the cluster, or ray://HOST:10001 outside it."
        )
    deadline = time.monotonic() + _REACH_SECONDS
    while "://" not in address and (error := _refusal(address)):
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"no Ray cluster answers at {address} ({error}). Unset RAY_ADDRESS to use an embedded one."
            )
        time.sleep(0.25)


def _refusal(address: str) -> OSError | None:
    """Why nothing answers at HOST:PORT. Any other form is left to Ray."""
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            target = services.resolve_ip_for_localhost(host.strip("[]")), int(port)
            socket.create_connection(target, _REACH_SECONDS).close()
    except OSError as error:
        return error
    return None
