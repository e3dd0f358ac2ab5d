"""Forms of ops that onnxruntime loads, and then refuses or gets wrong. A trial load cannot find these."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from op_kernels.descriptor import Descriptor, Op
from op_kernels.value_type import Dim, Shape

Shapes = Sequence[Shape]  # of an op's inputs; () where one is left out, or its rank is unknown


def known_gap(descriptor: Descriptor) -> str | None:
    shapes = {port.id: port.type.shape or () for port in (*descriptor.inputs, *descriptor.constants)}
    for op in descriptor.ops:
        if not op.domain and op.type in _GAPS:
            applies, form = _GAPS[op.type]
            if applies(op, [shapes.get(id, ()) for id in (*op.inputs, "", "", "")]):
                return f"does not run {op.type} {form}"
    return None


def _dilated_and_padded(op: Op, shapes: Shapes) -> bool:
    implicit = op.attributes.get("auto_pad", "").startswith("SAME") or op.attributes.get("ceil_mode", 0)
    return bool(implicit) and max(op.attributes.get("dilations", [1])) > 1


def _zero_point_per_channel(op: Op, shapes: Shapes) -> bool:
    return any(dim != 1 for dim in shapes[3])


def _over_three_axes(op: Op, shapes: Shapes) -> bool:
    return len(op.attributes.get("kernel_shape", ())) > 3


def _short_mask(op: Op, shapes: Shapes) -> bool:
    keys, mask = shapes[1], shapes[3]
    return len(keys) > 1 and bool(mask) and _is_less(mask[-1], keys[-2])


def _is_less(one: Dim, other: Dim) -> bool:
    return isinstance(one, int) and isinstance(other, int) and 1 < one < other


_GAPS: dict[str, tuple[Callable[[Op, Shapes], bool], str]] = {
    "Attention": (_short_mask, "with a mask shorter than the keys"),
    "AveragePool": (_dilated_and_padded, "correctly with both dilations and implicit padding"),
    "ConvInteger": (_zero_point_per_channel, "with a zero point for each channel"),
    "MaxUnpool": (_over_three_axes, "over more than three axes"),
}
