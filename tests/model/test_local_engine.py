import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

from support.segments import adapted_model, plain_logprobs, random_segments
from tooltune.model.loading import as_tree_model
from tooltune.rollout.engines import cache_attention, decoders, local
from tooltune.rollout.engines.base import Sampling
from tooltune.rollout.engines.local import LocalEngine
from tooltune.rollout.engines.sampler import Draw, sample
from tooltune.rollout.errors import ContextFull

PROMPT = list(range(3, 203))


def engine_for(architecture="llama", **options):
    return LocalEngine(as_tree_model(adapted_model(architecture)), **options)


def generate(engine, *requests):
    async def together():
        return await asyncio.gather(*(engine.generate(*request) for request in requests))

    return asyncio.run(together())


@pytest.mark.parametrize("cache_tokens", [None, 256])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "mixed_sliding", "softcapped", "recurrent"])
def test_logprobs_equal_a_plain_forward_pass_as_turns_join_and_leave(architecture, cache_tokens, monkeypatch):
    monkeypatch.setattr(cache_attention, "WORTH_SHARING", 20)
    monkeypatch.setattr(decoders, "TOKENS_PER_STEP", 50)
    engine, stock = engine_for(architecture, cache_tokens=cache_tokens), adapted_model(architecture)

    async def converse(ids, seed):
        for turn in range(3):
            completion = await engine.generate(ids, Sampling(1 + (seed + turn) % 5, temperature=0.7, seed=seed))
            with torch.no_grad():
                expected = plain_logprobs(stock, ids + completion.ids, 0.7)[len(ids) - 1 :]
            np.testing.assert_allclose(completion.logprobs, expected.cpu(), atol=1e-4)
            ids = ids + completion.ids + [7] * seed

    async def together():
        prompts = [segment.ids.tolist() for segment in random_segments(0, count=12, longest_branch=60)]
        await asyncio.gather(*(converse(prompt, seed) for seed, prompt in enumerate(prompts)))

    asyncio.run(together())


def test_a_prefix_is_computed_once_across_a_group_and_across_turns():
    engine = engine_for()
    first, *_ = generate(engine, *[(PROMPT, Sampling(5, seed=seed)) for seed in range(8)])
    assert engine.computed_tokens <= len(PROMPT) + 8 * 4
    before = engine.computed_tokens
    generate(engine, ([*PROMPT, *first.ids, 9, 9], Sampling(1)))
    assert engine.computed_tokens - before == 3


def test_a_seed_gives_the_same_tokens_in_any_batch():
    (alone,) = generate(engine_for(), (PROMPT, Sampling(12, seed=5)))
    together = generate(engine_for(), *[(PROMPT, Sampling(12, seed=seed)) for seed in range(8)])
    assert together[5].ids == alone.ids != together[4].ids


def test_after_an_update_a_cached_prompt_gives_what_a_fresh_engine_gives(monkeypatch):
    # Only the used engine would guess, and a pass of another size rounds differently.
    monkeypatch.setattr(local, "LONGEST_DRAFT", 0)
    model = as_tree_model(adapted_model("llama"))
    engine, request = LocalEngine(model), (PROMPT, Sampling(8, temperature=0))
    (before,) = generate(engine, request)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.5 if weight.requires_grad else 1)
    asyncio.run(engine.update(1, print))
    (after,), (fresh,) = generate(engine, request), generate(LocalEngine(model), request)
    assert after.logprobs == fresh.logprobs
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-2)
    assert (before.policy_version, after.policy_version) == (0, 1)


def test_stops_limits_and_cancelling():
    engine = engine_for(cache_tokens=256)
    (free,) = generate(engine, (PROMPT, Sampling(500)))
    assert free.truncated and len(PROMPT + free.ids) == 256
    (stopped,) = generate(engine, (PROMPT, Sampling(500, frozenset({free.ids[0]}))))
    assert (stopped.ids, stopped.truncated) == (free.ids[:1], False)
    with pytest.raises(ContextFull):
        generate(engine, (PROMPT * 2, Sampling(1)))

    async def cancel_at_first_token():
        seen = []
        call = asyncio.create_task(
            engine.generate([4], Sampling(200), on_token=lambda t: (seen.append(t), call.cancel()))
        )
        await asyncio.wait([call])
        await engine.generate([5], Sampling(5))
        return seen

    assert len(asyncio.run(cancel_at_first_token())) == 1
    assert engine.active_requests == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 0.5, 1: 0.3, 2: 0.2}),
        ({"top_p": 0.7}, {0: 0.625, 1: 0.375}),
        ({"temperature": 0.5}, {0: 25 / 38, 1: 9 / 38, 2: 4 / 38}),
        ({"repetition_penalty": 2}, {0: 1 / 3, 1: 0.4, 2: 4 / 15}),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_reported(options, expected):
    logits = torch.tensor([[0.5, 0.3, 0.2, 0.0]]).log()
    drawn = sample(logits, [Draw(0, Sampling(1, **options), [0], level / 1000) for level in range(1000)])
    shares = {token: count / 1000 for token, count in Counter(token for token, _ in drawn).items()}
    assert shares == pytest.approx(expected, abs=0.002)
    assert {token: np.exp(logprob) for token, logprob in drawn} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 0.15])
def test_guessing_ahead_saves_passes_and_changes_nothing(temperature, monkeypatch):
    passes = []
    step = decoders.SharedDecoder.step
    monkeypatch.setattr(decoders.SharedDecoder, "step", lambda *arguments: passes.append(1) or step(*arguments))

    def completions():
        engine = engine_for(cache_tokens=300)
        passes.clear()
        return [generate(engine, (PROMPT, Sampling(30, temperature=temperature, seed=n // 3)))[0] for n in range(9)]

    guessed, passes_with_guesses = completions(), len(passes)
    monkeypatch.setattr(local, "LONGEST_DRAFT", 0)
    for fast, plain in zip(guessed, completions(), strict=True):
        assert fast.ids == plain.ids
        np.testing.assert_allclose(fast.logprobs, plain.logprobs, atol=1e-3)
    assert passes_with_guesses < 0.8 * len(passes)


@pytest.mark.parametrize("architecture", ["qwen3", "mixed_sliding"])
def test_a_large_batch_guesses_after_a_prompt_of_several_passes(architecture):
    engine, stock = engine_for(architecture), adapted_model(architecture)
    context = np.random.default_rng(0).integers(3, 512, 1300).tolist()
    requests = [([*context, *[3 + n] * (1 + n % 7)], Sampling(12, temperature=0)) for n in range(70)]
    first, passes = generate(engine, *requests), engine._decoder._cache._step
    for _ in range(8):
        generate(engine, *requests)
    asyncio.run(engine.update(1, print))
    before = engine._decoder._cache._step
    guessed = generate(engine, *requests)
    assert engine._decoder._cache._step - before < 0.8 * passes
    assert [completion.ids for completion in guessed] == [completion.ids for completion in first]
    for (prompt, _), completion in list(zip(requests, guessed, strict=True))[::10]:
        with torch.no_grad():
            expected = plain_logprobs(stock, prompt + completion.ids)[len(prompt) - 1 :]
        np.testing.assert_allclose(completion.logprobs, expected.cpu(), atol=1e-4)
