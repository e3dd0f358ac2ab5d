"""Rewrites of a model's steps that keep its results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from op_kernels.onnx_front.tree import (
    Branch,
    Carried,
    Emitted,
    Extent,
    Loop,
    Model,
    Node,
    Step,
    Value,
    add_node,
    blocks,
    free,
    loops,
    makes,
    nodes,
    reads,
)


def prune(steps: list[Step], results: Iterable[Value]) -> None:
    """Drops what no result depends on, and what was folded."""
    live, kept = set(results), []
    for step in reversed(steps):
        if all(value.is_constant or value not in live for value in makes(step)):
            continue
        if isinstance(step, Branch):
            for arm in step.arms:
                arm.results = [value for value, output in zip(arm.results, step.outputs, strict=True) if output in live]
                prune(arm.steps, arm.results)
            step.outputs = [output for output in step.outputs if output in live]
        elif isinstance(step, Loop):
            step.emitted = [emitted for emitted in step.emitted if emitted.whole in live]
            prune(step.steps, step.results)
        live.update(reads(step))
        kept.append(step)
    steps[:] = reversed(kept)


def emit_appends(model: Model) -> None:
    """A carried sequence that a loop only appends to is emitted instead, so no iteration handles all of it."""
    empty = {output for node in nodes(model.steps) if node.is_a("SequenceEmpty") for output in node.outputs}
    for loop in loops(model.steps):
        for carried in list(loop.carried):
            if (append := _sole_append(loop, carried)) is not None:
                before = None if carried.initial in empty else carried.initial
                loop.steps.remove(append)
                loop.carried.remove(carried)
                loop.emitted.append(Emitted(reads(append)[1], carried.final, listed=True, before=before))


def _sole_append(loop: Loop, carried: Carried) -> Node | None:
    append = next((step for step in loop.steps if carried.next in makes(step)), None)
    if not isinstance(append, Node) or not append.is_a("SequenceInsert"):
        return None
    if len(reads(append)) != 2 or append.inputs[0] is not carried.current:
        return None
    others = [*free(step for step in loop.steps if step is not append), *loop.results]
    return append if carried.current not in others and others.count(carried.next) == 1 else None


def join_lists(steps: list[Step], results: Sequence[Value]) -> None:
    """A list that a loop fills only for `torch.stack` or `torch.cat` is joined by the loop."""
    for step in list(steps):
        for block in blocks(step):
            join_lists(block.steps, block.results)
        for emitted in step.emitted if isinstance(step, Loop) else ():
            if emitted.listed and emitted.before is None and emitted.whole not in results:
                _absorb_join(emitted, steps)


def _absorb_join(emitted: Emitted, steps: list[Step]) -> None:
    match [step for step in steps if emitted.whole in reads(step)]:
        case [Node() as reader] if reader.is_a("ConcatFromSequence") and len(makes(reader)) == 1:
            attributes = {attribute.name: attribute.i for attribute in reader.attributes}
            if "axis" in attributes:
                emitted.whole, emitted.axis = makes(reader)[0], attributes["axis"]
                emitted.listed = emitted.concatenated = not attributes.get("new_axis")
                steps.remove(reader)


def materialise(model: Model) -> None:
    """Data lives only in kernels, so where the program itself needs a constant or a default, a node gives it."""
    _materialise_block(model.steps)
    model.outputs = [_computed(value, model.steps) for value in model.outputs]


def _materialise_block(steps: list[Step]) -> None:
    old, steps[:] = list(steps), []
    for step in old:
        if isinstance(step, Branch):
            step.condition = _computed(step.condition, steps)
            for arm in step.arms:
                _materialise_block(arm.steps)
                arm.results = [_computed(value, arm.steps) for value in arm.results]
        elif isinstance(step, Loop):
            _materialise_header(step, steps)
            _materialise_body(step)
        steps.append(step)


def _materialise_header(loop: Loop, steps: list[Step]) -> None:
    def unless_literal(value: Value) -> Value:
        return value if value.is_constant else _computed(value, steps)

    loop.limit = loop.limit and unless_literal(loop.limit)
    loop.condition = loop.condition and _computed(loop.condition, steps)
    loop.extents = [Extent(unless_literal(extent.value), extent.axis) for extent in loop.extents]
    for carried in loop.carried:
        carried.initial = _computed(carried.initial, steps)


def _materialise_body(loop: Loop) -> None:
    _materialise_block(loop.steps)
    loop.again = loop.again and _computed(loop.again, loop.steps)
    idle = next(nodes(loop.steps), None) is None  # a loop that calls no op could not be cancelled
    for carried in loop.carried:
        carried.next = _computed(carried.next, loop.steps, always=idle)
    for emitted in loop.emitted:
        emitted.item = _computed(emitted.item, loop.steps, always=idle)


def _computed(value: Value, steps: list[Step], always: bool = False) -> Value:
    if value.data is None and not always:
        return value
    copy = add_node(steps, "Identity", value, name=value.name)
    copy.declared = value.declared
    return copy
