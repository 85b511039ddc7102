"""embed and rerank against sentence-transformers, on tiny random models and on published ones."""

import asyncio
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import unpad
from tests.support import encoder_zoo, zoo
from tests.support.decoding import assert_nothing_leaked
from tests.support.encoder_zoo import ENCODERS, source_ids, tiny
from tests.support.texts import PROSE
from unpad import _native
from unpad.errors import (
    CheckpointError,
    NumericalError,
    OptionError,
    PromptError,
    UnsupportedError,
)
from unpad.machine import INSTRUCTION_SET_VARIABLE

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "How long is the Nile?",
    "",
    " ",
    "  Héllo  Wörld\n\t東京 🐢 ",
    "[SEP] a\u200bb",
    PROSE[:3000],
]
SOURCES = [source_ids(length) for length in (300, 1, 37, 64)]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
each_backend = pytest.mark.parametrize("backend", ["native", "torch"])


def exact(folder, **arguments):
    return unpad.LLM(folder, **dict(kv_dtype="float32", threads=1, device="cpu") | arguments)


def with_tokenizer(folder):
    files = snapshot_download(MINILM, allow_patterns=["tokenizer*.json"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{files}/{name}", folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert():
    model = encoder_zoo.build(transformers.AutoModel, *ENCODERS["bert"], vocab_size=30522)
    return with_tokenizer(model.folder)


def saved(folder, base, *later, max_seq_length=40, do_lower_case=False, **settings):
    first = modules.Transformer(base, max_seq_length=max_seq_length, do_lower_case=do_lower_case)
    model = SentenceTransformer(modules=[first, *later], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("name", ENCODERS)
@each_backend
def test_a_plain_encoder_gives_the_mean_of_transformers_hidden_states(name, backend, caplog):
    with tiny(name).llm(backend=backend) as llm, torch.no_grad():
        expected = [tiny(name).model(torch.tensor([ids]))[0][0].mean(0) for ids in SOURCES]
        np.testing.assert_allclose(llm.embed(SOURCES), expected, atol=1e-5)
    assert "mean of its hidden states" in caplog.text


@pytest.mark.parametrize("modes", [*MODES, MODES])
def test_each_pooling_mode_with_and_without_the_prompt(modes, bert, tmp_path):
    for include_prompt in (True, False):
        pooling = modules.Pooling(72, modes, include_prompt=include_prompt)
        model = saved(
            tmp_path, bert, pooling, prompts={"query": "Find this: "}, default_prompt_name="query"
        )
        with exact(tmp_path) as llm:
            np.testing.assert_allclose(llm.embed(TEXTS), model.encode(TEXTS), atol=1e-4)


def test_dense_layers_normalising_prompts_and_dimensions(bert, tmp_path):
    dense = modules.Dense(72, 50), modules.Dense(50, 33, False, torch.nn.GELU())
    layers = modules.Pooling(72, "mean"), *dense, modules.Normalize()
    model = saved(tmp_path, bert, *layers, prompts={"query": "q: "})
    with exact(tmp_path) as llm:
        for options in ({}, dict(prompt_name="query"), dict(prompt="passage: ")):
            expected = model.encode(TEXTS, **options)
            np.testing.assert_allclose(llm.embed(TEXTS, **options), expected, atol=1e-5)
        expected = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose(llm.embed(TEXTS, dimensions=8), expected, atol=1e-5)
        for options, message in [
            (dict(prompt_name="other"), "query"),
            (dict(prompt="a", prompt_name="query"), "cannot go together"),
            (dict(dimensions=34), "33"),
        ]:
            with pytest.raises(OptionError, match=message):
                llm.embed("a", **options)


@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
@pytest.mark.parametrize("name", ["qwen3", "qwen2", "mamba2"])
def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(name, mode, tmp_path):
    """Saved as Qwen3-Embedding is: without "model." before the names, and with no LM head."""
    decoder = zoo.tiny(name)
    decoder.model.base_model.save_pretrained(tmp_path)
    describe(tmp_path, pooling_mode=mode)
    shared = zoo.random_ids(70)
    texts = [shared, shared[:1], [*shared, 5, 6, 7], [*shared[:40], 9]]
    with torch.no_grad():
        states = [
            decoder.model.base_model(torch.tensor([ids]), use_cache=False)[0][0] for ids in texts
        ]
    weights = [torch.arange(1.0, len(it) + 1) for it in states]
    expected = [
        it[-1] if mode == "lasttoken" else w @ it / w.sum()
        for it, w in zip(states, weights, strict=True)
    ]
    with exact(tmp_path, context=256, prefix_cache=False) as llm:
        np.testing.assert_allclose(whole := llm.embed(texts), expected, atol=1e-4)
        assert llm.stats.logit_rows == 0
    with exact(tmp_path, context=256, step_tokens=9) as llm:
        assert np.array_equal(llm.embed(texts), whole) and np.array_equal(llm.embed(texts), whole)
        assert bool(llm.stats.cached_tokens) == (mode == "lasttoken")
        assert_nothing_leaked(llm)
    with exact(tmp_path, context=256, backend="torch") as llm:
        np.testing.assert_allclose(llm.embed(texts), expected, atol=1e-4)


def describe(folder, *more, **pooling):
    """In the layout of published models, which older versions of sentence-transformers wrote."""
    listed = [("", "Transformer"), ("1_Pooling", "Pooling"), *more]
    entries = [{"path": path, "type": f"sentence_transformers.models.{it}"} for path, it in listed]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


@each_backend
def test_a_decoder_that_embeds_still_generates_and_both_share_a_step(backend, tmp_path):
    async def both(llm):
        return await asyncio.gather(
            llm.agenerate(ids, **options), *(llm.aembed(ids[:n]) for n in range(1, 30))
        )

    folder = shutil.copytree(zoo.tiny("qwen3").folder, tmp_path / "model")
    describe(folder, pooling_mode_lasttoken=True)
    ids, options = zoo.random_ids(30), dict(max_new_tokens=60)
    with exact(folder, backend=backend, context=128) as llm, zoo.tiny("qwen3").llm() as plain:
        result, *vectors = asyncio.run(both(llm))
        assert result.token_ids == plain.generate(ids, **options).token_ids
        np.testing.assert_allclose(vectors, llm.embed([ids[:n] for n in range(1, 30)]), atol=1e-5)
        with pytest.raises(UnsupportedError, match="does not support embed; it has generate, "):
            plain.embed(ids)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
@each_backend
def test_a_cross_encoder_gives_transformers_logit(name, backend):
    auto = transformers.AutoModelForSequenceClassification
    model = encoder_zoo.build(auto, *ENCODERS[name], vocab_size=30522, num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer(model.folder))
    with model.llm(backend=backend) as llm, torch.no_grad():
        inputs = [
            tokenizer(["Where?"], [text], return_tensors="pt", return_token_type_ids=name == "bert")
            for text in TEXTS[:5]
        ]
        expected = [model.model(**it).logits.item() for it in inputs]
        np.testing.assert_allclose(llm.rerank("Where?", TEXTS[:5]), expected, atol=1e-5)


@pytest.mark.parametrize("arguments", [{}, dict(kv_dtype="float16", quant="q8_0")])
def test_the_bits_are_the_same_alone_or_in_any_batch(arguments):
    chance = random.Random(0)
    texts = [source_ids(chance.choice([1, 2, 31, 32, 33, 90, 300]), seed) for seed in range(60)]
    texts += [[7]] * 200  # more sequences than a step has pages
    with unpad.LLM(MINILM, threads=1, **arguments) as llm:
        alone = [llm.embed(text) for text in texts[:12]]
    with unpad.LLM(MINILM, threads=3, step_tokens=700, **arguments) as llm:
        together = llm.embed(texts[:12] + texts[60:])
        assert np.array_equal(together[:12], alone) and (together[12:] == together[-1]).all()
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("mode", ["cls", "mean"])
def test_every_instruction_set_is_close_to_float32_at_8_bits(mode, tmp_path, monkeypatch):
    model = encoder_zoo.build(
        transformers.AutoModel, *ENCODERS["bert"], hidden_size=96, intermediate_size=160
    )
    describe(model.folder, pooling_mode=mode)
    with model.llm() as llm:
        expected = llm.embed(SOURCES)
    for name in _native.instruction_sets():
        monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, name)
        with model.llm(quant="q8_0", kv_dtype="float16") as llm:
            errors = np.linalg.norm(llm.embed(SOURCES) - expected, axis=1)
        assert 0 < errors.max() < 0.04 * np.linalg.norm(expected, axis=1).min(), name


@pytest.fixture(scope="module")
def minilm():
    with unpad.LLM(MINILM, dtype="float32", threads=1) as llm:
        yield llm


def test_published_embeddings_are_within_the_promised_distance(minilm, caplog):
    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS)
    vectors = minilm.embed(iter(TEXTS))
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert vectors.dtype == np.float32
    assert "1 of 6 texts is longer than 256 tokens" in caplog.text
    with unpad.LLM(MINILM, quant="q8_0", threads=1) as llm:
        assert (llm.embed(TEXTS) * expected).sum(1).min() > 0.995


def test_one_text_no_text_ids_and_async(minilm):
    vector = minilm.embed(TEXTS[0])
    assert (vector.shape, minilm.embed([]).shape) == ((384,), (0, 384))
    assert np.array_equal(minilm.embed(minilm.tokenizer.encode(TEXTS[0])), vector)
    assert np.array_equal(asyncio.run(minilm.aembed(TEXTS[:1])), [vector])
    assert np.array_equal(minilm.embed("word " * 5_000_000), minilm.embed("word " * 254))


def test_a_bad_input_is_named(minilm):
    for bad, message in [
        (None, "not NoneType"),
        ([], "no tokens"),
        ([5, 40000], "outside the vocabulary"),
        ("a\ud800", "lone surrogate"),
    ]:
        with pytest.raises(PromptError, match=f"prompt 300: .*{message}"):
            minilm.embed(["fine"] * 300 + [bad])
    for call in ("generate", "chat", "score", "logits", "transcribe"):
        with pytest.raises(UnsupportedError, match=f"support {call}; it has only embed"):
            getattr(minilm, call)("Hi")


def test_published_scores_are_the_cross_encoders_also_where_a_pair_is_cut():
    model, words = CrossEncoder(RERANKER, device="cpu", max_length=32), PROSE.split()
    documents = [" ".join(words[:count]) for count in (0, 3, 11, 12, 14, 20, 40)]
    with exact(RERANKER, context=32) as llm:
        for query in documents:
            expected = model.predict([(query, it) for it in documents])
            np.testing.assert_allclose(llm.rerank(query, documents), expected, atol=1e-4)
        assert llm.rerank(query, documents[1]) == pytest.approx(expected[1], abs=1e-4)
        assert np.array_equal(asyncio.run(llm.arerank("a", documents)), llm.rerank("a", documents))
        assert llm.rerank("a", []).shape == (0,)
        with pytest.raises(PromptError, match="prompt 1: a document must be a string"):
            llm.rerank("a", ["b", 3])
        with pytest.raises(UnsupportedError, match="it has only rerank"):
            llm.embed("a")


@pytest.mark.parametrize(
    ("file", "content", "error", "message"),
    [
        ("modules.json", "{}", CheckpointError, "must list modules"),
        ("modules.json", '[{"type": "Pooling", "path": "../x"}]', CheckpointError, "folder's name"),
        ("modules.json", '[{"type": "a.SpladePooling", "path": ""}]', UnsupportedError, "Splade"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', UnsupportedError, "median"),
        ("1_Pooling/config.json", "", CheckpointError, "is empty"),
        ("sentence_bert_config.json", '{"max_seq_length": "x"}', CheckpointError, "max_seq_length"),
        (
            "config_sentence_transformers.json",
            '{"default_prompt_name": "q"}',
            CheckpointError,
            "one of the prompts",
        ),
    ],
)
def test_a_faulty_description_is_refused_by_its_cause(file, content, error, message, tmp_path):
    describe(folder := shutil.copytree(tiny("bert").folder, tmp_path / "model"))
    (folder / file).write_text(content)
    with pytest.raises(error, match=message):
        unpad.LLM(folder)


def test_damaged_weights_fail_only_the_texts_that_use_them(tmp_path):
    model = encoder_zoo.build(transformers.AutoModel, *ENCODERS["bert"])
    model.model.embeddings.word_embeddings.weight.data[9] = torch.nan
    model.model.save_pretrained(model.folder)
    with model.llm() as llm:
        good = llm.embed([5, 6])
        with pytest.raises(NumericalError, match="NaN"):
            llm.embed([[5, 9, 6] * 9, [5, 6]])
        assert np.array_equal(llm.embed([5, 6]), good)
