"""Starts a Ray for this process alone: on loopback, silent, with no outside request, and gone at exit."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import ray
from ray._private import node, ray_constants, worker
from ray._private.authentication.authentication_utils import is_token_auth_enabled

_SWITCHES = {
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, actors starve on a busy machine
}
# Ray has no option to leave these out. The first asks cloud metadata addresses where it is, even with statistics
# and the dashboard off. The others serve an autoscaler and forward output, which our actors do themselves.
_UNWANTED = ("start_api_server", "start_monitor", "start_log_monitor")
_node_id: str | None = None
# Ray frees objects once a second, so a loop would keep moving on to fresh pages, and paying for their faults.
_FREE_AT_ONCE = {"free_objects_period_milliseconds": 0}


def start() -> None:
    if threading.current_thread() is threading.main_thread():
        _start()
    else:
        _on_lasting_thread(_start)


def is_current() -> bool:
    """The user may since have shut it down and connected to another."""
    return _node_id is not None and _node_id == ray.get_runtime_context().get_node_id()


def _start() -> None:
    global _node_id
    _provide_token()
    with (
        _environment(_SWITCHES, also_restored="PYTHONBREAKPOINT"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # so that Ray takes the loopback address
        mock.patch.multiple(node.Node, **dict.fromkeys(_UNWANTED, mock.DEFAULT)),
        mock.patch.object(worker, "listen_error_messages"),  # prints to stdout of crashes that we report or repair
    ):
        ray.init(
            "local",
            include_dashboard=False,
            _system_config=dict(_FREE_AT_ONCE),
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    _node_id = ray.get_runtime_context().get_node_id()


def _on_lasting_thread(task: Callable[[], None]) -> None:
    """On Linux, Ray's processes are killed when the thread that started them ends."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            task()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="embedded-ray", daemon=True).start()
    done.result()


def _provide_token() -> None:
    """Ray would make the same file, but announces it, and fails where the home folder is read-only."""
    loader = ray._raylet.AuthenticationTokenLoader.instance()  # type: ignore[attr-defined]
    if is_token_auth_enabled() and not loader.has_token(ignore_auth_mode=True):
        token = secrets.token_hex(32)
        try:
            _write_once(Path.home() / ".ray" / "auth_token", token)
        except (OSError, RuntimeError):
            os.environ["RAY_AUTH_TOKEN"] = token
        loader.reset_cache()


def _write_once(path: Path, text: str) -> None:
    """Private to the user, and whole from the start. Of two processes that race, the first wins."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(text)
        draft.flush()
        os.link(draft.name, path)


@contextlib.contextmanager
def _environment(values: dict[str, str], also_restored: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*values, also_restored)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
