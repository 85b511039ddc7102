"""No request exhausts memory or holds up others, and the server says when it cannot go on."""

import gc
import json
import logging
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress

import pytest

import unpad
from tests.support.chat_models import babbler
from tests.support.engines import before_each_step, engine_of
from tests.support.servers import ENDLESS, HI, Live, metrics, serving, until
from unpad.errors import ContextLengthError
from unpad.frontend import encoding
from unpad.protocols import limits
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.endpoints import Completions
from unpad.server import connection, json_io

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SHORT = dict(prompt="a", max_tokens=1)
HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"
LARGE = SHORT | {"user": "u" * 300_000}


@pytest.fixture
def tokenized(plain, monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], plain.llm.tokenizer.encode

    def counting(text, *more):
        lengths.append(len(text))
        return encode(text, *more)

    monkeypatch.setattr(plain.llm.tokenizer, "encode", counting)
    return lengths


def post(body):
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data)


def connect(live, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", live.port))
    client.sendall(data)
    return client


def read_to_the_end(client):
    data = b""
    with suppress(ConnectionResetError):
        while part := client.recv(1 << 16):
            data += part
    return data


def dropped(live):
    return metrics(live)[("unpad_dropped_connections_total",)]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, dict(prompt=[5] * 2000, echo=True, logprobs=20, n=128), "256,000 tokens to"),
        (COMPLETIONS, dict(prompt=" " * 200_000, echo=True, n=128), "characters or more to echo"),
        (COMPLETIONS, dict(prompt="a", logprobs=20, n=128, max_tokens=600), "max_tokens to 512"),
        (COMPLETIONS, dict(prompt=["a"] * 16, n=128, max_tokens=5000), "max_tokens to 4,096"),
        (COMPLETIONS, dict(prompt=["a"] * 17, n=128), "2,176 sequences"),
        (COMPLETIONS, dict(prompt="a", model="m" * 4_000_000), "4,000,000 characters in model"),
        (COMPLETIONS, dict(prompt="a", stop=["s" * 9000] * 2), "18,000 characters in stop"),
        (COMPLETIONS, dict(prompt="a", choices=["c"] * 140_000), "140,000 choices"),
        (COMPLETIONS, dict(prompt="a", choices=["c" * 2_000_000]), "characters in choices"),
        (
            COMPLETIONS,
            dict(prompt=["a"] * 2048, logit_bias=dict.fromkeys(range(5000), 1)),
            "10,240,000 biases",
        ),
        (COMPLETIONS, dict(prompt="a", stop_token_ids=["x"] * 20_000), "20,000 stop_token_ids"),
        (CHAT, dict(messages=[0] * 70_000), "70,000 messages"),
        ("/tokenize", dict(prompt="word " * 3_200_000), "limits for tokenizing"),
        ("/detokenize", dict(tokens=[1] * 300_000), "300,000 tokens"),
        ("/detokenize", dict(tokens=["a"] * 1_000_000), "tokens.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_is_refused_before_any_step(plain, path, body, cause):
    steps = plain.llm.stats.steps
    status, answer = plain.json(path, body)
    assert status == 400 and cause in answer["error"]["message"]
    assert plain.llm.stats.steps == steps


def test_limits_on_all_of_a_requests_tokens(plain, monkeypatch, tokenized):
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 0)  # which leaves the context
    status, answer = plain.json(COMPLETIONS, {"prompt": ["1" * 30_000] * 50})
    assert status == 400 and "90,000 tokens in its prompts" in answer["error"]["message"]
    assert len(tokenized) == 3
    monkeypatch.setattr(limits, "max_tokens", lambda *_: 6)
    _, answer = plain.json(COMPLETIONS, ENDLESS | dict(max_tokens=-1, n=2))
    assert answer["usage"]["completion_tokens"] == 6
    assert [it["finish_reason"] for it in answer["choices"]] == ["length"] * 2


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(plain, tokenized, field):
    text = "1" * 2_000_000
    given = text if field == "prompt" else [{"role": "user", "content": text}]
    status, answer = plain.json(COMPLETIONS if field == "prompt" else CHAT, {field: given})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(tokenized) < 2 * plain.llm.context


def test_counting_in_pieces_refuses_no_text_that_fits(plain, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE_CHARACTERS", 200)
    chance, tokenizer = random.Random(0), plain.llm.tokenizer
    words = ["<|im_start|>", " international", " " * 90, "-" * 70, "🐢", "żółw", "\r\n", "12"]
    for _ in range(30):
        text = "".join(chance.choices(chance.sample(words, 2), k=600))
        ids = tokenizer.encode(text)
        assert encoding.encode_prompt(tokenizer, text, len(ids), True) == ids
    with pytest.raises(ContextLengthError, match="more tokens than the 500"):
        encoding.encode_prompt(tokenizer, "1" * 1000, 500)


def test_a_bodys_values_are_counted_outside_its_strings(monkeypatch):
    monkeypatch.setattr(json_io, "MAX_VALUES", 20)
    monkeypatch.setattr(json_io, "MAX_CONTAINERS", 10)
    chance = random.Random(0)
    for _ in range(200):
        texts = ["".join(chance.choices('\\"[{,:a', k=chance.randrange(30))) for _ in range(20)]
        assert json_io.decode(bytearray(json.dumps(texts).encode())) == texts
        for more in ([*texts, 1], [*texts[:5], *[[]] * 10]):
            text = json.dumps(["∢", *more], ensure_ascii=False)  # in UTF-16 it looks like a quote
            for codec in ("utf-8", "utf-16"):
                with pytest.raises(RequestError, match="over the limit"):
                    json_io.decode(bytearray(text.encode(codec)))


def test_a_large_response_is_the_same_json_as_a_small_one(plain):
    body = dict(prompt=list(range(5, 405)), echo=True, logprobs=20, max_tokens=1, temperature=0)
    [alone] = plain.json(COMPLETIONS, body)[1]["choices"]
    choices = plain.json(COMPLETIONS, body | {"prompt": [body["prompt"]] * 3})[1]["choices"]
    assert choices == [alone | {"index": index} for index in range(3)]


@pytest.mark.parametrize("slow", [LARGE, SHORT | {"regex": "a+"}], ids=["large", "grammar"])
def test_preparing_is_bounded_counted_and_dropped_with_its_client(plain, monkeypatch, slow):
    prepared, may_go, prepare = [], threading.Event(), plain.llm._client.prepare

    def blocking(prompt, task):
        if prompt == "slow":
            prepared.append(prompt)
            may_go.wait(30)
        return prepare(prompt, task)

    monkeypatch.setattr(plain.llm._client, "prepare", blocking)
    with serving(plain.llm) as live:
        with ExitStack() as clients:
            for _ in range(8):
                body = slow | {"prompt": ["slow"] * 9}
                clients.enter_context(closing(live.send(COMPLETIONS, body)))
            until(lambda: metrics(live)[("unpad_requests_preparing",)] == 8 and prepared)
            assert live.json(COMPLETIONS, SHORT)[0] == 200
        until(lambda: metrics(live).get(("unpad_requests_total", "499")) == 8)
        steps = plain.llm.stats.steps
        may_go.set()
        until(lambda: not metrics(live)[("unpad_requests_preparing",)])
        assert len(prepared) <= 3 and plain.llm.stats.steps == steps
        assert metrics(live)[("unpad_requests_held_bytes",)] == 0
        assert live.json(COMPLETIONS, slow)[0] == 200


def test_large_requests_share_a_memory_budget_that_never_shuts_out_small_ones(plain):
    with serving(plain.llm, max_held_bytes=1, max_body_bytes=400_000) as live:
        with closing(live.send(COMPLETIONS, LARGE | ENDLESS)):
            until(lambda: plain.llm.stats.running)
            refused = live.fetch(COMPLETIONS, LARGE)
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
            assert live.json(COMPLETIONS, SHORT)[0] == 200
        until(lambda: not metrics(live)[("unpad_requests_held_bytes",)])
        assert live.json(COMPLETIONS, LARGE)[0] == 200


def test_a_refused_body_is_freed_without_a_collection_of_cycles(plain):
    body = json.dumps({"prompt": "word " * 1_000_000}).encode()
    gc.disable()
    tracemalloc.start()
    try:
        assert plain.json(COMPLETIONS, body)[0] == 400
        until(lambda: tracemalloc.get_traced_memory()[0] < len(body) // 2, seconds=5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_clients_that_stall_are_dropped_and_take_no_place(plain):
    echo = dict(prompt=" " * 60_000, echo=True, n=16, max_tokens=1)
    silent = [b"", HEALTH[:20], HEALTH, HEALTH + HEALTH[:20]]
    with serving(plain.llm, stall_seconds=0.4, max_requests=1) as live, ExitStack() as stack:
        clients = [stack.enter_context(connect(live, data)) for data in silent]
        half_body = stack.enter_context(connect(live, post(SHORT)[:-3]))
        not_reading = stack.enter_context(connect(live, post(echo)))
        until(lambda: dropped(live) >= 5)
        assert [read_to_the_end(it).count(b"200 OK") for it in clients] == [0, 0, 1, 1]
        assert read_to_the_end(half_body).startswith(b"HTTP/1.1 408")
        cut_short = read_to_the_end(not_reading)
        assert cut_short.startswith(b"HTTP/1.1 200") and len(cut_short) < 16 * 60_000


def test_a_slow_reader_and_a_slow_answer_are_not_dropped(plain):
    backend = engine_of(plain.llm)._backend
    body = dict(prompt="\n" * 10_000, echo=True, n=100, max_tokens=1)
    with serving(plain.llm, stall_seconds=0.5) as live:
        pauses = [0.7]
        before_each_step(backend, lambda _: pauses and time.sleep(pauses.pop()))
        with closing(live.send(COMPLETIONS, body)) as client:
            response, text = client.getresponse(), b""
            del backend.launch
            while part := response.read(1 << 17):
                text += part
                time.sleep(0.05)
    assert len(json.loads(text)["choices"]) == 100


def test_endless_headers_and_pipelines_and_too_many_connections_are_cut(plain, monkeypatch):
    with serving(plain.llm, max_requests=1) as live, ExitStack() as stack:
        client = stack.enter_context(connect(live, HEALTH[:-2] + b"x: " + b"y" * 70_000))
        assert b"headers are over the limit" in read_to_the_end(client)
        assert len(read_to_the_end(stack.enter_context(connect(live, HEALTH * 200)))) < 1000
        monkeypatch.setattr(connection, "_MAX_CONNECTIONS", 3)
        busy = stack.enter_context(connect(live, post(ENDLESS | {"stream": True})))
        assert busy.recv(12) == b"HTTP/1.1 200"
        idle = [stack.enter_context(connect(live)) for _ in range(4)]
        assert read_to_the_end(idle[0]) == b"" and live.fetch("/health").status == 200
        until(lambda: plain.llm.stats.running == 1)


@pytest.mark.parametrize(
    ("drain", "signals", "status"), [("0", [signal.SIGTERM], 0), ("30", [signal.SIGINT] * 2, 130)]
)
def test_requests_that_outlast_the_drain_get_an_error(drain, signals, status):
    command = [sys.executable, "-m", "unpad", "serve", babbler(), "--threads", "1", "--port", "0"]
    command += ["--drain-seconds", drain]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ExitStack() as stack,
    ):
        stack.callback(server.kill)
        live = Live(None, int(re.search(r"127\.0\.0\.1:(\d+)", server.stderr.readline())[1]))
        for _ in range(2):  # an option that has no effect
            assert live.fetch(COMPLETIONS, SHORT | {"length_penalty": 2}).status == 200
        half_sent = stack.enter_context(connect(live, post(SHORT)[:-3]))
        whole, stream = (
            stack.enter_context(closing(live.send(COMPLETIONS, ENDLESS | {"stream": streams})))
            for streams in (False, True)
        )
        until(lambda: metrics(live)[("unpad_requests_running",)] == 2)
        for number in signals:
            server.send_signal(number)
            time.sleep(0.2)  # or else the two would be delivered as one
        *_, last, done = stream.getresponse().read().decode().strip().split("\n\n")
        response = whole.getresponse()
        assert (response.status, done) == (503, "data: [DONE]")
        assert json.loads(response.read()) == json.loads(last[6:]) and "shutting down" in last
        assert read_to_the_end(half_sent).startswith(b"HTTP/1.1 503")
        assert server.wait(20) == status
        warning, line = server.stderr.read().splitlines()
        assert "length_penalty" in warning and "3 unfinished" in line


def exit_thread(*_):
    raise SystemExit


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("death", ["step", "thread", "rank"])
def test_when_the_engine_dies_health_and_every_request_say_why(death, caplog):
    cause = {"step": "SystemExit", "thread": "SystemExit", "rank": "rank 1 failed"}[death]
    stuck = threading.Event()
    with unpad.LLM(babbler(), threads=1) as llm, serving(llm, keep_alive_seconds=0.05) as live:
        engine = engine_of(llm)
        with closing(live.send(COMPLETIONS, ENDLESS)) as running:
            until(lambda: llm.stats.running)
            if death == "rank":  # and the step waits for it
                before_each_step(engine._backend, lambda _: stuck.wait(30))
                engine._backend.failure = cause
            else:
                engine._shut_down = exit_thread if death == "thread" else engine._shut_down
                before_each_step(engine._backend, exit_thread)
            response = running.getresponse()
            assert response.status == 503 and cause in response.read().decode()
        for response in (live.fetch("/health"), live.fetch(CHAT, {"messages": HI, "stream": True})):
            assert response.status == 503 and cause in response.text
        stuck.set()
    assert [it.levelno for it in caplog.records if cause in it.message] == [logging.ERROR]


def test_health_fails_while_every_step_does(plain):
    backend = engine_of(plain.llm)._backend
    before_each_step(backend, lambda _: 1 / 0)
    assert [plain.fetch(COMPLETIONS, SHORT).status for _ in range(3)] == [500] * 3
    del backend.launch
    status, answer = plain.json("/health")
    assert status == 503 and "ZeroDivisionError" in answer["error"]
    assert plain.fetch(COMPLETIONS, SHORT).status == 200
    until(lambda: plain.fetch("/health").status == 200)


def test_a_line_of_a_batch_file_is_free_of_the_limits_that_protect_other_clients(plain):
    body = dict(prompt=[5] * 2000, echo=True, logprobs=20, n=128, max_tokens=600, model="m" * 2000)
    assert len(Completions(plain.llm._client, "m", may_stream=False).parse(body)) == 1
