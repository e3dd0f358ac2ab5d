"""Solves Ax = b by conjugate gradients. The rows of A stay on four actors, which multiply side by side.

python examples/solve.py
"""

import argparse
from collections.abc import Callable

import numpy as np

import ray_runtime as rr


@rr.op(frozen=True)
class Shard:
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def matvec(self, x: np.ndarray) -> np.ndarray:
        return self.rows @ x


def make_solver(matrix: np.ndarray, count: int = 4) -> Callable[..., tuple[np.ndarray, int]]:
    shards = [Shard(rows).on(f"shard{i}") for i, rows in enumerate(np.array_split(matrix, count))]

    @rr.program
    def solve(b: np.ndarray, tol: float = 1e-10) -> tuple[np.ndarray, int]:
        x, residual, direction = np.zeros_like(b), b, b
        error, steps = b @ b, 0
        while error > tol**2:
            product = np.concatenate([shard.matvec(direction) for shard in shards])
            step = error / (direction @ product)
            x, residual = x + step * direction, residual - step * product
            error, previous = residual @ residual, error
            direction = residual + error / previous * direction
            steps += 1
        return x, steps

    return solve


def make_problem(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A symmetric positive definite matrix, as the method needs, and a right-hand side."""
    rng = np.random.default_rng(0)
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.05 * np.eye(size), rng.normal(size=size)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Solves Ax = b over four actors, and checks the answer with NumPy.")
    parser.add_argument("--size", type=int, default=1000, help="the number of unknowns")
    parser.add_argument("--mode", default="ray", choices=["ray", "multiprocessing", "inline"])
    args = parser.parse_args(argv)

    matrix, b = make_problem(args.size)
    with rr.Runtime(make_solver(matrix), mode=args.mode) as rt:
        x, steps = rt.run(b)
        print(f"Solved for {args.size} unknowns in {steps} steps, on {', '.join(a.place for a in rt.actors)}.")

    expected = np.linalg.solve(matrix, b)
    np.testing.assert_allclose(x, expected, atol=1e-8)
    print(f"The answer is within {np.abs(x - expected).max():.0e} of NumPy's.")


if __name__ == "__main__":
    main()
