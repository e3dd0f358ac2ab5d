"""Takes packets by Ray calls, and their large buffers through the object store.

A reference only ever travels through Ray, so that Ray counts it. A buffer with several receivers is put once, and
its reference is passed in a call to each. One with a single receiver is yielded to it by a generator, if that
receiver is following one, which saves Ray a task and a borrower.
"""

from __future__ import annotations

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import ray

from control_flow.messages import DRIVER
from ray_runtime.transport.endpoint import Address
from ray_runtime.transport.wire import Packet

MOST_FEEDS = 4  # each keeps one of its actor's threads
_FED_FROM = 2**18  # bytes; Ray would keep a small item out of the store
_IDLE_SECONDS = 1.0
_LONGEST_FEED = 10_000  # items; Ray keeps a record of each until the feed ends
_PIECE = 2**20  # Ray starts six threads to copy a longer buffer,
_THREADS_PAY_FROM = 2**25  # which takes longer than the copy below this size


class _Feed:
    """The packets for one receiver. Sending waits until Ray has the packet, or the next op could hold the GIL."""

    def __init__(self) -> None:
        self._packets: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._stored = threading.Event()
        self._lock = threading.Lock()
        self._is_open = True

    def send(self, packet: Packet) -> bool:
        with self._lock:
            if not self._is_open:
                return False
            self._stored.clear()
            self._packets.put(packet)
        self._stored.wait(_IDLE_SECONDS)
        return True

    def __iter__(self) -> Iterator[Packet]:
        try:
            for _ in range(_LONGEST_FEED):
                yield self._packets.get(timeout=_IDLE_SECONDS)
                self._stored.set()
        except queue.Empty:
            pass
        finally:
            with self._lock:
                self._is_open = False
        while not self._packets.empty():
            yield self._packets.get()
        self._stored.set()


class RayCarrier:
    def __init__(self, inline_limit: int, on_failure: Callable[[int, BaseException], None]) -> None:
        self.store_bytes = 0
        self.for_driver: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._inline_limit = inline_limit
        self._on_failure = on_failure
        self._stored: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._receivers: Counter[int] = Counter()  # of each buffer, by its address
        self._feeds: dict[int, _Feed] = {}  # by the receiver's serial number
        self._free_threads = threading.Semaphore(MOST_FEEDS)

    def expect(self, buffer: Any) -> None:
        self._receivers[buffer.address] += 1

    def carry(self, sender: int, to: Address, packet: Packet) -> None:
        suits_a_feed = to.host != DRIVER and self._is_for_one(packet.buffers)
        if suits_a_feed and self._feed(to, packet):
            return
        parts = [self._put(buffer, to) if len(buffer) > self._inline_limit else buffer for buffer in packet.buffers]
        if to.host == DRIVER:
            self.for_driver.put(Packet(packet.number, packet.body, parts))
            return

        def check(outcome: Any) -> None:  # Ray drops the error of a call that nobody looks at
            if outcome.exception() is not None:
                self._on_failure(to.serial, outcome.exception())

        invites = suits_a_feed and len(self._feeds) < MOST_FEEDS
        to.handle.deliver.remote(sender, invites, packet.number, packet.body, *parts).future().add_done_callback(check)

    def feed_to(self, serial: int) -> Iterator[Packet]:
        """Ends once it has been idle for a while, or at once if too many others are open."""
        if self._free_threads.acquire(blocking=False):
            try:
                feed = self._feeds[serial] = _Feed()
                yield from feed
            finally:
                del self._feeds[serial]
                self._free_threads.release()

    def forget(self) -> None:
        if self._receivers:
            self._receivers.clear()
        if self._stored:
            self._stored.clear()

    def _is_for_one(self, buffers: list[Any]) -> bool:
        """An item is one object, so with several buffers each would keep the others in the store."""
        return len(buffers) == 1 and len(buffers[0]) >= _FED_FROM and self._receivers[buffers[0].address] == 1

    def _feed(self, to: Address, packet: Packet) -> bool:
        feed, (buffer,) = self._feeds.get(to.serial), packet.buffers
        is_sent = feed is not None and feed.send(Packet(packet.number, packet.body, [_for_the_store(buffer)]))
        self.store_bytes += len(buffer) * is_sent
        return is_sent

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
