"""Reserves each place's resources in a placement group, and waits only for as long as waiting can help."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group, validate_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_runtime.launchers import ray_capacity
from ray_runtime.launchers.base import Died, Seat, Unschedulable

_TOKEN_BUNDLE = {"memory": 2.0**20}  # a bundle cannot be empty, and a CPU share would limit the number of places
_BUSY_SECONDS = 8  # how long resources that are in use may take to come free, on a cluster that cannot grow
_QUIET_SECONDS = 2  # before such a wait is mentioned
_POLL_SECONDS = 0.25
logger = logging.getLogger("ray_runtime")
IsReady = Callable[[float], bool]  # waits up to so many seconds


class _Bundle(NamedTuple):
    group: PlacementGroup
    position: int
    seats: list[Seat]  # one for each bundle of the group, which Ray places all together or not at all


class _Outlook(NamedTuple):
    reason: str  # why there is no room yet
    helper: str  # what may change that
    quiet: float  # seconds before the user is told
    limit: float  # and before we give up


class Reservations:
    def __init__(self, spread: bool, start_timeout: float) -> None:
        self._strategy = "SPREAD" if spread else "PACK"
        self._start_timeout = start_timeout
        self._groups: list[PlacementGroup] = []
        self._bundles: dict[tuple[str, int], _Bundle] = {}
        self._moving = threading.Lock()

    def reserve(self, seats: list[Seat]) -> None:
        if new := {_key(seat): seat for seat in seats if _key(seat) not in self._bundles}:
            self._add_group(list(new.values()))

    def options(self, seat: Seat) -> dict[str, Any]:
        """Ray's options for one of the actors that share a place."""
        group, index, _ = self._bundles[_key(seat)]
        amounts = {name: _part(amount, seat.share) for name, amount in seat.options.demand.items()}
        return {
            "num_cpus": amounts.pop("CPU", 0),
            "num_gpus": amounts.pop("GPU", 0),
            "memory": int(amounts.pop("memory", 0)) or None,
            "resources": {name: amount for name, amount in amounts.items() if amount},
            "runtime_env": dict(seat.options.runtime_env) or None,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
        }

    def wait_for_actor(self, is_ready: IsReady, seat: Seat) -> None:
        """An actor may be slow to start, but after a node has died its bundle may have nowhere to go."""
        bundle, deadline = self._bundles[_key(seat)], time.monotonic() + self._start_timeout
        while not is_ready(2 * _POLL_SECONDS):
            has_a_node = functools.partial(_is_ready_or_has_a_node, is_ready, bundle)
            if not has_a_node(0) and _is_held_back(seat, bundle):
                self._move_out(seat, bundle)
                raise Died("its node died")  # so that it is started again, in its new bundle
            self._wait_for_room(has_a_node, bundle.seats)
            if time.monotonic() > deadline:
                limit = f"{self._start_timeout:g} s (start_timeout)"
                raise Unschedulable(f'the actor at place "{seat.place}" did not start within {limit}.')

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def _add_group(self, seats: list[Seat]) -> None:
        self._groups.append(group := self._request(seats))
        ready = group.ready()
        self._wait_for_room(lambda seconds: bool(ray.wait([ready], timeout=seconds)[0]), seats)
        self._bundles.update({_key(seat): _Bundle(group, index, seats) for index, seat in enumerate(seats)})

    def _move_out(self, seat: Seat, bundle: _Bundle) -> None:
        with self._moving:  # unfused, several actors share the bundle
            if self._bundles[_key(seat)] is bundle:
                self._add_group([seat])

    def _request(self, seats: list[Seat]) -> Any:
        for seat in seats:
            with checked_by_ray(seat):
                validate_placement_group([_bundle_of(seat)], bundle_label_selector=[dict(seat.options.label_selector)])
        selectors = [dict(seat.options.label_selector) for seat in seats]
        bundles = [_bundle_of(seat) for seat in seats]
        return placement_group(bundles, self._strategy, bundle_label_selector=selectors if any(selectors) else None)

    def _wait_for_room(self, is_ready: IsReady, seats: list[Seat]) -> None:
        start, has_told = time.monotonic(), False
        while not is_ready(_POLL_SECONDS):
            outlook, waited = self._outlook(seats), time.monotonic() - start
            if waited >= outlook.limit and not is_ready(0):
                gave_up = f" Gave up after {outlook.limit:g} s (start_timeout)."
                raise Unschedulable(outlook.reason + gave_up * (outlook.limit == self._start_timeout))
            if not has_told and waited > outlook.quiet:
                has_told = True
                logger.warning("Waiting up to %g s for the %s: %s", outlook.limit, outlook.helper, outlook.reason)

    def _outlook(self, seats: list[Seat]) -> _Outlook:
        unmet = ray_capacity.unmet(seats)
        reason = unmet or ray_capacity.in_use(seats)
        if not unmet and not any(seat.options.demand for seat in seats):  # they fit anywhere, so Ray is only slow
            return _Outlook(reason, "cluster", _BUSY_SECONDS, self._start_timeout)
        if ray_capacity.is_autoscaling():
            return _Outlook(reason, "autoscaler", 0 if unmet else _QUIET_SECONDS, self._start_timeout)
        return _Outlook(reason, "cluster", _QUIET_SECONDS, 0 if unmet else min(_BUSY_SECONDS, self._start_timeout))


@contextlib.contextmanager
def checked_by_ray(seat: Seat) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f'Ray refuses the options of place "{seat.place}": {error}') from None


def _bundle_of(seat: Seat) -> dict[str, float]:
    return seat.options.demand or dict(_TOKEN_BUNDLE)


def _key(seat: Seat) -> tuple[str, int]:
    return seat.place, seat.replica


def _is_ready_or_has_a_node(is_ready: IsReady, bundle: _Bundle, seconds: float) -> bool:
    nodes = ray.util.placement_group_table(bundle.group)["bundles_to_node_id"]
    return bool(nodes.get(bundle.position)) or is_ready(seconds)


def _is_held_back(seat: Seat, bundle: _Bundle) -> bool:
    """By another place of its group. One that needs resources stays: Ray could later reserve them a second time."""
    return not seat.options.demand and not ray_capacity.unmet([seat]) and bool(ray_capacity.unmet(bundle.seats))


def _part(amount: float, share: float) -> float:
    """Ray counts in ten-thousandths, and wants amounts above 1 whole."""
    part = round(amount * share, 9)
    return amount if share == 1 else int(part) if part >= 1 else int(part * 10_000) / 10_000
