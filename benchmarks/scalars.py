"""A loop with a branch on Python integers, at one place: the least work that an iteration can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import ray_runtime as rr
from benchmarks.peers import DIRECT, PLAIN
from benchmarks.rows import Peer, Row
from benchmarks.timing import Figures, Timer, Work

STARTS = 1000
Counter = Callable[[int], int]


def collatz_steps(below: int) -> int:
    steps = 0
    for n in range(2, below):
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
    return steps


def collatz_steps_with(halve: Counter, triple: Counter) -> Counter:
    def count(below: int) -> int:
        steps = 0
        for n in range(2, below):
            while n != 1:
                n = halve(n) if n % 2 == 0 else triple(n)
                steps += 1
        return steps

    return count


def halve(n: int) -> int:
    return n // 2


def triple(n: int) -> int:
    return 3 * n + 1


def work() -> Work:
    steps = collatz_steps(STARTS)
    return Work(steps, steps)


def ours(count: Counter, mode: str, timer: Timer) -> Figures:
    return timer.sample_runtime(rr.Runtime(rr.program(count, place="a"), mode=mode), lambda rt: rt.run(STARTS), work())


def here(count: Counter, timer: Timer) -> Figures:
    return timer.sample(partial(count, STARTS), work())


def rows() -> Iterator[Row]:
    title = "Scalar loop with a branch, one place"
    against = [Peer(PLAIN, partial(here, collatz_steps), 1 / 1.5)]
    yield Row("scalar", f"{title}: an iteration", partial(ours, collatz_steps), against)
    with_ops = collatz_steps_with(rr.op(halve, place="a"), rr.op(triple, place="a"))
    plain = collatz_steps_with(halve, triple)
    against = [Peer(DIRECT, partial(here, with_ops), 1 / 2), Peer(PLAIN, partial(here, plain))]
    yield Row("scalar-ops", f"{title}, an op in each arm: an iteration", partial(ours, with_ops), against)
