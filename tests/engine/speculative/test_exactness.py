"""Drafts change how many steps there are, and nothing else."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.decoding import assert_nothing_leaked, speaking
from tests.support.drafts import check_rollback, eager, scripted
from tests.support.engines import engine_of
from tests.support.zoo import LLAMA, ZOO, build, random_ids, tight_memory, tiny
from unpad import errors
from unpad.backends.base import StepOutput
from unpad.ragged import PAGE_TOKENS

GREEDY = dict(logprobs=2)
SAMPLED = dict(temperature=0.9, top_k=40, seed=5, logprobs=2)
KINDS_OF_STATE = ["llama", "gemma3", "mamba", "qwen3_5"]


def at_random(seed=0):
    generator = random.Random(seed)
    return lambda: (generator.randint(0, 6), generator.randint(0, 6))


def outputs(results):
    return [result.outputs for result in results]


def without_drafts(model, prompts, **options):
    with model.llm(draft=None) as llm:
        return llm.generate(prompts, **options)


@pytest.mark.parametrize("name", ZOO)
def test_tokens_and_logprobs_are_the_same_bits_however_much_is_accepted(name):
    prompts = [random_ids(length) for length in (PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1)]
    # Drafts of 3 with 0 to 3 right, each followed by a step without one.
    each_length = itertools.cycle([plan for right in range(4) for plan in ((3, right), (0, 0))])
    with tiny(name).llm(draft=None) as plain, tiny(name).llm(draft="ngram") as llm:
        for given, options, plan in (
            (prompts[:1], GREEDY, each_length.__next__),
            (prompts, SAMPLED, at_random()),
        ):
            expected = plain.generate(given, max_new_tokens=2 * PAGE_TOKENS + 1, **options)
            before = llm.stats
            scripted(llm, given, expected, plan)
            results = llm.generate(given, max_new_tokens=2 * PAGE_TOKENS + 1, **options)
            assert outputs(results) == outputs(expected)
            assert 0 < llm.stats.accepted - before.accepted < llm.stats.drafted - before.drafted

            # What the prefix cache was left with is the state of the accepted tokens alone.
            longer = [*given[0], *expected[0].token_ids, 1]
            resumed, fresh = (
                it.generate(longer, max_new_tokens=2, **GREEDY) for it in (llm, plain)
            )
            assert resumed == fresh and resumed.usage.cached_tokens == len(longer) - 2
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ZOO)
def test_each_architecture_drafts_by_ngram_and_for_another(name):
    prompts = [random_ids(7) * 5, random_ids(40)]
    calls = dict(GREEDY, max_new_tokens=40), dict(SAMPLED, max_new_tokens=40, top_k=2)
    with tiny(name).llm(draft=None) as plain:
        expected = [outputs(plain.generate(prompts, **options)) for options in calls]
    # As its own draft model it is always right, if its own state is kept rightly.
    for draft in ("ngram", tiny(name).folder):
        with eager(tiny(name).llm(draft=draft), 8) as llm:
            assert [outputs(llm.generate(prompts, **options)) for options in calls] == expected
            assert llm.stats.drafted and (
                draft == "ngram" or llm.stats.accepted == llm.stats.drafted
            )


@pytest.mark.parametrize("name", KINDS_OF_STATE)
def test_a_draft_model_takes_its_rejected_tokens_back(name):
    """Its first draft token of each step has the bits that it would have from scratch."""

    def noisy(tensors):
        for values in tensors.values():
            values += np.random.default_rng(0).normal(0, 0.003, values.shape).astype(np.float32)

    draft, prompt, first_drafts = tiny(name).edited(tensors=noisy), random_ids(150), {}
    with eager(tiny(name).llm(draft=draft.folder), 4) as llm:
        proposer = engine_of(llm)._speculator.proposer
        propose = proposer.propose

        def noting(proposals, params):
            [proposal], [sample] = proposals, propose(proposals, params)
            if sample and not proposal.tokens:
                first_drafts[proposal.generated] = sample
            return [sample]

        proposer.propose = noting
        ids = llm.generate(prompt, max_new_tokens=50, **SAMPLED).token_ids
        assert 0 < llm.stats.accepted < llm.stats.drafted
        assert_nothing_leaked(llm)
        assert not any(pool.live for pool in proposer.store.pools)
    assert ids == without_drafts(tiny(name), prompt, max_new_tokens=50, **SAMPLED).token_ids
    with draft.llm() as alone:
        for written, sample in first_drafts.items():
            assert alone.score([*prompt, *ids[:written], sample.token])[-1] == sample.logprob


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [
        dict(repetition_penalty=1.4, no_repeat_ngram_size=2),
        dict(SAMPLED, presence_penalty=0.7, frequency_penalty=0.4, logit_bias={40: 3.0}),
        dict(SAMPLED, num_return_sequences=3, eos_token_id=list(range(100, 160))),
        dict(SAMPLED, min_new_tokens=9, eos_token_id=list(range(500))),
        dict(SAMPLED, regex=r"[a-z]{5,12}( [0-9]{2}){4}"),
        dict(SAMPLED, json_schema={"type": "array", "items": {"type": "boolean"}, "minItems": 3}),
        dict(SAMPLED, choices=["the first of the two", "the second of them all"]),
    ],
    ids=lambda options: list(options)[-1],
)
def test_options_apply_at_each_drafted_position(name, options):
    prompts, options = [random_ids(9), random_ids(30)], dict(options, max_new_tokens=30)
    expected = without_drafts(speaking(name), prompts, **options)
    with scripted(speaking(name).llm(draft="ngram"), prompts, expected, at_random(1)) as llm:
        assert llm.generate(prompts, **options) == expected
        assert llm.stats.accepted
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_an_output_ends_inside_a_draft_as_it_would_without(name):
    model, prompt = speaking(name), random_ids(20)
    options = dict(SAMPLED, max_new_tokens=14, logit_bias=dict.fromkeys(range(260), -100))
    whole = without_drafts(model, prompt, **options)
    with model.llm(draft=None) as plain, model.llm(draft="ngram") as llm:
        # The drafts run on past the end.
        scripted(llm, [prompt], [whole], lambda: (9, 9))
        for place in range(2, 8):
            text = llm.tokenizer.decode(whole.token_ids[place - 1 : place + 1])
            for ending in (
                dict(eos_token_id=whole.token_ids[place]),
                dict(stop=text[1:]),
                dict(max_new_tokens=place + 1),
            ):
                pieces, expected = (
                    list(it.stream(prompt, **options | ending)) for it in (llm, plain)
                )
                assert pieces == expected
                longer = [*prompt, *(id_ for piece in pieces for id_ in piece.token_ids), 1]
                assert llm.generate(longer, max_new_tokens=1, **GREEDY) == plain.generate(
                    longer, max_new_tokens=1, **GREEDY
                )
        assert llm.stats.accepted > 30
        assert_nothing_leaked(llm)


def test_the_counts_add_up_and_drafts_stay_inside_the_context():
    prompt = random_ids(30)
    with tiny("gpt2").llm(draft=None, context=63) as plain:
        expected = plain.generate(prompt)
    with scripted(tiny("gpt2").llm(context=63), [prompt], [expected], lambda: (3, 3)) as llm:
        assert llm.generate(prompt) == expected
        stats = llm.stats
    assert (stats.steps, stats.drafted, stats.accepted) == (1 + 8, 24, 24)
    assert (stats.tokens_computed, stats.logit_rows) == (62, 33)


def test_beams_and_scores_do_not_draft():
    with eager(tiny("llama").llm(draft=tiny("llama").folder)) as llm:
        llm.generate([1, 2] * 9, num_beams=3, max_new_tokens=12)
        llm.score([1, 2] * 9)
        assert llm.stats.drafted == 0


def test_nan_in_a_rejected_draft_harms_nothing():
    model = build("llama", **LLAMA)
    with torch.no_grad():
        model.model.get_input_embeddings().weight[7] = torch.nan
    model.model.save_pretrained(model.folder)
    prompt, options = [1, 2, 3], dict(max_new_tokens=20, logit_bias={7: -1e9})
    expected = without_drafts(model, prompt, **options)
    for backend in ("native", "torch"):
        llm = model.llm(draft="ngram", backend=backend)
        with scripted(llm, [prompt], [expected], lambda: (3, 1), wrong=lambda _: 7):
            assert llm.generate(prompt, **options) == expected
            assert llm.stats.drafted
            with pytest.raises(errors.NumericalError):
                llm.generate(prompt, max_new_tokens=5, logit_bias={7: 100})


@pytest.mark.parametrize("name", KINDS_OF_STATE)
def test_drafts_mix_with_prompts_beams_and_cancellation(name):
    generator = random.Random(name)
    kinds = [GREEDY, dict(num_beams=2), dict(SAMPLED, num_return_sequences=2)]
    prompts = [random_ids(33) + random_ids(generator.randint(1, 40), seed) for seed in range(8)]
    calls = [dict(generator.choice(kinds), max_new_tokens=60) for _ in prompts]
    with tiny(name).llm(draft=None) as plain:
        expected = [plain.generate(ids, **it) for ids, it in zip(prompts, calls, strict=True)]
        needs = plain._client.capacity.sizer
    settings = dict(context=160, step_tokens=19, threads=2)
    memory = tight_memory(tiny(name), **settings) + 2 * needs.bytes(needs.of(73, 60, 2))

    def run(prompt, options):
        stream = llm.stream(prompt, **options)
        next(stream)
        stream.close()
        return llm.generate(prompt, **options)

    llm = tiny(name).llm(draft="ngram", memory=memory, **settings)
    with scripted(llm, prompts, expected, at_random()), ThreadPoolExecutor(7) as pool:
        assert outputs(pool.map(run, prompts, calls)) == outputs(expected)
        assert llm.stats.accepted
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_preempted_sequences_go_on_drafting(name):
    model = tiny(name)
    prompts, options = [random_ids(3, seed) for seed in range(4)], dict(SAMPLED, max_new_tokens=150)
    expected = without_drafts(model, prompts, **options)
    memory = tight_memory(model, 160) + ((250 if name == "qwen3_5" else 100) << 10)
    llm = model.llm(draft="ngram", context=160, memory=memory)
    with scripted(llm, prompts, expected, at_random()):
        assert outputs(llm.generate(prompts, **options)) == outputs(expected)
        assert llm.stats.preemptions and llm.stats.accepted > 100
        assert_nothing_leaked(llm)


def test_one_slot_is_enough_since_drafts_give_way():
    prompt, memory = random_ids(5) * 6, tight_memory(tiny("qwen3_5"), 64, draft=None)
    with eager(tiny("qwen3_5").llm(draft="ngram", context=64, memory=memory)) as llm:
        assert llm.generate(prompt) == without_drafts(tiny("qwen3_5"), prompt, max_new_tokens=34)
        assert llm.stats.drafted == 0


@pytest.mark.parametrize("name", [*KINDS_OF_STATE, "mamba2", "gemma4"])
def test_the_torch_back_end_verifies_and_rolls_back(name):
    check_rollback(tiny(name), 20)


def test_the_torch_back_end_runs_a_draft_model():
    prompt, draft = random_ids(30), tiny("granite").folder
    with eager(tiny("granite").llm(draft=draft, backend="torch", dtype="float32"), 3) as llm:
        ids = llm.generate(prompt, max_new_tokens=13).token_ids
        assert llm.stats.accepted == llm.stats.drafted == 9
    assert ids == without_drafts(tiny("granite"), prompt, max_new_tokens=13).token_ids


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_verifying_step_that_is_interrupted_leaves_no_trace(name):
    prompt, options = random_ids(30), dict(SAMPLED, max_new_tokens=30)
    expected = without_drafts(tiny(name), prompt, **options)
    with scripted(tiny(name).llm(draft="ngram"), [prompt], [expected], lambda: (4, 2)) as llm:
        backend, steps = engine_of(llm)._backend, itertools.count()
        launch = backend.launch

        def interrupting(graph, batch, *rest, **how):
            wait = launch(graph, batch, *rest, **how)
            interrupted = len(batch.output_rows) > 1 and next(steps) % 2
            return (lambda: StepOutput([], interrupted=True)) if interrupted else wait

        backend.launch = interrupting
        assert llm.generate(prompt, **options) == expected
        assert_nothing_leaked(llm)
