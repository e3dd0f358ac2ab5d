"""Starts and ends what the peers run on."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import psutil
import ray
from ray.dag import InputNode

DRIVER, ASYNCIO, GRAPH, SERVE = "driver loop", "asyncio driver", "Compiled Graph", "Ray Serve"
DIRECT, PLAIN = "direct call", "plain Python"  # with the ops' checks and copies, and with no decorators at all


@ray.remote(num_cpus=0)
class Caller:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def call(self, *args: Any) -> Any:
        return self.function(*args)

    def pid(self) -> int:
        return os.getpid()


@contextlib.contextmanager
def actors(functions: Sequence[Callable[..., Any]], options: Sequence[dict[str, Any]] = ()) -> Iterator[list[Any]]:
    """The `call` method of one Ray actor for each function."""
    with _started(functions, options) as started:
        yield [actor.call for actor in started]


@contextlib.contextmanager
def _started(functions: Sequence[Callable[..., Any]], options: Sequence[dict[str, Any]]) -> Iterator[list[Any]]:
    started = [Caller.options(**o).remote(f) for f, o in zip(functions, options or [{}] * len(functions), strict=True)]
    try:
        ray.get([actor.__ray_ready__.remote() for actor in started])
        yield started
    finally:
        for actor in started:
            ray.kill(actor)


@contextlib.contextmanager
def compiled_graph(
    functions: Sequence[Callable[..., Any]],
    connect: Callable[[list[Any], Any], Any],
    tensor_bytes: int = 0,
    options: Sequence[dict[str, Any]] = (),
) -> Iterator[tuple[Any, list[psutil.Process]]]:
    """`connect` binds the actors' calls to the input. Each channel is one buffer that never has to grow.

    Yields the graph, and the processes of its actors on this node, which poll even while it is idle.
    """
    logging.getLogger("ray.dag").setLevel(logging.CRITICAL)
    # The actors are killed first: a teardown can wait for ever for one that is alive.
    with contextlib.ExitStack() as afterwards, _started(functions, options) as started:
        pids = [] if options else ray.get([actor.pid.remote() for actor in started])
        with InputNode() as first:
            dag = connect([actor.call for actor in started], first)
        graph = dag.experimental_compile(_buffer_size_bytes=tensor_bytes + 2**16, _max_inflight_executions=1)
        afterwards.callback(graph.teardown)
        yield graph, list(map(psutil.Process, pids))


@contextlib.contextmanager
def served(cls: type, arguments: Sequence[tuple[Any, ...]]) -> Iterator[list[Any]]:
    """A handle to one Ray Serve deployment of `cls` for each tuple of its arguments."""
    from ray import serve

    quiet = {"log_level": "ERROR", "enable_access_log": False}
    one_thread = {"env_vars": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}}
    deployment = serve.deployment(
        cls,
        ray_actor_options={"num_cpus": 0, "runtime_env": one_thread},
        max_ongoing_requests=1000,
        logging_config=quiet,
        graceful_shutdown_wait_loop_s=0,
    )
    targets = [serve.RunTarget(deployment.bind(*args), f"app{index}", None) for index, args in enumerate(arguments)]
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled", logging_config=quiet)
    try:
        yield [handle.options(_by_reference=False) for handle in serve.run_many(targets)]  # over gRPC, not Ray calls
    finally:
        serve.shutdown()


def concurrently(run: Callable[[Any], Awaitable[Any]], inputs: Sequence[Any], in_flight: int) -> list[Any]:
    """An asyncio driver: `run` of each input, in order."""
    results, waiting = [None] * len(inputs), enumerate(inputs)

    async def client() -> None:
        for index, value in waiting:
            results[index] = await run(value)

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(in_flight)))

    asyncio.run(clients())
    return results
