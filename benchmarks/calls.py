"""Single calls, blocking calls, recursion, and calls that should overlap."""

from __future__ import annotations

import asyncio
import operator
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

import ray_runtime as rr
from benchmarks import peers
from benchmarks.loops import increment
from benchmarks.peers import ASYNCIO
from benchmarks.rows import Limit, Peer, Row
from benchmarks.timing import Figures, Timer, Work

X = np.zeros(8)
BLOCKING_CALLS = 100
FIB, NAP = 15, 0.1

step = rr.op(increment, place="callee")
subtract, add = rr.op(operator.sub, place="a"), rr.op(operator.add, place="b")


def one_op(mode: str, timer: Timer) -> Figures:
    return timer.sample_runtime(rr.Runtime(step, mode=mode), lambda rt: rt.run(X), Work(X + 1))


def one_actor_call(timer: Timer) -> Figures:
    with peers.actors([increment]) as (call,):
        return timer.sample(lambda: ray.get(call.remote(X)), Work(X + 1))


@rr.program(place="caller")
def guarded(x: np.ndarray, count: int) -> np.ndarray:
    for _ in range(count):
        try:
            x = step(x)
        except OverflowError:
            break
    return x


def blocking(mode: str, timer: Timer) -> Figures:
    assert rr.explain(guarded).blocking, "this row must time a blocking call"
    work = Work(X + BLOCKING_CALLS, BLOCKING_CALLS)
    return timer.sample_runtime(rr.Runtime(guarded, mode=mode), lambda rt: rt.run(X, BLOCKING_CALLS), work)


@rr.program
def fib(n: int) -> int:
    if n < 2:
        return n
    return add(fib(subtract(n, 1)), fib(subtract(n, 2)))


def fib_ours(mode: str, timer: Timer) -> Figures:
    n = timer.size(FIB, 6)
    return timer.sample_runtime(rr.Runtime(fib, mode=mode), lambda rt: rt.run(n), Work(fib(n)))


@ray.remote
def fib_task(n: int) -> Any:
    return n if n < 2 else join_task.remote(fib_task.remote(n - 1), fib_task.remote(n - 2))


@ray.remote
def join_task(left: Any, right: Any) -> Any:
    """Passes references on instead of waiting for them, since each task that waits takes a process."""
    is_ready = isinstance(left, int) and isinstance(right, int)
    return left + right if is_ready else join_task.remote(left, right)


def fib_tasks(timer: Timer) -> Figures:
    n = timer.size(FIB, 6)

    def run() -> int:
        value = fib_task.remote(n)
        while isinstance(value, ray.ObjectRef):
            value = ray.get(value)
        return value

    return timer.sample(run, Work(fib(n)))


def fib_driver(timer: Timer) -> Figures:
    async def visit(n: int) -> Any:
        """Siblings overlap, and a sum stays a reference until the end."""
        return n if n < 2 else plus.remote(*await asyncio.gather(below(n, 1), below(n, 2)))

    async def below(n: int, gap: int) -> Any:
        return await visit(await minus.remote(n, gap))

    top = timer.size(FIB, 6)
    with peers.actors([operator.sub, operator.add]) as (minus, plus):
        return timer.sample(lambda: ray.get(asyncio.run(visit(top))), Work(fib(top)))


@rr.op
def nap(x: int) -> int:
    time.sleep(NAP)
    return x


first, second, third = nap.on("first"), nap.on("second"), nap.on("third")


@rr.program
def three_naps() -> int:
    a, b, c = first(1), second(2), third(3)
    return a + b + c


def overlap(mode: str, timer: Timer) -> Figures:
    return timer.sample_runtime(rr.Runtime(three_naps, mode=mode), rr.Runtime.run, Work(6))


def rows() -> Iterator[Row]:
    actor_call = Peer("actor call", one_actor_call, 3)
    yield Row("one-op", "One `rt.run` of one op", one_op, [actor_call])
    yield Row("blocking", "A blocking call, from a `try` block", blocking, [actor_call])
    against = [Peer("nested tasks", fib_tasks, 10, alone=True), Peer(ASYNCIO, fib_driver, 5)]
    yield Row("fib", f"`fib({FIB})`, its ops at two places: a run", fib_ours, against)
    limit = Limit("median", "seconds a run", 1.5 * NAP)
    yield Row("overlap", f"Three independent ops that each sleep {NAP} s", overlap, limits=[limit])
