"""draft="mtp": the output is as without drafts, and the drafts are those of the head."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.decoding import assert_nothing_leaked
from tests.support.devices import DEVICES
from tests.support.drafts import eager
from tests.support.engines import engine_of
from tests.support.mtp import NAMES, checking_drafts, headed
from tests.support.zoo import random_ids, tight_memory, tiny
from unpad import errors
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.frontend.draft_models import load_with_mtp
from unpad.frontend.planning import plan_engine
from unpad.ragged import PAGE_TOKENS

GREEDY = dict(logprobs=2, max_new_tokens=12)
SAMPLED = dict(GREEDY, temperature=0.7, top_k=4, seed=5)
EDGES = [random_ids(length) for length in (1, PAGE_TOKENS - 2, PAGE_TOKENS - 1, PAGE_TOKENS)]


def outputs(llm, prompts, **options):
    return [result.outputs for result in llm.generate(prompts, **options)]


def plan(model, **arguments):
    settings = EngineConfig(**{"threads": 1, **arguments})
    return plan_engine(load_with_mtp(settings, open_checkpoint(model.folder)), settings)


@pytest.mark.parametrize("name", NAMES)
def test_tokens_and_logprobs_are_the_same_bits_as_without_drafts(name):
    peer = headed(name)
    with peer.llm(draft=None) as plain, eager(peer.llm(draft="mtp", step_tokens=21), 8) as llm:
        with checking_drafts(llm, peer):
            for options in (GREEDY, SAMPLED):
                assert outputs(llm, EDGES, **options) == outputs(plain, EDGES, **options)
        assert 0 < llm.stats.accepted < llm.stats.drafted
        assert np.array_equal(llm.logits(EDGES[-1]), plain.logits(EDGES[-1]))
        beams = dict(num_beams=3, max_new_tokens=5)
        assert outputs(llm, EDGES[1:2], **beams) == outputs(plain, EDGES[1:2], **beams)
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("length", [PAGE_TOKENS, PAGE_TOKENS + 1, PAGE_TOKENS + 9])
def test_forks_and_prefix_hits_carry_the_heads_state(length):
    peer, prompt, options = headed("qwen3_5"), random_ids(length), dict(SAMPLED, max_new_tokens=6)
    with peer.llm(draft=None) as plain, eager(peer.llm(draft="mtp"), 6) as llm:
        with checking_drafts(llm, peer):
            forked = dict(options, num_return_sequences=3, top_k=0, temperature=2.0)
            assert outputs(llm, [prompt], **forked) == outputs(plain, [prompt], **forked)
            # The cached prefix ends before a token that now differs, and then after an answer.
            changed = [*prompt[:-1], prompt[-1] ^ 1]
            for _ in range(2):
                result = llm.generate(changed, **options)
                assert result.usage.cached_tokens >= len(changed) - 2
                assert result.outputs == plain.generate(changed, **options).outputs
                changed += [*result.token_ids, 7]
        assert_nothing_leaked(llm)


def test_a_preempted_sequence_drafts_as_before():
    peer, prompts = headed("qwen3_5"), [random_ids(27, seed) for seed in range(3)]
    options = dict(SAMPLED, max_new_tokens=14)
    with peer.llm(draft=None) as plain:
        expected = outputs(plain, prompts, **options)
    with eager(peer.llm(draft="mtp", context=64), 6) as llm:
        pages = engine_of(llm)._scheduler.store.pages[0]
        pages.capacity = 5  # three sequences start on a page each, and all need a second
        with checking_drafts(llm, peer):
            assert outputs(llm, prompts, **options) == expected
        assert llm.stats.preemptions and llm.stats.accepted
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_the_torch_back_end_drafts_the_same(name, device):
    peer, options = headed(name), dict(max_new_tokens=7, temperature=0.7, seed=1)
    settings = dict(backend="torch", device=device, dtype="float32", context=64, draft="mtp")
    with eager(peer.llm(**settings, memory="2GiB"), 6) as llm, checking_drafts(llm, peer, 2e-3):
        found = llm.generate(EDGES[:3], **options, num_return_sequences=2)
        # Steps without drafts run in static buffers, with padding, and must feed the head too.
        refusals = iter([False] * 4)
        engine_of(llm)._speculator.costs.may_draft = lambda *_, **__: next(refusals, True)
        llm.generate(EDGES[1:], max_new_tokens=10)
        assert llm.stats.filler_rows
    with peer.llm(draft=None) as plain:
        expected = plain.generate(EDGES[:3], **options, num_return_sequences=2)
    assert [it.token_ids for it in found] == [it.token_ids for it in expected]


def test_a_gguf_file_drafts_and_so_do_quantised_weights_and_caches():
    peer = headed("qwen3_5_moe")
    file = replace(peer, folder=peer.gguf())
    with eager(file.llm(draft="mtp"), 3) as llm, checking_drafts(llm, peer):
        llm.generate(EDGES[1], **GREEDY)
    small = dict(quant="q8_0", kv_dtype="q8_0", threads=2)
    with file.llm(draft=None, **small) as plain, eager(file.llm(draft="mtp", **small), 4) as llm:
        assert outputs(llm, EDGES, **GREEDY) == outputs(plain, EDGES, **GREEDY)
        assert llm.stats.accepted


def test_a_head_that_gives_nan_only_loses_its_drafts():
    peer = headed("qwen3_5")
    broken = peer.edited(tensors=lambda tensors: tensors["mtp.fc.weight"].fill(np.nan))
    with peer.llm(draft=None) as plain, eager(broken.llm(draft="mtp")) as llm:
        assert outputs(llm, EDGES, **GREEDY) == outputs(plain, EDGES, **GREEDY)
        assert not llm.stats.drafted


def test_a_model_without_a_head_is_refused_with_the_reason():
    with pytest.raises(errors.CheckpointError, match=r"no MTP head: it holds no mtp\.\*"):
        tiny("qwen3_5").llm(draft="mtp")
    with pytest.raises(errors.UnsupportedError, match="no MTP head: it is a llama"):
        tiny("llama").llm(draft="mtp")


def test_auto_takes_the_head_unless_that_would_cost_context_or_exactness():
    peer = headed("qwen3_5")
    assert plan(peer).draft_graph and not plan(peer, draft="ngram").draft_graph
    assert not plan(peer, backend="torch", device="cpu").draft_graph
    tight = dict(kv_dtype="float32", memory=tight_memory(peer, 512, draft=None))
    assert plan(peer, **tight).budget.plan == plan(peer, **tight, draft="ngram").budget.plan
    with peer.llm(draft=None) as plain, eager(peer.llm(), 4) as llm:
        assert outputs(llm, EDGES, **GREEDY) == outputs(plain, EDGES, **GREEDY)
        assert llm.stats.accepted


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_the_head_adds_its_own_weights_and_hardly_any_compute_buffer(name, backend):
    peer = headed(name)
    plain, short, long = (
        plan(peer, backend=backend, device="cpu", draft=draft, context=context).budget.plan
        for draft, context in ((None, 64), ("mtp", 64), ("mtp", 1 << 16))
    )
    assert long.compute == short.compute < 1.1 * plain.compute
    own = 4 * sum(parameter.numel() for parameter in peer.head.parameters())
    if name == "qwen3_5":  # the experts of the other are padded by more than an embedding
        embedding = 4 * peer.model.model.embed_tokens.weight.numel()
        assert own <= short.weights - plain.weights < own + embedding / 2
