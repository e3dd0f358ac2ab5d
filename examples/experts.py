"""Top-2 routing: at each step a gate picks two experts, which work side by side. The others get no message.

python examples/experts.py
"""

import argparse

import numpy as np

import ray_runtime as rr

WIDTH, EXPERTS = 32, 4


@rr.op(frozen=True)
class Expert:
    def __init__(self, seed: int) -> None:
        self.weights = np.random.default_rng(seed).normal(scale=2 / WIDTH**0.5, size=(WIDTH, WIDTH))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(self.weights @ x)


experts = [Expert(seed).on(f"expert{seed}") for seed in range(EXPERTS)]
gate = np.random.default_rng(EXPERTS).normal(scale=1 / WIDTH**0.5, size=(EXPERTS, WIDTH))


@rr.program(place="router")
def mixture(x: np.ndarray, steps: int) -> tuple[np.ndarray, list[list[int]]]:
    """The last state, and the experts chosen at each step."""
    route = []
    for _ in range(steps):
        scores = gate @ x
        chosen = np.argsort(-scores)[:2]
        shares = np.exp(scores[chosen] - scores.max())
        x = shares / shares.sum() @ np.stack([experts[i](x) for i in chosen])
        route.append(chosen.tolist())
    return x, route


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Routes a vector through a mixture of experts, one actor each.")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--mode", default="ray", choices=["ray", "multiprocessing", "inline"])
    args = parser.parse_args(argv)

    start = np.linspace(-1, 1, WIDTH)
    with rr.Runtime(mixture, mode=args.mode) as rt:
        x, route = rt.run(start, args.steps)
        print(f"Experts at each step: {route}, in {rt.stats()['messages']} messages.")

    np.testing.assert_allclose(x, mixture(start, args.steps)[0])  # a program is also a plain function
    print("The direct call agrees.")


if __name__ == "__main__":
    main()
