"""/v1/responses and /v1/messages against /v1/chat/completions, on the same turns of four agents."""

import http.client
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from benchmarks.engines import servers
from benchmarks.models import gguf_file
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError

Json = dict[str, Any]

MODEL, AGENTS, TOKENS = "135m-q8_0", 4, 64
SYSTEM = "You are a careful programmer. Read a file before you change it. " * 8
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"name": it, "description": f"Can {it} a file."} for it in ("read", "list", "run", "test")]
# Each earlier call's id, arguments and result.
CALLS = [(f"call_{at}", {"path": f"m{at}.py"}, f"def f{at}(): return {at}") for at in range(6)]
OPTIONS = {"model": "any", "stream": True, "temperature": 0, "ignore_eos": True}


def _user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def _chat(task: str, question: str) -> Json:
    messages = [{"role": "system", "content": SYSTEM}, _user(task)]
    for name, arguments, result in CALLS:
        function = {"name": "read", "arguments": json.dumps(arguments)}
        call = {"id": name, "type": "function", "function": function}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": name, "content": result})
    return {
        "messages": [*messages, _user(question)],
        "tools": [{"type": "function", "function": it | {"parameters": SCHEMA}} for it in TOOLS],
        "max_tokens": TOKENS,
        "stream_options": {"include_usage": True},
    }


def _responses(task: str, question: str) -> Json:
    items = [_user(task)]
    for name, arguments, result in CALLS:
        function = {"name": "read", "arguments": json.dumps(arguments)}
        items.append({"type": "function_call", "call_id": name, **function})
        items.append({"type": "function_call_output", "call_id": name, "output": result})
    return {
        "instructions": SYSTEM,
        "input": [*items, _user(question)],
        "tools": [{"type": "function", **it, "parameters": SCHEMA} for it in TOOLS],
        "max_output_tokens": TOKENS,
    }


def _messages(task: str, question: str) -> Json:
    messages = [_user(task)]
    for name, arguments, result in CALLS:
        call = {"type": "tool_use", "id": name, "name": "read", "input": arguments}
        messages.append({"role": "assistant", "content": [call]})
        messages.append(_user([{"type": "tool_result", "tool_use_id": name, "content": result}]))
    return {
        "system": SYSTEM,
        "messages": [*messages, _user(question)],
        "tools": [it | {"input_schema": SCHEMA} for it in TOOLS],
        "max_tokens": TOKENS,
    }


class Api(NamedTuple):
    path: str
    body: Callable[[str, str], Json]


def _ask(port: int, api: Api, lap: int, agent: int) -> int:
    """Reads a streamed answer, and returns the length of its prompt."""
    body = api.body(f"Mend bug {agent}.", f"Explain step {lap} of your plan, at length.") | OPTIONS
    usage: Json = {}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", api.path, json.dumps(body))
        with connection.getresponse() as response:
            if response.status != 200:
                raise BenchmarkError(f"status {response.status}: {response.read()!r}")
            for event in (json.loads(it[6:]) for it in response if it.startswith(b"data: {")):
                usage |= event.get("response", event.get("message", event)).get("usage") or {}
    if usage.get("output_tokens", usage.get("completion_tokens")) != TOKENS:
        raise BenchmarkError(f"an answer of {TOKENS} tokens from {api.path} had {usage}")
    prompt = "prompt_tokens", "input_tokens", "cache_read_input_tokens"
    return sum(usage.get(name, 0) for name in prompt)


@contextmanager
def turns(api: Api, setup: Setup) -> Iterator[Sampler]:
    """Each turn has a new last message, and the prefix cache holds the rest."""
    model, laps = gguf_file(setup.workspace, MODEL), count()
    command = [sys.executable, "-m", "unpad", "serve", model, "--draft", "none", "--memory", "1GiB"]
    with servers.listening(command, setup.threads) as port, ThreadPoolExecutor(AGENTS) as clients:

        def sample() -> float:
            start = time.perf_counter()
            list(clients.map(partial(_ask, port, api, next(laps)), range(AGENTS)))
            return AGENTS * TOKENS / (time.perf_counter() - start)

        sample()
        own, chats = (_ask(port, it, 0, 0) for it in (api, CHAT))
        if own != chats:
            raise BenchmarkError(f"{api.path} made a prompt of {own} tokens, and chat of {chats}")
        yield Sampler(sample, f"prompts of {own} tokens")


CHAT = Api("/v1/chat/completions", _chat)
WORKLOADS = [
    Workload(
        f"serve-{name}-{MODEL}",
        "tokens/s",
        partial(turns, Api(f"/v1/{name}", body)),
        {"chat": partial(turns, CHAT)},
        (Target("ratio", 0.95),),
    )
    for name, body in (("responses", _responses), ("messages", _messages))
]
