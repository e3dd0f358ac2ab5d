"""Opens a model and its external data, and says what is wrong if it cannot."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import numpy_helper

from op_kernels.identity import Array
from op_kernels.onnx_front.errors import ModelError
from op_kernels.to_onnx import graphs_in
from op_kernels.value_type import Type

Source = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class Opened:
    name: str
    model: ir.Model
    path: Path | None
    input_types: dict[str, Type]  # onnx-ir has no map types

    def array(self, tensor: ir.TensorProtocol) -> Array:
        if isinstance(tensor, ir.ExternalTensor):
            return _external(tensor, self.path)
        try:
            if tensor.dtype == ir.DataType.STRING:
                return numpy_helper.to_array(ir.serde.serialize_tensor(tensor))
            return tensor.numpy()
        except (ValueError, TypeError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None


def open_model(source: Source) -> Opened:
    if isinstance(source, onnx.ModelProto):
        proto, path, name = source, None, source.graph.name or "model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        proto, name = _parse(path), path.stem
    else:
        raise TypeError(f"load_onnx takes a path or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output or not proto.opset_import:
        lacking = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{path or 'the ModelProto'} is truncated or is not an ONNX model: it has no {lacking}")
    input_types = {info.name: Type.from_proto(info.type) for info in proto.graph.input}
    try:
        return Opened(name, ir.from_proto(_within_onnx_ir(proto)), path, input_types)
    except ir.serde.SerdeError as error:
        raise invalid(path or name, error) from error


def invalid(model: Path | str, error: BaseException) -> ModelError:
    while error.__cause__:
        error = error.__cause__
    return ModelError(f"{model} is not a valid ONNX model: {error}")


def _parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{path} is truncated or is not an ONNX model: it does not parse as one") from None


def _external(tensor: ir.ExternalTensor, model: Path | None) -> Array:
    about = f"the external data of tensor {tensor.name!r}, {os.fspath(tensor.location)!r},"
    if model is None:
        raise ModelError(f"{about} is not loaded, and a ModelProto has no folder: give load_onnx the model's path")
    named = Path(os.path.normpath(model.parent / tensor.location))
    real = named.resolve()
    # A download cache links the model and its data alike into one folder of blobs.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not named.is_relative_to(os.path.normpath(model.parent)) or not any(map(real.is_relative_to, folders)):
        raise ModelError(f"{about} is outside the model's folder")
    if not real.is_file():
        raise ModelError(f"{about} is missing from {model.parent}")
    if real.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{about} is truncated: it has only {real.stat().st_size} bytes")
    found = ir.ExternalTensor(
        real.name, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name="", base_dir=real.parent
    )
    try:
        return found.numpy()
    except ValueError as error:
        raise ModelError(f"{about} cannot be used: {error}") from None


def _within_onnx_ir(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir reads neither map types nor sparse tensors, so a copy goes without the former and fills the latter."""
    if not any(_maps(graph) or graph.sparse_initializer or _sparse_values(graph) for graph in graphs_in(proto.graph)):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for graph in graphs_in(copy.graph):
        for info in _maps(graph):
            info.ClearField("type")
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        for attribute in _sparse_values(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return copy


def _maps(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    infos = (*graph.input, *graph.output, *graph.value_info)
    return [info for info in infos if any(c.startswith("map") for c in Type.from_proto(info.type).containers)]


def _sparse_values(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    return [attribute for node in graph.node for attribute in node.attribute if attribute.name == "sparse_value"]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
