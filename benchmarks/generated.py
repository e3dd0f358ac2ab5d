"""Programs too long to write by hand."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import Any

import ray_runtime as rr
from benchmarks.loops import increment


def chain(length: int, places: Sequence[str] = "ab") -> Any:
    """Adds 1 to x, `length` times. Each result has its own name, so nothing is freed by being rebound."""
    calls = [f"x{index + 1} = {'ab'[index % 2]}(x{index})" for index in range(length)]
    return _program("x0", [*calls, f"return x{length}"], places)


def branching(statements: int) -> Any:
    """Blocks of five statements, with a branch and a loop, each of which adds 3 to a positive x."""
    block = ["y = a(x)", "if y > 0:", "    x = b(y)", "while x < y + 2:", "    x = a(x)"]
    return _program("x", [*block * (statements // len(block)), "return x"], "ab")


def _program(parameter: str, body: list[str], places: Sequence[str]) -> Any:
    lines = [f"def generated({parameter}):\n", *(f"    {line}\n" for line in body)]
    source = "".join(lines)
    file = f"<generated {hash(source):x}>"
    linecache.cache[file] = (len(source), None, lines, file)  # where the compiler looks for source
    namespace = {name: rr.op(increment, place=place) for name, place in zip("ab", places, strict=True)}
    exec(compile(source, file, "exec"), namespace)
    return rr.program(namespace["generated"])
