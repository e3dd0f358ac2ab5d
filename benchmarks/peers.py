"""Starts and ends what the peers run on, so that only one system has actors at a time."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

DRIVER, GRAPH, SERVE = "driver loop", "Compiled Graph", "Ray Serve"
DIRECT, PLAIN = "direct call", "plain Python"  # with the ops' checks and copies, and with no decorators at all


@ray.remote(num_cpus=0)
class Caller:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def call(self, *args: Any) -> Any:
        return self.function(*args)


@contextlib.contextmanager
def actors(functions: Sequence[Callable[..., Any]], options: Sequence[dict[str, Any]] = ()) -> Iterator[list[Any]]:
    """The `call` method of one Ray actor for each function."""
    started = [Caller.options(**o).remote(f) for f, o in zip(functions, options or [{}] * len(functions), strict=True)]
    try:
        ray.get([actor.__ray_ready__.remote() for actor in started])
        yield [actor.call for actor in started]
    finally:
        for actor in started:
            ray.kill(actor)


@contextlib.contextmanager
def compiled(dag: Any, tensor_bytes: int = 0) -> Iterator[Any]:
    """Channels are made large enough at once, so that they are never resized."""
    logging.getLogger("ray.dag").setLevel(logging.ERROR)
    graph = dag.experimental_compile(_buffer_size_bytes=tensor_bytes + 2**16)
    try:
        yield graph
    finally:
        graph.teardown()


@contextlib.contextmanager
def served(application: Any) -> Iterator[Any]:
    """A handle to a Ray Serve application, with no HTTP proxy."""
    from ray import serve

    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    try:
        yield serve.run(application, route_prefix=None)
    finally:
        serve.shutdown()


def deployment(cls: type, **options: Any) -> Any:
    """Without the access log and the default cap of five requests, both of which cost throughput."""
    from ray import serve

    quiet = {"log_level": "ERROR", "enable_access_log": False}
    defaults = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 1000, "logging_config": quiet}
    return serve.deployment(cls, **defaults | options)
