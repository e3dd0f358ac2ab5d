"""Everything that op actors and the driver say to each other.

Messages from one sender to one receiver arrive in order; nothing else about order is assumed.
A cell's id is unique in a runtime, and a run's id is never reused.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

DRIVER = -1  # the driver's address. The hosts' are above it, and those of the driver's hotlines below.
READ = -1  # the op that does a pure read where a value lives
PACK = -2  # the op that makes a tuple or list where it is needed
ID_BITS = 44  # ids count up from each host's serial number shifted by this


class _Wire(Struct, array_like=True, gc=False):
    pass


class Slot(_Wire, tag=0):
    """Stands for a value that the receiver has, or will get, under this id."""

    id: int


class SmallTensor(_Wire, tag=1):
    dtype: str
    shape: tuple[int, ...] | None  # None for a NumPy scalar
    data: bytes


class Tensor(_Wire, tag=2):
    dtype: str
    shape: tuple[int, ...]
    buffer: Any  # an Arrow buffer, which travels beside the message


class Tree(_Wire, tag=3):
    form: int | bytes  # of the container
    items: list[Packed]


class Pickled(_Wire, tag=4):
    buffers: list[Any]  # the pickle, then its tensors
    writable: bool  # its arrays are inside objects, where the identity kernel cannot copy them


class Failed(_Wire, tag=5):
    error: Pickled


Packed = bool | int | float | str | Slot | SmallTensor | Tensor | Tree | Pickled | Failed | None


class Context(_Wire):
    """What a program needs to know of the run that calls it."""

    replicas: dict[int, int]  # a place's first host, to the one that this run uses
    depth: int
    hops: int


class Call(_Wire, tag=0):
    """Run an op or program. Its outputs are the cells `id`, `id + 1`, ..."""

    run: int
    id: int
    op: int
    args: list[Packed]
    keywords: tuple[str, ...]
    unpacks: bool
    arrows: list[list[int]]  # for each output, the hosts that get it
    context: Context | None = None
    relay: Relay | None = None


class Hop(_Wire):
    """A call that lacks only the result of the one before it, which nobody else needs."""

    host: int
    index: int  # of that argument
    call: Call


class Relay(_Wire):
    """The rest of a chain of calls. It travels with the value, and only the last call answers."""

    caller: int
    hops: list[Hop]
    failed: int | None = None  # the call whose error is being passed on


class Done(_Wire, tag=1):
    """A call has ended, and with it any chain that it is in. `values` are the outputs with an arrow to the caller."""

    run: int
    id: int
    values: list[Packed]
    failure: Failed | None = None


class Value(_Wire, tag=2):
    run: int
    id: int
    value: Packed


class Forward(_Wire, tag=3):
    """An arrow that was found after its call had left."""

    run: int
    id: int
    to: int


class Drop(_Wire, tag=4):
    run: int
    id: int


class Token(_Wire, tag=5):
    """Control on its way to, or back from, a switch or exit on another host."""

    run: int
    strand: int
    actor: int
    value: int
    branch: int


class Credit(_Wire, tag=6):
    """A stream may yield this many more items."""

    run: int
    items: int


class Ended(_Wire, tag=7):
    """Every run below `horizon` has ended, except those in `live`. If `ask` is set, say so back."""

    horizon: int
    live: frozenset[int]
    ask: bool = False


class Item(_Wire, tag=8):
    run: int
    value: Packed


class Effect(_Wire, tag=9):
    """This run is about to do something that must not be done twice."""

    run: int
    op: str


class Output(_Wire, tag=10):
    """Printed text for "stdout" or "stderr", or a "log" record."""

    stream: str
    content: Packed


class Unreachable(_Wire, tag=11):
    """This host cannot go on, or the link to it broke."""

    serial: int
    cause: str


Message = Call | Done | Value | Forward | Drop | Token | Credit | Ended | Item | Effect | Output | Unreachable
