"""What the engine promises, held for each entry of the zoo."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import engine_of
from tests.support.reference import run_reference
from tests.support.zoo import ZOO, random_ids, tight_memory, tiny
from unpad import _native
from unpad.checkpoint import open_checkpoint
from unpad.graph import passes
from unpad.machine import INSTRUCTION_SET_VARIABLE
from unpad.models import load_model
from unpad.ragged import PAGE_TOKENS, RaggedBatch

pytestmark = pytest.mark.parametrize("name", ZOO)

SAMPLED = dict(temperature=1.0, seed=3, logprobs=True)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_logits_match_transformers_through_the_cache(name, instruction_set, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
    ids = random_ids(300)
    with tiny(name).llm(step_tokens=77) as llm:
        assert instruction_set in llm.description or instruction_set.endswith("_bf16")
        np.testing.assert_allclose(llm.logits(ids), tiny(name).logits(ids), atol=2e-4)


def test_the_reference_matches_transformers_before_and_after_the_passes(name):
    model = load_model(open_checkpoint(tiny(name).folder))
    weights = {w.name: torch.tensor(source.to_float32()) for w, source in model.weights.items()}
    sequences, rows = [random_ids(9), random_ids(1), random_ids(40)], [2, 8, 9, 49]
    expected = np.concatenate([tiny(name).logits(ids) for ids in sequences])
    batch = RaggedBatch.of(sequences, output_rows=rows)
    np.testing.assert_allclose(run_reference(model.graph, weights, batch), expected, atol=2e-4)
    optimised = passes.optimise(model.graphs, lambda weight: None)["main"]
    np.testing.assert_allclose(run_reference(optimised, weights, batch), expected[rows], atol=2e-4)


def test_greedy_decoding_follows_the_uncached_forward_pass(name):
    prompt = random_ids(PAGE_TOKENS - 1)
    with tiny(name).llm() as llm:
        ids = llm.generate(prompt, max_new_tokens=2 * PAGE_TOKENS + 1).token_ids
    assert ids == tiny(name).logits(prompt + ids[:-1])[len(prompt) - 1 :].argmax(-1).tolist()


@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 31, 32, 33, 64, 100, 290]), min_size=2, max_size=4),
    step_tokens=st.sampled_from([1, 2, 5, 13, 64, 512]),
    threads=st.integers(1, 4),
    quant=st.sampled_from([None, "q8_0", "q4_0"]),
    kv_dtype=st.sampled_from(["float16", "float32"]),
)
def test_logits_are_the_same_bits_in_any_batch(
    name, lengths, step_tokens, threads, quant, kv_dtype
):
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    with tiny(name).llm(quant=quant, kv_dtype=kv_dtype) as llm:
        alone = [llm.logits(prompt) for prompt in prompts]
    with tiny(name).llm(
        quant=quant, kv_dtype=kv_dtype, step_tokens=step_tokens, threads=threads
    ) as llm:
        for together, expected in zip(llm.logits(prompts), alone, strict=True):
            assert np.array_equal(together, expected)


def test_splitting_one_sequence_over_64_threads_changes_no_bit(name):
    prompt, options = random_ids(290, 0), dict(SAMPLED, max_new_tokens=3)
    with tiny(name).llm(quant="q8_0") as one, tiny(name).llm(quant="q8_0", threads=64) as many:
        assert many.generate(prompt, **options).outputs == one.generate(prompt, **options).outputs


def test_preemption_changes_no_bit(name):
    prompts = [random_ids(length, seed) for seed, length in enumerate([5, 33, 20, 1, 40, 7])]
    options = dict(SAMPLED, max_new_tokens=150)
    with tiny(name).llm(prefix_cache=False) as llm:
        alone = [llm.generate(prompt, **options).outputs for prompt in prompts]
    memory = tight_memory(tiny(name), 200, step_tokens=16)
    with tiny(name).llm(context=200, memory=memory, step_tokens=16) as llm:
        assert [result.outputs for result in llm.generate(prompts, **options)] == alone
        assert llm.stats.live_bytes == 0
        if engine_of(llm)._scheduler.store.rewinds:  # a lone slot admits one request at a time
            assert llm.stats.preemptions > 0


def test_each_beam_keeps_its_own_state(name):
    prompt = random_ids(45)
    with tiny(name).llm() as llm:
        result = llm.generate(prompt, num_beams=4, num_return_sequences=4, max_new_tokens=40)
        assert llm.stats.tokens_computed == len(prompt) + 4 * 39
        assert llm.stats.live_bytes == 0
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4
    for output in result.outputs:
        logits = torch.tensor(tiny(name).logits(prompt + output.token_ids[:-1]))[len(prompt) - 1 :]
        rescored = logits.log_softmax(-1)[range(40), output.token_ids].mean()
        assert output.score == pytest.approx(float(rescored), abs=1e-4)


@pytest.mark.parametrize("length", [PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 9 * PAGE_TOKENS])
def test_forked_samples_have_the_bits_of_a_cold_run(name, length):
    prompt = random_ids(length)
    with tiny(name).llm(threads=2) as llm:
        result = llm.generate(prompt, num_return_sequences=3, max_new_tokens=35, **SAMPLED)
        assert len({tuple(output.token_ids) for output in result.outputs}) == 3
        for output in result.outputs:
            assert llm.score(prompt + output.token_ids)[length - 1 :].tolist() == output.logprobs


def test_a_cache_hit_has_the_bits_of_a_cold_run(name):
    prompt, options = random_ids(100), dict(SAMPLED, max_new_tokens=10)
    with tiny(name).llm() as warm, tiny(name).llm(prefix_cache=False) as cold:
        answer = warm.generate(prompt, **options).token_ids
        # The same prompt, the conversation going on, and two that part from it at one place.
        later = [prompt, prompt + answer + [5, 6], prompt[:70] + [1] * 9, prompt[:70] + [2] * 9]
        results = [warm.generate(ids, **options) for ids in later]
        assert [r.outputs for r in results] == [r.outputs for r in cold.generate(later, **options)]
    assert [results[index].usage.cached_tokens for index in (0, 1, 3)] == [99, 109, 70]


def test_prefixes_in_one_call_are_computed_once(name):
    shared = random_ids(150)
    prompts = [[*shared, token, 1, 2] for token in range(5)] + [[*shared, 0, 1, 2]]
    with tiny(name).llm() as warm, tiny(name).llm(prefix_cache=False) as cold:
        results = warm.generate(prompts, max_new_tokens=1, **SAMPLED)
        expected = cold.generate(prompts, max_new_tokens=1, **SAMPLED)
        assert [r.outputs for r in results] == [r.outputs for r in expected]
        assert warm.stats.tokens_computed <= 150 + 6 * 3
        assert cold.stats.tokens_computed == 6 * 153
