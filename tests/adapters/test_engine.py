"""Requests with different adapters share steps, and nothing else."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.adapters import WEIGHTS, adapters_of, folders, generate_together
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of
from tests.support.zoo import random_ids, tight_memory, tiny
from unpad.errors import OptionError

SAMPLED = dict(temperature=1.0, seed=3, logprobs=2, max_new_tokens=6)
NAMES = ["all", None, "some"]
PROMPT = random_ids(70)


def loaded(name, **arguments):
    return tiny(name).llm(adapters=folders(adapters_of(name)), **arguments)


def outputs(results):
    return [result.outputs for result in results]


@settings(max_examples=14, deadline=None, derandomize=True)
@given(
    model=st.sampled_from(["llama", "qwen3_5", "glm4_moe_lite"]),
    requests=st.lists(
        st.tuples(st.sampled_from([1, 2, 7, 33, 210]), st.sampled_from(NAMES)),
        min_size=2,
        max_size=9,
    ),
    step_tokens=st.sampled_from([5, 64, 512]),
    threads=st.integers(1, 3),
    quant=st.sampled_from([None, "q8_0", "q4_0"]),
)
def test_a_request_keeps_the_bits_of_a_model_with_only_its_adapter(
    model, requests, step_tokens, threads, quant
):
    prompts, names = [random_ids(length) for length, _ in requests], [it for _, it in requests]
    with loaded(model, quant=quant, step_tokens=step_tokens, threads=threads) as llm:
        together = generate_together(llm, prompts, names, **SAMPLED)
    for name in set(names):
        folder = name and adapters_of(model)[name].folder
        with tiny(model).llm(quant=quant, adapter=folder, prefix_cache=False) as llm:
            for index in (index for index, it in enumerate(names) if it == name):
                assert together[index].outputs == llm.generate(prompts[index], **SAMPLED).outputs


def test_different_adapters_share_each_step():
    seen = []
    with loaded("llama", draft=None) as llm:
        before_each_step(engine_of(llm)._backend, lambda batch: seen.append(batch.adapters))
        generate_together(llm, [PROMPT] * 3, NAMES, **SAMPLED)
    assert [sorted(adapters) for adapters in seen] == [[-1, 0, 1]] * 6


@pytest.mark.parametrize("model", ["llama", "mamba"])
def test_the_prefix_cache_keeps_each_adapters_state_apart(model):
    with loaded(model) as llm:
        cold, warm = (
            [llm.generate(PROMPT, adapter=name, **SAMPLED) for name in NAMES] for _ in range(2)
        )
    assert [it.usage.cached_tokens for it in cold + warm] == [0, 0, 0, 69, 69, 69]
    assert outputs(warm) == outputs(cold)


def test_the_cache_on_disk_knows_an_adapter_by_its_contents(tmp_path):
    def run(**adapters):
        with tiny("llama").llm(adapters=adapters, cache_dir=tmp_path / "cache") as llm:
            return llm.generate(PROMPT, adapter=next(iter(adapters), None), **SAMPLED)

    adapter = adapters_of("llama")["all"]
    first = run(a=(folder := adapter.edited()))
    moved = run(renamed=adapter.folder, other=adapters_of("llama")["some"].folder)
    assert moved.usage.cached_tokens >= 64 and moved.outputs == first.outputs
    retrained = adapter.edited(lambda stored: next(iter(stored.values())).add_(0.01))
    shutil.copy(retrained / WEIGHTS, folder)
    others = run(), run(a=folder), run(a=adapter.edited(lora_alpha=8))
    assert [it.usage.cached_tokens for it in others] == [0, 0, 0]


@pytest.mark.parametrize(
    ("model", "draft"), [("llama", "self"), ("qwen3_5", "self"), ("llama", "a model")]
)
def test_drafts_change_no_bit(model, draft):
    draft = tiny(model).folder if draft == "a model" else draft
    options = dict(logprobs=2, max_new_tokens=12)
    with loaded(model, draft=None) as plain, eager(loaded(model, draft=draft), 12) as llm:
        found, expected = (
            outputs(generate_together(it, [PROMPT] * 3, NAMES, **options)) for it in (llm, plain)
        )
        assert found == expected and llm.stats.accepted > 5


@pytest.mark.parametrize("beams", [1, 2])
def test_beams_and_preempted_requests_keep_their_adapter(beams):
    prompts, options = [random_ids(30 + n) for n in range(3)], dict(max_new_tokens=90 // beams)
    small = dict(context=200, step_tokens=16, draft=None)  # how much is drafted depends on timing
    memory = tight_memory(tiny("llama"), adapters=folders(adapters_of("llama")), **small)
    with loaded("llama", memory=memory, **small) as llm:
        results = generate_together(llm, prompts, NAMES, num_beams=beams, **options)
        assert llm.stats.preemptions > 0 or beams > 1
    for prompt, name, result in zip(prompts, NAMES, results, strict=True):
        with tiny("llama").llm(adapter=name and adapters_of("llama")[name].folder) as llm:
            assert llm.generate(prompt, num_beams=beams, **options).outputs == result.outputs


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_plan_counts_them(backend):
    adapters = adapters_of("deepseek_v3")
    stored = sum((it.folder / WEIGHTS).stat().st_size for it in adapters.values())
    arguments = dict(backend=backend, device="cpu")
    with loaded("deepseek_v3", **arguments) as llm, tiny("deepseek_v3").llm(**arguments) as plain:
        assert 0.9 * stored < llm.plan.weights - plain.plan.weights < 3 * stored


def test_a_call_may_name_another_adapter_than_the_default():
    adapters = adapters_of("llama")
    with tiny("llama").llm(
        adapter=adapters["all"].folder, adapters={"b": adapters["some"].folder}
    ) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT), adapters["all"].logits(PROMPT), atol=2e-4)
        other = llm.logits(PROMPT, adapter="b")
        np.testing.assert_allclose(other, adapters["some"].logits(PROMPT), atol=2e-4)
        for name in ("c", 0, ["b"], ""):
            with pytest.raises(OptionError, match=r"no adapter named .*; this model has 'b'"):
                llm.generate(PROMPT, adapter=name)
