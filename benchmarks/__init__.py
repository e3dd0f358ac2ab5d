"""Benchmarks beside their peers. See `python -m benchmarks --help` and docs/benchmarks.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples"))  # some rows time the examples themselves
