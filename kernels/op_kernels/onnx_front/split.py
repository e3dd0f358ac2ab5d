"""Spreads a model's nodes over places.

The nodes, those inside bodies too, are taken in running order and cut into consecutive parts. Among the
cuts that nearly balance the weights, the ones that the least data crosses win. Carried state counts as
crossing any cut between where it is read and where its next value is made, so it stays at one place.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from op_kernels.identity import Array
from op_kernels.onnx_front.flows import MESSAGE, Flow, find_flows
from op_kernels.onnx_front.tree import Model, Node, Value, loops, makes, nodes, reads

_SLACK = 1.1  # how much heavier than it has to be the heaviest place may get, for a cheaper cut
_NODE_BYTES = 64  # so that a model with no weights is divided by its nodes
_GIANT_FROM, _GIANT_SHARE = 2**20, 0.95

Weights = dict[Value, int]  # the bytes of each constant that one node reads


def split(model: Model, places: int) -> int:
    """Sets each node's place. Returns how many places are used: a place needs a node."""
    order = list(nodes(model.steps))
    places = max(1, min(places, len(order)))
    if places > 1:
        flows, weights = find_flows(model), [_weights(node) for node in order]
        capacity = _least_capacity(weights, places)
        earliest = _earliest_starts(_capped(weights, capacity), capacity * _SLACK)
        for place, start in enumerate(_cheapest_cuts(earliest, _cut_costs(order, flows), places)):
            for node in order[start:]:
                node.place = place
        _follow_data(order, flows)
    return places


def deciding_place(model: Model) -> int:
    """Where the program belongs: with the condition of a loop that is cut, which saves two messages an iteration."""
    for loop in loops(model.steps):
        if len({node.place for node in nodes(loop.steps)}) > 1:
            return next((node.place for node in nodes(loop.steps) if loop.again in makes(node)), 0)
    return 0


def _weights(node: Node) -> Weights:
    return {value: value.data.nbytes for value in reads(node) if value.data is not None}


def _capped(weights: Sequence[Weights], capacity: int) -> list[Weights]:
    """A giant tensor counts as one full place, so that the others are still balanced among the rest."""
    cap = max(_GIANT_FROM, int(capacity * _GIANT_SHARE))
    return [{value: min(size, cap) for value, size in needed.items()} for needed in weights]


def _least_capacity(weights: Sequence[Weights], places: int) -> int:
    total = sum(_NODE_BYTES + sum(needed.values()) for needed in weights)
    return bisect_left(range(total), True, key=lambda size: _parts_needed(_capped(weights, size), size) <= places)


def _parts_needed(weights: Sequence[Weights], capacity: int) -> float:
    parts, load, held = 1, 0, set[Value]()
    for needed in weights:
        load += _NODE_BYTES + sum(size for value, size in needed.items() if value not in held)
        if load > capacity:
            parts, load, held = parts + 1, _NODE_BYTES + sum(needed.values()), set()
        if load > capacity:
            return np.inf
        held.update(needed)
    return parts


def _earliest_starts(weights: Sequence[Weights], capacity: float) -> list[int]:
    """For each end, the first node from which a part fits. A weight counts once, however many nodes share it."""
    starts, start, load, users = [0], 0, 0, Counter[Value]()
    for needed in weights:
        load += _NODE_BYTES + sum(size for value, size in needed.items() if not users[value])
        users.update(needed.keys())
        while load > capacity:
            users.subtract(weights[start].keys())
            load -= _NODE_BYTES + sum(size for value, size in weights[start].items() if not users[value])
            start += 1
        starts.append(start)
    return starts


def _cut_costs(order: Sequence[Node], flows: Sequence[Flow]) -> Array:
    """The cost of a cut before each node."""
    position = {node: index for index, node in enumerate(order)}
    costs = np.zeros(len(order) + 1)
    for flow in flows:
        touched = [position[node] for node in flow.nodes]
        costs[(0 if flow.from_caller else min(touched)) + 1 : max(touched) + 1] += flow.cost
    return costs


def _cheapest_cuts(earliest: Sequence[int], costs: Array, places: int) -> list[int]:
    """Where each part starts. `best[end]` is the least cost of the parts so far, if they stop before `end`."""
    best, choices = np.array([0.0] + [np.inf] * (len(costs) - 1)), []
    for _ in range(places):
        chosen = [0] + [earliest[end] + int(best[earliest[end] : end].argmin()) for end in range(1, len(costs))]
        best = best[chosen] + costs
        best[0] = np.inf
        choices.append(chosen)
    starts = [len(costs) - 1]
    for chosen in reversed(choices):
        starts.insert(0, chosen[starts[0]])
    return starts[:-1]


def _follow_data(order: Sequence[Node], flows: Sequence[Flow]) -> None:
    """Moves light nodes to their data: a Shape near the start must not pull a late layer's cache across."""
    flows_of = defaultdict[Node, list[Flow]](list)
    for flow in flows:
        for node in dict.fromkeys(flow.nodes):
            flows_of[node].append(flow)
    light = [node for node in order if sum(_weights(node).values()) < MESSAGE]
    population = Counter(node.place for node in order)
    while sum(_move(node, flows_of[node], population) for node in light):
        pass


def _move(node: Node, flows: Sequence[Flow], population: Counter[int]) -> bool:
    def cost_at(place: int) -> float:
        node.place = place
        return sum(flow.cost * flow.crossings() for flow in flows)

    home = node.place
    if population[home] == 1 or not any(flow.crossings() for flow in flows):
        return False
    staying, best = cost_at(home), min(sorted(population), key=cost_at)
    # A move may add a round trip, so it must save more than one.
    worthwhile = staying - cost_at(best) > 2 * MESSAGE * max(flow.times for flow in flows)
    node.place = best if worthwhile else home
    population.update({home: -1})
    population.update({node.place: 1})
    return worthwhile
