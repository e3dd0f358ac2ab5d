"""Times ONNX models here and in onnxruntime, at the same threads, in alternating rounds.

    python benchmarks/onnx_speed.py loops [MODEL.onnx ...]      # inline; also those of onnx_loops.py
    python benchmarks/onnx_speed.py models MODEL.onnx ...       # on Ray
    python benchmarks/onnx_speed.py decoder DECODER.onnx        # on Ray, split in two

A model's inputs are the arrays `in_NAME` of MODEL.npz. Without that file, it gets 1 x 128 token ids.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ray_runtime as rr
from onnx_loops import loops
from op_kernels import background
from op_kernels.backends.ort_session import onnxruntime

ROUNDS = 7
PROMPT = np.array([[464, 1266, 835, 284, 2193, 257, 3303, 318]])  # "The best way to learn a language is"
NEW_TOKENS = 64

Work = tuple[Any, dict[str, Any]]  # a path or a ModelProto, and its inputs


def from_file(path: Path) -> Work:
    if path.with_suffix(".npz").exists():
        return path, {key[3:]: value for key, value in np.load(path.with_suffix(".npz")).items() if key[:3] == "in_"}
    ids = np.random.default_rng(0).integers(1000, 20_000, (1, 128))
    return path, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def baseline(source: Any, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    model = source if isinstance(source, Path) else source.SerializeToString()
    session = onnxruntime().InferenceSession(model, options)
    return lambda: session.run(None, inputs)


def repeat(call: Callable[[], Any], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - began)
    return times


def tensors(outputs: Any) -> list[Any]:
    return [item for output in outputs for item in (output if isinstance(output, list) else [output])]


def compare(theirs: Callable[[], Any], ours: Callable[[], Any]) -> tuple[float, float]:
    """The median seconds of each, once both are warm and agree."""
    for _ in range(2):  # a whole model gets hot later than its loops
        repeat(ours, 0.5)
        background.wait()
    for expected, found in zip(tensors(theirs()), tensors(ours()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    times: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS):
        for call, record in zip((theirs, ours), times, strict=True):
            time.sleep(0.1)  # the other's threads stop spinning
            record += repeat(call, 0.2)
    return statistics.median(times[0]), statistics.median(times[1])


def runtime_for(model: Any, mode: str, threads: int) -> Any:
    if mode == "inline":
        os.environ["OMP_NUM_THREADS"] = str(threads)
        return rr.Runtime(model, mode=mode)
    return rr.Runtime(model, mode=mode, places={place: {"num_cpus": threads} for place in model.places})


def time_model(source: Any, inputs: dict[str, Any], mode: str, threads: int) -> None:
    model = rr.load_onnx(source)
    with runtime_for(model, mode, threads) as runtime:
        theirs, ours = compare(baseline(source, inputs, threads), lambda: runtime.run(**inputs))
    ratio = f"{theirs / ours:.2f}x its speed, {(ours - theirs) * 1e6:+.0f} us"
    print(f"{model.name:24} onnxruntime {theirs * 1e6:8.0f} us   {mode} {ours * 1e6:8.0f} us   {ratio}")


def time_decoder(path: Path, mode: str, threads: int) -> None:
    model, inputs = rr.load_onnx(path, split=2), {"ids": PROMPT, "max_new": np.array(NEW_TOKENS)}
    definitions = [kernel.__definition__ for kernel in model.kernels.values() if kernel.__definition__.describe]
    held = [sum(d.describe()["weight_bytes"] for d in definitions if d.place == place) for place in model.places]
    with runtime_for(model, mode, threads) as runtime:
        theirs, ours = compare(baseline(path, inputs, threads), lambda: runtime.run(**inputs))
        before = runtime.stats()
        tokens = runtime.run(**inputs)[0].shape[1] - PROMPT.shape[1]
        sent = {
            key: (runtime.stats()[key] - before[key]) / tokens for key in ("messages", "inline_bytes", "store_bytes")
        }
    print(f"{tokens} tokens, equal to onnxruntime's; weights {', '.join(f'{size / sum(held):.0%}' for size in held)}")
    print(f"per token: onnxruntime {theirs / tokens * 1e3:.2f} ms, {mode} {ours / tokens * 1e3:.2f} ms", end=" ")
    print(f"({ours / theirs - 1:+.1%}); " + ", ".join(f"{value:.0f} {key}" for key, value in sent.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["loops", "models", "decoder"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--mode", help="inline for loops, and ray otherwise, unless given")
    options = parser.parse_intermixed_args()
    mode = options.mode or ("inline" if options.work == "loops" else "ray")
    if options.work == "decoder":
        for path in options.paths:
            time_decoder(path, mode, options.threads)
        return
    for source, inputs in [*(loops() if options.work == "loops" else ()), *map(from_file, options.paths)]:
        time_model(source, inputs, mode, options.threads)


if __name__ == "__main__":
    main()
