"""Times a piece of work again and again, and checks every result outside the timed part."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from greenlet import getcurrent, greenlet

import ray_runtime as rr

Figures = dict[str, float]
_BUSY_PERCENT = 25
_SETTLE_SECONDS = 2
_TURNS = 20


@dataclass(frozen=True)
class Work:
    """What each sample must return, and how many iterations, calls or tokens it is."""

    expected: Any
    units: int = 1


@dataclass(frozen=True)
class Timer:
    seconds: float  # to sample each system for
    quick: bool = False

    def sample(self, run: Callable[[], Any], work: Work, polling: Sequence[psutil.Process] = ()) -> Figures:
        """Seconds a unit. The first run and the wait for start-up to die down are not counted.

        `polling` are the system's processes that never idle, which are suspended during the others' turns.
        """
        _time_once(run, work)
        with _suspended(polling):
            _next_system()
            self._settle()
        samples: list[float] = []
        spent = 0.0
        for turn in range(1, _TURNS + 1):
            with _suspended(polling):
                _next_system()
            began = time.perf_counter() - spent
            while not samples or spent < (self.seconds + self._grace(len(samples))) * turn / _TURNS:
                samples.append(_time_once(run, work))
                spent = time.perf_counter() - began
        with _suspended(polling):
            _next_system()  # nobody shuts down while another is being timed
        return summary(samples)

    def sample_runtime(self, runtime: rr.Runtime, run: Callable[[rr.Runtime], Any], work: Work) -> Figures:
        """Also counts the traffic of a unit, and closes the runtime."""
        with runtime:
            before = _traffic(runtime)
            figures = self.sample(lambda: run(runtime), work)
            messages, nbytes = (_traffic(runtime) - before) / ((figures["samples"] + 1) * work.units)
        return figures | {"messages": messages, "bytes": nbytes}

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def _grace(self, samples: int) -> float:
        """Slow work gets longer, to reach three samples."""
        return 4 * self.seconds if samples < 3 else 0

    def _settle(self) -> None:
        deadline = time.perf_counter() + _SETTLE_SECONDS
        while not self.quick and psutil.cpu_percent(0.1) > _BUSY_PERCENT and time.perf_counter() < deadline:
            pass


def in_turns(systems: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """Has the systems take their samples in turn, so that a change in the machine's speed falls on all alike."""
    running = {name: greenlet(measure) for name, measure in systems.items()}
    rng = random.Random(0)
    try:
        figures = {name: system.switch() for name, system in running.items()}
        while waiting := [name for name, system in running.items() if not system.dead]:
            for name in rng.sample(waiting, len(waiting)):  # what ran just before matters too
                figures[name] = running[name].switch()
    finally:
        for system in running.values():
            system.throw()
    return figures


@contextlib.contextmanager
def _suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        for process in processes:
            process.suspend()
            afterwards.callback(process.resume)
        yield


def _next_system() -> None:
    if (scheduler := getcurrent().parent) is not None:
        scheduler.switch()


def summary(samples: Sequence[float]) -> Figures:
    p99 = np.percentile(samples, 99, method="higher")
    return {"median": float(np.median(samples)), "p99": float(p99), "samples": len(samples)}


def check(result: Any, expected: Any) -> None:
    if np.shape(result) != np.shape(expected) or not np.allclose(result, expected, rtol=1e-9, atol=1e-12):
        raise AssertionError(f"wrong result: expected {expected!r}, got {result!r}")


def _traffic(runtime: rr.Runtime) -> np.ndarray:
    stats = runtime.stats()
    return np.array([stats["messages"], stats["inline_bytes"] + stats["store_bytes"]])


def _time_once(run: Callable[[], Any], work: Work) -> float:
    start = time.perf_counter()
    result = run()
    elapsed = time.perf_counter() - start
    check(result, work.expected)
    return elapsed / work.units
