"""`ray-runtime run`. Whatever can be checked is checked before an actor starts."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from control_flow.errors import CompileError
from ray_runtime.cli import inputs, outputs
from ray_runtime.cli.errors import Mistake, failures, one_line
from ray_runtime.cli.loading import load
from ray_runtime.cli.target import Target
from ray_runtime.files import check_writable
from ray_runtime.runtime import MAP_WINDOW, Runtime

Work = Callable[[Runtime], int]  # returns the exit code


@dataclass(frozen=True)
class Request:
    target: str
    inputs: tuple[str, ...]
    output: Path | None
    rows: Path | None
    columns: tuple[str, ...]
    keep: tuple[str, ...]
    in_flight: int | None
    mode: str
    address: str | None
    places: tuple[str, ...]
    spread: bool
    split: int | None
    fuse: bool
    inline_limit: int | None
    timeout: float | None
    start_timeout: float | None
    timeline: Path | None
    stats: bool


def carry_out(request: Request) -> int:
    _check_options(request)
    _check_files(request)
    if request.address:
        os.environ["RAY_ADDRESS"] = request.address
    target = load(request.target, request.split)
    args, kwargs = inputs.arguments(target, request.inputs)
    work = (_each_row if request.rows else _once)(request, target, args, kwargs)
    with failures(), _start(request, target) as runtime, _stopping_cleanly():
        with runtime.timeline(request.timeline) if request.timeline else contextlib.nullcontext():
            code = work(runtime)
        if request.stats:
            click.echo(", ".join(f"{name}={count}" for name, count in runtime.stats().items()), err=True)
    return code


def _check_options(request: Request) -> None:
    for word in (request.target, *request.inputs):
        if re.match(r"--|-(?!inf$)[A-Za-z]", word):
            known = [name for option in click.get_current_context().command.params for name in option.opts]
            name = word.partition("=")[0]
            raise Mistake(f"no such option: {name}.{_hint(name, known)}")
    if request.address and request.mode != "ray":
        raise Mistake(f"--address names a Ray cluster, which --mode {request.mode} does not use")
    if not request.rows and (request.columns or request.keep or request.in_flight):
        raise Mistake("--column, --keep and --in-flight need --rows")
    if request.rows and (request.output is None or request.output.suffix.lower() not in outputs.TABLES):
        raise Mistake("--rows needs an --output that ends in .parquet or .arrow")


def _hint(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, [option for option in known if option.startswith("--")], n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else f" An input is written as {name.lstrip('-')}=VALUE."


def _check_files(request: Request) -> None:
    if request.output:
        outputs.check(request.output)
    if request.timeline:
        check_writable(request.timeline)
    paths = [path.resolve() for path in (request.rows, request.output, request.timeline) if path]
    if len(set(paths)) < len(paths):
        raise Mistake("--rows, --output and --timeline must be different files")


def _once(request: Request, target: Target, args: list[Any], kwargs: dict[str, Any]) -> Work:
    target.check(args, kwargs)

    def work(runtime: Runtime) -> int:
        terminal = sys.stdout  # what ops print must stay out of piped JSON
        with contextlib.redirect_stdout(sys.stderr if request.output == outputs.STDOUT else terminal):
            for result in _results(runtime, target, request.output, args, kwargs):
                outputs.deliver(target.named(result), request.output, terminal)
        return 0

    return work


def _results(
    runtime: Runtime, target: Target, output: Path | None, args: list[Any], kwargs: dict[str, Any]
) -> Iterator[Any]:
    """A generator's items are shown as they come, but saved as one list."""
    if not target.is_generator:
        yield runtime.run(*args, **kwargs)
    elif output in (None, outputs.STDOUT):
        yield from runtime.stream(*args, **kwargs)
    else:
        yield list(runtime.stream(*args, **kwargs))


def _each_row(request: Request, target: Target, args: list[Any], kwargs: dict[str, Any]) -> Work:
    from ray_runtime.cli.rows import Rows

    assert request.rows is not None and request.output is not None
    if args:
        raise Mistake("with --rows, name the inputs that all rows share, as in NAME=VALUE")
    rows, output = Rows(target, request.rows, kwargs, request.columns, request.keep), request.output
    # A run's time includes its wait behind other rows.
    in_flight = request.in_flight or (1 if request.timeout else MAP_WINDOW)
    return lambda runtime: rows.run(runtime, output, in_flight)


def _start(request: Request, target: Target) -> Runtime:
    names = ("mode", "fuse", "spread", "inline_limit", "timeout", "start_timeout")
    options = {name: value for name in names if (value := getattr(request, name)) is not None}
    try:
        return Runtime(target.program, places=inputs.places(request.places), **options)
    except (CompileError, TypeError, ValueError) as error:
        if hasattr(error, "__notes__"):  # it is a constructor's, with the user's traceback
            raise
        raise Mistake(one_line(error)) from None


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """`ray job stop` and `kill` act as Ctrl-C does. This comes after Ray has started, which sets its own handler."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
