"""Compares figures with their targets, and writes them as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.rows import PROCESSES, RAY, Row
from benchmarks.timing import Figures

NO_SLOWER = 0.95  # two runs of the same code differ by about this much
Measured = Sequence[tuple[Row, Mapping[str, Figures]]]


class Comparison(NamedTuple):
    row: Row
    ours: Figures
    peer: str
    theirs: Figures
    target: float | None

    @property
    def ratio(self) -> float:
        return self.theirs["median"] / self.ours["median"]

    @property
    def is_met(self) -> bool | None:
        return None if self.target is None else self.ratio >= self.target


def against_peers(measured: Measured) -> Iterator[Comparison]:
    for row, figures in measured:
        for peer in row.peers:
            if row.modes[0] in figures and peer.name in figures:
                yield Comparison(row, figures[row.modes[0]], peer.name, figures[peer.name], peer.target)


def between_modes(measured: Measured) -> Iterator[Comparison]:
    for row, figures in measured:
        if RAY in figures and "median" in figures.get(PROCESSES, {}):
            yield Comparison(row, figures[PROCESSES], "Ray mode", figures[RAY], NO_SLOWER)


def tables(measured: Measured) -> str:
    timed = ["Row", "Work", "Median", "p99", "Peer", "Its median", "Its p99", "Ratio", "Target", "Result"]
    sections = [
        _table("Against peers", timed, map(_comparison_cells, against_peers(measured))),
        _table("Limits", ["Row", "Work", "Mode", "Figure", "Measured", "At most", "Result"], _limit_cells(measured)),
        _table("Multiprocessing against the Ray mode", timed, map(_comparison_cells, between_modes(measured))),
    ]
    return "\n\n".join(filter(None, sections))


def duration(seconds: float) -> str:
    unit, scale = next((pair for pair in [("s", 1), ("ms", 1e-3), ("µs", 1e-6)] if seconds >= pair[1]), ("ns", 1e-9))
    return f"{number(seconds / scale)} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _comparison_cells(comparison: Comparison) -> list[str]:
    row, ours, peer, theirs, target = comparison
    ratios = [f"{number(comparison.ratio)}x", "" if target is None else f"{target:.2g}x"]
    return [f"`{row.key}`", row.title, *_times(ours), peer, *_times(theirs), *ratios, _verdict(comparison.is_met)]


def _limit_cells(measured: Measured) -> Iterator[list[str]]:
    for row, figures in measured:
        for limit in row.limits:
            for mode in (mode for mode in row.modes if limit.figure in figures.get(mode, {})):
                value = figures[mode][limit.figure]
                outcome = [number(value), number(limit.at_most), _verdict(value <= limit.at_most)]
                yield [f"`{row.key}`", row.title, mode, limit.label, *outcome]


def _times(figures: Figures) -> list[str]:
    return [duration(figures["median"]), duration(figures["p99"])]


def _verdict(is_met: bool | None) -> str:
    return {True: "met", False: "**missed**", None: ""}[is_met]


def _table(heading: str, columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([f"### {heading}\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *lines]) * bool(
        lines
    )
