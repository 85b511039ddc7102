"""/v1/embeddings and /v1/rerank, on published weights."""

import base64

import numpy as np
import openai
import pytest

from tests.support.servers import metrics
from unpad.protocols import limits

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["A cat sleeps.", "", "The Nile is 6,650 km long."]
QUERY = "How long is the Nile?"


@pytest.fixture(scope="module")
def embed(embedder):
    # Strict validation would refuse base64, which the client asks for by default.
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="-", max_retries=0)
    return lambda given, model="any", **more: client.embeddings.create(
        input=given, model=model, **more
    )


def vectors(response):
    assert [it.index for it in response.data] == list(range(len(response.data)))
    return np.array([it.embedding for it in response.data], np.float32)


def test_every_form_of_input_and_output_has_the_bits_of_embed(embedder, embed):
    expected, ids = embedder.llm.embed(TEXTS), list(map(embedder.llm.tokenizer.encode, TEXTS))
    before = metrics(embedder)[("unpad_prompt_tokens_total",)]
    usage = embed(TEXTS).usage
    counted = metrics(embedder)[("unpad_prompt_tokens_total",)] - before
    assert usage.prompt_tokens == usage.total_tokens == counted == sum(map(len, ids))
    for given in (TEXTS, ids):
        assert np.array_equal(vectors(embed(given)), expected)
        assert np.array_equal(vectors(embed(given[0], encoding_format="float")), expected[:1])
    [short] = embed(TEXTS[0], encoding_format="base64", dimensions=16).data
    decoded = np.frombuffer(base64.b64decode(short.embedding), "<f4")
    assert np.array_equal(decoded, embedder.llm.embed(TEXTS[0], dimensions=16))


def test_a_long_text_is_cut_and_the_response_says_so(embedder, embed):
    response = embed(texts := ["Hi", "word " * 5000])
    assert np.array_equal(vectors(response), embedder.llm.embed(texts))
    assert (response.truncated, response.usage.prompt_tokens) == ([1], 3 + 256)


def test_ids_of_openais_tokenizer_are_refused_or_warned_of(embedder, embed, caplog):
    for ids, model in (([[9906, 99_000]], "any"), ([[9906, 1917]], "text-embedding-ada-002")):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            embed(ids, model)
    assert embed([embedder.llm.tokenizer.encode("Hi")], "text-embedding-ada-002").data
    assert "special tokens" not in caplog.text
    assert embed([[9906, 1917]]).data and "lack the model's special tokens" in caplog.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input is required"),
        ({"input": []}, "empty list"),
        ({"input": [[]]}, "no tokens"),
        ({"input": ["a", 5]}, "input.1: a text is a string"),
        ({"input": "\ud800"}, "surrogate"),
        ({"input": ["a"] * 2049}, "the limit is 2,048"),
        ({"input": "a", "dimensions": 385}, "from 1 to 384"),
        ({"input": "a", "encoding_format": "int8"}, "'float' or 'base64'"),
    ],
)
def test_bad_embedding_requests_name_the_cause(embedder, body, cause):
    status, answer = embedder.json(EMBEDDINGS, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_the_tokens_of_all_inputs_have_a_limit(embedder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 300)
    status, answer = embedder.json(EMBEDDINGS, {"input": ["word " * 200] * 2})
    assert status == 400 and "the limit is 300" in answer["error"]["message"]


def test_rerank_sorts_the_raw_scores(reranker):
    scores = reranker.llm.rerank(QUERY, TEXTS)
    expected = [
        {"index": at, "relevance_score": float(scores[at]), "document": {"text": TEXTS[at]}}
        for at in np.argsort(-scores)
    ]
    body = {"query": QUERY, "documents": [*TEXTS[:2], {"text": TEXTS[2]}]}
    assert reranker.json(RERANK, body)[1]["results"] == expected and expected[0]["index"] == 2
    best = reranker.json("/v2/rerank", body | {"top_n": 1, "return_documents": False, "odd": 1})[1]
    assert best["results"] == [{"index": 2, "relevance_score": float(scores[2])}]
    assert best["ignored_fields"] == ["odd"]
    assert reranker.json(RERANK, body | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": None}, "query is required"),
        ({"documents": "a"}, "must be a list"),
        ({"documents": ["a", {"title": "b"}]}, "documents.1: a document must be a string"),
        ({"documents": ["a"] * 2049}, "the limit is 2,048"),
        ({"query": "a " * 25_000, "documents": ["a"] * 100}, "the limit is 4,194,304"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_bad_rerank_requests_name_the_cause(reranker, body, cause):
    status, answer = reranker.json(RERANK, {"query": QUERY, "documents": TEXTS} | body)
    assert status == 400 and cause in answer["error"]["message"]
