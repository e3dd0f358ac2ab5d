"""`rr.load_onnx` and `rr.register_backend`. This module imports without the `onnx` extra."""

from __future__ import annotations

import importlib.util
import linecache
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from control_flow.specs import new_uid
from ray_runtime.decorators import Program, op

if TYPE_CHECKING:
    from op_kernels.backend import Backend
    from op_kernels.onnx_front.files import Source
    from op_kernels.onnx_front.regions import Kernel
    from op_kernels.onnx_front.translate import Loaded, Translation

_EXTRA = ("onnx", "onnx_ir", "onnxruntime")


def load_onnx(model: Source, split: int = 1) -> OnnxModel:
    """A program that takes the model's inputs by position or name, and returns a tuple of its outputs.

    model: a path, or an `onnx.ModelProto`.
    split: how many places to spread it over.
    """
    _require_extra("rr.load_onnx")
    if type(split) is not int or split < 1:
        raise ValueError(f"split must be a positive integer, not {split!r}")
    from op_kernels.onnx_front.translate import load

    loaded = load(model, split)
    return OnnxModel(loaded, _numbered(loaded.model.name, loaded.places))


def register_backend(backend: Backend) -> None:
    """Offers the ops of every model loaded from now on to `backend`, before the built-in back ends."""
    _require_extra("rr.register_backend")
    from op_kernels.backend import register

    register(backend)


class OnnxModel(Program):
    """A loaded model. Its function is generated: `source` shows it."""

    def __init__(self, loaded: Loaded, places: Sequence[str], fuse: bool = True) -> None:
        self._loaded, self._fuse = loaded, fuse
        self._other: Self | None = None
        self.places = tuple(places)
        self.input_names = tuple(input.name for input in loaded.signature.inputs)
        self.output_names = tuple(loaded.model.output_names)
        translation = loaded.translate(fuse)
        self.source = translation.source
        self.kernels = {name: self._instance(name, kernel) for name, kernel in translation.kernels.items()}
        place = None if translation.place is None else self.places[translation.place]
        super().__init__(_define(translation, self.kernels), place)

    @property
    def name(self) -> str:
        return self._loaded.model.name

    def on(self, place: str, *more: str) -> Self:
        """A separate model at `place`. A split one takes a name for each of its places, or one to number."""
        places = (place, *more)
        if not all(isinstance(name, str) and name for name in places):
            raise TypeError(f"a place is a non-empty string, not {', '.join(map(repr, places))}")
        if more and len(places) != len(self.places):
            raise ValueError(f"model {self.name!r} has {len(self.places)} places, but .on() was given {len(places)}")
        return type(self)(self._loaded, places if more else _numbered(place, len(self.places)), self._fuse)

    def variant(self, fuse: bool) -> Self:
        """Unfused, every branch and every iteration is run by actors, not within a kernel."""
        if fuse == self._fuse:
            return self
        if self._other is None:
            self._other = type(self)(self._loaded, self.places, fuse)
        return self._other

    def _instance(self, name: str, kernel: Kernel) -> Any:
        instance = _frozen_op(kernel.target).on(self.places[kernel.place])(*kernel.arguments)
        instance.__definition__.name = f"{self.name}.{name}"
        instance.__definition__.copies_its_weights = True
        instance.__definition__.describe = kernel.describe
        return instance

    def __repr__(self) -> str:
        return f"<ONNX model {self.name}({', '.join(self.input_names)}) -> ({', '.join(self.output_names)})>"


def _define(translation: Translation, kernels: dict[str, Any]) -> Callable[..., Any]:
    """The Python front end reads a function's source through `linecache`, as it does a notebook cell's."""
    filename, source = f"<onnx {new_uid()[:12]}>", translation.source
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"__name__": __name__, **translation.helpers, **kernels}
    exec(compile(source, filename, "exec"), scope)
    function: Callable[..., Any] = scope.pop(translation.entry)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


@cache
def _frozen_op(target: type) -> Any:
    return op(target, frozen=True)


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}.{index}" for index in range(count)]


def _require_extra(user: str) -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        fix = 'Install them with: pip install "ray-runtime[onnx]"'
        raise ModuleNotFoundError(f"{user} needs the ONNX packages, and lacks {', '.join(missing)}. {fix}")
