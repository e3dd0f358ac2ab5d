"""Trials in which actors and nodes die."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future
from typing import Any

import numpy as np

import ray_runtime as rr
from benchmarks.trials_common import PATIENCE, Outcome, comes_true, own_cluster, sample, scaled, walk

IN_FLIGHT = 16
NODE = {"num_cpus": 1, "resources": {"slot": 8}}
ON_WORKERS = {"resources": {"slot": 1}}


class Chaos:
    """Strikes from threads of its own, some time after it is told to."""

    def __init__(self, rt: rr.Runtime, cluster: Any, seed: int) -> None:
        self.rt, self.cluster, self.rng = rt, cluster, random.Random(seed)
        self.done: Counter[str] = Counter()
        self.timers: list[threading.Timer] = []
        self._killed: set[int] = set()
        self._lock = threading.Lock()

    def kill_soon(self) -> None:
        self._soon(self._kill)

    def remove_node_soon(self) -> None:
        _add_node(self.cluster)  # which only the main thread can do
        self._soon(self._remove_node)

    def _soon(self, strike: Any) -> None:
        """One in five comes late, and so tends to land in the recovery from another."""
        self.timers.append(threading.Timer(self.rng.random() * (1.0 if self.rng.random() < 0.2 else 0.02), strike))
        self.timers[-1].start()

    def _kill(self) -> None:
        with self._lock:
            comes_true(self._try_to_kill, PATIENCE)

    def _remove_node(self) -> None:
        with self._lock:
            nodes = {node.node_id: node for node in self.cluster.worker_nodes}
            while not (used := [actor.node_id for actor in self.rt.actors if actor.node_id in nodes]):
                time.sleep(0.01)
            self.cluster.remove_node(nodes[self.rng.choice(used)], allow_graceful=False)
            self.done["node removals"] += 1

    def _try_to_kill(self) -> bool:
        pids = [actor.pid for actor in self.rt.actors if actor.pid not in self._killed]
        with contextlib.suppress(IndexError, ProcessLookupError):
            self._killed.add(pid := self.rng.choice(pids))
            os.kill(pid, signal.SIGKILL)
            self.done["kills"] += 1
            return True
        return False


def _add_node(cluster: Any) -> Any:
    for _ in range(3):
        with contextlib.suppress(Exception):  # on a busy machine, a raylet gives up on its agents' start
            return cluster.add_node(**NODE)
    return cluster.add_node(**NODE)


def kills(mode: str, scale: float, seed: int) -> Outcome:
    """10,000 runs, with 100 kills of random actors and, on Ray, 5 node removals."""
    if mode != "ray":
        with rr.Runtime(walk, mode=mode, places={"c": {"replicas": 2}}) as rt:
            return _under_fire(Chaos(rt, None, seed), scale, seed)
    with own_cluster() as cluster:
        for _ in range(2):
            _add_node(cluster)
        places = {"a": ON_WORKERS, "b": ON_WORKERS, "c": ON_WORKERS | {"replicas": 2}}
        with rr.Runtime(walk, places=places, spread=True) as rt:
            return _under_fire(Chaos(rt, cluster, seed), scale, seed)


def _under_fire(chaos: Chaos, scale: float, seed: int) -> Outcome:
    rng, rt, count = random.Random(seed), chaos.rt, scaled(10_000, scale)
    strikes = [chaos.kill_soon] * scaled(100, scale)
    strikes += [chaos.remove_node_soon] * (scaled(5, scale) if chaos.cluster else 0)
    cues = dict(zip(rng.sample(range(count), len(strikes)), strikes, strict=True))
    verdicts = Counter(dict.fromkeys(["right", "wrong", "hung", "lost"], 0))
    window: deque[tuple[Future[Any], Any]] = deque()
    number = 0
    while number < count or any(timer.is_alive() for timer in chaos.timers):  # every strike lands under load
        if number in cues:
            cues[number]()
        args, number = sample(rng, 0.01), number + 1
        window.append((rt.submit(*args), args))
        if len(window) >= IN_FLIGHT:
            verdicts[_verdict(*window.popleft())] += 1
    verdicts.update(_verdict(*entry) for entry in window)
    stats = rt.stats()
    figures = {"runs": number, **chaos.done, **verdicts, "restarts": stats["restarts"], "frames": stats["live_frames"]}
    return verdicts["right"] == number and chaos.done.total() == len(strikes) and not stats["live_frames"], figures


def _verdict(future: Future[Any], args: Any) -> str:
    try:
        return "right" if np.array_equal(future.result(PATIENCE), walk(*args)) else "wrong"
    except TimeoutError:
        future.cancel()
        return "hung"
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        return "lost"


def recovery(mode: str, scale: float, seed: int) -> Outcome:
    """The time from a kill to the next finished run, 20 times."""
    rng, seconds, args = random.Random(seed), [], (np.arange(8), 5)
    with rr.Runtime(walk, mode=mode) as rt:
        for _ in range(scaled(20, scale)):
            start = time.monotonic()
            os.kill(rng.choice(rt.actors).pid, signal.SIGKILL)
            if (verdict := _verdict(rt.submit(*args), args)) != "right":
                return False, {"a run was": verdict}
            seconds.append(time.monotonic() - start)
    return max(seconds) < 5, {"median": f"{statistics.median(seconds):.2f} s", "worst": f"{max(seconds):.2f} s"}


def no_node(mode: str, scale: float, seed: int) -> Outcome:
    """The only node that can hold a place is removed during a run, and later comes back."""
    with own_cluster() as cluster:
        node = _add_node(cluster)
        with rr.Runtime(walk, places={"b": ON_WORKERS}) as rt:
            endless = rt.submit(np.arange(8), -1)
            start = time.monotonic()
            cluster.remove_node(node, allow_graceful=False)
            error, seconds = endless.exception(PATIENCE), time.monotonic() - start
            _add_node(cluster)
            rt.restart()
            verdict = _verdict(rt.submit(np.arange(8), 5), (np.arange(8), 5))
    figures = {"error": repr(error), "after": f"{seconds:.1f} s", "a run after rt.restart()": verdict}
    return isinstance(error, rr.ActorLostError) and verdict == "right", figures
