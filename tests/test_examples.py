import dataclasses

import numpy as np
import pytest

import cascade
import decode
import experts
import gpt2
import integrate
import ray_runtime as rr
import solve

WIDTH, HEADS, VOCABULARY = 32, 4, 97
PROMPTS = [[5, 6, 7], [1], [9, 8, 7, 6, 5, 4, 3], [20, 30]]


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.normal(scale=0.5, size=shape).astype(np.float32)

    def weights(shapes):
        found = {f"{name}weight": random(*shape) for name, shape in shapes.items()}
        return found | {f"{name}bias": random(shape[-1]) / 10 for name, shape in shapes.items()}

    layer = {
        "ln_1.": [WIDTH],
        "attn.c_attn.": [WIDTH, 3 * WIDTH],
        "attn.c_proj.": [WIDTH, WIDTH],
        "ln_2.": [WIDTH],
        "mlp.c_fc.": [WIDTH, 4 * WIDTH],
        "mlp.c_proj.": [4 * WIDTH, WIDTH],
    }
    tokens, layers = random(VOCABULARY, WIDTH), [weights(layer) for _ in range(3)]
    return gpt2.Model(tokens, 20 * random(64, WIDTH), layers, weights({"": [WIDTH]}), tokens.T.copy(), HEADS, -1)


def recomputed(model, prompt, count):
    """Greedy decoding that keeps no cache and is not split: the whole sequence again for each token."""
    ids = list(prompt)
    for _ in range(count):
        cache = gpt2.new_cache(len(model.layers), HEADS, WIDTH, len(ids))
        [hidden] = gpt2.transform(model.layers, [model.tokens[ids] + model.positions[: len(ids)]], [cache], [0])
        ids.append(int((model.tokens @ gpt2.normalise(hidden[-1], model.final_norm)).argmax()))
    return ids[len(prompt) :]


def test_the_examples_make_no_blocking_call(model):
    made = [decode.make_decoder(model), solve.make_solver(np.eye(8))]
    for program in [*made, cascade.classify, experts.mixture, integrate.integrate]:
        assert rr.explain(program).blocking == []


def test_decoding_with_caches_equals_decoding_without(model):
    expected = recomputed(model, PROMPTS[0], 20)
    assert len(set(expected)) > 5  # or a wrong cache might not show
    assert list(decode.make_decoder(model)(PROMPTS[0], 20)) == expected


@pytest.mark.parametrize("mode", ["inline", "ray"])
def test_prompts_decode_together_and_no_cache_crosses(runtime, model, mode):
    rt = runtime(decode.make_decoder(model), mode=mode)
    before = rt.stats()
    tokens = [list(stream) for stream in decode.decode_together(rt, PROMPTS, 12)]
    assert tokens == [recomputed(model, prompt, 12) for prompt in PROMPTS]
    crossed = sum(rt.stats()[name] - before[name] for name in ("inline_bytes", "store_bytes"))
    hidden = sum(len(prompt) + 11 for prompt in PROMPTS) * WIDTH * 4
    logits = len(PROMPTS) * 12 * VOCABULARY * 4  # these are so small that they may cross whole
    assert crossed in (hidden, hidden + logits)
    assert sorted(actor.place for actor in rt.actors) == ["back", "front"]


def test_a_batch_of_different_lengths_equals_each_alone(model):
    front = gpt2.Front(*decode.halves(model)[0])
    caches = [gpt2.new_cache(2, HEADS, WIDTH, len(prompt)) for prompt in PROMPTS]
    for prompt, (hidden, cache) in zip(PROMPTS, front(PROMPTS, caches, [0] * len(PROMPTS)), strict=True):
        [(hidden_alone, cache_alone)] = front([prompt], [np.zeros_like(cache)], [0])
        np.testing.assert_allclose(hidden, hidden_alone, atol=1e-3)
        np.testing.assert_allclose(cache, cache_alone, atol=1e-3)


def test_decoding_stops_at_the_end_token(runtime, model):
    tokens = recomputed(model, PROMPTS[0], 8)
    rt = runtime(decode.make_decoder(dataclasses.replace(model, end_token=tokens[-1])))
    assert list(rt.stream(PROMPTS[0], 20)) == tokens[: tokens.index(tokens[-1])]


class Digits:
    """A tokenizer with one token for each digit."""

    def encode(self, text):
        return dataclasses.make_dataclass("Encoding", ["ids"])([int(digit) for digit in text])

    def decode_stream(self):
        return self

    def step(self, token):
        return f" {token}"


@pytest.fixture
def offline(model, monkeypatch):
    monkeypatch.setattr(gpt2, "download", lambda name: model)
    monkeypatch.setattr(decode, "load_tokenizer", Digits)


def test_decode_prints_each_prompt_and_its_text(offline, model, capsys):
    decode.main(["567", "1", "--tokens", "4", "--mode", "inline"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines == [["567", *map(str, recomputed(model, [5, 6, 7], 4))], ["1", *map(str, recomputed(model, [1], 4))]]


def test_decode_refuses_more_tokens_than_the_model_sees(offline, capsys):
    with pytest.raises(SystemExit):
        decode.main(["567", "--tokens", "62"])
    assert "--tokens must be from 0 to 61" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("example", "argv", "printed"),
    [
        (solve, ["--size", "100"], "of NumPy's"),
        (solve, ["--size", "100", "--mode", "inline"], "of NumPy's"),
        (cascade, ["--samples", "50", "--mode", "inline"], "of 50 right"),
        (experts, ["--mode", "inline"], "The direct call agrees"),
        (integrate, ["--mode", "multiprocessing"], "The area is 0.00314"),
    ],
)
def test_an_example_runs_and_passes_its_own_check(example, argv, printed, capsys):
    example.main(argv)
    assert printed in capsys.readouterr().out


def test_the_cascade_uses_every_exit_and_agrees_with_the_direct_call(runtime):
    samples, _ = cascade.make_samples(60)
    answers = list(runtime(cascade.classify).map(samples))
    assert answers == [cascade.classify(x) for x in samples]
    assert {depth for _, depth in answers} == {0, 1, 2}


def test_a_sample_that_leaves_at_the_first_stage_sends_nothing_on(runtime):
    rt = runtime(cascade.classify)
    assert rt.run(cascade.CENTRES[3], confidence=0) == (3, 0)
    assert rt.stats()["messages"] == 0


def test_only_the_two_chosen_experts_get_messages(runtime):
    rt = runtime(experts.mixture)
    _, route = rt.run(np.linspace(-1, 1, experts.WIDTH), 10)
    assert len({tuple(chosen) for chosen in route}) > 1
    assert rt.stats()["messages"] <= 10 * 2 * 2
