"""The type of an ONNX value: a dtype and a shape, inside any sequences, optionals and maps."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

Dim = int | str | None  # fixed, named or unknown
Shape = tuple[Dim, ...]


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


_DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
_NAMES = {code: dtype_name(dtype) for code, dtype in _DTYPES.items()}
_CODES = {name: code for code, name in _NAMES.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    return _DTYPES[_CODES[name]]


def onnx_dtype(name: str) -> int:
    return _CODES[name]


@dataclass(frozen=True)
class Type:
    dtype: str | None = None  # NumPy's name, or "string"; None if unknown
    shape: Shape | None = None  # None if even the rank is unknown
    containers: tuple[str, ...] = ()  # outermost first: "optional", "sequence", or "map:" and the key's dtype

    @classmethod
    def of(cls, array: np.ndarray[Any, Any]) -> Type:
        return cls(dtype_name(array.dtype), array.shape)

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> Type:
        match proto.WhichOneof("value"):
            case "tensor_type":
                tensor = proto.tensor_type
                shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
                return cls(_NAMES.get(tensor.elem_type), shape)
            case "sequence_type":
                return cls.from_proto(proto.sequence_type.elem_type).inside("sequence")
            case "optional_type":
                return cls.from_proto(proto.optional_type.elem_type).inside("optional")
            case "map_type":
                return cls.from_proto(proto.map_type.value_type).inside(f"map:{_NAMES[proto.map_type.key_type]}")
        return cls()

    @classmethod
    def parse(cls, text: str) -> Type:
        """From ONNX's own notation, such as `seq(map(int64,tensor(float)))`."""
        if found := re.fullmatch(r"(seq|optional)\((.*)\)", text):
            return cls.parse(found[2]).inside("sequence" if found[1] == "seq" else "optional")
        if found := re.fullmatch(r"map\((\w+),(.*)\)", text):
            return cls.parse(found[2]).inside(f"map:{cls.parse(found[1]).dtype}")
        element = text.removeprefix("tensor(").removesuffix(")").upper()
        return cls(_NAMES.get(dict(TensorProto.DataType.items()).get(element, 0)))

    def to_proto(self) -> onnx.TypeProto:
        if self.dtype is None:
            return onnx.TypeProto()
        proto = helper.make_tensor_type_proto(_CODES[self.dtype], self.shape)
        for container in reversed(self.containers):
            if container == "sequence":
                proto = helper.make_sequence_type_proto(proto)
            elif container == "optional":
                proto = helper.make_optional_type_proto(proto)
            else:
                proto = helper.make_map_type_proto(_CODES[container.removeprefix("map:")], proto)
        return proto

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None and not self.containers

    @property
    def fixed_sizes(self) -> tuple[int | None, ...] | None:
        return None if self.shape is None else tuple(dim if isinstance(dim, int) else None for dim in self.shape)

    @property
    def most_elements(self) -> float:
        sizes = self.fixed_sizes
        return math.inf if sizes is None else math.prod(math.inf if size is None else size for size in sizes)

    def inside(self, container: str) -> Type:
        return replace(self, containers=(container, *self.containers))

    def with_shape(self, shape: Shape | None) -> Type:
        return Type(self.dtype, shape, self.containers)

    def rank_only(self) -> Type:
        return self if self.shape is None else self.with_shape((None,) * len(self.shape))

    def union(self, other: Type) -> Type:
        """What holds for a value that has either type."""
        if self.dtype is None or other.dtype is None:
            return (other if self.dtype is None else self).with_shape(None)
        wider = max(self, other, key=lambda type: len(type.containers))  # an optional holds its element
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return wider.with_shape(None)
        return wider.with_shape(tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)))

    def __str__(self) -> str:
        text = self.dtype or "?"
        if self.shape is not None:
            text += f"[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"
        return " of ".join([*self.containers, text])


def _dim(proto: onnx.TensorShapeProto.Dimension) -> Dim:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return proto.dim_param or None
