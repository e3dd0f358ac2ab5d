"""A small shell process that ends the actors, and removes their sockets, if the driver dies without doing so.

An actor cannot be relied on for that: its op may hold the GIL, or Ray may kill it first.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import weakref

_SCRIPT = """
trap "" TERM INT HUP
while read -r line; do groups=$line; done
for group in $groups; do kill -9 "-$group"; done
for link in "$0"/claim-*; do [ -h "$link" ] && rm -rf "$(readlink "$link")"; done
rm -rf "$0"
"""
_all: weakref.WeakSet[Janitor] = weakref.WeakSet()


class Janitor:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="ray-runtime-")
        self._groups: set[int] = set()
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self.lifeline = self._process.stdin
        _all.add(self)

    def watch(self, group: int, is_alive: bool) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):  # it has been closed, or killed
            (self._groups.add if is_alive else self._groups.discard)(group)
            self.lifeline.write(" ".join(map(str, self._groups)).encode() + b"\n")

    def claim(self, folder: str) -> None:
        """Has it remove an actor's folder, unless `remove` comes first."""
        with contextlib.suppress(OSError):  # it has been closed
            os.symlink(folder, self._claim_of(folder))

    def remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(self._claim_of(folder))

    def close(self) -> None:
        with self._lock:
            self.lifeline.close()
        self._process.wait()

    def _claim_of(self, folder: str) -> str:
        return os.path.join(self.folder, f"claim-{os.path.basename(folder)}")


def _let_go() -> None:
    """A fork of the driver would otherwise keep every janitor waiting."""
    for janitor in _all:
        janitor.lifeline.close()


os.register_at_fork(after_in_child=_let_go)
