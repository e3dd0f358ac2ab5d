"""Takes packets by Ray calls, and their large buffers through the object store.

A reference only ever travels through Ray, so that Ray counts it. A buffer with several receivers is put once, and
its reference is passed in a call to each. One with a single receiver is the result of a call that this receiver
has kept waiting, if it has one: that takes starting a call, and borrowing, off the buffer's way.
"""

from __future__ import annotations

import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import ray

from control_flow.messages import DRIVER
from ray_runtime.transport.endpoint import Address
from ray_runtime.transport.wire import Packet

MOST_PULLERS = 4  # each keeps one of its actor's threads
_PULLED_FROM = 2**18  # bytes; Ray would keep a small result out of the store
_PATIENCE = 1.0  # seconds
_PIECE = 2**20  # Ray starts six threads to copy a longer buffer,
_THREADS_PAY_FROM = 2**25  # which takes longer than the copy below this size


class _Handed:
    """A packet as a call's result. Ray lets go of it once it is in the store."""

    def __init__(self, packet: Packet, on_stored: Callable[[], None]) -> None:
        self._packet = packet
        weakref.finalize(self, on_stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packet, (self._packet.number, self._packet.body, [*map(_for_the_store, self._packet.buffers)])


class RayCarrier:
    def __init__(self, inline_limit: int, on_failure: Callable[[int, BaseException], None]) -> None:
        self.store_bytes = 0
        self.for_driver: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._inline_limit = inline_limit
        self._on_failure = on_failure
        self._stored: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._receivers: Counter[int] = Counter()  # of each buffer, by its address
        self._pullers: dict[int, queue.SimpleQueue[_Handed]] = {}  # by the receiver's serial number
        self._free_threads = threading.Semaphore(MOST_PULLERS)

    def expect(self, buffer: Any) -> None:
        self._receivers[buffer.address] += 1

    def carry(self, sender: int, to: Address, packet: Packet) -> None:
        may_be_pulled = to.host != DRIVER and self._is_for_one(packet.buffers)
        if may_be_pulled and (hand := self._pullers.pop(to.serial, None)):
            return self._hand_over(hand, packet)
        parts = [self._put(buffer, to) if len(buffer) > self._inline_limit else buffer for buffer in packet.buffers]
        if to.host == DRIVER:
            self.for_driver.put(Packet(packet.number, packet.body, parts))
            return

        def check(outcome: Any) -> None:  # Ray drops the error of a call that nobody looks at
            if outcome.exception() is not None:
                self._on_failure(to.serial, outcome.exception())

        invites = may_be_pulled and len(self._pullers) < MOST_PULLERS
        to.handle.deliver.remote(sender, invites, packet.number, packet.body, *parts).future().add_done_callback(check)

    def wait_for_packet(self, serial: int) -> _Handed | None:
        """None if there has been none for that receiver for a while, or if too many others wait."""
        if not self._free_threads.acquire(blocking=False):
            return None
        hand = self._pullers[serial] = queue.SimpleQueue()
        try:
            return hand.get(timeout=_PATIENCE)
        except queue.Empty:
            return None if self._pullers.pop(serial, None) else hand.get()  # whoever pops it, fills it
        finally:
            self._free_threads.release()

    def forget(self) -> None:
        if self._receivers:
            self._receivers.clear()
        if self._stored:
            self._stored.clear()

    def _is_for_one(self, buffers: list[Any]) -> bool:
        """A result is one object, so with several buffers each would keep the others in the store."""
        return len(buffers) == 1 and len(buffers[0]) >= _PULLED_FROM and self._receivers[buffers[0].address] == 1

    def _hand_over(self, hand: queue.SimpleQueue[_Handed], packet: Packet) -> None:
        """Waits until Ray has the packet, since the next op could keep the GIL from it."""
        stored = threading.Event()
        self.store_bytes += len(packet.buffers[0])
        hand.put(_Handed(packet, stored.set))
        stored.wait(_PATIENCE)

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
