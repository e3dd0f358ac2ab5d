"""Finds the target that `file.py:name` or `model.onnx` names."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from control_flow.errors import users_lines
from control_flow.specs import InstanceSpec, OpSpec, ProgramSpec
from ray_runtime.cli.errors import Mistake, mistakes, one_line
from ray_runtime.cli.target import ModelTarget, Target
from ray_runtime.decorators import OpClass
from ray_runtime.onnx_model import OnnxModel, load_onnx
from ray_runtime.places import check_choice

_RUNNABLE = (ProgramSpec, OpSpec, InstanceSpec)


def load(text: str, split: int | None) -> Target:
    if text.lower().endswith(".onnx"):
        with mistakes("", ValueError, ImportError):
            return ModelTarget(load_onnx(text, split or 1))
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
    hint = "Make an instance, and name that." if isinstance(found, OpClass) else "Decorate it with @rr.program."
    raise Mistake(f"{text} is not a program or an op. {hint if callable(found) else ''}".rstrip())
