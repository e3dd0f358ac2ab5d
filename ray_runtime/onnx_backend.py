"""ray-runtime behind ONNX's own `onnx.backend` interface, which its conformance tests drive."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import ray_runtime as rr
from ray_runtime.onnx_model import OnnxModel, load_onnx


class Prepared(BackendRep):
    """Holds a runtime, if it was given a mode, until `close()`."""

    def __init__(self, model: OnnxModel, mode: str | None, fuse: bool) -> None:
        self._outputs = namedtupledict("Outputs", model.output_names)
        self._runtime = rr.Runtime(model, mode=mode, fuse=fuse) if mode else None
        self._call = self._runtime.run if self._runtime else model.variant(fuse)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list by position, a dict by name, or the only input."""
        if isinstance(inputs, Mapping):
            return self._outputs(*self._call(**inputs))
        return self._outputs(*self._call(*(inputs if isinstance(inputs, list | tuple) else [inputs])))

    def close(self) -> None:
        if self._runtime:
            self._runtime.close()


class RayRuntimeBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Takes `split`, `fuse` and `mode`. With no mode, the model is called directly."""
        if not cls.supports_device(device):
            raise ValueError(f"device {device!r} is not supported here: give a place a GPU through rr.Runtime")
        return Prepared(load_onnx(model, kwargs.get("split", 1)), kwargs.get("mode"), kwargs.get("fuse", True))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        try:
            return prepared.run(inputs)
        finally:
            prepared.close()

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` is a list of arrays. Takes `opset_version` too."""
        arrays = dict(zip(filter(None, node.input), inputs, strict=True))
        given = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", _newest_opset(node.domain)))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", given, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


def _newest_opset(domain: str) -> int:
    return max((schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain), default=1)


prepare, run_model, run_node = RayRuntimeBackend.prepare, RayRuntimeBackend.run_model, RayRuntimeBackend.run_node
is_compatible, supports_device = RayRuntimeBackend.is_compatible, RayRuntimeBackend.supports_device
