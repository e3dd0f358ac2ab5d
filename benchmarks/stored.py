"""Keeps the latest figures of each row, and rewrites the page from all of them."""

from __future__ import annotations

import datetime
import json
import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks import ROOT, chart, report
from benchmarks.rows import Row

RESULTS = ROOT / "benchmarks" / "results.json"
PAGE = ROOT / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".png")
BEGIN, END = "<!-- begin results: written by python -m benchmarks -->", "<!-- end results -->"
PACKAGES = ("ray-runtime", "ray", "numpy", "pyarrow", "distributed")


def save(measured: report.Measured, rows: Sequence[Row]) -> None:
    """A row is replaced whole, so that a ratio never mixes two runs."""
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    stored |= {row.key: {"setting": setting(), "figures": figures} for row, figures in measured}
    stored = {row.key: stored[row.key] for row in rows if row.key in stored}
    RESULTS.write_text(json.dumps(stored, indent=1) + "\n")
    _publish([(row, stored[row.key]["figures"]) for row in rows if row.key in stored], _settings(stored))


def setting() -> str:
    hardware = f"{_processor()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"{datetime.date.today()}; {hardware}; {platform.system()}, Python {platform.python_version()}, {versions}"


def _publish(measured: report.Measured, settings: str) -> None:
    parts = [BEGIN, settings, report.tables(measured), END]
    if comparisons := list(report.against_peers(measured)):
        chart.draw(comparisons, CHART)
        parts.insert(2, f"![Each peer's time over ours]({CHART.name})")
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
    PAGE.write_text(before + "\n\n".join(parts) + rest.partition(END)[2], encoding="utf-8")


def _settings(stored: dict[str, Any]) -> str:
    keys: dict[str, list[str]] = {}
    for key, entry in stored.items():
        keys.setdefault(entry["setting"], []).append(f"`{key}`")
    lines = [f"Measured {text}." + f" Rows: {', '.join(names)}." * (len(keys) > 1) for text, names in keys.items()]
    return "\n\n".join(lines)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()
