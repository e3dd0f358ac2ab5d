"""The Ray actor around a worker, and what Ray says when one dies."""

from __future__ import annotations

import os
import re
from typing import Any

import ray

from ray_runtime.launchers.ray_carrier import RayCarrier
from ray_runtime.transport.wire import Packet
from ray_runtime.worker import Settings, Worker

CONCURRENCY = 8  # threads for requests; one waits in `pull`
_LONGEST_CAUSE = 700
_TRACEBACK = "Traceback (most recent call last):"
_COLOURS = re.compile(r"\x1b\[\d+m")
_NOISE = re.compile(r"\s|The actor died unexpectedly before|During handling of|The above exception|ray::")
_GUESSES = re.compile(r"(Some common|There are some potential root) causes.*")


def cause_of(error: BaseException) -> str:
    """Ray's text, less its block of ids, its own stack frames and its list of guesses."""
    lines = [line for line in _COLOURS.sub("", str(error)).splitlines() if line.strip() and not _NOISE.match(line)]
    text = _GUESSES.sub("", " ".join(line.removesuffix(_TRACEBACK).strip() for line in lines)).strip(" .")
    if "_create_fake_actor_class" in text:  # Ray's stand-in for a class that it could not import
        return f"its node cannot import ray_runtime ({lines[-1]}). Install it on every node"
    half = _LONGEST_CAUSE // 2
    return (text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}") or type(error).__name__


def undelivered(error: BaseException) -> str:
    return f"a message could not reach it: {cause_of(error)}"


def _has_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


class OpActor:
    def __init__(self, settings: Settings, listens_on_tcp: bool) -> None:
        self._carrier = RayCarrier(settings.inline_limit or 0, self._report)
        # Links are not encrypted, so with TLS on they stay within a node.
        ip = ray.util.get_node_ip_address() if listens_on_tcp and not _has_tls() else None
        self._worker: Worker = Worker(settings, ray.get_runtime_context().get_node_id(), ip, self._carrier)

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def deliver(self, sender: int, number: int, body: bytes, *buffers: Any) -> None:
        self._worker.deliver(sender, Packet(number, body, list(buffers)))

    def pull(self) -> list[Packet]:
        """The driver is no actor, so it keeps one of these calls waiting. That is also how it sees a death."""
        waiting = self._carrier.for_driver
        return [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]

    def _report(self, serial: int, error: BaseException) -> None:
        self._worker.report(serial, undelivered(error))
