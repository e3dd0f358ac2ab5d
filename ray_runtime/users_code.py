"""Tells the user's own code from installed libraries. Actors import the second kind, and are sent the first."""

from __future__ import annotations

import contextlib
import functools
import site
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any

from control_flow.specs import InstanceSpec, OpSpec, ProgramSpec

_OURS = ("ray_runtime", "control_flow", "op_kernels")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return (paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages())


def is_users_module(name: str | None) -> bool:
    module = sys.modules.get(name or "__main__")
    return module is None or name == "__main__" or _is_users(module)


@functools.cache
def _is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    if module.__name__.partition(".")[0] in _OURS or not file.endswith(".py"):
        return False
    if not file.startswith(_library_folders()) and "site-packages" not in file:
        return True
    # Importing an installed module again would make new ops, not the ones that have actors.
    values = list(vars(module).values())
    return any(
        issubclass(type(v), OpSpec | InstanceSpec | ProgramSpec) or v is sys.modules["ray_runtime"] for v in values
    )


def outside_variables(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that the function's own code names."""
    code = function.__code__
    found = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found
