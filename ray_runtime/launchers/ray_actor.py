"""The Ray actor around a worker, and what Ray says when one dies."""

from __future__ import annotations

import os
import re
import threading
from typing import Any

import ray

from ray_runtime.launchers.ray_carrier import MOST_PULLERS, RayCarrier
from ray_runtime.transport.wire import Packet
from ray_runtime.worker import Settings, Worker

CONCURRENCY = 8 + MOST_PULLERS  # threads for requests; one waits in `pull`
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
        self._followed: dict[int, threading.Thread] = {}  # by the sender's serial number
        # Links are not encrypted, so with TLS on they stay within a node.
        ip = ray.util.get_node_ip_address() if listens_on_tcp and not _has_tls() else None
        self._worker: Worker = Worker(settings, ray.get_runtime_context().get_node_id(), ip, self._carrier)

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def deliver(self, sender: int, invites: bool, number: int, body: bytes, *buffers: Any) -> None:
        """`invites` says that the sender would rather have such packets pulled."""
        self._worker.deliver(sender, Packet(number, body, list(buffers)))
        if invites:
            follower = threading.Thread(target=self._follow, args=(sender,), name="ray-runtime-follow", daemon=True)
            if self._followed.setdefault(sender, follower) is follower:
                follower.start()

    def pull_one(self, serial: int) -> Any:
        return self._carrier.wait_for_packet(serial)

    def pull(self) -> list[Packet]:
        """The driver is no actor, so it keeps one of these calls waiting. That is also how it sees a death."""
        waiting = self._carrier.for_driver
        return [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]

    def _follow(self, sender: int) -> None:
        """Keeps a call waiting at the sender for as long as packets keep coming."""
        address = self._worker.endpoint.peers[sender].address
        try:
            while address and (packet := ray.get(address.handle.pull_one.remote(self._worker.settings.serial))):
                self._worker.deliver(sender, packet)
                del packet  # or its tensor would stay in the store until the next came
        except Exception as error:
            self._report(sender, error.with_traceback(None))
        finally:
            del self._followed[sender]

    def _report(self, serial: int, error: BaseException) -> None:
        self._worker.report(serial, undelivered(error))
