"""Turns the words of a command into arguments. Nothing here evaluates code or reads a pickle."""

from __future__ import annotations

import ast
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ray_runtime.cli.errors import Mistake, mistakes, one_line
from ray_runtime.cli.target import Parameter, Target

_CONSTANTS = {"true": True, "false": False, "null": None, "nan": np.nan, "inf": np.inf, "infinity": np.inf}
_PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
_NAMED = re.compile(r"""([^\s=\[({'"]+)=(.*)""", re.DOTALL)  # a model's names may have dots, slashes and colons
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError)


def arguments(target: Target, words: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = list[Any](), dict[str, Any]()
    for word in words:
        for name, value in _given_by(word, target, len(args)):
            if name is None:
                args.append(value)
            elif name in kwargs:
                raise Mistake(f"input {name!r} is given twice")
            else:
                kwargs[name] = value
    return args, kwargs


def places(texts: Iterable[str]) -> dict[str, dict[str, Any]]:
    """From `NAME:OPTION=VALUE,...`. A place that is named twice gets the options of both."""
    found: dict[str, dict[str, Any]] = {}
    for text in texts:
        try:
            name, options = re.split(r":\s*(?=\w+\s*=)", text, maxsplit=1)
            found.setdefault(name, {}).update(_keywords(options))
        except _NOT_A_LITERAL:
            example = """shard0:num_cpus=2,resources={"ssd": 1}"""
            raise Mistake(f"--place takes NAME:OPTION=VALUE, as in '{example}', not {text!r}") from None
    return found


def _keywords(text: str) -> dict[str, Any]:
    call = ast.parse(f"place({text})", mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(text)
    return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}


def _given_by(word: str, target: Target, position: int) -> Iterator[tuple[str | None, Any]]:
    if (named := _NAMED.fullmatch(word)) and not os.path.isfile(word):
        yield named[1], _value(named[2], target.parameter(named[1]))
    elif word.lower().endswith(".npz"):
        for key, array in _read_npz(Path(word)).items():
            yield None if re.fullmatch(r"arr_\d+", key) else key, array  # `np.savez` names unnamed arrays so
    else:
        yield None, _value(word, target.parameter(position))


def _value(text: str, parameter: Parameter) -> Any:
    if parameter.annotation in ("str", "path"):
        return text if parameter.annotation == "str" else Path(text)
    match (path := Path(text)).suffix.lower():
        case ".npy":
            return _read_npy(path)
        case ".npz":
            return _read_npz(path)
        case ".pb":
            return _read_proto(path, parameter)
        case suffix if suffix in _PICKLES:
            raise Mistake(f"{text}: pickles are never read, since they can run code. Save the array with np.save.")
    return parameter.adapt(_literal_or_text(text))


def _literal_or_text(text: str) -> Any:
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except _NOT_A_LITERAL:
        if text.lstrip().startswith(("[", "(", "{")):
            raise Mistake(f"{text!r} is not a literal such as '[1, 2]'. Quote it, and any text inside it.") from None
        return text


def _literal(tree: ast.expr) -> Any:
    return ast.literal_eval(_JsonNames().visit(tree))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        return _read_array(file, str(path))


def _read_npz(path: Path) -> dict[str, Any]:
    with mistakes(f"{path} is not a whole .npz file: ", zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as found:
        return {n.removesuffix(".npy"): _read_array(found.open(n), f"{n} in {path}") for n in found.namelist()}


def _read_array(file: Any, name: str) -> Any:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        if "allow_pickle" in str(error):
            raise Mistake(f"{name} holds pickled objects, which are never read. Save numbers or strings.") from None
        raise Mistake(f"{name} is not a whole .npy file: {one_line(error)}") from None


def _read_proto(path: Path, parameter: Parameter) -> Any:
    """The file does not say which message it holds, so the model's input does. Otherwise it is a tensor."""
    with mistakes(f'{path} needs pip install "ray-runtime[onnx]": ', ImportError):
        import onnx
        from onnx import numpy_helper
    container = (parameter.declared.type.containers if parameter.declared else ()) or ("tensor",)
    readers: dict[str, tuple[Any, Any]] = {
        "tensor": (onnx.TensorProto, lambda tensor: numpy_helper.to_array(tensor, str(path.parent))),
        "sequence": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        "map": (onnx.MapProto, numpy_helper.to_dict),
    }
    proto, convert = readers[container[0].partition(":")[0]]
    content = path.read_bytes()
    with mistakes(f"{path} is not an ONNX {proto.__name__}: ", Exception):
        return convert(proto.FromString(content))
