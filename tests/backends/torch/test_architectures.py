"""The torch back end against transformers, on the CPU and on a GPU if there is one."""

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, on_torch
from tests.support.zoo import ZOO, random_ids, tiny

pytestmark = [pytest.mark.parametrize("name", ZOO), pytest.mark.parametrize("device", DEVICES)]


def assert_rescored(name, prompt, output, atol=3e-4):
    logits = torch.tensor(tiny(name).logits(prompt + output.token_ids[:-1]))[len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids]
    np.testing.assert_allclose(output.logprobs, expected, atol=atol)


def test_logits_match_transformers_through_the_cache(name, device):
    prompts = [random_ids(length) for length in (150, 3, 1, 33)]
    with on_torch(name, device, step_tokens=77) as llm:
        for ids, logits in zip(prompts, llm.logits(prompts), strict=True):
            np.testing.assert_allclose(logits, tiny(name).logits(ids), atol=5e-4)


def test_bucketed_decoding_with_padding_and_forks_follows_transformers(name, device):
    prompts = [random_ids(length) for length in (28, 1, 60)]
    options = dict(temperature=1.0, seed=1, logprobs=True, max_new_tokens=9)
    with on_torch(name, device, bucket_size=32) as llm:
        results = llm.generate(prompts, num_return_sequences=2, **options)
        assert llm.stats.filler_rows > 0
        turn = prompts[2] + results[2].token_ids + [7]
        again = llm.generate(turn, num_beams=3, logprobs=True, max_new_tokens=4)
        assert llm.stats.live_bytes == 0
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            assert_rescored(name, prompt, output)
    assert again.usage.cached_tokens >= 59
    assert_rescored(name, turn, again.outputs[0])
