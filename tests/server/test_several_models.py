"""A chat model, an embedder and Whisper in one server."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing

import anthropic
import numpy as np
import openai
import pytest

import unpad
from tests.server.test_audio import FORM, SHORT, form
from tests.support.chat_models import babbler, thinker
from tests.support.engines import engine_of
from tests.support.servers import ENDLESS, HI, Live, metrics, serving, until
from tests.support.vision_zoo import seeing
from unpad.cli.app import run

EMBEDDER, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
BODIES = {
    "/v1/chat/completions": dict(messages=HI, max_tokens=1),
    "/v1/completions": dict(prompt="a", max_tokens=1),
    "/v1/responses": dict(input="a", max_output_tokens=16),
    "/v1/messages": dict(messages=HI, max_tokens=1),
}


@pytest.fixture(scope="module")
def live():
    sources = {
        "org/embedder": EMBEDDER,
        "whisper": WHISPER,
        "babbler": babbler(),
        "thinker": thinker(),
        "seeing": seeing().folder,
    }
    with ExitStack() as stack:
        llms = unpad.LLM.together(sources.values(), threads=1, memory="2GiB")
        named = dict(zip(sources, map(stack.enter_context, llms), strict=True))
        yield stack.enter_context(serving(named))


def worked(live, request):
    """The names of the models that the request made compute."""
    before = {name: llm.stats.steps for name, llm in live.llm.items()}
    status, answer = request()
    assert status == 200, answer
    return [name for name, llm in live.llm.items() if llm.stats.steps > before[name]], answer


def test_both_clients_list_the_models_and_what_they_take(live):
    other = anthropic.Anthropic(base_url=live.url, api_key="-", _strict_response_validation=True)
    listed = list(live.client.models.list())
    assert [it.id for it in listed] == [it.id for it in other.models.list()] == [*live.llm]
    inputs = [it.input_modalities for it in listed]
    assert inputs == [["text"], ["audio"], ["text"], ["text"], ["text", "image"]]
    assert live.client.models.retrieve("org/embedder").routes[0] == "/v1/embeddings"
    assert other.models.retrieve("org/embedder").max_input_tokens == 256
    with pytest.raises(openai.NotFoundError, match="org/embedder, whisper, babbler"):
        live.client.models.retrieve("gpt")
    with pytest.raises(anthropic.NotFoundError) as refusal:
        other.models.retrieve("claude")
    assert refusal.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize("path", BODIES)
def test_a_name_picks_its_model_and_no_name_the_first_that_can_answer(live, path):
    large = {"metadata": {"user_id": " " * 70_000}}  # such a body is decoded on another thread
    for more, name in (({}, "babbler"), ({"model": "thinker"}, "thinker"), (large, "babbler")):
        names, answer = worked(live, lambda more=more: live.json(path, BODIES[path] | more))
        assert names == [answer["model"]] == [name]
    for name, status, cause in (
        ("gpt", 404, "org/embedder, whisper, babbler, thinker, seeing"),
        ("whisper", 400, "Set model to babbler or thinker or seeing"),
        (["thinker"], 400, "must be a string"),
    ):
        for more in ({}, large):
            found, answer = live.json(path, BODIES[path] | more | {"model": name})
            assert found == status and cause in answer["error"]["message"]
            assert (answer.get("type") == "error") == (path == "/v1/messages")


def test_uploads_and_embeddings_find_their_models(live):
    def upload(*fields):
        body = form(("file", SHORT), ("num_beams", "1"), ("language", "en"), *fields)
        return live.json("/v1/audio/transcriptions", body, **FORM)

    assert worked(live, upload)[0] == ["whisper"]
    assert [upload(("model", it))[0] for it in ("whisper-1", "babbler")] == [404, 400]
    _, answer = worked(live, lambda: live.json("/v1/embeddings", {"input": "a cat"}))
    expected = live.llm["org/embedder"].embed("a cat")
    np.testing.assert_array_equal(np.float32(answer["data"][0]["embedding"]), expected)
    status, answer = live.json("/v1/rerank", {})
    assert status == 400 and "no model of this server has /v1/rerank" in answer["error"]["message"]


def test_the_tokenizer_routes_mean_the_first_model_that_generates(live):
    for query, fields, name in (
        ("", {}, "babbler"),
        ("?model=org/embedder", {"model": "org/embedder"}, "org/embedder"),
    ):
        tokenizer, (_, info) = live.llm[name].tokenizer, live.json(f"/tokenizer_info{query}")
        assert info["chat_template"] == tokenizer.chat_template and "eos_token" in info
        _, answer = live.json("/tokenize", {"prompt": info["pad_token"] + " cat", **fields})
        assert answer["tokens"] == tokenizer.encode(info["pad_token"] + " cat")
        _, text = live.json("/detokenize", {"tokens": answer["tokens"], **fields})
        assert text["prompt"] == tokenizer.decode(answer["tokens"])
    assert live.json("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    assert live.json("/tokenizer_info?model=gpt")[0] == 404


def test_limits_and_metrics_cover_all_the_models(live):
    with serving(live.llm, max_requests=1) as limited:
        with closing(limited.send("/v1/completions", ENDLESS)):
            until(lambda: live.llm["babbler"].stats.running)
            assert limited.json("/v1/embeddings", {"input": "a"})[0] == 429
            assert live.json("/v1/embeddings", {"input": "a"})[0] == 200  # beside the stream
            assert metrics(limited)["unpad_model_requests_running", "babbler"] == 1
        until(lambda: not live.llm["babbler"].stats.running)
        found = metrics(limited)
    steps = [found["unpad_model_steps_total", name] for name in live.llm]
    assert steps[0] and steps[2] and found[("unpad_steps_total",)] == sum(steps)


def test_one_models_failure_shows_in_health_and_the_others_go_on(live, monkeypatch):
    monkeypatch.setattr(engine_of(live.llm["thinker"])._backend, "failure", "it broke")
    assert live.json("/health") == (503, {"status": "error", "error": "thinker: it broke"})
    asked = ({"prompt": "a", "max_tokens": 1, "model": it} for it in ("thinker", "babbler"))
    assert [live.json("/v1/completions", body)[0] for body in asked] == [503, 200]


def test_the_command_names_its_models(capsys):
    with pytest.raises(SystemExit):
        run(["serve", EMBEDDER, EMBEDDER])
    assert f"two models are named {EMBEDDER}" in capsys.readouterr().err
    models = [f"mini={EMBEDDER}", babbler(), "--context", "64", "--threads", "1", "--port", "0"]
    command = [sys.executable, "-m", "unpad", "serve", *models]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            live = Live(None, int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1]))
            listed = [(it["id"], it["max_model_len"]) for it in live.json("/v1/models")[1]["data"]]
            assert listed == [("mini", 256), (babbler().name, 64)]
            process.terminate()
            assert process.wait(30) == 0 and "  mini: " in process.stderr.read()
        finally:
            process.kill()
