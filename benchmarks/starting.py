"""The time before the first result."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import ray_runtime as rr
from benchmarks import loops
from benchmarks.rows import PROCESSES, RAY, Limit, Row
from benchmarks.timing import Figures, Timer, check, summary

IMPORT = "import time; start = time.perf_counter(); import ray_runtime; print(time.perf_counter() - start)"


def importing(mode: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", IMPORT]))


def starting(mode: str) -> float:
    start, x = time.perf_counter(), np.zeros(8)
    with rr.Runtime(loops.loop_over("ab"), mode=mode) as rt:
        result = rt.run(x, 2)
        elapsed = time.perf_counter() - start
    check(result, x + 2)
    return elapsed


def repeated(measure: Callable[[str], float], mode: str, timer: Timer) -> Figures:
    return summary([measure(mode) for _ in range(timer.size(3, 1))])


def rows() -> Iterator[Row]:
    ready = "A two-place runtime, up to its first result"
    for key, title, measure, mode, seconds in [
        ("import", "`import ray_runtime` in a new process", importing, "any", 0.3),
        ("start-processes", ready, starting, PROCESSES, 1),
        ("start-ray", f"{ready}, on a running cluster", starting, RAY, 3),
    ]:
        yield Row(key, title, partial(repeated, measure), limits=[Limit("median", "seconds", seconds)], modes=[mode])
