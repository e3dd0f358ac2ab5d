"""What a benchmark declares: its work, its peers and its targets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.timing import Figures, Timer

RAY, PROCESSES = "ray", "multiprocessing"
Measure = Callable[[Timer], Figures]


@dataclass(frozen=True)
class Peer:
    name: str
    measure: Measure
    target: float | None = None  # the least that its median over ours may be
    alone: bool = False  # it is never idle, or needs all the CPUs, so it cannot take turns with the others


@dataclass(frozen=True)
class Limit:
    figure: str
    label: str
    at_most: float


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    ours: Callable[[str, Timer], Figures]  # takes the mode
    peers: Sequence[Peer] = ()
    limits: Sequence[Limit] = ()
    modes: Sequence[str] = (RAY, PROCESSES)  # peers are compared with the first
    across_nodes: bool = False

    @property
    def systems(self) -> dict[str, Measure]:
        return {mode: partial(self.ours, mode) for mode in self.modes} | {p.name: p.measure for p in self.peers}
