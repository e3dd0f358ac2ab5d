"""What a command's program or model takes and returns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from control_flow.errors import CompileError
from control_flow.specs import OpSpec, ProgramSpec
from ray_runtime.cli.errors import mistakes
from ray_runtime.decorators import check_arguments
from ray_runtime.explain_plan import Explanation, explain
from ray_runtime.onnx_model import OnnxModel
from ray_runtime.runtime import signature_of

if TYPE_CHECKING:
    from op_kernels.signature import Input


class Parameter(NamedTuple):
    name: str = ""
    required: bool = False
    annotation: str = ""  # its outermost name, in lower case
    declared: Input | None = None  # by a model

    def adapt(self, value: Any) -> Any:
        """A literal or a table's cell. Neither can say whether it is a list or a tensor, nor a literal its dtype."""
        if self.declared is None:
            return _as_lists(value) if self.annotation in ("list", "sequence") else _as_array(value)
        has_its_dtype = isinstance(value, np.ndarray) and value.dtype == self.declared.dtype
        return value if has_its_dtype and not self.declared.type.containers else _as_lists(value)


class Target:
    """A program or op written in Python."""

    def __init__(self, program: ProgramSpec | OpSpec) -> None:
        self.program = program
        self.is_generator = isinstance(program, ProgramSpec) and program.is_generator

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        plain = (p for p in self._signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return {p.name: Parameter(p.name, p.default is p.empty, _outermost(p.annotation)) for p in plain}

    def parameter(self, key: int | str) -> Parameter:
        """By position or name. An unknown one is left for `check` to refuse."""
        name = dict(enumerate(self.parameters)).get(key, "") if isinstance(key, int) else key
        return self.parameters.get(name, Parameter())

    def check(self, args: list[Any], kwargs: dict[str, Any], to_come: Collection[str] = ()) -> None:
        """`to_come` are the inputs that each row will give."""
        with mistakes("", TypeError):
            check_arguments(self.program.name, self._signature, tuple(args), kwargs | dict.fromkeys(to_come))

    def named(self, result: Any) -> dict[str, Any]:
        """The parts of a result, as they are printed and saved."""
        if (fields := fields_of(result)) is not None:
            return fields
        if isinstance(result, tuple) and result:
            return {f"result_{index}": part for index, part in enumerate(result)}
        is_record = isinstance(result, dict) and result and all(isinstance(key, str) for key in result)
        return result if is_record else {"result": result}

    def explain(self, fuse: bool) -> Explanation:
        with mistakes("", CompileError, TypeError):
            return explain(self.program, fuse)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return signature_of(self.program)
        except ValueError:  # a builtin with no signature
            return inspect.signature(lambda *args, **kwargs: None)


class ModelTarget(Target):
    program: OnnxModel

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {i.name: Parameter(i.name, i.required, declared=i) for i in self.program._loaded.signature.inputs}

    def check(self, args: list[Any], kwargs: dict[str, Any], to_come: Collection[str] = ()) -> None:
        signature, count = self.program._loaded.signature, len(self.parameters)
        with mistakes("", TypeError, ValueError):
            values = signature.arrange((args + [None] * count)[:count], args[count:], kwargs | dict.fromkeys(to_come))
            known = [position for position, name in enumerate(self.parameters) if name not in to_come]
            signature.check(known, *(values[position] for position in known))

    def named(self, result: Any) -> dict[str, Any]:
        return dict(zip(self.program.output_names, result, strict=True))


def fields_of(value: Any) -> dict[str, Any] | None:
    """A dataclass's or named tuple's."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _outermost(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.split(r"[\[ |]", text.removeprefix("Optional["))[0].rpartition(".")[2].lower()


def _as_lists(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _as_array(value: Any) -> Any:
    """A list that is ragged, or not all numbers, stays a list."""
    if isinstance(value, dict):
        return {key: _as_array(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    with contextlib.suppress(ValueError):
        if (array := np.array(value)).dtype.kind in "biufc":
            return array
    return [_as_array(item) for item in value]
