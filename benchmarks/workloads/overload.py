"""Requests at and past the server's limits, and how long small ones take beside them."""

import http.client
import json
import random
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from benchmarks.workspace import BenchmarkError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HI = [{"role": "user", "content": "Hi"}]
_SLOW_REGEX = r"(?s)(.{0,50}e){60}"  # each mask takes milliseconds
_ENDLESS = {"ignore_eos": True, "temperature": 1}


@dataclass(frozen=True)
class Case:
    name: str
    body: Callable[[], dict]
    status: int = 200
    clients: int = 1
    path: str = COMPLETIONS
    head_start: int = 0
    """Tokens that it computes alone, before the first small request."""
    may_be_refused: bool = False


def _ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=count)


def _optional(count: int) -> dict:
    properties = {f"key{number}": {"type": "string"} for number in range(count)}
    return {"prompt": "JSON:", "json_schema": {"type": "object", "properties": properties}}


def _tools(count: int) -> list[dict]:
    return [{"type": "function", "function": {"name": f"tool{n}"}} for n in range(count)]


def _wide(prompts: int, **more: object) -> dict:
    return {"prompt": [f"{n}." for n in range(prompts)], "n": 128, "max_tokens": 60, **more}


CASES = (
    Case("a prompt of 8,000 tokens", lambda: {"prompt": _ids(8000)}, head_start=6600),
    Case(
        "128 samples of it",
        lambda: {"prompt": _ids(8000), "n": 128, "max_tokens": 30, **_ENDLESS},
        head_start=1500,
    ),
    Case("16 prompts of 128 samples", lambda: _wide(16, **_ENDLESS), head_start=600),
    Case("the same, streamed", lambda: _wide(16, stream=True, logprobs=5, **_ENDLESS)),
    Case("16 prompts of 128 beams", lambda: _wide(16, num_beams=128, ignore_eos=True)),
    Case(
        "512 samples in a slow grammar",
        lambda: _wide(4, regex=_SLOW_REGEX, temperature=1),
        may_be_refused=True,  # if it runs long enough to reach the parser's limit
    ),
    Case(
        "128 samples with 49,152 biases",
        lambda: _wide(1, logit_bias=dict.fromkeys(range(49_152), 1), **_ENDLESS),
    ),
    Case(
        "a chat of 6,000 tokens",
        lambda: {"messages": [{"role": "user", "content": "word " * 6000}]},
        path=CHAT,
        head_start=500,
    ),
    Case("2,048 prompts of 1,000 tokens", lambda: {"prompt": [_ids(1000, n) for n in range(2048)]}),
    Case(
        "an echo of a million logprobs",
        lambda: {"prompt": _ids(390), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 0},
    ),
    Case("100,000 choices", lambda: {"prompt": "a", "choices": list(map(str, range(100_000)))}),
    Case("8,000 messages", lambda: {"messages": _HI * 8000}, 400, path=CHAT),
    Case("20,000 tools", lambda: {"messages": _HI, "tools": _tools(20_000)}, 400, path=CHAT),
    Case("six schemas of 8,000 properties", lambda: _optional(8000), 400, clients=6),
    Case("six prompts of 2 MB", lambda: {"prompt": "word " * 400_000}, 400, clients=6),
    Case("16 MB to tokenize", lambda: {"prompt": "word " * 3_200_000}, 400, path="/tokenize"),
    Case("five million arrays", lambda: {"prompt": [[]] * 5_000_000}, 413),
    Case(
        "an echo of five million logprobs",
        lambda: {"prompt": _ids(2000), "echo": True, "logprobs": 20, "n": 128},
        400,
    ),
    Case("a model's name of 4 MB", lambda: _wide(1, model="m" * 4_000_000, stream=True), 400),
    Case(
        "24,000 EOS ids",
        lambda: {"prompt": "a", "num_beams": 128, "eos_token_id": list(range(24_000))},
        400,
    ),
)


def metrics(port: int) -> dict[str, float]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return {line.split()[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}


@contextmanager
def running(port: int, case: Case) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether the case has been answered. At the end its clients leave."""
    body = json.dumps(case.body(), separators=(",", ":")).encode()

    def ask(connection: http.client.HTTPConnection) -> None:
        with closing(connection), suppress(OSError, http.client.HTTPException):  # told to leave
            connection.request("POST", case.path, body)
            with connection.getresponse() as response:
                refused = case.may_be_refused and response.status == 400
                if response.status != case.status and not refused:
                    raise BenchmarkError(f"{case.name}: {response.status} {response.read(300)!r}")
                while response.read(1 << 16):
                    pass

    with ThreadPoolExecutor(case.clients) as pool, ExitStack() as stack:
        answers = []
        for _ in range(case.clients):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.connect()
            stack.callback(_leave, connection.sock)
            answers.append(pool.submit(ask, connection))
        yield lambda: all(answer.done() for answer in answers)
    for answer in answers:
        answer.result()


def _leave(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def stalled(port: int) -> Iterator[None]:
    """Clients that send nothing, send half their headers, and never read."""
    body = json.dumps({"prompt": " " * 30_000, "echo": True, "n": 128, "max_tokens": 0})
    whole = f"POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    with ExitStack() as stack:
        for data in (b"", whole[:40], whole):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        yield


def slowest_beside(port: int, case: Case, small: Callable[[], object], seconds: float) -> float:
    """The longest that a small request takes, of those sent while the case runs."""
    computed, slowest = metrics(port)["unpad_computed_tokens_total"] + case.head_start, 0.0
    with running(port, case) as answered:
        while metrics(port)["unpad_computed_tokens_total"] < computed and not answered():
            time.sleep(0.1)
        end = time.monotonic() + seconds
        while not slowest or (time.monotonic() < end and not answered()):
            time.sleep(0.05)
            start = time.perf_counter()
            small()
            slowest = max(slowest, time.perf_counter() - start)
    return slowest
