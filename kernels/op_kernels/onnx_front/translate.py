"""From a file to a program's source and kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from op_kernels.backend import registered
from op_kernels.backends.numba import Numba
from op_kernels.backends.ort import OnnxRuntime
from op_kernels.backends.reference import Reference
from op_kernels.onnx_front import folding, passes
from op_kernels.onnx_front.files import Source, open_model
from op_kernels.onnx_front.inference import infer_types
from op_kernels.onnx_front.reader import read
from op_kernels.onnx_front.regions import Backends, Kernel, Regions
from op_kernels.onnx_front.selection import select_backends
from op_kernels.onnx_front.source import ENTRY, HELPERS, write_source
from op_kernels.onnx_front.split import deciding_place, split
from op_kernels.onnx_front.tree import Model
from op_kernels.signature import Input, Signature


@dataclass(frozen=True)
class Translation:
    source: str
    kernels: dict[str, Kernel]
    helpers: dict[str, Any]  # with the kernels, all of the source's globals
    place: int | None  # of its statements; None for its caller's
    entry: str = ENTRY


@dataclass(frozen=True)
class Loaded:
    """A model whose nodes each have a back end and a place."""

    model: Model
    signature: Signature
    places: int
    backends: Backends

    def translate(self, fuse: bool) -> Translation:
        """Without `fuse`, every branch and every iteration is the program's own."""
        regions = Regions(self.model, self.signature, self.backends, fuse)
        source, kernels = write_source(self.model, regions)
        place = None if regions.direct_inputs else deciding_place(self.model)
        return Translation(source, kernels, {**HELPERS, "signature": self.signature}, place)


def load(source: Source, places: int) -> Loaded:
    base = OnnxRuntime()
    backends = Backends([*registered(), base, Reference()], base, Numba())
    model = read(open_model(source))
    inputs = tuple(Input(value.name, value.type, value.data is not None) for value in model.inputs)
    _simplify(model, backends)
    select_backends(model, backends.for_nodes)
    return Loaded(model, Signature(model.name, inputs), split(model, places), backends)


def _simplify(model: Model, backends: Backends) -> None:
    """Leaves every value with its type."""
    folding.fold_constants(model)
    passes.emit_appends(model)
    passes.prune(model.steps, model.outputs)
    passes.join_lists(model.steps, model.outputs)
    passes.materialise(model)
    infer_types(model, backends.for_nodes)
    if folding.unpack_splits(model.steps, model.opsets[""]):
        passes.prune(model.steps, model.outputs)
        infer_types(model, backends.for_nodes)
