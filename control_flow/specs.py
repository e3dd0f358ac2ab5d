"""Ops and programs as the compiler knows them: names, places and promises, with no behaviour.

`ray_runtime.decorators` makes them callable.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any, Self


def new_uid() -> str:
    return os.urandom(12).hex()


@dataclass(eq=False)
class Definition:
    """What one actor holds: a function, or a class with its constructor's arguments."""

    name: str
    target: Any  # None in a process that only calls it
    place: str | None = None
    frozen: bool = False
    constructor: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # None for a function
    uid: str = field(default_factory=new_uid)
    describe: Callable[[], dict[str, Any]] | None = None  # its kernel, for `explain`
    copies_its_weights: bool = False  # so the constructor may read them where they arrive

    @property
    def stateful(self) -> bool:
        return self.constructor is not None and not self.frozen


@dataclass(frozen=True)
class Contract:
    """What an op declares about one function or method."""

    parameters: tuple[str, ...] = ()  # the positional ones
    writes: frozenset[str] = frozenset()
    batch: int | None = None

    def parameter(self, index: int, count: int, keywords: tuple[str, ...]) -> str:
        """The name of argument `index` among `count`, the last of which are `keywords`."""
        positional = count - len(keywords)
        if index >= positional:
            return keywords[index - positional]
        if self.parameters and self.parameters[-1].startswith("*"):
            return self.parameters[min(index, len(self.parameters) - 1)].lstrip("*")
        return self.parameters[index] if index < len(self.parameters) else f"#{index + 1}"


class OpSpec:
    """One function, or one method of an instance."""

    def __init__(self, definition: Definition, method: str | None, contract: Contract) -> None:
        self.definition = definition
        self.method = method
        self.contract = contract
        self.key = f"{definition.uid}.{method}"

    @property
    def name(self) -> str:
        plain = self.method in (None, "__call__")
        return self.definition.name if plain else f"{self.definition.name}.{self.method}"


class InstanceSpec:
    """An instance of a class op. Its own names are dunders, so that they hide no method."""

    __definition__: Definition
    __ops__: dict[str, OpSpec]


class ProgramSpec:
    def __init__(self, function: Callable[..., Any], place: str | None = None) -> None:
        self.function = function
        self.place = place
        self.key = new_uid()
        self.is_generator = inspect.isgeneratorfunction(function)

    @cached_property
    def name(self) -> str:
        return self.function.__name__

    def variant(self, fuse: bool) -> Self:
        """The form of this program to compile. A front end may have a coarser one for fusing."""
        return self


def unwrapped(value: Any) -> Any:
    """What calling `value` calls, one step down, or None."""
    if isinstance(value, partial):
        return value.func
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, InstanceSpec):
        return value.__ops__.get("__call__")
    method = inspect.getattr_static(type(value), "__call__", None)
    return MethodType(method, value) if isinstance(method, FunctionType | ProgramSpec) else None  # type: ignore[arg-type]
