"""Clients that leave, stall, overload the server or lack its key."""

import base64
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest

import unpad
from tests.support.chat_models import babbler
from tests.support.engines import before_each_step, engine_of
from tests.support.servers import ENDLESS, HI, Live, metrics, serving, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SHORT = dict(prompt="a", max_tokens=1)


def is_idle(llm):
    stats = llm.stats
    return not (stats.running or stats.waiting or stats.live_bytes)


@pytest.fixture
def gate(plain):
    """Each step of the model takes one permit."""
    backend, permits = engine_of(plain.llm)._backend, threading.Semaphore(0)
    before_each_step(backend, lambda batch: permits.acquire())
    yield permits
    permits.release(10**6)
    del backend.launch


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_decode_frees_its_work(plain, stream):
    before = plain.llm.stats.steps
    with closing(plain.send(COMPLETIONS, ENDLESS | {"stream": stream})):
        until(lambda: plain.llm.stats.steps > before + 3)
    until(lambda: is_idle(plain.llm))
    assert plain.llm.stats.steps < before + 30_000


def test_clients_leave_a_prompt_and_the_queue_and_the_work_stays_cached(plain, gate):
    llm, long = plain.llm, dict(prompt=list(range(100, 2100)), max_tokens=1, stream=True)
    before = llm.stats.tokens_computed
    with serving(llm, keep_alive_seconds=0.01) as live:
        with closing(live.send(COMPLETIONS, long)) as reading:
            with reading.getresponse() as response:
                assert response.readline() == b": keep-alive\n"
            gate.release()
            until(lambda: llm.stats.tokens_computed > before)
            with closing(live.send(COMPLETIONS, ENDLESS)):
                until(lambda: llm.stats.waiting + llm.stats.running == 2)
        until(lambda: metrics(live).get(("unpad_requests_total", "499")) == 2)
        gate.release(10**6)
        until(lambda: is_idle(llm))
        assert llm.stats.tokens_computed - before <= 1024
        _, again = live.json(COMPLETIONS, long | {"stream": False})
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 512


def test_a_client_that_stops_reading_holds_nobody_up_and_is_dropped(plain):
    flood = ENDLESS | dict(stream=True, logprobs=20, model="m" * 1000)
    with serving(plain.llm, stall_seconds=0.5) as live, closing(live.send(COMPLETIONS, flood)):
        until(lambda: plain.llm.stats.running)
        assert live.json(COMPLETIONS, SHORT)[0] == 200
        until(lambda: metrics(live).get(("unpad_requests_total", "499")) and is_idle(plain.llm))


def test_slow_tokenizing_does_not_stop_the_event_loop(plain, monkeypatch):
    entered, may_go = threading.Event(), threading.Event()

    def encode(*_):
        entered.set()
        may_go.wait(30)
        return [5]

    monkeypatch.setattr(plain.llm.tokenizer, "encode", encode)
    with closing(plain.send(COMPLETIONS, SHORT)) as slow:
        entered.wait(30)
        assert plain.json(COMPLETIONS, {"prompt": [5], "max_tokens": 1})[0] == 200
        may_go.set()
        assert slow.getresponse().status == 200


def test_a_full_queue_and_a_big_body_are_refused(plain, gate):
    with serving(plain.llm, max_requests=1, max_body_bytes=200) as live:
        assert live.json(COMPLETIONS, {"prompt": "a" * 200})[0] == 413
        assert live.json(COMPLETIONS, iter([b" " * 150] * 2))[0] == 413
        with closing(live.send(COMPLETIONS, SHORT)) as first:
            until(lambda: plain.llm.stats.running)
            refused = live.fetch(COMPLETIONS, SHORT)
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
            assert live.fetch("/health").status == 200
            gate.release(10)
            assert first.getresponse().status == 200
        assert live.json(COMPLETIONS, SHORT)[0] == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not valid JSON"),
        (b"\xff{}", "not valid JSON"),
        ('{"temperature": NaN}', "NaN"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        ([], "JSON object"),
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "no function"),
        ({"n": 129}, "from 1 to 128"),
        ({"num_beams": 129}, "from 1 to 128"),
        ({"n": 3, "num_beams": 2}, "num_beams is 2"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "web_search"}]}, "tool 0"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"json_schema": {"type": "nonsense"}}, "not usable"),
        ({"regex": "(", "stream": True}, "not usable"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(plain, body, cause):
    status, answer = plain.json(CHAT, {"messages": HI, **body} if isinstance(body, dict) else body)
    assert status == 400 and cause in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_unknown_routes_answer_in_openais_shape(plain):
    for path, status in (("/v1/moderations", 404), (CHAT, 405)):
        code, answer = plain.json(path)
        assert code == status and path in answer["error"]["message"]
        listed = answer["error"]["message"].partition("The routes are ")[2].split(", ")
        assert {f"POST {CHAT}", "GET /v1/models/{name}", "GET /health", "GET /"} < set(listed)


def test_the_key_guards_everything_but_health_and_the_pages_files(plain):
    password = "Basic " + base64.b64encode(b"anyone:sesame").decode()
    with serving(plain.llm, api_key="sesame") as live:
        assert {live.fetch(path).status for path in ("/health", "/", "/chat.js")} == {200}
        for path in ("/metrics", "/v1/models", "/openapi.json", "/health/"):
            assert live.fetch(path).status == 401
        for wrong in ("Bearer sesam", "Bearer é", "Basic !", "sesame", "Bearer"):
            status, answer = live.json(COMPLETIONS, SHORT, authorization=wrong)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        for right in ("Bearer sesame", password):
            assert live.fetch(COMPLETIONS, SHORT, authorization=right).status == 200


def test_other_sites_pages_get_in_only_if_named(plain):
    site = "http://site.test"
    assert plain.fetch(COMPLETIONS, SHORT, origin=plain.url).status == 200
    for headers in ({"origin": site}, {"origin": "null"}, {"origin": site, "host": "site.test"}):
        assert plain.fetch(COMPLETIONS, SHORT, **headers).status == 403
    with serving(plain.llm, allowed_origins=(site,), api_key="k") as live:
        asking = live.fetch(
            CHAT, None, "OPTIONS", origin=site, access_control_request_method="POST"
        )
        posted = live.fetch(COMPLETIONS, SHORT, origin=site, authorization="Bearer k")
        for answer in (asking, posted):
            assert (answer.status, answer.getheader("access-control-allow-origin")) == (200, site)


def test_metrics_follow_the_requests(plain):
    with serving(plain.llm) as live:
        before = metrics(live)
        for stream in (False, True):
            live.fetch(CHAT, dict(messages=HI, max_tokens=3, stream=stream))
        after = metrics(live)
    assert after["unpad_requests_total", "200"] == 2
    assert after[("unpad_completion_tokens_total",)] == 6
    assert after[("unpad_time_to_first_token_seconds_count",)] == 2
    assert after[("unpad_time_per_token_seconds_sum",)] > 0
    assert after[("unpad_cached_tokens_total",)] > before[("unpad_cached_tokens_total",)]
    assert after[("unpad_requests_waiting",)] == after[("unpad_cache_live_bytes",)] == 0


def test_a_closed_model_is_a_503():
    with unpad.LLM(babbler(), threads=1) as llm, serving(llm) as live:
        assert live.json("/health") == (200, {"status": "ok"})
        llm.close()
        assert live.json(COMPLETIONS, SHORT)[0] == live.json("/health")[0] == 503


def test_health_reports_a_rank_that_has_died(plain, monkeypatch):
    monkeypatch.setattr(engine_of(plain.llm)._backend, "failure", "rank 1 of 2 failed")
    assert plain.json("/health") == (503, {"status": "error", "error": "rank 1 of 2 failed"})


def test_a_response_does_not_wait_for_other_requests_tokenizing(plain, gate, monkeypatch):
    tokenizing, finish = threading.Semaphore(0), threading.Event()

    def slow(text, *more):
        tokenizing.release()
        finish.wait(60)
        return [1]

    with serving(plain.llm) as live, ExitStack() as stack:
        stack.callback(finish.set)
        ready = stack.enter_context(closing(live.send(COMPLETIONS, SHORT)))
        until(lambda: plain.llm.stats.running)
        monkeypatch.setattr(plain.llm.tokenizer, "encode", slow)
        for _ in range(40):
            stack.enter_context(closing(live.send("/tokenize", {"prompt": "a"})))
        while tokenizing.acquire(timeout=0.3):  # until every thread that may tokenize does
            pass
        gate.release()
        ready.sock.settimeout(10)
        assert ready.getresponse().status == 200


def test_the_command_drains_on_sigterm_and_logs_no_prompt(monkeypatch):
    monkeypatch.setenv("UNPAD_API_KEY", "k")
    command = [sys.executable, "-m", "unpad", "serve", babbler(), "--threads", "1", "--port"]
    with subprocess.Popen([*command, "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            live = Live(None, int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1]))
            taken = subprocess.run([*command, str(live.port)], capture_output=True, text=True)
            assert taken.returncode == 1 and "in use" in taken.stderr
            assert live.fetch("/v1/models").status == 401
            body = ENDLESS | dict(prompt="secret", max_tokens=600, stream=True)
            with closing(live.send(COMPLETIONS, body, authorization="Bearer k")) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGTERM)
                *_, last, done = response.read().decode().strip().split("\n\n")
            assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length"
            assert (done, process.wait(30), process.stderr.read()) == ("data: [DONE]", 0, "")
        finally:
            process.kill()


def test_nothing_of_the_server_is_imported_until_it_is_needed():
    heavy = "{'fastapi', 'starlette', 'uvicorn', 'llguidance', 'prometheus_client', 'asyncio'}"
    heavy += " | {'pydantic'}"
    code = f"import sys, unpad.cli.serve, unpad.jobs.run; print(({heavy}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
