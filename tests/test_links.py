"""Packets on one node take the socket or a shelf. Whichever it is, they arrive whole, in order and without delay."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ray_runtime as rr
from control_flow.messages import Value
from ray_runtime.transport.codec import Codec
from ray_runtime.transport.endpoint import Address, Endpoint
from ray_runtime.transport.links import Listener

SIZES = [1, 1, 1, 3000, 20_000, 2**20, 2**21, 3 * 2**20]


@pytest.fixture
def ends():
    near, far = (Endpoint(Address(host, host + 1, "node"), b"secret", Codec(None), None) for host in (0, 1))
    linked = threading.Event()
    listener = Listener(b"secret", None, lambda link: (far.adopt(link), linked.set()))
    near.learn([far.own._replace(path=listener.path)])
    far.learn([near.own])
    assert near.link_to(1) and linked.wait(30)
    yield near, far
    for end in (listener, near, far):
        end.close()


def converse(end, count):
    """Sends tensors in bursts, keeps some of what it gets, and waits in every way."""
    rng, kept, seen = random.Random(end.own.host), [], []

    def check(number, parts):
        assert all((part == number % 251).all() for part in parts)

    def on_messages(sender, batch):
        seen.append(batch[0].id)
        kept.append((batch[0].id, end.unpack(batch[0].value)))
        while kept and rng.random() < 0.6:
            check(*kept.pop(rng.randrange(len(kept))))

    end.on_messages, sent = on_messages, 0
    while sent < count or len(seen) < count:
        while sent < min(count, len(seen) + rng.randint(1, 6)):
            parts = [np.full(rng.choice(SIZES), sent % 251, np.uint8) for _ in range(rng.randint(0, 2))]
            end.send(1 - end.own.host, [Value(0, sent, end.pack(parts))])
            sent += 1
        if len(seen) < count:
            timeout, spin = rng.choice([(0, 0), (0, 1e-5), (30, 0), (30, 1e-5)])
            assert end.drain(timeout, spin) or not timeout, "a packet came, and nobody was woken"
    for item in kept:
        check(*item)
    return seen


def test_packets_arrive_in_order_and_stay_as_they_were(ends):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(converse, ends, [600] * 2)) == [list(range(600))] * 2


def test_an_op_may_keep_every_argument(runtime):
    @rr.op
    class Hoard:
        def __init__(self):
            self.items = []

        def add(self, x):
            self.items.append(x)
            return [int(item.sum()) for item in self.items]

    rt = runtime(Hoard().add, mode="multiprocessing")
    sums = [rt.run(np.full(10_000, value)) for value in range(12)][-1]
    assert sums == [10_000 * value for value in range(12)]
