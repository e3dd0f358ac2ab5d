"""The program that the trials run, and the cluster that they run it on."""

from __future__ import annotations

import contextlib
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import ray_runtime as rr

Outcome = tuple[bool, dict[str, object]]  # whether the target was met, and the figures
PATIENCE = 120  # seconds, after which a run counts as hung
MIB = 2**20


@rr.op(place="a")
def shift(x):
    return x + 1


@rr.op(place="b", frozen=True)
class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@rr.op(place="c")
def wrap(x):
    if x[0] < 0:
        raise ValueError("negative")
    return x % 1009


triple = Scale(3)


@rr.program
def walk(x, steps):
    """Never ends if `steps` is negative."""
    while steps:
        x = shift(x)
        if x[0] % 2:
            x = triple(x)
        x, steps = wrap(x), steps - 1
    return x


@rr.program
def trail(x, steps):
    for _ in range(steps):
        x = wrap(triple(shift(x)))
        yield x


def sample(rng: random.Random, large_share: float) -> tuple[np.ndarray, int]:
    """Arguments with a tensor of 64 B, or of 4 MiB."""
    if rng.random() < large_share:
        return np.arange(MIB // 2) + rng.randrange(999), rng.randrange(1, 3)
    return np.arange(8) + rng.randrange(999), rng.randrange(10)


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def comes_true(holds: Callable[[], object], seconds: float = 20) -> bool:
    deadline = time.monotonic() + seconds
    while not (result := holds()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(result)


@contextlib.contextmanager
def own_cluster(**head: Any) -> Iterator[Any]:
    """Nodes on this machine, with Ray's default health checks."""
    import ray
    from ray.cluster_utils import Cluster

    ray.shutdown()  # an earlier trial may have started the embedded one
    # In a folder of its own, or other programs on this machine would take it for the user's cluster.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, mock.patch.dict(os.environ, RAY_TMPDIR=folder):
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **head})
        try:
            cluster.connect()
            yield cluster
        finally:
            ray.shutdown()
            for node in reversed(cluster.list_all_nodes()):
                cluster.remove_node(node, allow_graceful=False)
