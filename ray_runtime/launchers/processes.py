"""Each actor in a local process. The process runs none of the user's script, so that needs no `__main__` guard."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, InvalidStateError
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ray_runtime.launchers.base import Events, Launcher, Requests, Seat, in_thread
from ray_runtime.launchers.janitor import Janitor
from ray_runtime.process_setup import THREAD_VARIABLES
from ray_runtime.worker import Settings, Worker

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_TIOCNOTTY = 0x5422 if sys.platform == "linux" else 0x20007471  # which `termios` lacks


class _Child:
    """Has a thread each to write, read and wait, so that a child that reads nothing, or has forked, blocks nobody."""

    for_carrier = None

    def __init__(self, seat: Seat, settings: Settings, events: Events, janitor: Janitor) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = _spawn(seat, settings, theirs.fileno())
        janitor.watch(self._process.pid, is_alive=True)
        self._requests = Requests()
        self._asked: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(pickle.dumps((settings, janitor.folder)))
        self._pumps = [in_thread(self._write), in_thread(self._read)]
        self._ended = in_thread(self._wait, settings.serial, events, janitor)

    def ask(self, method: str, *args: Any) -> Future[Any]:
        number, answer = next(self._numbers), Future[Any]()
        self._asked[number] = answer
        self._outbox.put(pickle.dumps((number, method, args), protocol=5))
        return self._requests.track(answer)

    def kill(self) -> None:
        self._process.kill()
        self._ended.result()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (request := self._outbox.get()) is not None:
                self._pipe.send_bytes(request)
                del request  # it may hold a whole model

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError, InvalidStateError):
            while True:
                number, result, error = self._pipe.recv()
                answer = self._asked.pop(number)
                answer.set_result(result) if error is None else answer.set_exception(error)

    def _wait(self, serial: int, events: Events, janitor: Janitor) -> None:
        cause = _cause(self._process.wait())
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # whatever its ops started
        janitor.watch(self._process.pid, is_alive=False)
        events.lost(serial, cause)
        self._requests.fail(cause)
        self._outbox.put(None)
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._pipe.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)
        for pump in self._pumps:
            pump.exception()
        self._pipe.close()


def _spawn(seat: Seat, settings: Settings, descriptor: int) -> subprocess.Popen[bytes]:
    threads = dict.fromkeys(THREAD_VARIABLES, str(settings.process.threads if settings.process else 1))
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(descriptor), *map(os.path.abspath, sys.path)],
        env=os.environ | threads | seat.options.runtime_env.get("env_vars", {}),
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        process_group=0,  # Ctrl-C is for the driver, which cancels the run
    )


def _cause(code: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"it was killed by {names.get(code, f'signal {-code}')}" if code < 0 else f"it exited with code {code}"


class ProcessLauncher(Launcher):
    def start(self, seat: Seat, settings: Settings) -> _Child:
        return _Child(seat, settings, self.events, self.janitor)


def _leave_the_terminal() -> None:
    """Or a prompt would stop this process. A new session would do too, but Linux then ignores most of its yields."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, _TIOCNOTTY)


def serve(descriptor: int) -> None:
    """The child's main thread: answers requests until the driver goes, however it goes."""
    os.set_inheritable(descriptor, False)
    _leave_the_terminal()
    pipe, lock = Connection(descriptor), threading.Lock()

    def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            reply = pickle.dumps((number, getattr(worker, method)(*args), None))
        except Exception as error:
            reply = pickle.dumps((number, None, RuntimeError(f"an actor failed to answer `{method}`: {error!r}")))
        with lock:
            pipe.send_bytes(reply)

    with contextlib.suppress(EOFError, ConnectionError):
        settings, tempfile.tempdir = pipe.recv()  # its socket goes in the janitor's folder
        worker = Worker(settings, Launcher.node, None, None)
        tempfile.tempdir = None
        try:
            while True:
                in_thread(answer, *pipe.recv())
        finally:
            worker.stop()
    os.killpg(0, signal.SIGKILL)
