"""The disk cache of built kernels: one folder for each key.

Invariant: whoever looks inside an entry holds its lock, and sees either all that an earlier build left
there or nothing. So actors that need one kernel at once build it once, and damage only costs a rebuild.
Entries are code, so a folder that another user could write to is never used.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

DEFAULT_LIMIT = 2**30
_SEAL = "sha256"
_LEAST_SIZE = 2**18  # what an entry counts for at least, which bounds their number too


@dataclass(frozen=True)
class DiskCache:
    root: Path
    limit: int = DEFAULT_LIMIT

    @classmethod
    def default(cls) -> DiskCache:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        home = os.environ.get("RAY_RUNTIME_CACHE") or os.path.join(caches, "ray-runtime")
        limit = os.environ.get("RAY_RUNTIME_CACHE_BYTES") or str(DEFAULT_LIMIT)
        if not limit.isdigit():
            raise ValueError(f"RAY_RUNTIME_CACHE_BYTES is a number of bytes, not {limit!r}")
        return cls(Path(home, "kernels"), int(limit))

    @contextmanager
    def entry(self, key: str) -> Iterator[Path]:
        """The locked folder for `key`. What the block leaves in it is kept, unless the block raises."""
        folder = self.root / key
        lock = self._lock(folder)
        if lock is None:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch)
            return
        try:
            seal = _verify(folder)
            try:
                yield folder
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            grew = _reseal(folder, seal)
        finally:
            os.close(lock)
        if grew:
            self._trim()

    def _lock(self, folder: Path) -> int | None:
        if not self.limit:
            return None
        try:
            self._make_private()
            while (lock := _try_lock(folder)) is None:
                pass  # it was evicted while we waited
        except OSError as error:
            warnings.warn(f"kernels are not cached in {self.root}: {error.strerror}", stacklevel=1)
            return None
        return lock

    def _make_private(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.root.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(0, "another user can write to that folder")
        if status.st_mode & 0o077:
            self.root.chmod(0o700)

    def _trim(self) -> None:
        """Evicts the least recently used."""
        entries = []
        for folder in self.root.iterdir():
            with suppress(OSError):  # another process is trimming too
                size = sum(file.stat().st_size for file in _files(folder))
                entries.append((folder.stat().st_mtime_ns, max(size, _LEAST_SIZE), folder))
        excess = sum(size for _, size, _ in entries) - self.limit
        for _, size, folder in sorted(entries):
            if excess > 0 and _evict(folder):
                excess -= size


def _try_lock(folder: Path) -> int | None:
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), folder.stat()):
                return os.dup(lock)
        return None
    finally:
        os.close(lock)


def _evict(folder: Path) -> bool:
    try:
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(lock)
    except OSError:  # in use, or gone already
        return False
    return True


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / _SEAL)


def _checksum(folder: Path) -> bytes:
    total = hashlib.sha256()
    for path in _files(folder):
        with path.open("rb") as file:
            total.update(bytes(path.relative_to(folder)) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest().encode()


def _verify(folder: Path) -> bytes | None:
    """The folder's checksum if it is intact. Otherwise empties it."""
    with suppress(OSError):
        if (seal := (folder / _SEAL).read_bytes()) == _checksum(folder):
            return seal
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return None


def _reseal(folder: Path, before: bytes | None) -> bool:
    """Marks the entry as just used, and says whether it changed."""
    with suppress(OSError):  # on a full disk the entry stays unsealed, and is rebuilt next time
        os.utime(folder)
        if (seal := _checksum(folder)) == before:
            return False
        (folder / _SEAL).write_bytes(seal)
        for path in folder.rglob("*"):
            path.chmod(0o700 if path.is_dir() else 0o600)
    return True
