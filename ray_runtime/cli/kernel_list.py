"""`ray-runtime kernels` as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


def listing(kernels: list[Json]) -> str:
    if not kernels:
        return "No ONNX kernels. Python ops have no descriptors: `ray-runtime explain` lists them."
    return "\n\n".join("\n".join(_lines(kernel)) for kernel in kernels)


def _lines(kernel: Json) -> Iterator[str]:
    descriptor = kernel["descriptor"]
    ops = Counter(op["op"] for op in descriptor["ops"])
    yield f'{kernel["name"]} at place "{kernel["place"]}", on {kernel["backend"]}'
    yield f"  ops       {', '.join(name if count == 1 else f'{name} ({count})' for name, count in ops.items())}"
    for side in ("inputs", "outputs"):
        yield f"  {side:10}{', '.join(map(_port, descriptor[side])) or 'none'}"
    yield f"  weights   {kernel['weight_bytes']:,} bytes"
    yield from (f"  casts     {given} to {used}" for given, used in kernel["casts"].items())
    yield from (f"  declined  {backend}: {why}" for backend, why in kernel["declined"].items())


def _port(port: Json) -> str:
    dims = (str(dim if isinstance(dim, int) else dim["symbol"] or "?") for dim in port["shape"] or ())
    tensor = (port["dtype"] or "?") + ("" if port["shape"] is None else f"[{', '.join(dims)}]")
    return f"{port['name'] or port['id']}: {' of '.join([*port.get('containers', ()), tensor])}"
