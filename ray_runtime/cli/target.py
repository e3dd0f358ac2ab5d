"""Loads `file.py:name` or `model.onnx`, and says what it takes and returns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import ray_runtime as rr
from control_flow.errors import users_lines
from control_flow.specs import InstanceSpec, OpSpec, ProgramSpec
from ray_runtime.cli.errors import Mistake, mistakes, one_line
from ray_runtime.decorators import check_arguments
from ray_runtime.explain_plan import Explanation, explain
from ray_runtime.onnx_model import OnnxModel
from ray_runtime.places import check_choice
from ray_runtime.runtime import signature_of

if TYPE_CHECKING:
    from op_kernels.signature import Input

_RUNNABLE = (ProgramSpec, OpSpec, InstanceSpec)


class Parameter(NamedTuple):
    name: str = ""
    required: bool = False
    annotation: str = ""  # its outermost name, in lower case
    declared: Input | None = None  # by a model

    def adapt(self, value: Any) -> Any:
        """A literal or a table's cell. Neither can say whether it is a list or a tensor, nor a literal its dtype."""
        if self.declared is not None:
            kept = isinstance(value, np.ndarray) and (
                not self.declared.type.containers and value.dtype == self.declared.dtype
            )
            return value if kept else _as_lists(value)
        return _as_lists(value) if self.annotation in ("list", "sequence") else _as_array(value)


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
        if dataclasses.is_dataclass(result):
            return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        if isinstance(result, tuple) and result:
            names = getattr(result, "_fields", [f"result_{index}" for index in range(len(result))])
            return dict(zip(names, result, strict=True))
        is_record = isinstance(result, dict) and result and all(isinstance(key, str) for key in result)
        return result if is_record else {"result": result}

    def explain(self, fuse: bool) -> Explanation:
        with mistakes("", rr.CompileError, TypeError):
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


def load(text: str, split: int | None) -> Target:
    if text.lower().endswith(".onnx"):
        with mistakes("", ValueError, ImportError):
            return ModelTarget(rr.load_onnx(text, split or 1))
    found = re.fullmatch(r"(.+\.py)(?::(.*))?", text)
    if found is None:
        raise Mistake(f"the target must be file.py:name or model.onnx, not {text!r}")
    if split is not None:
        raise Mistake("--split is for model.onnx. In Python, give ops their places, or pass split= to rr.load_onnx.")
    program = _runnable(_find(_import(Path(found[1])), found[1], found[2]), text)
    return ModelTarget(program) if isinstance(program, OnnxModel) else Target(program)


def _import(path: Path) -> ModuleType:
    """As `python file.py` would, but not as `__main__`."""
    path.open().close()  # for the plainest error
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"_target_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    with _as_a_script(path):
        spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _as_a_script(path: Path) -> Iterator[None]:
    """The file sees no arguments, and what it prints stays out of results that are piped."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SystemExit:
        raise Mistake(f'{path} exited as it was imported. Put its script under if __name__ == "__main__".') from None
    except SyntaxError as error:
        raise Mistake(f"{error.filename or path}:{error.lineno or 1}: {type(error).__name__}: {error.msg}") from None
    except Exception as error:
        here = [line.number for line in users_lines(error) if line.file == str(path.absolute())]
        raise Mistake(f"{path}:{here[-1] if here else 1}: {type(error).__name__}: {one_line(error)}") from None
    finally:
        sys.argv = arguments


def _find(module: ModuleType, file: str, name: str | None) -> Any:
    choices = [key for key, value in vars(module).items() if isinstance(value, _RUNNABLE)]
    if not name:
        programs = [key for key in choices if isinstance(vars(module)[key], ProgramSpec)] or choices
        if len(programs) != 1:
            raise Mistake(f"name one as {file}:NAME: {', '.join(programs)}" if programs else f"{file} has no programs")
        name = programs[0]
    with mistakes(f"{file}: ", AttributeError, ValueError):
        if choices and not hasattr(module, name.partition(".")[0]):
            check_choice("name", name, choices)
        return functools.reduce(getattr, name.split("."), module)


def _runnable(found: Any, text: str) -> ProgramSpec | OpSpec:
    if isinstance(found, InstanceSpec):
        if "__call__" not in found.__ops__:
            raise Mistake(f"{text} is a class op. Name a method, as in {text}.{next(iter(found.__ops__), 'METHOD')}")
        return found.__ops__["__call__"]
    if isinstance(found, ProgramSpec | OpSpec):
        return found
    hint = "Make an instance, and name that." if hasattr(found, "__template__") else "Decorate it with @rr.program."
    raise Mistake(f"{text} is not a program or an op. {hint if callable(found) else ''}".rstrip())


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
