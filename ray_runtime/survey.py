"""Finds the ops and programs that a value leads to, by pickling it: what is met is exactly what would be sent."""

from __future__ import annotations

import contextlib
import copy
import random
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from control_flow.errors import CompileError
from control_flow.specs import InstanceSpec, OpSpec, ProgramSpec
from op_kernels.value_kinds import ATOMS
from ray_runtime.decorators import OpClass
from ray_runtime.pickling import Pickler, Purpose
from ray_runtime.users_code import is_users_module, outside_variables

_DEAD_ENDS = (np.ndarray, np.ufunc, ModuleType, BuiltinFunctionType, OpClass)


class Survey:
    def __init__(self, fuse: bool) -> None:
        self._fuse = fuse
        self._chosen: dict[str, ProgramSpec] = {}
        self._generator_users: dict[object, tuple[FunctionType, object]] = {}
        self._leads: dict[int, tuple[object, bool]] = {}

    def chosen(self, program: ProgramSpec) -> ProgramSpec:
        """The form of a program to compile, under the key that callers know it by."""
        if program.key not in self._chosen:
            variant = program.variant(self._fuse)
            if variant is not program:
                variant = copy.copy(variant)
                variant.key = program.key
            self._chosen[program.key] = variant
        return self._chosen[program.key]

    def met_in(self, value: Any, name: str) -> Pickler:
        pickler = Pickler(Purpose.SURVEY, self.chosen)
        pickled(pickler, value, name)
        return pickler

    def leads_to_op(self, value: object) -> bool:
        if isinstance(value, OpSpec | InstanceSpec | ProgramSpec):
            return True
        if type(value) in ATOMS or isinstance(value, _DEAD_ENDS):
            return False
        if isinstance(value, MethodType):
            return self.leads_to_op(value.__self__) or self.leads_to_op(value.__func__)
        if id(value) not in self._leads and isinstance(value, FunctionType) and self.is_users(value):
            self._leads[id(value)] = value, False  # so that a long chain of helpers is not pickled once for each
            if any(map(self._leads_by_name, outside_variables(value).values())):
                self._leads[id(value)] = value, True
            else:
                del self._leads[id(value)]
        if id(value) not in self._leads:
            met = Pickler(Purpose.SURVEY, self.chosen)
            # The front end also asks about what is never sent, such as a global that a comprehension's variable hides.
            with contextlib.suppress(Exception):
                met.dumps(value)
            self._leads[id(value)] = value, bool(met.ops or met.programs)
        return self._leads[id(value)][1]

    def _leads_by_name(self, value: object) -> bool:
        return isinstance(value, OpSpec | InstanceSpec | ProgramSpec | FunctionType) and self.leads_to_op(value)

    def refuse_shared_generators(self, sent: Pickler) -> None:
        """Each pickle gets its own copy of a global random generator, and the copies would give the same numbers."""
        for function in sent.functions:
            for name, value in outside_variables(function).items():
                if isinstance(value, random.Random) or type(value).__name__ in ("Generator", "RandomState"):
                    first, sender = self._generator_users.setdefault(value, (function, sent.uid))
                    if sender != sent.uid and first is not function:
                        raise CompileError(
                            f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}: "
                            f"`{function.__name__}` and `{first.__name__}` draw from the random generator `{name}`. "
                            "Each would get a copy of it, and the same numbers.\n"
                            "Give each its own generator, or pass it along with `writes=`."
                        )

    def is_users(self, function: FunctionType) -> bool:
        return is_users_module(function.__globals__.get("__name__"))


def pickled(pickler: Pickler, value: Any, name: str) -> list[Any]:
    try:
        return pickler.dumps(value)
    except Exception as error:
        raise CompileError(
            f"{_culprit(pickler) or f'{name} holds something that'} cannot be copied to its actor: {error}.\n"
            "Make files, connections and the like in a class op's constructor."
        ) from error


def _culprit(failed: Pickler) -> str | None:
    for function in reversed(failed.functions):
        for name, value in outside_variables(function).items():
            try:
                Pickler(Purpose.SURVEY).dumps(None if isinstance(value, FunctionType | type) else value)
            except Exception:
                code = function.__code__
                return f"{code.co_filename}:{code.co_firstlineno}: `{function.__name__}` uses `{name}`, which"
    return None
