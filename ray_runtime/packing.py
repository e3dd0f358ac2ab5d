"""Packs each host's part of a plan."""

from __future__ import annotations

from typing import Any

from control_flow.specs import Definition
from ray_runtime.pickling import Pickler, Purpose, without_arguments
from ray_runtime.pipeline import Addition
from ray_runtime.plan import HostPlan, Plan
from ray_runtime.shipment import Methods, Shipment
from ray_runtime.survey import Survey, pickled
from ray_runtime.transport.codec import IN_MESSAGE_LIMIT, arrow_buffer


def pack(plan: Plan, survey: Survey, host: HostPlan, addition: Addition) -> Shipment:
    """Large buffers are views of the user's arrays: the launcher takes its own copy."""

    def dumps(purpose: Purpose, value: Any, name: str) -> list[Any]:
        parts = pickled(pickler := Pickler(purpose, survey.chosen, host.place), value, f"`{name}`")
        survey.refuse_shared_generators(pickler)
        return [bytes(part) if len(part) <= IN_MESSAGE_LIMIT else arrow_buffer(part) for part in parts]

    shipment = Shipment(dict(plan.routes) if host.control else {}, actors=dict(host.lone_actors))
    if addition.programs:
        programs = {plan.routes[program.key].index: program for program in addition.programs}
        contents = programs, host.control[-1].at_home(), host.control[-1].entrances
        shipment.programs = dumps(Purpose.PROGRAM, contents, addition.programs[0].name)
    methods: dict[Definition, Methods] = {}
    for op in addition.ops:
        methods.setdefault(op.definition, []).append((plan.routes[op.key].index, op.method, op.contract))
    if methods:
        bare = [(without_arguments(definition), its_methods) for definition, its_methods in methods.items()]
        shipment.ops = dumps(Purpose.OP, bare, "` or `".join(definition.name for definition in methods))
    for definition in methods:
        if definition.constructor is not None:
            parts = dumps(Purpose.OP, definition.constructor, definition.name)
            # The store's pages are small. NumPy's own are huge, which makes products with weights a third faster.
            shipment.constructors[definition.uid] = parts, not definition.copies_its_weights
    return shipment
