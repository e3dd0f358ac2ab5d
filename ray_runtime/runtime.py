"""`rr.Runtime`: warm actors for some programs and ops, and the ways to run them."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from control_flow.specs import OpSpec
from ray_runtime import notebook
from ray_runtime.decorators import check_arguments
from ray_runtime.fleet import ActorInfo
from ray_runtime.places import check_choice
from ray_runtime.plan import Entry
from ray_runtime.results import DriverThread, RunFuture, Stream, StreamSource
from ray_runtime.session import MODES, Options, Session
from ray_runtime.wording import counted

MAP_WINDOW = 64  # runs that `map` keeps in flight
_MAP_BYTES = 2**27  # of their arguments


class Runner:
    """The four ways to run one program or op."""

    def __init__(self, runtime: Runtime, entry: Entry) -> None:
        self._runtime = runtime
        self._session = runtime._session
        self._entry = entry

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs it and returns its result. Ctrl-C cancels the run."""
        DriverThread.refuse("wait for another run")
        self._check(args, kwargs, streams=False)
        return self._session.run(self._entry, args, kwargs, self._runtime)

    def submit(self, /, *args: Any, **kwargs: Any) -> RunFuture:
        """Starts a run on copies of the arguments. Waits first if too many are unfinished."""
        return self._start(args, kwargs)[0]

    def map(self, /, *iterables: Iterable[Any]) -> Iterator[Any]:
        """One run for each row of arguments. Results come in order, and rows are read only as they are needed."""
        if not iterables:
            raise TypeError("map needs at least one iterable")
        return self._map(zip(*iterables, strict=False))

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """What a generator program yields, as it yields it."""
        self._check(args, kwargs, streams=True)
        session, source = self._session, StreamSource()
        first = source.tail
        run = session.submit(self._entry, args, kwargs, source, self._runtime)

        def give_credit(items: int) -> None:
            session.endpoint.post(lambda: session.dispatcher.give_credit(run, items))

        return Stream(first, give_credit, session.stopper(run))

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[RunFuture, int]:
        self._check(args, kwargs, streams=False)
        future = RunFuture()
        return future, self._session.submit(self._entry, args, kwargs, future, self._runtime).size

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool) -> None:
        if self._entry.is_generator != streams:
            fault = "is not a generator: use run or submit" if streams else "is a generator: use stream"
            raise TypeError(f"`{self._entry.route.name}` {fault}")
        shape = (len(args), *kwargs)  # binding is slow, so each shape of argument list is checked once
        if shape not in self._entry.accepted:
            with contextlib.suppress(ValueError):  # a builtin with no signature
                check_arguments(self._entry.route.name, signature_of(self._entry.target), args, kwargs)
            self._entry.accepted.add(shape)

    def _map(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        window: deque[tuple[RunFuture, int]] = deque()
        size = 0
        try:
            for row in rows:
                window.append(self._start(row, {}))
                size += window[-1][1]
                while len(window) >= MAP_WINDOW or (size > _MAP_BYTES and len(window) > 1):
                    size -= window[0][1]
                    yield window.popleft()[0].result()
            while window:
                yield window.popleft()[0].result()
        finally:
            for future, _ in window:
                future.cancel()


class Runtime:
    """Starts the actors, runs the constructors, and stays warm until `close()`. Safe to share between threads.

    mode: "ray" (the connected or configured cluster, else an embedded one), "multiprocessing" or "inline".
    places: place name to options: num_cpus, num_gpus, memory, resources, label_selector, runtime_env, replicas.
    fuse: False makes each op, switch and exit an actor of its own.
    inline_limit: tensors of more bytes than this go through the object store.
    timeout: seconds that each run may take.
    spread: put places on different nodes where possible, not on as few as possible.
    start_timeout: seconds to wait for an autoscaling cluster to make room.
    """

    def __init__(
        self,
        *programs: Any,
        mode: str = "ray",
        places: Mapping[str, Mapping[str, Any]] | None = None,
        fuse: bool = True,
        inline_limit: int = 2**20,
        timeout: float | None = None,
        spread: bool = False,
        start_timeout: float = 600,
    ) -> None:
        if not programs:
            raise TypeError("Runtime needs at least one program or op")
        check_choice("mode", mode, MODES)
        if type(inline_limit) is not int or inline_limit < 0:
            raise ValueError(f"inline_limit must be a number of bytes, not {inline_limit!r}")
        for name, seconds in (("timeout", 1 if timeout is None else timeout), ("start_timeout", start_timeout)):
            if not isinstance(seconds, int | float) or not 0 < seconds < 2**21:
                raise ValueError(f"{name} must be a positive number of seconds, below 24 days, not {seconds!r}")
        self._first = programs[0]
        self._session = Session(
            programs, places, Options(mode, bool(fuse), inline_limit, timeout, spread, start_timeout)
        )
        weakref.finalize(self, self._session.close).atexit = False
        notebook.watch(self)

    def __getitem__(self, target: Any) -> Runner:
        """`run`, `submit`, `map` and `stream` for any other program or op in this runtime."""
        return Runner(self, self._session.entry(target))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the first program and returns its result."""
        return Runner(self, self._first_entry).run(*args, **kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> RunFuture:
        """Starts a run of the first program. The future is awaitable, and `cancel()` stops the run."""
        return Runner(self, self._first_entry).submit(*args, **kwargs)

    def map(self, /, *iterables: Iterable[Any]) -> Iterator[Any]:
        """The first program's results for each row of arguments: in order, lazily, with bounded memory."""
        return Runner(self, self._first_entry).map(*iterables)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """What the first program yields, for `for` and `async for`. Dropping the stream cancels the run."""
        return Runner(self, self._first_entry).stream(*args, **kwargs)

    @property
    def actors(self) -> list[ActorInfo]:
        """Each actor's name, place, pid and node_id."""
        return [] if self._session.is_closed else self._session.fleet.actors()

    def stats(self) -> dict[str, int]:
        """`messages`, `inline_bytes` and `store_bytes` sent between actors; `live_frames`, `runs`, `restarts`."""
        return self._session.stats()

    def restart(self) -> None:
        """Rebuilds every actor, and its ops' state from their constructors."""
        self._session.check_open()
        self._session.recovery.restart_all()

    def timeline(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Records what the actors do inside a `with` block, and writes it to `path` as a trace for Perfetto."""
        from ray_runtime.timeline import recording

        self._session.check_open()
        return recording(self._session, path)

    def close(self) -> None:
        """Cancels unfinished runs and ends the actors."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        count = len(self.actors)
        state = counted(count, "actor") if count else "closed"
        return f"<Runtime of {repr(self._first).strip('<>')}: {self._session.options.mode}, {state}>"

    def _repr_html_(self) -> str:
        return notebook.table(repr(self)[1:-1], self.actors)

    @cached_property
    def _first_entry(self) -> Entry:
        return self._session.entry(self._first)


def signature_of(target: Any) -> inspect.Signature:
    if not isinstance(target, OpSpec):
        return inspect.signature(target.function, follow_wrapped=False)
    if target.method is None:
        return inspect.signature(target.definition.target, follow_wrapped=False)
    signature = inspect.signature(getattr(target.definition.target, target.method), follow_wrapped=False)
    is_bound = isinstance(inspect.getattr_static(target.definition.target, target.method), staticmethod | classmethod)
    parameters = list(signature.parameters.values())
    return (
        signature
        if is_bound or parameters[0].kind is parameters[0].VAR_POSITIONAL
        else signature.replace(parameters=parameters[1:])
    )
