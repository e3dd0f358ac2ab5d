"""What ops and programs become in a process that only calls them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from control_flow.specs import Contract, Definition
from op_kernels.python_op import PythonOp
from ray_runtime.decorators import Op, Program

originals: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The ops, instances and programs that this process has sent, so that one that comes back is itself again."""


class RemoteOp(Op):
    """An op whose code is on another actor. A small function comes along, in case another op is given it."""

    load: Callable[[], Op] | None = None
    _whole: Op | None = None

    def _make_direct(self) -> PythonOp:
        raise RuntimeError(
            f"op `{self.name}` was called from a thread that a program started. Call it from the program itself: "
            "independent calls, such as those of a comprehension, already overlap."
        )

    def _call_inside_op(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.load is None:
            raise RuntimeError(f"op `{self.name}` is too large to pass to another op. Call it from a program.")
        self._whole = self._whole or self.load()
        return self._whole(*args, **kwargs)


def remote_op(definition: Definition, method: str | None, contract: Contract, load: Callable[[], Op] | None) -> Op:
    made = RemoteOp(definition, method, contract)
    made.load = load
    vars(made)["__name__"] = method or definition.name
    return made


def copied_program(function: Callable[..., Any] | None, name: str, place: str | None, key: str) -> Program:
    """With no function, it stands for a program at another place."""

    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f'program `{name}` runs at place "{place}", and cannot be called from an op or a thread')

    made = Program(function or elsewhere, place)
    made.key = key
    vars(made).update(name=name, __name__=name)
    return made


def original_or(key: str, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    found = originals.get(key)
    return make(*args) if found is None else found
