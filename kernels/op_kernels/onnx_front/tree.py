"""A model as nested steps. Values are objects, so names and scopes no longer matter.

Invariant: steps are in an order in which they can run. Loop, Scan and SequenceMap are all a `Loop`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from op_kernels.backend import Choice
from op_kernels.identity import Array
from op_kernels.value_type import Type


@dataclass(eq=False)
class Value:
    name: str = ""
    type: Type = field(default_factory=Type)  # what is sure to hold
    declared: Type = field(default_factory=Type)  # what the model claims: inside a loop its shape may be false
    data: Array | None = None  # of a constant, or the default of an input
    is_input: bool = False

    @property
    def is_constant(self) -> bool:
        return self.data is not None and not self.is_input


@dataclass(eq=False)
class Node:
    op_type: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: tuple[onnx.AttributeProto, ...] = ()
    domain: str = ""
    name: str = ""
    aliases: dict[str, Value] = field(default_factory=dict)  # outer values that its graph attributes read
    place: int = 0
    choice: Choice | None = None

    def is_a(self, op_type: str) -> bool:
        return (self.domain, self.op_type) == ("", op_type)


@dataclass(eq=False)
class Arm:
    steps: list[Step]
    results: list[Value]


@dataclass(eq=False)
class Branch:
    name: str
    condition: Value
    arms: tuple[Arm, Arm]  # then, else
    outputs: list[Value]


@dataclass(frozen=True)
class Extent:
    """The length of a tensor's axis or, with no axis, of a sequence."""

    value: Value
    axis: int | None = None


@dataclass(eq=False)
class Carried:
    initial: Value
    current: Value
    next: Value
    final: Value


@dataclass(eq=False)
class Emitted:
    """One item from each iteration, stacked along `axis` or, if `listed`, added to the sequence `before`.

    If `concatenated` too, the result is that list's items, joined along `axis`.
    """

    item: Value
    whole: Value
    axis: int = 0
    reverse: bool = False
    padded: Extent | None = None
    listed: bool = False
    before: Value | None = None
    concatenated: bool = False


@dataclass(eq=False)
class Loop:
    name: str
    iteration: Value = field(default_factory=lambda: Value("iteration", Type("int64", ())))
    steps: list[Step] = field(default_factory=list)
    carried: list[Carried] = field(default_factory=list)
    emitted: list[Emitted] = field(default_factory=list)
    limit: Value | None = None
    extents: list[Extent] = field(default_factory=list)  # all equal, and the limit unless there is another
    condition: Value | None = None  # whether to begin
    again: Value | None = None

    @property
    def results(self) -> list[Value]:
        """What an iteration gives."""
        return present([self.again, *(c.next for c in self.carried), *(e.item for e in self.emitted)])


Step = Node | Branch | Loop


@dataclass(eq=False)
class Model:
    name: str
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    output_names: list[str]
    opsets: dict[str, int]


class Visitor(ABC):
    """Goes through steps in running order. Its methods go into what is nested, as often as they need to."""

    def block(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Node):
                self.node(step)
            elif isinstance(step, Branch):
                self.branch(step)
            else:
                self.loop(step)

    @abstractmethod
    def node(self, node: Node) -> None: ...

    @abstractmethod
    def branch(self, branch: Branch) -> None: ...

    @abstractmethod
    def loop(self, loop: Loop) -> None: ...


def constant(data: object, name: str = "") -> Value:
    array = np.asarray(data)
    array.setflags(write=False)
    return Value(name, Type.of(array), data=array)


def add_node(steps: list[Step], op_type: str, *inputs: Value, name: str = "", **attributes: int) -> Value:
    output = Value(name)
    protos = tuple(helper.make_attribute(key, value) for key, value in attributes.items())
    steps.append(Node(op_type, list(inputs), [output], protos, name=name))
    return output


def present(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in values if value is not None]


def blocks(step: Step) -> tuple[Arm | Loop, ...]:
    """What is nested in a step: each has `steps` and `results`."""
    if isinstance(step, Branch):
        return step.arms
    return (step,) if isinstance(step, Loop) else ()


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks(step):
            yield from walk(block.steps)


def nodes(steps: Iterable[Step]) -> Iterator[Node]:
    return (step for step in walk(steps) if isinstance(step, Node))


def loops(steps: Iterable[Step]) -> list[Loop]:
    return [step for step in walk(steps) if isinstance(step, Loop)]


def makes(step: Step) -> list[Value]:
    if isinstance(step, Loop):
        return [*(c.final for c in step.carried), *(e.whole for e in step.emitted)]
    return present(step.outputs)


def reads(step: Step) -> list[Value]:
    """The values from outside a step that it needs, each once."""
    if isinstance(step, Node):
        found = [*present(step.inputs), *step.aliases.values()]
    elif isinstance(step, Branch):
        found = [step.condition, *(value for arm in step.arms for value in free(arm.steps, arm.results))]
    else:
        extents = [*step.extents, *(e.padded for e in step.emitted if e.padded)]
        header = [step.limit, step.condition, *(c.initial for c in step.carried), *(e.before for e in step.emitted)]
        found = [*present(header), *(extent.value for extent in extents), *captures(step)]
    return list(dict.fromkeys(found))


def free(steps: Iterable[Step], results: Iterable[Value] = ()) -> list[Value]:
    """The values that the steps and results need and do not make."""
    needed: dict[Value, None] = {}
    made: set[Value] = set()
    for step in steps:
        needed.update(dict.fromkeys(reads(step)))
        made.update(makes(step))
    return [value for value in needed | dict.fromkeys(results) if value not in made]


def captures(loop: Loop) -> list[Value]:
    own = {loop.iteration, *(c.current for c in loop.carried)}
    return [value for value in free(loop.steps, loop.results) if value not in own]
