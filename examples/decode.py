"""Streams text from distilgpt2, its layers split over two actors. Needs the `examples` extra.

    python examples/decode.py "The best way to learn a language is" --tokens 24

Each actor gets only its own weights, and updates its own KV cache in place. Give several prompts, and they
are decoded together: each actor batches whichever of them are waiting for it.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gpt2
import ray_runtime as rr

MODEL = "distilbert/distilgpt2"


def halves(model: gpt2.Model) -> tuple[tuple, tuple]:
    """The arguments of `Front` and `Back`. The back has one layer, since the output matrix costs as much as five."""
    return (model.tokens, model.positions, model.layers[:-1]), (model.layers[-1:], model.final_norm, model.output)


def make_decoder(model: gpt2.Model, batch: int = 8) -> Callable[..., Iterator[int]]:
    """A batch smaller than the number of prompts keeps both actors busy at once."""
    front_weights, back_weights = halves(model)
    front = rr.op(gpt2.Front, place="front", frozen=True, writes="cache", batch=batch)(*front_weights)
    back = rr.op(gpt2.Back, place="back", frozen=True, writes="cache", batch=batch)(*back_weights)
    new_front_cache, new_back_cache = rr.op(gpt2.new_cache, place="front"), rr.op(gpt2.new_cache, place="back")
    layers, heads, width, end_token = len(model.layers), model.heads, model.tokens.shape[1], model.end_token

    @rr.program
    def decode(ids: list[int], count: int) -> Iterator[int]:
        front_cache = new_front_cache(layers - 1, heads, width, len(ids) + count)
        back_cache = new_back_cache(1, heads, width, len(ids) + count)
        seen = 0
        for _ in range(count):
            hidden, front_cache = front(ids, front_cache, seen)
            logits, back_cache = back(hidden, back_cache, seen)
            token = int(logits.argmax())  # runs where the logits are, so only an integer comes back
            if token == end_token:
                return
            yield token
            seen, ids = seen + len(ids), [token]

    return decode


def decode_together(rt: rr.Runtime, prompts: list[list[int]], count: int) -> Iterator[Iterable[int]]:
    """Each prompt's tokens: the first's as they are made, while the others' are collected."""
    first, *others = [rt.stream(ids, count) for ids in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        collected = pool.map(list, others)
        yield first
        yield from collected


def load_tokenizer() -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def show(prompt: str, tokens: Iterable[int], tokenizer: Any) -> None:
    print(prompt, end="", flush=True)
    text = tokenizer.decode_stream()  # one character can span several tokens
    for token in tokens:
        print(text.step(token) or "", end="", flush=True)
    print()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to each prompt")
    parser.add_argument("--mode", default="ray", choices=["ray", "multiprocessing", "inline"])
    args = parser.parse_args(argv)

    model, tokenizer = gpt2.download(MODEL), load_tokenizer()
    prompts = [list(tokenizer.encode(prompt).ids) or [model.end_token] for prompt in args.prompts]
    room = len(model.positions) - max(map(len, prompts))
    if not 0 <= args.tokens <= room:
        parser.error(f"--tokens must be from 0 to {room}: the model sees {len(model.positions)} tokens at most")
    with rr.Runtime(make_decoder(model), mode=args.mode) as rt:
        for prompt, tokens in zip(args.prompts, decode_together(rt, prompts, args.tokens), strict=True):
            show(prompt, tokens, tokenizer)


if __name__ == "__main__":
    main()
