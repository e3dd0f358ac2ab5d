"""Reserves each place's resources in a placement group, and says why when that cannot be done."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_runtime.launchers.base import Seat, Unschedulable

_TOKEN_BUNDLE = {"memory": 2.0**20}  # a bundle cannot be empty, and a CPU share would limit the number of places
_BUSY_SECONDS = 8  # how long resources that are in use may take to come free, on a cluster that cannot grow
_POLL_SECONDS = 0.25
logger = logging.getLogger("ray_runtime")


class Reservations:
    def __init__(self, spread: bool, start_timeout: float) -> None:
        self._strategy = "SPREAD" if spread else "PACK"
        self._start_timeout = start_timeout
        self._groups: list[PlacementGroup] = []
        self._bundles: dict[tuple[str, int], tuple[PlacementGroup, int]] = {}

    def reserve(self, seats: list[Seat]) -> None:
        new = {(seat.place, seat.replica): seat for seat in seats if (seat.place, seat.replica) not in self._bundles}
        if not new:
            return
        selectors = [dict(seat.options.label_selector) for seat in new.values()]
        bundles = [seat.options.demand or dict(_TOKEN_BUNDLE) for seat in new.values()]
        group = placement_group(bundles, self._strategy, bundle_label_selector=selectors if any(selectors) else None)
        self._groups.append(group)
        self._bundles.update({key: (group, index) for index, key in enumerate(new)})
        self.wait(lambda seconds: _is_placed(group, seconds), list(new.values()), _BUSY_SECONDS)

    def options(self, seat: Seat) -> dict[str, Any]:
        """Ray's options for one of the actors that share a place."""
        group, index = self._bundles[seat.place, seat.replica]
        amounts = {name: _part(amount, seat.share) for name, amount in seat.options.demand.items()}
        return {
            "num_cpus": amounts.pop("CPU", 0),
            "num_gpus": amounts.pop("GPU", 0),
            "memory": int(amounts.pop("memory", 0)) or None,
            "resources": {name: amount for name, amount in amounts.items() if amount},
            "runtime_env": dict(seat.options.runtime_env) or None,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
        }

    def wait_for_actor(self, is_ready: Callable[[float], bool], seat: Seat) -> None:
        """An actor may be slow to start, but after a node has died its bundle may have nowhere to go."""
        group, index = self._bundles[seat.place, seat.replica]

        def has_a_node(seconds: float) -> bool:
            return is_ready(seconds) or bool(ray.util.placement_group_table(group)["bundles_to_node_id"].get(index))

        deadline = time.monotonic() + self._start_timeout
        while not is_ready(_POLL_SECONDS):
            self.wait(has_a_node, [seat], _BUSY_SECONDS)
            if time.monotonic() > deadline:
                raise Unschedulable(f'the actor at place "{seat.place}" did not start within start_timeout')

    def wait(self, is_ready: Callable[[float], bool], seats: list[Seat], patience: float) -> None:
        start, has_told = time.monotonic(), False
        while not is_ready(_POLL_SECONDS):
            unmet, waited = _unmet(seats), time.monotonic() - start
            can_grow = is_autoscaling()
            if waited > self._start_timeout or (not can_grow and (unmet or waited > patience)):
                gave_up = f" Gave up after {waited:.0f} s (start_timeout)." if can_grow else ""
                raise Unschedulable((unmet or _in_use(seats)) + gave_up)
            if not has_told and (can_grow or waited > 2):
                has_told = True
                limit = self._start_timeout if can_grow else patience
                logger.warning("Waiting up to %.0f s for the cluster: %s", limit, unmet or _in_use(seats))

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def is_autoscaling() -> bool:
    """Whether the cluster's configuration lets it add a node."""
    if ray.util.client.ray.is_connected():
        return True  # a client cannot read the configuration
    config = ray._private.state.state.get_cluster_config()
    most = [group.max_count for group in config.node_group_configs] if config else []
    return -1 in most or sum(most) > len(ray.nodes())


def _is_placed(group: PlacementGroup, seconds: float) -> bool:
    """Polls, because `group.ready()` runs a task, and so waits for a worker to start."""
    deadline = time.monotonic() + seconds
    while ray.util.placement_group_table(group)["state"] != "CREATED":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _part(amount: float, share: float) -> float:
    """Ray counts in ten-thousandths, and wants amounts above 1 whole."""
    part = amount * share
    return amount if share == 1 else int(part) if part >= 1 else int(part * 10_000) / 10_000


def _unmet(seats: list[Seat]) -> str | None:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    for seat in seats:
        selector, demand = seat.options.label_selector, seat.options.demand
        matching = [node["Resources"] for node in nodes if _matches(node.get("Labels", {}), selector)]
        if not matching:
            return f'place "{seat.place}" needs a node with the labels {dict(selector)}, and there is none.'
        if not any(all(total.get(name, 0) >= amount for name, amount in demand.items()) for total in matching):
            most = {name: max(total.get(name, 0) for total in matching) for name in demand}
            return f'place "{seat.place}" needs {demand}, and no node has that. The most on any node is {most}.'
    for name, amount in _total(seats).items():
        if amount > (total := sum(node["Resources"].get(name, 0) for node in nodes)):
            return f"the places need {amount:g} of {name!r} in all, and the cluster has {total:g}."
    return None


def _in_use(seats: list[Seat]) -> str:
    free = ray.available_resources()
    names = ", ".join(dict.fromkeys(f'"{seat.place}"' for seat in seats if seat.options.demand))
    return (
        f"places {names} need {_total(seats)}, and free now is { {name: free.get(name, 0) for name in _total(seats)} }."
    )


def _total(seats: list[Seat]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for seat in seats:
        total.update(seat.options.demand)
    return dict(total)


def _matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    """Ray's selectors are `value`, `in(a, b)`, and either after `!`."""
    for key, wanted in selector.items():
        values = wanted.removeprefix("!")
        allowed = [part.strip() for part in values[3:-1].split(",")] if values.startswith("in(") else [values]
        if (labels.get(key) in allowed) == wanted.startswith("!"):
            return False
    return True
