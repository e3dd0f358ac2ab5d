"""Draws each peer's time over ours, with its target."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import Comparison, number

STYLES = {True: ("#2a7ab0", "target met"), False: ("#d9730d", "target missed"), None: ("#a5adb5", "no target")}


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.24 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for y, comparison in enumerate(comparisons):
        ratio, target = comparison.ratio, comparison.target
        axes.barh(y, ratio - 1, left=1, height=0.7, color=STYLES[comparison.is_met][0])
        axes.text(max(ratio, target or 1, 1) * 1.08, y, f"{number(ratio)}x", va="center", fontsize=8)
    targets = [(c.target, y) for y, c in enumerate(comparisons) if c.target]
    marks = axes.scatter([x for x, _ in targets], [y for _, y in targets], 90, "black", "|", label="target", zorder=3)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xscale="log", xlabel="the peer's median time over ours (right of 1: ray-runtime is faster)")
    axes.set(xlim=(axes.get_xlim()[0] / 1.3, axes.get_xlim()[1] * 1.6), ylim=(len(comparisons) - 0.4, -0.6))
    axes.set_yticks(range(len(comparisons)), [f"{c.row.key} vs {c.peer}" for c in comparisons], fontsize=8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=label) for colour, label in STYLES.values()]
    figure.legend(handles=[*patches, marks], loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
