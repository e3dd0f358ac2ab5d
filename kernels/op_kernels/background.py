"""One thread for slow work that only makes kernels faster, so that no run waits for it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from op_kernels.backend import Declined

_log = logging.getLogger("ray_runtime")
# Not a daemon: exiting while a thread is inside LLVM can crash the process.
_builder = ThreadPoolExecutor(1, thread_name_prefix="ray-runtime-build")


def submit(job: Callable[..., None], *arguments: object) -> None:
    if threading.main_thread().is_alive():
        _builder.submit(_attempt, job, arguments)


def wait() -> None:
    """Returns once every job that this process has begun is over."""
    _builder.submit(int).result()


def _attempt(job: Callable[..., None], arguments: tuple[object, ...]) -> None:
    try:
        if threading.main_thread().is_alive():
            job(*arguments)
    except Declined as reason:
        _log.info("a loop stays on onnxruntime: %s", reason)
    except Exception:
        _log.warning("compiling a loop failed, so it stays on onnxruntime", exc_info=True)
