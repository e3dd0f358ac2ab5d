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
from ray_runtime.transport.endpoint import DRIVER_SERIAL, Address
from ray_runtime.transport.wire import Packet

MOST_STREAMS = 4  # each keeps one of its actor's threads
_STREAMED_FROM = 2**18  # bytes; Ray would keep a small item out of the store
_IDLE_SECONDS = 1.0
_LONGEST_STREAM = 10_000  # items; Ray keeps a record of each until the stream ends
_PIECE = 2**20  # Ray starts six threads to copy a longer buffer,
_THREADS_PAY_FROM = 2**25  # which takes longer than the copy below this size


class _Stream:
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
            for _ in range(_LONGEST_STREAM):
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
        self._streams: dict[int, _Stream] = {}  # by the receiver's serial number
        self._free_threads = threading.Semaphore(MOST_STREAMS)

    def expect(self, buffer: Any) -> None:
        self._receivers[buffer.address] += 1

    def carry(self, sender: int, to: Address, packet: Packet) -> None:
        suits_a_stream = sender != DRIVER_SERIAL and to.host != DRIVER and self._is_for_one(packet.buffers)
        if suits_a_stream and self._stream(to, packet):
            return
        parts = [self._put(buffer, to) if len(buffer) > self._inline_limit else buffer for buffer in packet.buffers]
        if to.host == DRIVER:
            self.for_driver.put(Packet(packet.number, packet.body, parts))
            return

        def check(outcome: Any) -> None:  # Ray drops the error of a call that nobody looks at
            if outcome.exception() is not None:
                self._on_failure(to.serial, outcome.exception())

        invites = suits_a_stream and len(self._streams) < MOST_STREAMS
        to.handle.deliver.remote(sender, invites, packet.number, packet.body, *parts).future().add_done_callback(check)

    def stream_to(self, serial: int) -> Iterator[Packet]:
        """Ends once it has been idle for a while, or at once if too many others are open."""
        if self._free_threads.acquire(blocking=False):
            try:
                stream = self._streams[serial] = _Stream()
                yield from stream
            finally:
                del self._streams[serial]
                self._free_threads.release()

    def forget(self) -> None:
        if self._receivers:
            self._receivers.clear()
        if self._stored:
            self._stored.clear()

    def _is_for_one(self, buffers: list[Any]) -> bool:
        """An item is one object, so with several buffers each would keep the others in the store."""
        return len(buffers) == 1 and len(buffers[0]) >= _STREAMED_FROM and self._receivers[buffers[0].address] == 1

    def _stream(self, to: Address, packet: Packet) -> bool:
        stream, (buffer,) = self._streams.get(to.serial), packet.buffers
        is_sent = stream is not None and stream.send(Packet(packet.number, packet.body, [_for_the_store(buffer)]))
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
