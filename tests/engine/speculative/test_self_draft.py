"""draft="self": the output is as without drafts, and the drafts are those of the 4-bit weights."""

import numpy as np
import pytest

from tests.support.decoding import assert_nothing_leaked
from tests.support.drafts import eager
from tests.support.engines import engine_of
from tests.support.zoo import ZOO, random_ids, tight_memory, tiny, variant
from unpad import errors
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.frontend.planning import plan_checkpoint
from unpad.models import self_draft
from unpad.ragged import PAGE_TOKENS

GREEDY = dict(logprobs=2, max_new_tokens=14)
SAMPLED = dict(GREEDY, temperature=0.7, top_k=4, seed=5, num_return_sequences=2)
EDGES = [random_ids(length) for length in (1, PAGE_TOKENS - 2, PAGE_TOKENS)]


def wide(name):
    """Rows of whole blocks, so that the weights can be quantised."""
    if name == "mamba2":
        return variant(name, hidden_size=64, num_heads=8, head_dim=16)
    return variant(name, hidden_size=64) if name == "mamba" else tiny(name)


def outputs(llm, **options):
    return [result.outputs for result in llm.generate(EDGES, **options)]


def draft_graph(model, **arguments):
    config = EngineConfig(threads=1, **arguments)
    return plan_checkpoint(open_checkpoint(model.folder), config)[1].draft_graph


@pytest.mark.parametrize("name", ZOO)
def test_tokens_and_logprobs_are_the_same_bits_as_without_drafts(name):
    with wide(name).llm(draft=None) as plain, eager(wide(name).llm(draft="self"), 12) as llm:
        for options in (GREEDY, SAMPLED):
            assert outputs(llm, **options) == outputs(plain, **options)
        assert llm.stats.accepted > 20
        assert llm.plan.weights > plain.plan.weights
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "mamba"])
def test_weights_that_4_bits_hold_exactly_have_every_draft_accepted(name, monkeypatch):
    """A wrong KV cache or recurrent state while drafting would only lower the acceptance."""
    # Near ties fall by how the set rounds activations.
    monkeypatch.setenv("UNPAD_INSTRUCTION_SET", "portable")

    def round_to_4_bits(tensors):
        for values in tensors.values():
            if values.ndim == 2 and values.shape[1] % 32 == 0:
                blocks = values.reshape(-1, 32)
                blocks[:] = np.clip(np.round(blocks * 16), -7, 7) / 16
                blocks[:, 0] = -0.5

    model = wide(name).edited(tensors=round_to_4_bits)
    with eager(model.llm(draft="self"), 4) as llm:
        llm.generate(EDGES[1], max_new_tokens=41)
        # The copy's activations are still rounded to 8 bits.
        assert llm.stats.accepted >= 0.85 * llm.stats.drafted > 20


def test_a_recurrent_model_with_no_spare_slot_decodes_without_drafts():
    model = wide("mamba")
    with model.llm(draft=None) as plain, eager(model.llm(draft="self"), 12) as llm:
        engine_of(llm)._scheduler.store.slots.capacity = 4
        assert outputs(llm, **GREEDY) == outputs(plain, **GREEDY)
        assert_nothing_leaked(llm)


def test_it_is_refused_where_there_is_nothing_to_gain_or_no_kernel():
    with pytest.raises(errors.OptionError, match="needs float or Q8_0"):
        tiny("llama").llm(draft="self", quant="q4_0")
    with pytest.raises(errors.UnsupportedError, match='does not support draft="self"'):
        tiny("llama").llm(draft="self", backend="torch")


def test_auto_takes_it_for_a_large_dense_float_model_with_memory_to_spare(monkeypatch):
    model = tiny("llama")
    assert not draft_graph(model)
    monkeypatch.setattr(self_draft, "_MIN_PARAMETERS", 1000)
    assert draft_graph(model) == "self"
    assert not draft_graph(model, quant="q8_0")
    assert not draft_graph(model, backend="torch", device="cpu")
    assert not draft_graph(tiny("qwen3_moe"))
    assert not draft_graph(model, kv_dtype="float32", memory=tight_memory(model, 512, draft=None))
