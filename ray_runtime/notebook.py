"""What a runtime needs in IPython: a table of its actors, and an end once the user has let go of it.

A `Runtime` closes when it is collected. IPython's output history and last traceback would prevent that, and
running a cell again would leave the old actors behind.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import html
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from control_flow.errors import is_ours
from ray_runtime.fleet import ActorInfo

_CLOSED = "<Runtime, closed>"
_HISTORY = re.compile(r"_{1,3}|_\d+")
_WAKE_EVERY = 0.1  # seconds
_runtimes: weakref.WeakSet[Any] = weakref.WeakSet()
_alarms: list[asyncio.TimerHandle] = []  # at most one


def table(title: str, actors: Sequence[ActorInfo]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        parts = (f'<{tag} style="text-align: left">{html.escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", (*actor[:3], actor.node_id[:12])) for actor in actors)
    grid = f"<table><thead>{row('th', ('actor', 'place', 'pid', 'node'))}</thead><tbody>{body}</tbody></table>"
    return f"<div><b>{html.escape(title)}</b>{grid if actors else ''}</div>"


def watch(runtime: object) -> None:
    """Does nothing outside IPython."""
    if (shell := _shell()) is not None:
        _runtimes.add(runtime)
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("pre_run_cell", _stay_awake)
            shell.events.register("post_run_cell", _after_cell)
        _stay_awake()


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _stay_awake(cell: object = None) -> None:
    """ipykernel acts on an interrupt during `await` only when its loop next wakes, which a long run never makes it."""
    if threading.current_thread() is threading.main_thread():
        _cancel_alarm()
        with contextlib.suppress(RuntimeError):  # a terminal has no loop
            _alarms.append(asyncio.get_running_loop().call_later(_WAKE_EVERY, _stay_awake))


def _cancel_alarm() -> None:
    while _alarms:
        _alarms.pop().cancel()


def _after_cell(result: Any) -> None:
    _cancel_alarm()
    _print_to_the_running_cell()
    shell = _shell()
    named = {id(value) for name, value in shell.user_ns.items() if not _HISTORY.fullmatch(name)}
    unnamed = {id(runtime) for runtime in _runtimes if runtime.actors} - named
    # This cell's own output stays, so that the next can say `rt = _`.
    if unnamed := unnamed - {id(getattr(result, "result", None))}:
        _clear_our_frames(getattr(sys, "last_value", None))
        with _out_of_history(shell, unnamed):
            gc.collect()


@contextlib.contextmanager
def _out_of_history(shell: Any, ids: set[int]) -> Iterator[None]:
    """Takes these runtimes out of the history, then puts back those that something else has kept alive."""
    spaces = (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), shell.history_manager.output_hist)
    slots = [(space, key, weakref.ref(space[key])) for space in spaces for key in list(space) if id(space[key]) in ids]
    for space, key, _ in slots:
        space[key] = _CLOSED
    try:
        yield
    finally:
        for space, key, reference in slots:
            space[key] = reference() or _CLOSED


def _clear_our_frames(error: BaseException | None) -> None:
    """The user's own frames keep their variables, for `%debug`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if is_ours(frame.f_code.co_filename):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
                    frame.f_locals  # noqa: B018 (before Python 3.13, reading this refreshes a copy of the variables)
        error = error.__cause__ or error.__context__


def _print_to_the_running_cell() -> None:
    """ipykernel 6 ties a thread's output to the cell that started it. Ours print for whichever cell runs ops."""
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("ray-runtime")]
    for stream in (sys.stdout, sys.stderr):
        for ident in ours:
            getattr(stream, "_thread_to_parent_header", {}).pop(ident, None)
