"""Each actor in a local process. The process runs none of the user's script, so that needs no `__main__` guard."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ray_runtime.launchers.base import Died, Events, Launcher, Seat, in_thread
from ray_runtime.process_setup import THREAD_VARIABLES
from ray_runtime.worker import Settings, Worker

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class _Child:
    for_carrier = None

    def __init__(self, seat: Seat, settings: Settings, events: Events) -> None:
        self._pipe, theirs = Pipe()
        threads = dict.fromkeys(THREAD_VARIABLES, str(settings.process.threads if settings.process else 1))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                env=os.environ | threads | seat.options.runtime_env.get("env_vars", {}),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the driver, which cancels the run
            )
        self._asked: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._death: str | None = None
        self._pipe.send(settings)
        self._reader = threading.Thread(target=self._read, args=(settings.serial, events), daemon=True)
        self._reader.start()

    def ask(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._death is not None:
                future.set_exception(Died(self._death))
                return future
            self._asked[number := next(self._numbers)] = future
            with contextlib.suppress(OSError):  # the reader reports its death
                self._pipe.send_bytes(pickle.dumps((number, method, args), protocol=5))
        return future

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # and whatever its ops started
        self._process.wait()
        self._reader.join(1)

    def _read(self, serial: int, events: Events) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, result, error = self._pipe.recv()
                future = self._asked.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        code = self._process.wait()
        cause = f"it was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with code {code}"
        with self._lock:
            self._death = cause
            self._pipe.close()
        for future in self._asked.values():
            future.set_exception(Died(cause))
        events.lost(serial, cause)


class ProcessLauncher(Launcher):
    def start(self, seat: Seat, settings: Settings) -> _Child:
        return _Child(seat, settings, self.events)


def serve(descriptor: int) -> None:
    """The child's main thread: answers requests until the driver goes, however it goes."""
    os.set_inheritable(descriptor, False)
    pipe, lock = Connection(descriptor), threading.Lock()

    def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            reply = number, getattr(worker, method)(*args), None
        except Exception as error:
            reply = number, None, error  # type: ignore[assignment]
        with lock:
            pipe.send(reply)

    with contextlib.suppress(EOFError, OSError):
        worker = Worker(pipe.recv(), Launcher.node, None, None)
        try:
            while True:
                in_thread(answer, *pipe.recv())
        finally:
            worker.stop()
    os.killpg(0, signal.SIGKILL)
