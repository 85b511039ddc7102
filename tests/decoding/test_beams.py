"""Beam search and forked samples give transformers' results, under any scheduling."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import unpad
from tests.support.decoding import (
    END,
    SMOLLM2,
    assert_nothing_leaked,
    assert_same_outputs,
    memory_for,
    reference,
    speaking,
)
from tests.support.engines import before_each_step, engine_of, request_for
from tests.support.zoo import LLAMA, VOCAB, build, random_ids, tiny
from unpad.errors import ContextLengthError, MemoryBudgetError, OptionError
from unpad.ragged import PAGE_TOKENS

FAMILIES = ["llama", "gpt2", "mamba"]


def random_options(rng, likely):
    """EOS ids come from `likely`, so that beams end at many lengths."""
    beams = rng.choice([1, 2, 3, 4, 7])
    options = dict(
        num_beams=beams,
        num_return_sequences=rng.randint(1, beams),
        max_new_tokens=rng.choice([1, 3, 8, 12]),
        eos_token_id=rng.sample(likely, rng.choice([1, 2, 3, len(likely)])),
        repetition_penalty=rng.choice([1.0, 1.0, 0.7, 1.4]),
        no_repeat_ngram_size=rng.choice([0, 0, 1, 2, 3]),
    )
    options["min_new_tokens"] = min(rng.choice([0, 0, 2, 5]), options["max_new_tokens"])
    if beams > 1:
        options["length_penalty"] = rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0])
        options["early_stopping"] = rng.choice([False, True, "never"])
    return options


def likely_ids(llm, prompts, count):
    results = llm.generate(
        prompts, temperature=0.5, num_return_sequences=8, max_new_tokens=8, seed=0
    )
    seen = Counter(id_ for result in results for out in result.outputs for id_ in out.token_ids)
    return [id_ for id_, _ in seen.most_common(count)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grid_of_options_on_uneven_batches_matches_transformers(name):
    rng, endings = random.Random(name), Counter()
    prompts = [random_ids(3), random_ids(12 if name == "mamba" else 40)]
    with tiny(name).llm() as llm:
        likely = likely_ids(llm, prompts, 12)
        for _ in range(30):
            options = random_options(rng, likely)
            *results, again = llm.generate([*prompts, prompts[0]], **options)
            assert again.outputs == results[0].outputs
            for prompt, result in zip(prompts, results, strict=True):
                assert_same_outputs(result, reference(tiny(name).model, prompt, **options), options)
                endings.update(output.finish_reason for output in result.outputs)
        assert_nothing_leaked(llm)
    assert min(endings["stop"], endings["length"]) >= 20


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_each_early_stopping_mode_matches_transformers(length_penalty):
    prompts, found = [random_ids(3), random_ids(40)], []
    with tiny("llama").llm() as llm:
        options = dict(num_beams=3, num_return_sequences=3, max_new_tokens=14)
        options.update(length_penalty=length_penalty, eos_token_id=likely_ids(llm, prompts, 12))
        for mode in (True, False, "never"):
            results = llm.generate(prompts, early_stopping=mode, **options)
            for prompt, result in zip(prompts, results, strict=True):
                expected = reference(tiny("llama").model, prompt, early_stopping=mode, **options)
                assert_same_outputs(result, expected, mode)
            found.append(str([result.outputs for result in results]))
    assert length_penalty <= 0 or len(set(found)) > 1


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_real_models_match_transformers(name):
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with unpad.LLM(name, kv_dtype="float32", threads=1, context=64) as llm:
        encode = llm.tokenizer.encode
        prompts = [encode("Roses are"), encode("The capital of France, as everyone knows, is")]
        ends = [encode(mark)[0] for mark in ".,"]
        for options in (
            dict(num_beams=3, num_return_sequences=3, length_penalty=2.0, eos_token_id=ends),
            dict(num_beams=2, repetition_penalty=1.3, min_new_tokens=3, eos_token_id=ends[:1]),
        ):
            results = llm.generate(prompts, max_new_tokens=5, **options)
            for prompt, result in zip(prompts, results, strict=True):
                assert_same_outputs(result, reference(model, prompt, max_new_tokens=5, **options))


def test_beam_sampling_matches_transformers_in_distribution():
    small = build("llama", **dict(LLAMA, num_hidden_layers=1), vocab_size=8)
    prompt, runs = [1, 2, 3], 1500
    options = dict(num_beams=2, num_return_sequences=2, max_new_tokens=3, eos_token_id=[0])
    options.update(do_sample=True, temperature=1.5, top_k=6, length_penalty=0.5)
    torch.manual_seed(0)
    ids = torch.tensor([prompt] * runs)
    rows = small.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 3:].tolist()
    theirs = [tuple(row[: row.index(0) + 1] if 0 in row else row) for row in rows]
    with small.llm() as llm:
        task = [request_for(llm, prompt, **dict(options, seed=n)) for n in range(runs)]
        ours = [tuple(out.token_ids) for r in llm._client.run(task) for out in r.outputs]
    for place in (0, 1):
        a, b = Counter(theirs[place::2]), Counter(ours[place::2])
        common = [key for key in a | b if a[key] + b[key] >= 20]
        assert len(common) >= 8
        chi_squared = sum((a[key] - b[key]) ** 2 / (a[key] + b[key]) for key in common)
        assert chi_squared < len(common) + 4 * (2 * len(common)) ** 0.5


@pytest.mark.parametrize("stop", [["e"], [" t", "in"], ["s ", "o"]])
def test_stop_strings_end_beams_as_in_transformers(stop):
    model = speaking("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    options = dict(num_beams=4, num_return_sequences=4, max_new_tokens=8, eos_token_id=[END])
    options["length_penalty"] = 0.0  # so that short beams win
    prompt = tokenizer.encode("Once upon a time?")
    with model.llm() as llm:
        result = llm.generate(prompt, stop=stop, **options)
    expected = reference(model.model, prompt, stop_strings=stop, tokenizer=tokenizer, **options)
    assert_same_outputs(result, expected)
    assert "stop" in {output.finish_reason for output in result.outputs}
    for output in result.outputs:
        whole = tokenizer.decode(output.token_ids, skip_special_tokens=True)
        assert (
            output.text == whole[: min(whole.find(s) if s in whole else len(whole) for s in stop)]
        )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("sampled", [False, True])
def test_logprobs_follow_their_beams(name, sampled):
    prompt = random_ids(30)
    options = dict(num_beams=4, num_return_sequences=4, max_new_tokens=9, repetition_penalty=1.3)
    with tiny(name).llm() as llm:
        for output in llm.generate(prompt, logprobs=2, do_sample=sampled, **options).outputs:
            assert output.logprobs == llm.score(prompt + output.token_ids)[29:].tolist()
            likeliest = np.argsort(-llm.logits(prompt + output.token_ids)[29:-1])[:, :2]
            assert [list(top) for top in output.top_logprobs] == likeliest.tolist()


@pytest.mark.parametrize("length", [PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 2 * PAGE_TOKENS])
def test_nothing_changes_at_the_edges_of_pages_or_the_context(length):
    prompt, context = random_ids(length), 3 * PAGE_TOKENS + 5
    options = dict(num_beams=3, num_return_sequences=3)
    with tiny("llama").llm(context=context) as llm:
        result = llm.generate(prompt, max_new_tokens=2 * PAGE_TOKENS + 1, **options)
    new = min(2 * PAGE_TOKENS + 1, context - length)
    assert_same_outputs(
        result, reference(tiny("llama").model, prompt, max_new_tokens=new, **options)
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("width", [2, 16, 100])
@pytest.mark.parametrize("beams", [True, False])
def test_the_prompt_is_computed_once_at_any_width(name, width, beams):
    options = dict(num_beams=width) if beams else dict(do_sample=True)
    with tiny(name).llm(step_tokens=64) as llm:
        result = llm.generate(
            random_ids(70), num_return_sequences=width, max_new_tokens=3, **options
        )
        assert len(result.outputs) == width
        assert llm.stats.tokens_computed == 70 + 2 * width
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_beams_take_the_prompt_once_and_at_most_two_slots_each(name):
    with tiny(name).llm(prefix_cache=False) as llm:
        llm.generate(random_ids(512), num_beams=8, max_new_tokens=64)
        peak = engine_of(llm)._scheduler.store.pools[-1]._touched
    assert peak <= (2 * 8 if name == "mamba" else (512 + 8 * 64) // PAGE_TOKENS)


@pytest.mark.parametrize("name", ["llama", "mamba"])
@pytest.mark.parametrize("step_tokens", [1, 3, 7, 64])
def test_mixed_requests_in_tight_memory_change_no_bit(name, step_tokens):
    rng, shared = random.Random(step_tokens), random_ids(20)
    kinds = [
        dict(num_beams=4, num_return_sequences=4),
        dict(num_beams=3, temperature=1.0),
        dict(num_return_sequences=4, temperature=1.0),
        dict(),
    ]
    calls = [
        (
            shared[: rng.choice([0, 20])] + random_ids(rng.choice([1, 12, 20]), seed),
            dict(kinds[seed % 4], seed=seed, logprobs=True, max_new_tokens=rng.choice([5, 60])),
        )
        for seed in range(12)
    ]
    with tiny(name).llm(prefix_cache=False) as llm:
        alone = [llm.generate(prompt, **options).outputs for prompt, options in calls]
    memory = memory_for(tiny(name), 100, 40, 60, 4, step_tokens=step_tokens)
    with tiny(name).llm(context=100, memory=memory, step_tokens=step_tokens) as llm:
        jobs = [request_for(llm, prompt, **options) for prompt, options in calls]
        assert [result.outputs for result in llm._client.run(jobs)] == alone
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("kind", [dict(num_beams=3), dict(temperature=1.0)])
def test_groups_that_outgrow_the_memory_take_turns(kind):
    prompts = [random_ids(5, seed) for seed in range(4)]
    options = dict(kind, num_return_sequences=3, max_new_tokens=150, seed=0, logprobs=True)
    with tiny("llama").llm() as llm:
        expected = [result.outputs for result in llm.generate(prompts, **options)]
    with tiny("llama").llm(context=160, memory=memory_for(tiny("llama"), 160, 5, 150, 3)) as llm:
        assert [result.outputs for result in llm.generate(prompts, **options)] == expected
        assert llm.stats.preemptions > 0
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "mamba"])
@pytest.mark.parametrize("every", [4, 7])
def test_a_group_can_be_preempted_at_any_step(name, every):
    prompt, options = random_ids(35), dict(num_beams=4, num_return_sequences=4, max_new_tokens=12)
    with tiny(name).llm(step_tokens=3) as llm:
        expected = llm.generate(prompt, **options).outputs
        scheduler, steps = engine_of(llm)._scheduler, iter(range(10**6))
        schedule = scheduler.schedule

        def preempting():
            if (step := next(steps)) < 60 and step % every == 0 and scheduler.running:
                scheduler.waiting.appendleft(request := scheduler.running[0])
                scheduler._unload(request, cache_prefix=True)
            return schedule()

        scheduler.schedule = preempting
        before = llm.stats.tokens_computed
        assert llm.generate(prompt, **options).outputs == expected
        assert llm.stats.tokens_computed - before > 4 * 11 + 20
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_a_group_cancelled_at_any_step_leaks_nothing_and_spoils_no_cache(name):
    options = dict(num_beams=4, max_new_tokens=6, logprobs=True)
    with tiny(name).llm(step_tokens=16) as llm, tiny(name).llm(prefix_cache=False) as cold:
        engine = engine_of(llm)
        for at in range(7):
            prompt, steps = random_ids(40, at), iter(range(10**6))
            request = request_for(llm, prompt, **options)

            def cancel(batch, at=at, steps=steps, request=request):
                if next(steps) == at:
                    engine.cancel([request.spec])

            before_each_step(engine._backend, cancel)
            with llm._client.submit([request]) as handle:
                if thread := engine._thread:
                    thread.join()
                assert not handle.events(0)
            assert (
                llm.generate(prompt, **options).outputs == cold.generate(prompt, **options).outputs
            )
            assert_nothing_leaked(llm)


def test_beams_share_steps_with_other_requests():
    kinds = [dict(num_beams=4), dict(), dict(temperature=1.0, num_return_sequences=3)]
    with tiny("llama").llm() as llm:
        jobs = [
            request_for(llm, random_ids(9, seed), **dict(kind, max_new_tokens=10))
            for seed, kind in enumerate(kinds)
        ]
        llm._client.run(jobs)
        assert llm.stats.steps == 10


def test_more_beams_than_tokens_return_what_there_is():
    with tiny("llama").llm() as llm:
        result = llm.generate([1], num_beams=300, num_return_sequences=300, max_new_tokens=1)
    assert sorted(output.token_ids[0] for output in result.outputs) == list(range(VOCAB))


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_impossible_requests_are_refused_at_once_with_the_numbers(name):
    memory = memory_for(tiny(name), 64, 20, 10, 4)
    with tiny(name).llm(context=64, memory=memory) as llm:
        with pytest.raises(OptionError, match="num_return_sequences is 5 but num_beams is 4"):
            llm.generate([[1], [2], [1]], num_beams=4, num_return_sequences=5)
        with pytest.raises(MemoryBudgetError, match=r"500 sequences of 20 .*; \d+ would fit"):
            llm.generate(random_ids(20), num_beams=500, max_new_tokens=10)
        for length in (64, 65):
            with pytest.raises(ContextLengthError, match=f"{length} tokens.* 64"):
                llm.generate(random_ids(length), num_beams=2)
        assert llm.stats.steps == 0
        assert len(llm.generate(random_ids(63), num_beams=2).token_ids) == 1
        assert len(llm.generate(random_ids(20), num_beams=4, max_new_tokens=10).token_ids) == 10
        assert len(llm.score(random_ids(64))) == 63
        with pytest.raises(OptionError, match="ban every token"):
            llm.generate([1], num_beams=2, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
        assert_nothing_leaked(llm)
