"""Writes a model as the source of a Python program that calls kernels.

Invariant: the source holds only generated names and integers, never text from the model. A tensor is only
passed to kernels, rebound, appended to a list or read for a number, so it stays on the actor that made it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np

from op_kernels.identity import Array
from op_kernels.onnx_front.describe import loop_captures, region_inputs
from op_kernels.onnx_front.regions import Group, Kernel, Regions
from op_kernels.onnx_front.tree import Branch, Emitted, Extent, Loop, Model, Node, Step, Value, free, makes, reads
from op_kernels.value_type import Dim

ENTRY = "model"


def common_length(*lengths: int) -> int:
    if len(set(lengths)) > 1:
        raise ValueError(f"the inputs of a Scan or SequenceMap must have one length, not {list(lengths)}")
    return lengths[0]


def as_tensor(iteration: int) -> Array:
    return np.array(iteration, np.int64)


HELPERS = {"common_length": common_length, "as_tensor": as_tensor}


def write_source(model: Model, regions: Regions) -> tuple[str, dict[str, Kernel]]:
    """The source of `ENTRY`, and the kernels that it calls. Its other globals are `HELPERS` and `signature`."""
    writer = _Writer(regions)
    writer.function(model)
    return "".join(writer.lines), writer.kernels


class _Writer:
    def __init__(self, regions: Regions) -> None:
        self.lines: list[str] = []
        self.kernels: dict[str, Kernel] = {}
        self._regions = regions
        self._variables: dict[Value, str] = {}
        self._loops = count()
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append(f"{'    ' * self._depth}{text}\n")

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, model: Model) -> None:
        inputs = self._names(model.inputs)
        parameters = [*(f"{name}=None" for name in inputs), *(["/"] if inputs else []), "*extra", "**named"]
        here = [position for position, value in enumerate(model.inputs) if value not in self._regions.direct_inputs]
        with self.indented(f"def {ENTRY}({', '.join(parameters)}):"):
            with self.indented("if extra or named:"):
                self.line(f"{_tuple(inputs)} = signature.arrange({_tuple(inputs)}, extra, named)")
            if checked := [inputs[position] for position in here]:
                self.line(f"{_tuple(checked)} = signature.check({tuple(here)}, {', '.join(checked)})")
            if shortcut := self._regions.whole(model):
                outputs = [f"output{k}" for k in range(len(model.outputs))]
                self._call(shortcut, self._names(region_inputs(model.steps, model.outputs)), ["done", *outputs])
                with self.indented("if done:"):
                    self.line(f"return {_tuple(outputs)}")
            self.block(model.steps, model.outputs)
            self.line(f"return {_tuple(self._names(model.outputs))}")

    def block(self, steps: Sequence[Step], results: Sequence[Value], picks: Sequence[Step] = ()) -> None:
        order = self._regions.schedule(steps, picks)
        wanted = {
            *results,
            *(v for item in order for v in (free(item.steps) if isinstance(item, Group) else reads(item))),
        }
        for item in order:
            if isinstance(item, Group):
                outputs = [value for step in item.steps for value in makes(step) if value in wanted]
                kernel = self._regions.kernel(item, outputs)
                self._call(kernel, self._names(region_inputs(item.steps)), self._names(outputs))
            elif isinstance(item, Branch):
                self._branch(item)
            elif isinstance(item, Loop):
                self._loop(item)

    def _name(self, value: Value) -> str:
        return self._variables.setdefault(value, f"v{len(self._variables)}")

    def _names(self, values: Iterable[Value]) -> list[str]:
        return [self._name(value) for value in values]

    def _assign(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        if targets:
            self.line(f"{', '.join(targets)} = {', '.join(sources)}")

    def _call(self, kernel: Kernel, arguments: Sequence[str], results: Sequence[str]) -> None:
        name = f"{kernel.role}{len(self.kernels)}"
        self.kernels[name] = kernel
        self._assign(results, [f"{name}({', '.join(arguments)})"])

    def _branch(self, branch: Branch) -> None:
        for header, arm in zip((f"if {self._name(branch.condition)}.item():", "else:"), branch.arms, strict=True):
            with self.indented(header):
                self.block(arm.steps, arm.results)
                self._assign(self._names(branch.outputs), self._names(arm.results))

    def _loop(self, loop: Loop) -> None:
        id, kernel, shortcut = next(self._loops), self._regions.chunked(loop), self._regions.nest(loop)
        parts = [f"parts{id}_{k}" for k in range(len(loop.emitted))]
        self._assign([f"i{id}", f"n{id}"], ["0", self._limit(loop)])
        self.line(f"go{id} = n{id} > 0" + (f" and {self._name(loop.condition)}.item()" if loop.condition else ""))
        self._assign(self._names(c.current for c in loop.carried), self._names(c.initial for c in loop.carried))
        for name in parts:
            self.line(f"{name} = []")
        if kernel:
            self.line(f"size{id} = 0")
        with self.indented(f"while go{id}:"):
            if kernel:
                self._chunk(loop, id, parts, kernel)
            elif shortcut:
                self._chunk_or_iteration(loop, id, parts, shortcut)
            else:
                self._iteration(loop, id, parts, as_chunk=False)
        self._variables.update({c.final: self._name(c.current) for c in loop.carried})
        for emitted, name in zip(loop.emitted, parts, strict=True):
            joiner = self._regions.joiner(loop, emitted, chunked=bool(kernel or shortcut))
            self._call(joiner, [name, *self._join_arguments(loop, emitted)], [self._name(emitted.whole)])

    def _iteration(self, loop: Loop, id: int, parts: Sequence[str], as_chunk: bool) -> None:
        picks = _picks(loop)
        if loop.iteration in free([step for step in loop.steps if step not in picks], loop.results):
            self.line(f"{self._name(loop.iteration)} = as_tensor(i{id})")
        for pick in picks:
            self.line(f"{self._name(makes(pick)[0])} = {self._name(reads(pick)[0])}[i{id}]")
        self.block(loop.steps, loop.results, picks)
        for emitted, name in zip(loop.emitted, parts, strict=True):
            item = self._name(emitted.item)
            self.line(f"{name}.append([{item}])" if as_chunk and not emitted.concatenated else f"{name}.append({item})")
        self.line(f"again{id} = {self._name(loop.again)}.item()" if loop.again else f"again{id} = True")
        self._assign(self._names(c.current for c in loop.carried), self._names(c.next for c in loop.carried))
        self.line(f"i{id} = i{id} + 1")
        self.line(f"go{id} = again{id} and i{id} < n{id}")

    def _chunk(self, loop: Loop, id: int, parts: Sequence[str], kernel: Kernel) -> None:
        state = self._names(c.current for c in loop.carried)
        arguments = [f"i{id}", f"size{id}", f"n{id}", *state, *self._names(loop_captures(loop))]
        self._call(kernel, arguments, [f"size{id}", f"i{id}", f"go{id}", *state, *_chunks(parts)])
        self._keep_chunks(parts)

    def _chunk_or_iteration(self, loop: Loop, id: int, parts: Sequence[str], shortcut: Kernel) -> None:
        state = self._names(c.current for c in loop.carried)
        progress = [f"i{id}", f"go{id}", *state]
        offered = [f"{name}_after" for name in progress]
        arguments = [f"i{id}", f"n{id}", *state, *self._names(loop_captures(loop))]
        self._call(shortcut, arguments, [f"done{id}", *offered, *_chunks(parts)])
        with self.indented(f"if done{id}:"):
            self._assign(progress, offered)
            self._keep_chunks(parts)
        with self.indented("else:"):
            self._iteration(loop, id, parts, as_chunk=True)

    def _keep_chunks(self, parts: Sequence[str]) -> None:
        for name, chunk in zip(parts, _chunks(parts), strict=True):
            self.line(f"{name}.append({chunk})")

    def _limit(self, loop: Loop) -> str:
        if loop.limit is not None:
            return f"{self._name(loop.limit)}.item()" if loop.limit.data is None else str(int(loop.limit.data.item()))
        lengths = [self._length(extent) for extent in loop.extents] or [str(np.iinfo(np.int64).max)]
        return lengths[0] if len(lengths) == 1 else f"common_length({', '.join(lengths)})"

    def _length(self, extent: Extent) -> str:
        if extent.axis is None:
            return f"len({self._name(extent.value)})"
        if extent.value.data is not None:
            return str(extent.value.data.shape[extent.axis])
        return f"{self._name(extent.value)}.shape[{int(extent.axis)}]"

    def _join_arguments(self, loop: Loop, emitted: Emitted) -> list[str]:
        if emitted.listed:
            return self._names([emitted.before] if emitted.before else [])
        return [self._item_shape(loop, emitted.item), *([self._length(emitted.padded)] if emitted.padded else [])]

    def _item_shape(self, loop: Loop, item: Value) -> str:
        """For a loop that never runs. Where inference cannot tell, the declared shape does, and failing that 0."""
        known = {c.initial: c.current.type.shape for c in loop.carried}
        known |= {value: value.type.shape for value in reads(loop) if value.data is None and value not in known}
        extents: dict[Dim, Extent] = {
            dim: Extent(value, axis)
            for value, shape in known.items()
            for axis, dim in enumerate(shape or ())
            if isinstance(dim, str) and not value.type.containers
        }
        declared = item.declared.shape or ()
        inferred = declared if item.type.shape is None else item.type.shape
        dims = []
        for axis, dim in enumerate(inferred):
            guess = dim if isinstance(dim, int) or len(declared) != len(inferred) else declared[axis]
            dims.append(self._length(extents[dim]) if dim in extents else str(guess if isinstance(guess, int) else 0))
        return _tuple(dims)


def _chunks(parts: Sequence[str]) -> list[str]:
    return [f"{name}_chunk" for name in parts]


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _picks(loop: Loop) -> list[Step]:
    """The program takes an outer sequence's items itself, since a kernel would be handed all of it each time."""
    inner = {*(c.current for c in loop.carried), *(value for step in loop.steps for value in makes(step))}
    at = [s for s in loop.steps if isinstance(s, Node) and s.is_a("SequenceAt")]
    return [node for node in at if node.inputs[1] is loop.iteration and node.inputs[0] not in inner]
