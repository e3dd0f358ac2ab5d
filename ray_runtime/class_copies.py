"""Rebuilds users' classes where cloudpickle alone would get them wrong.

cloudpickle makes an empty class and then fills it. A process has one copy of each class, which is made and filled once.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import FunctionType, resolve_bases
from typing import Any

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from ray_runtime.users_code import is_users_module

_HOOK = "__init_subclass__"
complete: weakref.WeakSet[type] = weakref.WeakSet()
_hooks_lock = threading.RLock()
Fill = Callable[[type, Any], object]


def with_members(members: Mapping[str, Enum], reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle keeps only the values of an enum's members."""
    make, args, state, _, _, fill = reduced
    attributes = {name: _public(vars(member)) for name, member in members.items()}
    return make, args, (fill, state, attributes), None, None, _fill_enum


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.endswith("_")}


def _fill_enum(cls: type[Enum], state: tuple[Fill, Any, dict[str, dict[str, Any]]]) -> None:
    fill, class_state, members = state
    fill(cls, class_state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes | vars(cls[name]))


def _make_once(
    make: Callable[..., type], metaclass: type, name: str, bases: tuple[Any, ...], body: Any, token: str, *rest: Any
) -> type:
    """cloudpickle makes even a class that it has already, and a base's `__init_subclass__` would register that one."""
    with _hooks_lock:
        if isinstance(known := _DYNAMIC_CLASS_TRACKER_BY_ID.get(token), type):
            return known
        with _without_keyword_hooks(bases):
            return make(metaclass, name, bases, body, token, *rest)


def _fill_once(fill: Fill, cls: type, state: Any) -> None:
    """cloudpickle would replace the methods of a class that it has already with copies."""
    if cls not in complete:
        fill(cls, state)
        complete.add(cls)


@contextlib.contextmanager
def _without_keyword_hooks(bases: tuple[Any, ...]) -> Iterator[None]:
    """Python keeps no record of a class's keywords. What a hook did with them comes with the class's attributes."""
    ancestors = {cls for base in resolve_bases(bases) for cls in base.__mro__}
    hooks = {cls: vars(cls)[_HOOK] for cls in ancestors if _has_keyword_hook(cls)}
    for cls in hooks:
        delattr(cls, _HOOK)
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            setattr(cls, _HOOK, hook)


def _has_keyword_hook(cls: type) -> bool:
    hook = getattr(vars(cls).get(_HOOK), "__func__", None)
    if not isinstance(hook, FunctionType) or not is_users_module(cls.__module__):
        return False
    return hook.__code__.co_argcount + hook.__code__.co_kwonlyargcount > 1


WRAPPERS: dict[str, Callable[..., Any]] = {"_make_skeleton_class": _make_once, "_class_setstate": _fill_once}
"""For cloudpickle's functions of these names. Each is given the function that it wraps."""
