"""Which routes each kind of model has, and completions from an encoder-decoder."""

import json

import pytest

from unpad.server.app import POST_ROUTES

COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages", "/v1/messages/count_tokens"
PROMPT = (
    "translate English to German: I hope that the weather stays fine for our long walk through "
    "the forest tomorrow, because it has rained all week."
)
SHORT = "translate English to German: Good morning."


@pytest.mark.parametrize(
    ("server", "own", "length"),
    [
        ("thinking", ["/v1/chat/completions", COMPLETIONS, "/v1/responses", *MESSAGES], 1024),
        ("translator", [COMPLETIONS], None),
        ("embedder", ["/v1/embeddings"], 256),
        ("reranker", ["/v1/rerank", "/v2/rerank"], 512),
    ],
)
def test_a_route_that_the_model_lacks_names_those_that_it_has(request, server, own, length):
    live, routes = request.getfixturevalue(server), [*own, "/tokenize", "/detokenize"]
    [model] = live.json("/v1/models")[1]["data"]
    assert (model["routes"], model["max_model_len"]) == (routes, length or live.llm.context)
    assert live.json("/tokenize", {"prompt": "Hi"})[1]["max_model_len"] == model["max_model_len"]
    assert live.json("/health") == (200, {"status": "ok"})
    for path in POST_ROUTES.keys() - routes:
        status, answer = live.json(path, {})
        assert status == 400 and answer["error"]["message"].endswith(", ".join(routes))


def choices(live, prompt=SHORT, **fields):
    status, answer = live.json(COMPLETIONS, {"prompt": prompt, **fields})
    assert status == 200, answer
    return answer["choices"]


def test_a_translation_is_whole_and_streams(translator):
    expected = translator.llm.generate(PROMPT, max_new_tokens=100)
    assert expected.usage.completion_tokens > 16
    assert translator.complete(PROMPT).choices[0].text == expected.text
    events = translator.fetch(COMPLETIONS, {"prompt": PROMPT, "stream": True}).text.split("\n\n")
    chunks = [json.loads(it[len("data: ") :]) for it in events if it.startswith("data: {")]
    assert len(chunks) > 5 and "".join(it["choices"][0]["text"] for it in chunks) == expected.text


def test_logprobs_point_into_the_text(translator):
    [choice] = choices(translator, logprobs=1)
    table = choice["logprobs"]
    assert choice["text"] == "Guten Morgen." and table["tokens"][0].startswith(" ")
    for token, offset in list(zip(table["tokens"], table["text_offset"], strict=True))[1:]:
        assert choice["text"].startswith(token, offset)


def test_constraints_hold(translator):
    assert choices(translator, choices=["Gute Nacht", "Hund"])[0]["text"] in ("Gute Nacht", "Hund")
    assert choices(translator, regex="[0-9]{2}")[0]["text"].isdigit()


@pytest.mark.parametrize(("n", "beams"), [(1, 3), (2, 3), (4, 4)])
def test_the_checkpoints_beams_apply_and_n_takes_the_best(translator, monkeypatch, n, beams):
    expected = translator.llm.generate(SHORT, num_beams=beams, num_return_sequences=n)
    monkeypatch.setitem(translator.llm._client.generation_defaults, "num_beams", 3)
    found = [(it["text"], it["score"]) for it in choices(translator, n=n, top_p=1)]
    assert found == [(it.text, it.score) for it in expected.outputs]


def test_the_checkpoints_beams_count_as_sequences(translator, monkeypatch):
    monkeypatch.setitem(translator.llm._client.generation_defaults, "num_beams", 3)
    status, answer = translator.json(COMPLETIONS, {"prompt": ["a"] * 1000})
    assert status == 400 and "3,000 sequences" in answer["error"]["message"]
