"""Builds kernels so that equal ones are built once: in memory within a process, on disk between them."""

from __future__ import annotations

import platform
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from op_kernels.backend import Backend, Built, Target
from op_kernels.descriptor import Descriptor
from op_kernels.identity import Array

_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")


@dataclass(eq=False)
class Shared:
    """A built kernel. It stays in the memory cache for as long as someone holds this."""

    run: Built = field(init=False)
    lock: threading.Lock = field(default_factory=threading.Lock)


_memory: weakref.WeakValueDictionary[Target, Shared] = weakref.WeakValueDictionary()
_memory_lock = threading.Lock()


def build(backend: Backend, descriptor: Descriptor, constants: Sequence[Array]) -> Shared:
    here = Target.here()
    key = descriptor.fingerprint(constants, backend.name, backend.version, _cpu(), "gpu" if here.gpus else "cpu")
    target, shared = replace(here, key=key), Shared()
    if not any("seed" in op.attributes for op in descriptor.all_ops()):  # each seeded op draws its own stream
        with _memory_lock:
            shared = _memory.setdefault(target, shared)
    with shared.lock:
        if not hasattr(shared, "run"):
            shared.run = backend.build(descriptor, constants, target)
    return shared


@cache
def _cpu() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.platform()} {platform.node()}"  # with no list of features, trust only this host
    return "\n".join([platform.machine(), *(line for line in first.splitlines() if line.startswith(_CPU_FIELDS))])
