import math

import numpy as np
import pytest
import torch

from tests.support.zoo import VOCAB, random_ids, tiny
from unpad.errors import OptionError

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def llm():
    with tiny("llama").llm() as llm:
        yield llm


@pytest.mark.parametrize(
    "options",
    [
        dict(repetition_penalty=1.7),
        dict(repetition_penalty=0.6, no_repeat_ngram_size=3),
        dict(no_repeat_ngram_size=1),
        dict(repetition_penalty=0.2, no_repeat_ngram_size=2),
        dict(min_new_tokens=7, eos_token_id=list(range(0, VOCAB, 2))),
    ],
)
def test_greedy_with_penalties_gives_transformers_ids(llm, options):
    expected = tiny("llama").model.generate(
        torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False, pad_token_id=VOCAB, **options
    )
    assert llm.generate(PROMPT, max_new_tokens=40, **options).token_ids == expected[0, 12:].tolist()


def test_presence_frequency_and_bias_follow_their_definitions(llm):
    bias = {3: 4.0, "5": 3.5, 9: -math.inf}
    ids = llm.generate(
        PROMPT, max_new_tokens=30, presence_penalty=0.4, frequency_penalty=0.3, logit_bias=bias
    ).token_ids
    logits = llm.logits(PROMPT + ids[:-1])[11:]
    logits[:, [3, 5, 9]] += list(bias.values())
    for step, token in enumerate(ids):
        counts = np.bincount(ids[:step], minlength=VOCAB)
        assert token == (logits[step] - 0.4 * (counts > 0) - 0.3 * counts).argmax()
    assert len(set(ids)) < len(ids)


@pytest.mark.parametrize("forked", [False, True])
def test_samples_follow_the_distribution(llm, forked):
    options = dict(max_new_tokens=1, temperature=0.8, top_k=8)
    if forked:
        outputs = llm.generate(PROMPT, num_return_sequences=1500, seed=0, **options).outputs
    else:
        outputs = [llm.generate(PROMPT, seed=seed, **options) for seed in range(1500)]
    top = torch.tensor(tiny("llama").logits(PROMPT)[-1]).topk(8)
    expected = 1500 * (top.values / 0.8).softmax(-1).numpy()
    counts = np.bincount([output.token_ids[0] for output in outputs], minlength=VOCAB)[top.indices]
    assert counts.sum() == 1500
    assert ((counts - expected) ** 2 / expected).sum() < 24.3  # chi-squared, 7 degrees, 0.1%


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def sample(**options):
        return llm.generate(PROMPT, max_new_tokens=20, **options).token_ids

    assert sample(temperature=1, seed=0) == sample(do_sample=True, seed=0)
    assert sample(temperature=1, seed=0) != sample(temperature=1, seed=1)
    assert sample(temperature=1) != sample(temperature=1)
    greedy = sample()
    assert greedy == sample(temperature=0, do_sample=True) == sample(temperature=2, do_sample=False)
    assert greedy == sample(temperature=1e-300) == sample(temperature=3, top_k=1, top_p=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(temprature=1), "temprature.*did you mean temperature"),
        (dict(max_tokens=1), "did you mean max_new_tokens"),
        (dict(temperature=-1), "temperature"),
        (dict(temperature=math.nan), "temperature"),
        (dict(temperature="hot"), "temperature"),
        (dict(top_p=1.5), "top_p"),
        (dict(top_k=-1), "top_k"),
        (dict(top_k=2.5), "top_k"),
        (dict(max_new_tokens=-1), "max_new_tokens"),
        (dict(max_new_tokens=True), "max_new_tokens"),
        (dict(min_new_tokens=5, max_new_tokens=4), "above max_new_tokens"),
        (dict(repetition_penalty=0), "repetition_penalty"),
        (dict(num_return_sequences=2), "sample with a temperature"),
        (dict(eos_token_id=VOCAB), "eos_token_id"),
        (dict(logit_bias={VOCAB: 1}), "logit_bias"),
        (dict(logit_bias={1: math.inf}), "logit_bias"),
        (dict(logit_bias=dict.fromkeys(range(VOCAB), -math.inf)), "ban every token"),
        (dict(stop=[""]), "stop"),
        (dict(seed=10**5000), "seed"),
        (dict(do_sample="yes"), "do_sample"),
    ],
)
def test_a_nonsensical_option_is_named(llm, options, message):
    with pytest.raises(OptionError, match=message):
        llm.generate(PROMPT, **options)
    assert llm.stats.live_bytes == 0
