"""Small containers of arrays and scalars, taken apart and put together without the cost of a pickle."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from numpy import ndarray

from op_kernels.value_kinds import ATOMS
from ray_runtime import pickling

_MOST_ITEMS = 512  # at all depths, so a value with a cycle is pickled
_LONGEST = 96  # a long list of numbers is pickled faster
_CONTAINER, _BYTES_AN_ITEM = 4, 32  # what a container, and its class's pickle, count as in items
_SCALARS = ATOMS - {bytes, complex, range}
_LIST, _TUPLE, _DICT = range(3)
_BUILT_IN: dict[type, int] = {list: _LIST, tuple: _TUPLE, dict: _DICT}
_SEQUENCES, _SIZED = (list, tuple), (list, tuple, dict)
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
Form = int | bytes  # a built-in container, or the pickle of a named tuple's or dataclass's class


@lru_cache(maxsize=256)
def form_of(kind: type) -> Form | None:
    """None unless its items are all there is to an instance."""
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    if issubclass(kind, tuple):
        is_plain = hasattr(kind, "_fields") and not kind.__dictoffset__
    else:
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        is_plain = hasattr(kind, "__dataclass_fields__") and kind.__new__ is object.__new__
        is_plain = is_plain and bool(kind.__dictoffset__) and not has_slots
    if not is_plain or any(getattr(kind, hook, None) is not getattr(object, hook, None) for hook in _PICKLING_HOOKS):
        return None
    return bytes(pickling.Pickler(pickling.Purpose.VALUE).dumps(kind)[0])


def is_tree(value: Any) -> bool:
    room, containers = _MOST_ITEMS, [value]
    for container in containers:
        kind: Any = type(container)
        if (form := form_of(kind)) is None:
            return False
        count = len(container) if isinstance(container, _SIZED) else len(vars(container))
        room -= count + _CONTAINER + (len(form) // _BYTES_AN_ITEM if isinstance(form, bytes) else 0)
        if room < 0 or count > _LONGEST:
            return False
        containers += [item for item in items_of(container) if not is_leaf(item)]
    return True


def is_leaf(item: Any) -> bool:
    """Whether it needs no pickle of its own."""
    return type(item) in _SCALARS or (type(item) is ndarray and item.dtype.type in _SCALARS)


def items_of(container: Any) -> Any:
    """Of a dict or dataclass, the keys and then the values."""
    if isinstance(container, _SEQUENCES):
        return container
    fields = container if type(container) is dict else vars(container)
    return [*fields, *fields.values()]


def assemble(form: Form, items: list[Any]) -> Any:
    if form == _LIST:
        return items
    if form == _TUPLE:
        return tuple(items)
    kind: Any = dict if isinstance(form, int) else _class_of(form)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    made, half = kind.__new__(kind), len(items) // 2
    (made if kind is dict else vars(made)).update(zip(items[:half], items[half:], strict=True))
    return made


@lru_cache(maxsize=256)
def _class_of(form: bytes) -> Any:
    return pickling.loads([form], writable=False)
