"""Finds a function's syntax tree, or says why it must run as plain Python."""

from __future__ import annotations

import ast
import dis
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from control_flow.syntax import line_of, rewrite, subtrees

_LOOKS_AT_ITS_FRAME = frozenset({"locals", "vars", "eval", "exec", "super", "dir", "breakpoint"})
_CALL_PLUMBING = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})


class Sources:
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[tuple[str, int], tuple[ast.FunctionDef, CodeType]]] = {}

    def tree(self, function: FunctionType) -> ast.FunctionDef | str:
        """A private copy of the function's tree, or the reason that there is none."""
        code = function.__code__
        if code.co_name == "<lambda>":
            return "a lambda"
        if code.co_filename not in self._files:
            self._files[code.co_filename] = _definitions(code.co_filename, function.__globals__)
        found = self._files[code.co_filename].get((code.co_name, code.co_firstlineno))
        if found is None or not _same_code(code, found[1]):
            return "a function whose source is missing or has changed"
        for part in subtrees(found[0]):
            name = getattr(part, "id", None) or getattr(part, "attr", "")
            if isinstance(part, ast.Name) and name in _LOOKS_AT_ITS_FRAME and name in code.co_names:
                return f"a function that uses `{name}`"
            if name.startswith("__") and not name.endswith("__"):
                return f"a function that uses the private name `{name}`"
        return rewrite(found[0])


def _definitions(file: str, namespace: dict[str, Any]) -> dict[tuple[str, int], tuple[ast.FunctionDef, CodeType]]:
    try:
        module = ast.parse("".join(linecache.getlines(file, namespace)), file)
        compiled = compile(module, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    codes = {(code.co_name, code.co_firstlineno): code for code in nested_code(compiled)}
    trees = (tree for tree in subtrees(module) if isinstance(tree, ast.FunctionDef))
    keyed = {(tree.name, min(map(line_of, (tree, *tree.decorator_list)))): tree for tree in trees}
    return {key: (tree, codes[key]) for key, tree in keyed.items() if key in codes}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _same_code(running: CodeType, on_disk: CodeType) -> bool:
    """Guards against a file that was edited after its import."""
    if running == on_disk or any("@pytest_ar" in code.co_names for code in nested_code(running)):
        return True  # pytest rewrites asserts, so there is nothing to compare
    return _outline(running) == _outline(on_disk)


def _outline(root: CodeType) -> list[tuple[str, object]]:
    """The instructions, less what differs when a notebook compiles a cell statement by statement."""
    return [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            None if step.opcode in dis.hasjrel or isinstance(step.argval, CodeType) else step.argval,
        )
        for code in nested_code(root)
        for step in dis.get_instructions(code)
        if step.opname not in _CALL_PLUMBING
    ]
