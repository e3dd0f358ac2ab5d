"""Takes packets by Ray calls, and their large buffers through the object store.

A reference only ever travels in a Ray call, so that Ray counts it. The sender puts each buffer, and so owns it.
"""

from __future__ import annotations

import queue
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import ray

from control_flow.messages import DRIVER
from ray_runtime.transport.endpoint import Address
from ray_runtime.transport.wire import Packet

_PIECE = 2**20  # Ray starts six threads to copy a longer buffer,
_THREADS_PAY_FROM = 2**25  # which takes longer than the copy below this size


class RayCarrier:
    def __init__(self, inline_limit: int, on_failure: Callable[[int, BaseException], None]) -> None:
        self.store_bytes = 0
        self.for_driver: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._inline_limit = inline_limit
        self._on_failure = on_failure
        self._stored: dict[tuple[int, int], tuple[Any, Any]] = {}

    def carry(self, sender: int, to: Address, packet: Packet) -> None:
        parts = [self._put(buffer, to) if len(buffer) > self._inline_limit else buffer for buffer in packet.buffers]
        if to.host == DRIVER:
            self.for_driver.put(Packet(packet.number, packet.body, parts))
            return

        def check(outcome: Any) -> None:  # Ray drops the error of a call that nobody looks at
            if outcome.exception() is not None:
                self._on_failure(to.serial, outcome.exception())

        to.handle.deliver.remote(sender, packet.number, packet.body, *parts).future().add_done_callback(check)

    def forget(self) -> None:
        if self._stored:
            self._stored.clear()

    def _put(self, buffer: Any, to: Address) -> Any:
        """Once, however many receivers. Holding the buffer keeps its array from being moved and changed."""
        key = buffer.address, len(buffer)
        if key not in self._stored:
            self._stored[key] = buffer, ray.put(_for_the_store(buffer))
            self.store_bytes += len(buffer) * (to.host != DRIVER)
        return self._stored[key][1]


class _InPieces:
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return _joined, ([self._buffer[start : start + _PIECE] for start in range(0, len(self._buffer), _PIECE)],)


def _for_the_store(buffer: Any) -> Any:
    return _InPieces(buffer) if _PIECE < len(buffer) < _THREADS_PAY_FROM else buffer


def _joined(pieces: list[Any]) -> Any:
    """The store lays them end to end, but does not promise to."""
    import pyarrow  # an actor starts sooner without it

    if all(piece.address + len(piece) == following.address for piece, following in pairwise(pieces)):
        return pyarrow.foreign_buffer(pieces[0].address, sum(map(len, pieces)), pieces)
    return pyarrow.py_buffer(b"".join(pieces))
