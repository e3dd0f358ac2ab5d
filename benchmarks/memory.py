"""How far the actors' resident memory rises during a run."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil

import ray_runtime as rr
from benchmarks import generated, loops
from benchmarks.calls import add, subtract
from benchmarks.loops import MIB
from benchmarks.rows import RAY, Limit, Row
from benchmarks.timing import Figures, Timer, check

ITERATIONS, DEPTH, CHAIN, TENSOR_MIB = 1_000_000, 16, 50, 64


def rise(
    program: Any, mode: str, warm_up: tuple[Any, ...], args: tuple[Any, ...], expected: Any, poll: float
) -> Figures:
    """The most MiB that any one actor gains over what it had after a small run: in all, and outside the store."""
    with rr.Runtime(program, mode=mode) as rt:
        rt.run(*warm_up)
        processes = [psutil.Process(actor.pid) for actor in rt.actors]
        before = peak = _resident(processes)
        future = rt.submit(*args)
        while not future.done():
            concurrent.futures.wait([future], poll)
            peak = np.maximum(peak, _resident(processes))
        check(future.result(), expected)
    total, private = (peak - before).max(axis=0) / MIB
    return {"total": total, "private": private}


def _resident(processes: list[psutil.Process]) -> np.ndarray:
    infos = [process.memory_info() for process in processes]
    return np.array([(info.rss, info.rss - getattr(info, "shared", 0)) for info in infos])


def long_loop(mode: str, timer: Timer) -> Figures:
    x, end = np.zeros(8), 2 * timer.size(ITERATIONS, 2000)
    return rise(loops.loop_over("ab"), mode, (x, 2000), (x, end), x + end, poll=0.1)


@rr.program
def leaves(depth: int) -> int:
    if depth == 0:
        return 1
    below = subtract(depth, 1)
    return add(leaves(below), leaves(below))


def wide_recursion(mode: str, timer: Timer) -> Figures:
    depth = timer.size(DEPTH, 9)
    return rise(leaves, mode, (8,), (depth,), 2**depth, poll=0.01)


def chain(places: Sequence[str], mode: str, timer: Timer) -> Figures:
    x, length = np.zeros(TENSOR_MIB * MIB // 8), timer.size(CHAIN, 6)
    gained = rise(generated.chain(length, places), mode, (x[:8],), (x,), x + length, poll=0.002)
    return {name: round(mib / TENSOR_MIB) for name, mib in gained.items()}


def rows() -> Iterator[Row]:
    flat = [Limit("total", "MiB that an actor gains", 8)]
    yield Row(
        "memory-loop", f"A loop of {ITERATIONS:,} iterations over two places", long_loop, limits=flat, modes=[RAY]
    )
    yield Row("memory-recursion", f"Double recursion of depth {DEPTH} over two places", wide_recursion, limits=flat)
    few = [Limit("private", "tensors in an actor's own memory", 4), Limit("total", "the same with store pages", 4)]
    title = f"A chain of {CHAIN} ops on a {TENSOR_MIB} MiB tensor"
    yield Row("memory-chain-1", f"{title}, one place", partial(chain, "aa"), limits=few)
    yield Row("memory-chain-2", f"{title}, two places", partial(chain, "ab"), limits=few)
