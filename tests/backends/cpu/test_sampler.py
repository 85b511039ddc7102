"""Sampling and candidates, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.graphs import Bench
from unpad.backends.base import ALL_BANNED, SampleParams
from unpad.ragged import indices

pytestmark = pytest.mark.usefixtures("instruction_set")

VOCAB = 523
LOGITS = (np.random.default_rng(0).standard_normal(VOCAB) * 3).astype(np.float32)


def sampler_for(logits=LOGITS):
    bench = Bench()
    bench.start(bench.input("x", logits[None]))
    return lambda **settings: bench.step([[0]], params=[SampleParams(**settings)])[0]


def test_greedy_takes_the_lowest_id_in_a_tie():
    logits = LOGITS.copy()
    logits[[40, 17, 500]] = 99
    assert sampler_for(logits)().token == 17


def test_logprobs_are_the_models_own_whatever_else_applies():
    expected = torch.tensor(LOGITS).log_softmax(-1)
    sample = sampler_for()(
        logprobs=200, biased=indices([7]), biases=np.float32([99]), temperature=0.5
    )
    assert sample.token == 7
    assert sample.logprob == pytest.approx(float(expected[7]), abs=1e-5)
    assert sample.top_logprobs.ids.tolist() == expected.topk(200).indices.tolist()
    np.testing.assert_allclose(sample.top_logprobs.scores, expected.topk(200).values, atol=1e-5)


def test_draws_follow_transformers_distribution():
    generator, sample_with = np.random.default_rng(1), sampler_for()
    draws = (np.arange(4000) + 0.5) / 4000
    for _ in range(25):
        temperature = float(generator.choice([0.3, 1.0, 2.5]))
        top_k = int(generator.choice([0, 1, 5, 100, 9999]))
        top_p = float(generator.choice([1.0, 0.99, 0.8, 0.3, 0.0]))
        min_p = float(generator.choice([0.0, 0.0, 0.02, 0.5, 1.0]))
        keep = int(generator.choice([1, 1, 3]))
        repeated = generator.permutation(VOCAB)[:200]
        stages = [
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(temperature),
            hf.TopKLogitsWarper(top_k or VOCAB, min_tokens_to_keep=keep),
            hf.TopPLogitsWarper(top_p, min_tokens_to_keep=keep),
            hf.MinPLogitsWarper(min_p, min_tokens_to_keep=keep),
        ]
        scores = hf.LogitsProcessorList(stages)(
            torch.tensor(repeated[None]), torch.tensor(LOGITS[None])
        )
        expected = scores.softmax(-1)[0].numpy()

        settings = dict(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            keep_at_least=keep,
            repeated=indices(repeated),
            repetition_penalty=1.3,
        )
        samples = sample_with(**settings, draws=draws).candidates.ids
        # Evenly spaced draws hit each id in proportion to its mass, give or take one.
        np.testing.assert_allclose(
            np.bincount(samples, minlength=VOCAB), expected * 4000, atol=1.05
        )
        assert sample_with(**settings, draw=draws[1234]).token == samples[1234]
        kept = sample_with(**settings, candidates=VOCAB).candidates.ids
        assert sorted(kept) == np.flatnonzero(scores[0] > -np.inf).tolist()


@pytest.mark.parametrize("draw", [0.0, 1 - 2.0**-53])
def test_the_extreme_draws_never_take_a_banned_id(draw):
    sample = sampler_for()(temperature=1.0, allowed=indices([100, 300]), draw=draw)
    assert sample.token == (300 if draw else 100)


def test_candidates_are_the_best_that_are_allowed():
    allowed = indices(range(0, VOCAB, 50))
    candidates = sampler_for()(normalise=True, allowed=allowed, candidates=64).candidates
    expected = torch.tensor(LOGITS).log_softmax(-1).numpy()
    assert candidates.ids.tolist() == sorted(allowed, key=lambda token: -expected[token])
    np.testing.assert_allclose(candidates.scores, expected[candidates.ids], atol=1e-5)


def test_banning_everything_is_reported():
    assert (
        sampler_for()(allowed=indices([3]), biased=indices([3]), biases=np.float32([-np.inf])).token
        == ALL_BANNED
    )
