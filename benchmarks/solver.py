"""The solver example on small shards, where the time is in the fan-out and not in the arithmetic."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import ray
from ray.dag import MultiOutputNode

import ray_runtime as rr
import solve
from benchmarks import peers
from benchmarks.peers import GRAPH
from benchmarks.rows import Peer, Row
from benchmarks.timing import Figures, Timer, Work

SHARDS, TOLERANCE = 4, 1e-12
MATRIX, B = solve.make_problem(256)
PARTS = np.array_split(MATRIX, SHARDS)
Products = Callable[[np.ndarray], list[np.ndarray]]  # each shard's part of `MATRIX @ x`


class Shard:
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def matvec(self, x: np.ndarray) -> np.ndarray:
        return self.rows @ x


MATVECS = [Shard(rows).matvec for rows in PARTS]


def solve_with(products: Products) -> np.ndarray:
    """The example's loop, as a peer's driver has to run it."""
    x, residual, direction, error = np.zeros_like(B), B, B, B @ B
    while error > TOLERANCE**2:
        product = np.concatenate(products(direction))
        step = error / (direction @ product)
        x, residual = x + step * direction, residual - step * product
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
    return x


def work() -> Work:
    return Work(np.linalg.solve(MATRIX, B), solve.make_solver(MATRIX, SHARDS)(B, TOLERANCE)[1])


def ours(mode: str, timer: Timer) -> Figures:
    runtime = rr.Runtime(solve.make_solver(MATRIX, SHARDS), mode=mode)
    return timer.sample_runtime(runtime, lambda rt: rt.run(B, TOLERANCE)[0], work())


def driven(products: Products, timer: Timer, polling: Sequence[Any] = ()) -> Figures:
    return timer.sample(lambda: solve_with(products), work(), polling)


def graph(timer: Timer) -> Figures:
    def fan_out(calls: list[Any], x: Any) -> Any:
        return MultiOutputNode([call.bind(x) for call in calls])

    with peers.compiled_graph(MATVECS, fan_out) as (compiled, polling):
        return driven(lambda x: ray.get(compiled.execute(x)), timer, polling)  # joining the parts copies them


def dask_actors(timer: Timer) -> Figures:
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=SHARDS, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        placed = zip(PARTS, client.nthreads(), strict=True)
        shards = client.gather([client.submit(Shard, rows, actor=True, workers=[worker]) for rows, worker in placed])
        return driven(lambda x: [future.result() for future in [shard.matvec(x) for shard in shards]], timer)


def rows() -> Iterator[Row]:
    against = [Peer(GRAPH, graph, 3), Peer("Dask actors", dask_actors, 3, alone=True)]
    yield Row("solver", f"Conjugate gradients over {SHARDS} small shards: an iteration", ours, against)
