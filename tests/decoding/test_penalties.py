from collections import Counter

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor

from unpad.decoding.options import GenerationOptions
from unpad.decoding.penalties import Penalties, TokenCounts

TOKENS = st.lists(st.integers(0, 5), max_size=20)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(prompt=TOKENS.filter(len), shared=TOKENS, ours=TOKENS, other=TOKENS, size=st.integers(1, 5))
def test_forked_counts_give_what_counting_from_scratch_does(prompt, shared, ours, other, size):
    options = GenerationOptions(
        presence_penalty=0.5, frequency_penalty=0.25, no_repeat_ngram_size=size
    )
    penalties, parent, written = Penalties(prompt, options), TokenCounts(), shared + ours
    parent.update(shared)
    counts = parent.copy()
    parent.update(shared + other)
    counts.update(written)

    (counted, amounts), (banned, _) = penalties.biases(counts)
    expected = {token: -0.5 - 0.25 * count for token, count in Counter(written).items()}
    assert dict(zip(counted.tolist(), amounts.tolist(), strict=True)) == expected
    assert sorted(penalties.repeated(counts)) == sorted({*prompt, *written})
    scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([prompt + written]), torch.zeros(1, 6))
    assert banned.tolist() == np.flatnonzero(scores[0].isinf()).tolist()


def test_long_ngrams_are_banned_as_in_transformers():
    rng = np.random.default_rng(0)
    for size in (8, 9, 12, 40):
        tokens = np.tile(rng.integers(0, 3, 7), 60)
        tokens[rng.integers(0, 360, 12)] = rng.integers(0, 6, 12)
        penalties = Penalties(tokens.tolist(), GenerationOptions(no_repeat_ngram_size=size))
        [(banned, _)] = penalties.biases(TokenCounts())
        scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor(tokens[None]), torch.zeros(1, 6))
        assert len(banned) and banned.tolist() == np.flatnonzero(scores[0].isinf()).tolist()
