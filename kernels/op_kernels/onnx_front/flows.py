"""Which nodes each value ties together, and what it costs to put them at different places."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from op_kernels.onnx_front.sizes import estimate_sizes
from op_kernels.onnx_front.tree import Branch, Loop, Model, Node, Value, Visitor, makes, reads

MESSAGE = 4096  # what sending anything costs, in bytes
_ITERATIONS = 32  # assumed of every loop


@dataclass(eq=False)
class Flow:
    nodes: list[Node]  # those that make or read the value
    size: int
    times: int  # in one run
    from_caller: bool  # then it starts at the first place

    @property
    def cost(self) -> float:
        return float((self.size + MESSAGE) * self.times)

    def crossings(self) -> int:
        return len({node.place for node in self.nodes} | ({0} if self.from_caller else set())) - 1


def find_flows(model: Model) -> list[Flow]:
    sizes, ties = estimate_sizes(model), _Ties()
    ties.times.update(dict.fromkeys(model.inputs, 1))
    ties.block(model.steps)
    flows = []
    for value, times in ties.times.items():
        if readers := ties.readers_of(value):
            makers = list(ties.makers_of(value, set()))
            flows.append(Flow([*makers, *readers], sizes.get(value, 0), times, value.is_input and value.data is None))
    return flows


class _Ties(Visitor):
    def __init__(self) -> None:
        self.times: dict[Value, int] = {}
        self._repeats = 1  # of the steps being visited
        self._maker: dict[Value, Node] = {}
        self._sources: dict[Value, list[Value]] = {}  # for a value that control flow only passes on
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self._starts: defaultdict[Value, list[Value]] = defaultdict(list)  # the state that a value is the start of

    def makers_of(self, value: Value, seen: set[Value]) -> Iterator[Node]:
        if value in self._maker:
            yield self._maker[value]
        elif value not in seen:
            seen.add(value)
            for source in self._sources.get(value, []):
                yield from self.makers_of(source, seen)

    def readers_of(self, value: Value) -> list[Node]:
        return [*self._readers[value], *(node for state in self._starts[value] for node in self.readers_of(state))]

    def node(self, node: Node) -> None:
        self._count(makes(node))
        self._maker.update(dict.fromkeys(makes(node), node))
        for value in reads(node):
            self._readers[value].append(node)

    def branch(self, branch: Branch) -> None:
        self._count(branch.outputs)
        for arm in branch.arms:
            self.block(arm.steps)
        for output, *results in zip(branch.outputs, *(arm.results for arm in branch.arms), strict=True):
            self._sources[output] = results

    def loop(self, loop: Loop) -> None:
        self._count(makes(loop))
        self._repeats *= _ITERATIONS
        self.block(loop.steps)
        self._count([carried.current for carried in loop.carried])
        self._repeats //= _ITERATIONS
        for carried in loop.carried:
            self._sources[carried.current] = self._sources[carried.final] = [carried.next]
            self._starts[carried.initial].append(carried.current)
        for emitted in loop.emitted:
            self._sources[emitted.whole] = [emitted.item]

    def _count(self, values: Sequence[Value]) -> None:
        self.times.update(dict.fromkeys(values, self._repeats))
