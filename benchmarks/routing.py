"""Work whose data picks the next actor: the cascade example, and a loop over experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray

import cascade
import ray_runtime as rr
from benchmarks import peers
from benchmarks.peers import ASYNCIO, DRIVER, SERVE
from benchmarks.rows import Limit, Peer, Row
from benchmarks.timing import Figures, Timer, Work
from ray_runtime.runtime import MAP_WINDOW

ray.cloudpickle.register_pickle_by_value(cascade)  # the peers' actors cannot import the examples
SAMPLES, CONFIDENCE = cascade.make_samples(512)[0], 0.9
CLASSIFIERS = [cascade.Classifier.__wrapped__(cascade.CENTRES[:, :n]) for n in cascade.FEATURES.values()]
EXPERTS, STEPS, START = 8, 100, np.arange(8)


def cascade_work() -> Work:
    return Work([cascade.classify(x, CONFIDENCE) for x in SAMPLES], len(SAMPLES))


def cascade_ours(mode: str, timer: Timer) -> Figures:
    def run(rt: rr.Runtime) -> list[tuple[int, int]]:
        return list(rt.map(SAMPLES, [CONFIDENCE] * len(SAMPLES)))

    return timer.sample_runtime(rr.Runtime(cascade.classify, mode=mode), run, cascade_work())


def cascade_over(stages: list[Any], timer: Timer) -> Figures:
    async def classify(x: np.ndarray) -> tuple[int, int]:
        for depth, stage in enumerate(stages):
            probabilities = await stage.remote(x)
            if depth == len(stages) - 1 or probabilities.max() >= CONFIDENCE:
                break
        return int(probabilities.argmax()), depth

    return timer.sample(partial(peers.concurrently, classify, SAMPLES, MAP_WINDOW), cascade_work())


def cascade_asyncio(timer: Timer) -> Figures:
    with peers.actors(CLASSIFIERS) as stages:
        return cascade_over(stages, timer)


class ServedStage:
    def __init__(self, classifier: Callable[[np.ndarray], np.ndarray]) -> None:
        self.classifier = classifier

    async def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.classifier(x)


def cascade_serve(timer: Timer) -> Figures:
    with peers.served(ServedStage, [(classifier,) for classifier in CLASSIFIERS]) as stages:
        return cascade_over(stages, timer)


def expert(index: int) -> Callable[[np.ndarray], np.ndarray]:
    """Scrambles x, so that every expert gets its turns."""

    def scramble(x: np.ndarray) -> np.ndarray:
        return (x * (2 * index + 3) + x.sum() + 1) % 10_007

    return scramble


def route_among(experts: list[Callable[[np.ndarray], np.ndarray]]) -> Callable[[np.ndarray], np.ndarray]:
    def route(x: np.ndarray) -> np.ndarray:
        for _ in range(STEPS):
            x = experts[x[0] % EXPERTS](x)
        return x

    return route


def routing_work() -> Work:
    return Work(route_among([expert(index) for index in range(EXPERTS)])(START), STEPS)


def routing_ours(mode: str, timer: Timer) -> Figures:
    experts = [rr.op(expert(index), place=f"expert{index}") for index in range(EXPERTS)]
    runtime = rr.Runtime(rr.program(route_among(experts), place="router"), mode=mode)
    return timer.sample_runtime(runtime, lambda rt: rt.run(START), routing_work())


def routing_driver(timer: Timer) -> Figures:
    with peers.actors([expert(index) for index in range(EXPERTS)]) as calls:
        route = route_among([lambda x, call=call: ray.get(call.remote(x)) for call in calls])
        return timer.sample(partial(route, START), routing_work())


def rows() -> Iterator[Row]:
    against = [Peer(ASYNCIO, cascade_asyncio, 5), Peer(SERVE, cascade_serve, 5, alone=True)]
    yield Row("cascade", f"Three stages with early exit, {MAP_WINDOW} runs in flight: a run", cascade_ours, against)
    title, limit = f"Routing among {EXPERTS} experts in a loop", Limit("messages", "messages an iteration", 5)
    yield Row("routing", f"{title}: an iteration", routing_ours, [Peer(DRIVER, routing_driver, 10)], [limit])
