"""Finds the loop state that scatters may change where it lies, so that `out[i] = row` costs only a row."""

from dataclasses import dataclass, field

import onnx

from op_kernels.to_onnx import graphs_in

_SCATTERS = ("ScatterND", "ScatterElements")


@dataclass
class Overwrites:
    """Nodes of one body, each known by its outputs."""

    writers: set[str] = field(default_factory=set)  # these overwrite their first input
    readers: set[str] = field(default_factory=set)  # these read it before that, so their results must not be views

    def admit(self, body: onnx.GraphProto, current: str, following: str) -> bool:
        """Whether a chain of scatters leads from a state to its next value, each the last to read its data."""
        writers, readers = set[str](), set[str]()
        while current != following:
            *earlier, last = [node for node in body.node if current in names_read(node)] or [None]
            if last is None or last.op_type not in _SCATTERS or last.input[0] != current or current in last.input[1:]:
                return False
            if any(output.name == current for output in body.output):
                return False
            readers.update(name for node in earlier for name in node.output)
            writers.add(current := last.output[0])
        self.writers |= writers
        self.readers = (self.readers | readers) - self.writers
        return bool(writers)


def names_read(node: onnx.NodeProto) -> list[str]:
    """The values whose elements a node reads, in its bodies too."""
    graphs = [graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs_in(attribute.g)]
    nodes = [node, *(inner for graph in graphs for inner in graph.node)]
    names = [name for inner in nodes if inner.op_type not in ("Shape", "Size") for name in inner.input]
    return names + [output.name for graph in graphs for output in graph.output]
