"""A cascade with early exit: a sample goes on to a larger classifier only while the answer is in doubt.

python examples/cascade.py
"""

import argparse
from collections import Counter

import numpy as np

import ray_runtime as rr

CENTRES = np.random.default_rng(0).normal(size=(10, 64))  # of ten classes
NOISE = 1.5
FEATURES = {"small": 12, "medium": 24, "large": 64}


@rr.op(frozen=True)
class Classifier:
    """Sees only the first features of a sample."""

    def __init__(self, centres: np.ndarray) -> None:
        self.centres = centres

    def __call__(self, x: np.ndarray) -> np.ndarray:
        distances = ((x[: self.centres.shape[1]] - self.centres) ** 2).sum(axis=1)
        odds = np.exp((distances.min() - distances) / (2 * NOISE**2))
        return odds / odds.sum()


stages = [Classifier(CENTRES[:, :n]).on(name) for name, n in FEATURES.items()]


@rr.program
def classify(x: np.ndarray, confidence: float = 0.9) -> tuple[int, int]:
    """The class, and the stage that decided it."""
    for depth, stage in enumerate(stages):
        probabilities = stage(x)
        if depth == len(stages) - 1 or probabilities.max() >= confidence:
            break
    return int(probabilities.argmax()), depth


def make_samples(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    labels = rng.integers(len(CENTRES), size=count)
    return CENTRES[labels] + rng.normal(scale=NOISE, size=(count, CENTRES.shape[1])), labels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Classifies samples with a cascade of three actors.")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--mode", default="ray", choices=["ray", "multiprocessing", "inline"])
    args = parser.parse_args(argv)

    samples, labels = make_samples(args.samples)
    with rr.Runtime(classify, mode=args.mode) as rt:
        answers = list(rt.map(samples))  # many runs are in flight at once

    for depth, count in sorted(Counter(depth for _, depth in answers).items()):
        print(f"{count} samples left at stage {depth + 1}")
    print(f"{sum(found == label for (found, _), label in zip(answers, labels, strict=True))} of {len(labels)} right")


if __name__ == "__main__":
    main()
