"""Adaptive integration by recursion: an interval is halved until two estimates agree. The halves overlap.

python examples/integrate.py
"""

import argparse

import numpy as np

import ray_runtime as rr

SHARPNESS = 1000


def peak(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + (SHARPNESS * x) ** 2)


@rr.op(frozen=True)
class GaussRule:
    def __init__(self, order: int) -> None:
        self.points, self.weights = np.polynomial.legendre.leggauss(order)

    def __call__(self, low: float, high: float) -> float:
        radius = (high - low) / 2
        return radius * self.weights @ peak(low + radius * (1 + self.points))


coarse, fine = GaussRule(5).on("coarse"), GaussRule(10).on("fine")


@rr.program
def integrate(low: float, high: float, tol: float = 1e-12) -> float:
    rough, better = coarse(low, high), fine(low, high)
    if abs(better - rough) <= tol:
        return better
    middle = (low + high) / 2
    return integrate(low, middle, tol / 2) + integrate(middle, high, tol / 2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Integrates a sharp peak by recursion over two actors.")
    parser.add_argument("--mode", default="ray", choices=["ray", "multiprocessing", "inline"])
    args = parser.parse_args(argv)

    with rr.Runtime(integrate, mode=args.mode) as rt:
        area = rt.run(-1.0, 2.0)

    exact = (np.arctan(2 * SHARPNESS) + np.arctan(SHARPNESS)) / SHARPNESS
    np.testing.assert_allclose(area, exact, atol=1e-12, rtol=0)
    print(f"The area is {area:.12f}, and the formula gives {exact:.12f}.")


if __name__ == "__main__":
    main()
