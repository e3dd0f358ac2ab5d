"""GPT-2 in plain NumPy, in two halves. Each half steps several sequences at once, whatever their lengths."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    tokens: np.ndarray
    positions: np.ndarray
    layers: list[Weights]
    final_norm: Weights
    output: np.ndarray
    heads: int
    end_token: int


def download(name: str) -> Model:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key.removeprefix("transformer."): array for key, array in stored.items() if array.ndim <= 2}  # no masks

    def under(prefix: str) -> Weights:
        return {key.removeprefix(prefix): array for key, array in weights.items() if key.startswith(prefix)}

    tokens, layers = weights["wte.weight"], [under(f"h.{index}.") for index in range(config["n_layer"])]
    output = np.ascontiguousarray(tokens.T)  # BLAS multiplies by this much faster than by a transposed view
    return Model(
        tokens, weights["wpe.weight"], layers, under("ln_f."), output, config["n_head"], config["eos_token_id"]
    )


def new_cache(layers: int, heads: int, width: int, length: int) -> np.ndarray:
    """Room for the keys and values of `length` tokens."""
    return np.zeros((layers, 2, heads, length, width // heads), np.float32)


class Front:
    """From tokens to hidden states. Each argument is a list, with an item for each sequence."""

    def __init__(self, tokens: np.ndarray, positions: np.ndarray, layers: list[Weights]) -> None:
        self.tokens, self.positions, self.layers = tokens, positions, layers

    def __call__(self, ids: list[list[int]], cache: list[np.ndarray], seen: list[int]) -> list[tuple]:
        inputs = [self.tokens[new] + self.positions[at : at + len(new)] for new, at in zip(ids, seen, strict=True)]
        return list(zip(transform(self.layers, inputs, cache, seen), cache, strict=True))


class Back:
    """From hidden states to the logits of each sequence's next token."""

    def __init__(self, layers: list[Weights], final_norm: Weights, output: np.ndarray) -> None:
        self.layers, self.final_norm, self.output = layers, final_norm, output

    def __call__(self, hidden: list[np.ndarray], cache: list[np.ndarray], seen: list[int]) -> list[tuple]:
        last = np.stack([states[-1] for states in transform(self.layers, hidden, cache, seen)])
        return list(zip(normalise(last, self.final_norm) @ self.output, cache, strict=True))


def transform(
    layers: list[Weights], inputs: list[np.ndarray], caches: list[np.ndarray], seen: list[int]
) -> list[np.ndarray]:
    """The sequences' rows are stacked, so that they share one pass over the weights. Only attention is apart."""
    x, cuts = np.concatenate(inputs), np.cumsum([len(rows) for rows in inputs])[:-1]
    for index, layer in enumerate(layers):
        parts = np.split(linear(normalise(x, layer, "ln_1."), layer, "attn.c_attn."), cuts)
        attended = [attend(part, cache[index], at) for part, cache, at in zip(parts, caches, seen, strict=True)]
        x = x + linear(np.concatenate(attended), layer, "attn.c_proj.")
        x = x + linear(gelu(linear(normalise(x, layer, "ln_2."), layer, "mlp.c_fc.")), layer, "mlp.c_proj.")
    return np.split(x, cuts)


def attend(rows: np.ndarray, cache: np.ndarray, seen: int) -> np.ndarray:
    """Writes the new keys and values into the cache, after the `seen` tokens that are there."""
    _, heads, _, size = cache.shape
    end = seen + len(rows)
    queries, cache[0, :, seen:end], cache[1, :, seen:end] = rows.reshape(-1, 3, heads, size).transpose(1, 2, 0, 3)
    scores = queries @ cache[0, :, :end].mT / size**0.5
    scores[:, np.arange(end) > np.arange(seen, end)[:, None]] = -np.inf
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (shares / shares.sum(-1, keepdims=True)) @ cache[1, :, :end]
    return mixed.transpose(1, 0, 2).reshape(len(rows), -1)


def linear(x: np.ndarray, weights: Weights, prefix: str) -> np.ndarray:
    return x @ weights[prefix + "weight"] + weights[prefix + "bias"]


def normalise(x: np.ndarray, weights: Weights, prefix: str = "") -> np.ndarray:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[prefix + "weight"] + weights[prefix + "bias"]


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
