"""T5, BART and Marian against transformers, on tiny random models and on published ones."""

import asyncio
import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

import unpad
from tests.support import encoder_zoo
from tests.support.decoding import assert_nothing_leaked
from tests.support.encoder_zoo import ENCODER_DECODERS, VOCAB, source_ids, tiny
from tests.support.engines import before_each_step, engine_of
from unpad.errors import (
    CheckpointError,
    ContextLengthError,
    MemoryBudgetError,
    OptionError,
    UnsupportedError,
)

# The first is longer than one partition of the native kernel's keys.
SOURCES = [source_ids(length) for length in (300, 1, 37, 64)]
each_family = pytest.mark.parametrize("name", ENCODER_DECODERS)
each_backend = pytest.mark.parametrize("backend", ["native", "torch"])


def ids_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@each_family
@each_backend
def test_every_log_probability_is_transformers(name, backend):
    model = tiny(name)
    with model.llm(backend=backend) as llm:
        options = dict(max_new_tokens=40, ignore_eos=True, logprobs=VOCAB, temperature=2, seed=1)
        results = llm.generate(SOURCES, **options)
    for source, result in zip(SOURCES, results, strict=True):
        start = model.model.generation_config.decoder_start_token_id
        inputs = torch.tensor([[start, *result.token_ids[:-1]]])
        with torch.no_grad():
            logits = model.model(torch.tensor([source]), decoder_input_ids=inputs).logits[0]
        found = [[row[id_] for id_ in range(VOCAB)] for row in result.outputs[0].top_logprobs]
        np.testing.assert_allclose(found, logits.log_softmax(1), atol=2e-4)


@each_family
def test_greedy_and_beams_have_transformers_ids(name):
    model, chance = tiny(name), random.Random(name)
    with model.llm() as llm:
        for beams in (1, 2, 5):
            options = dict(
                num_beams=beams,
                num_return_sequences=min(beams, 2),
                max_new_tokens=chance.randint(6, 14),
                min_new_tokens=chance.choice([0, 4]),
                no_repeat_ngram_size=chance.choice([0, 2]),
                repetition_penalty=chance.choice([1.0, 1.3]),
            )
            expected = [model.generate(source, **options) for source in SOURCES[1:]]
            assert ids_of(llm.generate(SOURCES[1:], **options)) == expected, options


@each_backend
@pytest.mark.parametrize(
    "settings",
    [
        dict(num_beams=3, min_length=9, max_length=12, forced_eos_token_id=2, length_penalty=2.0),
        dict(
            num_beams=4,
            max_length=9,
            renormalize_logits=True,
            bad_words_ids=[[n] for n in range(3, 150)],
        ),
        dict(min_length=30, max_length=6, forced_bos_token_id=7, forced_eos_token_id=2),
    ],
)
def test_the_checkpoints_own_settings_apply(settings, backend, caplog):
    model = encoder_zoo.build(
        transformers.AutoModelForSeq2SeqLM, *ENCODER_DECODERS["marian"], settings
    )
    with model.llm(backend=backend) as llm:
        results = llm.generate(SOURCES[1:])
    assert ids_of(results) == [model.generate(source) for source in SOURCES[1:]]
    assert not [record for record in caplog.records if record.name == "unpad"]
    if "num_beams" in settings:
        given = dict(return_dict_in_generate=True, output_scores=True)
        scores = model.model.generate(torch.tensor(SOURCES[2:3]), **given).sequences_scores
        assert results[1].outputs[0].score == pytest.approx(scores.item(), abs=1e-4)


def test_a_forced_end_is_reported_as_the_length_limit():
    with tiny("marian").llm() as llm:
        result = llm.generate(SOURCES[2], max_new_tokens=4, min_new_tokens=4)
    assert (result.token_ids[3:], result.finish_reason) == ([2], "length")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (37, 4)


@pytest.mark.parametrize("name", ["flan-t5", "bart"])
@pytest.mark.parametrize(
    "arguments", [{}, dict(kv_dtype="float16", quant="q8_0"), dict(kv_dtype="q8_0")]
)
def test_the_bits_are_the_same_alone_or_in_any_batch(name, arguments):
    options = dict(num_beams=3, max_new_tokens=35, min_new_tokens=35, logprobs=2)
    with tiny(name).llm(**arguments) as llm:
        alone = [llm.generate(source, **options) for source in SOURCES]
    with tiny(name).llm(**arguments, threads=3, step_tokens=7) as llm:
        assert llm.generate(SOURCES, **options) == alone
    with tiny(name).llm(**arguments, threads=2) as llm:
        assert llm.generate(SOURCES[::-1], **options) == alone[::-1]


def least_memory(model, **arguments):
    with pytest.raises(MemoryBudgetError) as refusal:
        model.llm(**arguments, memory=1)
    assert "needs" in str(refusal.value)
    low, high = 1, 1 << 28
    while high - low > 1 << 14:
        try:
            model.llm(**arguments, memory=(middle := (low + high) // 2)).close()
            high = middle
        except MemoryBudgetError:
            low = middle
    return high


def test_the_encoder_runs_once_even_if_the_decoder_is_preempted():
    model, options = tiny("bart"), dict(num_beams=2, max_new_tokens=90, min_new_tokens=90)
    sources = [source_ids(20, seed) for seed in range(7)]
    with model.llm() as llm:
        expected = llm.generate(sources, **options)
    with model.llm(context=320, memory=least_memory(model, context=320)) as llm:
        rows = []
        before_each_step(engine_of(llm)._backend, lambda batch: rows.append(batch))
        assert llm.generate(sources, **options) == expected
        assert llm.stats.preemptions
        assert (
            sum(len(it.tokens) for it in rows if not len(it.output_rows) and it.tokens[0] > 3)
            == 140
        )
        assert_nothing_leaked(llm)


def test_sources_share_steps_and_beams_share_a_source():
    with tiny("t5").llm() as llm:
        live = []
        before_each_step(
            engine_of(llm)._backend, lambda batch: live.append(engine_of(llm)._encoder.live_bytes)
        )
        llm.generate(SOURCES, num_beams=8, max_new_tokens=5, min_new_tokens=5)
        assert llm.stats.steps == 1 + 5
        assert llm.stats.tokens_computed == sum(map(len, SOURCES)) + 4 * (1 + 4 * 8)
        page_bytes = engine_of(llm)._backend.footprint.encoder.source_page_bytes
        assert max(live) == (10 + 1 + 2 + 2) * page_bytes


def test_a_short_call_does_not_wait_for_a_long_one():
    async def both(llm):
        many = asyncio.ensure_future(
            llm.agenerate([SOURCES[0]] * 400, max_new_tokens=20, min_new_tokens=20)
        )
        while not llm.stats.steps:
            await asyncio.sleep(0.001)
        await llm.agenerate(SOURCES[2], max_new_tokens=2)
        waiting = llm.stats.waiting
        many.cancel()
        return waiting

    with tiny("t5").llm() as llm:
        assert asyncio.run(both(llm)) > 100
        assert_nothing_leaked(llm)


def test_a_failed_encoder_step_fails_its_callers_and_the_engine_goes_on():
    def fail(batch):
        raise RuntimeError("broken")

    with tiny("t5").llm() as llm:
        expected = llm.generate(SOURCES, max_new_tokens=3)
        before_each_step(engine_of(llm)._backend, fail)
        with pytest.raises(RuntimeError, match="broken"):
            llm.generate(SOURCES, max_new_tokens=3)
        assert_nothing_leaked(llm)
        before_each_step(engine_of(llm)._backend, lambda batch: None)
        assert llm.generate(SOURCES, max_new_tokens=3) == expected


def test_overlapped_steps_give_the_same_tokens():
    options = dict(max_new_tokens=12, temperature=1, seed=3)
    with tiny("bart").llm(backend="torch", step_tokens=4) as llm:
        expected = ids_of(llm.generate(SOURCES, **options))
        engine_of(llm)._backend.overlaps = True
        assert ids_of(llm.generate(SOURCES, **options)) == expected


def test_what_they_cannot_do_is_refused_by_name(tmp_path):
    model = tiny("bart")
    with model.llm() as llm:
        with pytest.raises(
            UnsupportedError, match="score; it has generate, chat, stream and classify"
        ):
            llm.score([5, 6])
        with pytest.raises(UnsupportedError, match="does not support embed"):
            llm.embed([5, 6])
        with pytest.raises(ContextLengthError, match="prompt 1: the prompt has 331 tokens"):
            llm.generate([[5], [5] * 331])
        assert len(llm.generate([5] * 330, max_new_tokens=999, ignore_eos=True).token_ids) == 329
    for arguments, error, message in [
        (dict(draft="ngram"), UnsupportedError, "leave draft out"),
        (dict(tensor_parallel=2), UnsupportedError, "one device"),
        (dict(context=400), OptionError, "learned only 330 positions"),
    ]:
        with pytest.raises(error, match=message):
            model.llm(**arguments)
    folder = shutil.copytree(model.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"forced_bos_token_id": VOCAB}))
    with pytest.raises(CheckpointError, match="forced_bos_token_id is 211"):
        unpad.LLM(folder)


FLAN = "google/flan-t5-small"
QUESTIONS = ["Translate to German: Good morning, my friend.", "What colour is  the sky?\n", ""]


@pytest.fixture(scope="module")
def flan():
    with unpad.LLM(FLAN, kv_dtype="float32", threads=1) as llm:
        yield llm


def test_published_weights_give_transformers_beams(flan):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    results = flan.generate(QUESTIONS, num_beams=4, max_new_tokens=12)
    for question, result in zip(QUESTIONS, results, strict=True):
        inputs = tokenizer(question, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=4, max_new_tokens=12)[0]
        assert result.token_ids == ids[1:].tolist()
        assert result.text == tokenizer.decode(ids, skip_special_tokens=True)


def test_streams_constraints_and_labels_work(flan):
    text = flan.generate(QUESTIONS[0]).text
    assert "".join(piece.text for piece in flan.stream(QUESTIONS[0])) == text != ""
    review = "Is this review positive or negative? I loved every minute."
    assert flan.classify(review, ["negative", "positive"]).label == "positive"
    assert flan.generate(review, choices=["negative", "positive"], num_beams=2).text == "positive"
    assert re.fullmatch(r"\d{4}", flan.generate("When did the war end?", regex=r"\d{4}").text)
    with pytest.raises(OptionError, match="no token for what must come next"):
        flan.generate("2 + 2?", json_schema={"type": "object"})


def test_a_constraint_begins_after_the_forced_first_token():
    model = encoder_zoo.build(
        transformers.AutoModelForSeq2SeqLM, *ENCODER_DECODERS["bart"], vocab_size=50265
    )
    with model.llm(tokenizer="FacebookAI/roberta-base") as llm:
        schema = {
            "type": "object",
            "properties": {"a": {"type": "boolean"}},
            "required": ["a"],
            "additionalProperties": False,
        }
        result = llm.generate("Hello", json_schema=schema, max_new_tokens=60)
        assert result.token_ids[0] == 0 and result.parsed["a"] in (True, False)
        assert llm.generate("Hello", choices=["one long answer"]).text == "one long answer"
