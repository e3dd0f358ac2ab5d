"""What a kernel computes, as plain data: the one thing that a back end is asked about.

Values and ops are known by ids given in order of appearance. The model's own names ride along for
people to read, so two kernels that differ only in names have the same `fingerprint`.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from op_kernels.identity import Array
from op_kernels.value_type import Dim, Type, dtype_name

Json = dict[str, Any]

NESTED_LOOP = ("ray_runtime", "Repeat")
"""The domain and type of the op for a loop inside a kernel. Only the compiler is offered one.

It takes (limit, condition, *initial state, a sequence to extend for each join, *extents), of which any but the state
and extents may be left out. Without a limit it runs for the common length of the extents along `extent_axes`. Its
`body` is (iteration, *carried) to (again, *carried, *emitted). It gives the state, and then what was emitted, as
`joins` says: "stack", "reverse" (and stack) or "concatenate" along `join_axes`, or "list".
"""


@dataclass(frozen=True)
class Port:
    """An input, output or constant."""

    id: str
    type: Type
    name: str = ""
    layout: str = "C"
    has_default: bool = False

    @property
    def presence(self) -> str:
        if self.has_default or self.type.containers[:1] == ("optional",):
            return "optional"
        return "variadic" if self.type.containers[:1] == ("sequence",) else "required"

    def to_json(self, names: bool) -> Json:
        return {
            "id": self.id,
            **({"name": self.name} if names else {}),
            "dtype": self.type.dtype,
            "shape": None if self.type.shape is None else [_dim_json(dim) for dim in self.type.shape],
            "layout": self.layout,
            "presence": self.presence,
            **({"containers": list(self.type.containers)} if self.type.containers else {}),
        }


@dataclass(frozen=True)
class Op:
    id: str
    type: str
    inputs: tuple[str, ...]  # "" where an optional one is left out
    outputs: tuple[str, ...]
    domain: str = ""
    version: int = 1  # the opset that last changed this op
    protos: tuple[onnx.AttributeProto, ...] = ()
    bodies: Mapping[str, Body] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # outer values, by their names in graph attributes
    name: str = ""

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Those that the node sets: numbers, strings, arrays and lists of them."""
        return {proto.name: _plain(helper.get_attribute_value(proto)) for proto in self.protos}

    @property
    def has_graph(self) -> bool:
        return bool(self.bodies) or any(proto.HasField("g") for proto in self.protos)

    def to_json(self, names: bool) -> Json:
        return {
            "op": self.type,
            **({"name": self.name} if names else {}),
            "domain": self.domain,
            "version": self.version,
            "inputs": list(self.inputs),
            "outputs": list(self.outputs),
            "attributes": {key: _attribute_json(value) for key, value in sorted(self.attributes.items())},
            **({"bodies": {key: body.to_json(names) for key, body in self.bodies.items()}} if self.bodies else {}),
            **({"aliases": dict(self.aliases)} if self.aliases else {}),
        }


@dataclass(frozen=True)
class Body:
    inputs: tuple[Port, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Port, ...]

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies.values():
                yield from body.all_ops()

    def to_json(self, names: bool = True) -> Json:
        return {
            "ops": [op.to_json(names) for op in self.ops],
            "inputs": [port.to_json(names) for port in self.inputs],
            "outputs": [port.to_json(names) for port in self.outputs],
        }


@dataclass(frozen=True)
class LoopForm:
    """Marks a descriptor as one iteration: (iteration, *carried, *captured) to (again, *carried, *emitted).

    It is built as `chunk(start, stop, *carried, *captured) -> (next iteration, again, *carried, *emitted)`,
    where what was emitted is stacked or, if `listed`, in a list. It runs at least one iteration, and may end early.
    """

    carried: int
    listed: tuple[bool, ...]
    may_stop: bool  # whether `again` is ever false


@dataclass(frozen=True)
class Descriptor(Body):
    constants: tuple[Port, ...]
    opsets: Mapping[str, int]
    loop: LoopForm | None = None

    def to_json(self, names: bool = True) -> Json:
        return {
            **super().to_json(names),
            "constants": [port.to_json(names) for port in self.constants],
            "opsets": dict(sorted(self.opsets.items())),
            **({"loop": {**vars(self.loop), "listed": list(self.loop.listed)}} if self.loop else {}),
        }

    def fingerprint(self, constants: Sequence[Array] = (), *extras: str) -> str:
        """A SHA-256 of all but the names."""
        parts = [self.to_json(names=False), [_digest(constant) for constant in constants], extras]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _digest(array: Array) -> str:
    if array.dtype.kind == "O":
        return hashlib.sha256(repr(array.tolist()).encode()).hexdigest()
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def _dim_json(dim: Dim) -> int | Json:
    return dim if isinstance(dim, int) else {"symbol": dim, "min": 0, "max": None}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _attribute_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_attribute_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    if isinstance(value, np.ndarray):
        return {"dtype": dtype_name(value.dtype), "shape": list(value.shape), "sha256": _digest(value)}
    if isinstance(value, onnx.TypeProto):
        return str(Type.from_proto(value))
    if isinstance(value, int | float | str):
        return value
    return {"sha256": hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()}
