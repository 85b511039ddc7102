"""What draft= accepts, what it refuses, and the memory that it takes."""

import json
import shutil

import pytest

import unpad
from tests.support import zoo
from tests.support.decoding import END, TEXT_VOCAB, speaking
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of
from tests.support.zoo import random_ids, tiny, variant
from unpad import errors


def with_tokenizer(model, edit=None):
    source = speaking("llama").folder
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    if edit:
        edit(tokenizer["model"]["vocab"])
    (model.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", model.folder / "tokenizer_config.json")
    return model


@pytest.mark.parametrize(
    ("draft", "reason"),
    [
        ("ngarm", "not one of auto, ngram, mtp, self, none"),
        (True, "draft must be"),
        (4, "draft must be"),
        ("", "draft must be"),
    ],
)
def test_nonsense_is_refused(draft, reason):
    with pytest.raises(errors.OptionError, match=reason):
        tiny("llama").llm(draft=draft)


def test_mtp_is_refused_without_a_head():
    with pytest.raises(errors.UnpadError, match="MTP head"):
        tiny("qwen3_5").llm(draft="mtp")


def test_another_vocabulary_is_refused_even_of_the_same_size():
    with pytest.raises(errors.OptionError, match=r"another vocabulary.*1,000 tokens, not 211"):
        tiny("llama").llm(draft=speaking("llama").folder)

    def swap(vocab):
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    draft = with_tokenizer(speaking("llama").edited(), swap)
    with pytest.raises(errors.OptionError, match=r"another vocabulary.*token \d+ is 'b', not 'a'"):
        speaking("llama").llm(draft=draft.folder)


def test_one_vocabulary_may_be_padded_differently():
    padded = with_tokenizer(variant("mamba", vocab_size=2 * TEXT_VOCAB, eos_token_id=END))
    options = dict(max_new_tokens=30, temperature=1.0, seed=0, repetition_penalty=1.2)
    for model, draft in ((padded, speaking("llama")), (speaking("llama"), padded)):
        with model.llm(draft=None) as plain, eager(model.llm(draft=draft.folder), 3) as llm:
            last = llm.vocab_size - 1
            given = dict(options, logit_bias={last: 2.0})
            assert llm.generate([5, last], **given) == plain.generate([5, last], **given)
            assert llm.stats.drafted


def test_a_draft_model_stops_at_the_end_of_its_own_context():
    short = variant("gpt2", n_positions=40, n_ctx=40)
    with tiny("llama").llm(draft=None) as plain:
        expected = plain.generate(random_ids(30), max_new_tokens=50)
    with eager(tiny("llama").llm(draft=short.folder), 3) as llm:
        assert llm.generate(random_ids(30), max_new_tokens=50) == expected
        assert llm.context == 1024 and 0 < llm.stats.drafted <= 3 * 10


def test_a_draft_model_prefills_a_conversation_once():
    with eager(tiny("llama").llm(draft=tiny("qwen2").folder), 1) as llm:
        backend, rows = engine_of(llm)._speculator.proposer._backend, []
        before_each_step(backend, lambda batch: rows.append(len(batch.tokens)))
        answer = llm.generate(random_ids(300), max_new_tokens=8).token_ids
        assert rows[:2] == [128, 128]
        rows.clear()
        llm.generate([*random_ids(300), *answer, 1, 2], max_new_tokens=8)
        assert 0 < sum(rows) < 20


def test_the_plan_covers_the_draft_model_and_the_replay_buffer():
    memory = 80 << 20
    model, draft = tiny("qwen3_5"), tiny("granite")
    with (
        model.llm(draft=None, memory=memory) as plain,
        draft.llm(draft=None, step_tokens=128) as alone,
        model.llm(draft=draft.folder, memory=memory) as llm,
    ):
        assert llm.plan.weights == plain.plan.weights + alone.plan.weights
        assert llm.plan.compute == plain.plan.compute + alone.plan.compute
        engine = engine_of(llm)
        pools = [*engine._scheduler.store.pools, *engine._speculator.proposer.store.pools]
        replay = 32 * engine._backend.footprint.replay_row_bytes
        assert llm.plan.cache == replay + sum(pool.capacity * pool.unit_bytes for pool in pools)
        assert llm.plan.total <= memory
    with pytest.raises(errors.MemoryBudgetError):
        model.llm(draft=draft.folder, context=512, memory=zoo.tight_memory(model, 512))


def test_auto_drafts_only_where_that_changes_no_bit():
    options = dict(max_new_tokens=40, logit_bias={7: 100})
    for backend, drafts in (("native", True), ("torch", False)):
        with tiny("llama").llm(backend=backend) as llm:
            assert llm.generate([7] * 30, **options).token_ids == [7] * 40
            assert bool(llm.stats.accepted) == drafts


def test_distilgpt2_drafts_for_gpt2():
    prompt, arguments = "The capital of France is", dict(threads=1, context=64)
    with unpad.LLM("openai-community/gpt2", draft="distilbert/distilgpt2", **arguments) as llm:
        result = eager(llm, 3).generate(prompt, max_new_tokens=12, logprobs=0)
        assert 0 < llm.stats.accepted < llm.stats.drafted
        scores = llm.score(llm.tokenizer.encode(prompt) + result.token_ids)
    assert result.text.startswith(" the capital of the French Republic")
    assert scores[-12:].tolist() == result.outputs[0].logprobs
