"""Starts an OpenAI-style server, ours or llama.cpp's, and asks it for a streamed answer."""

import http.client
import json
import resource
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from benchmarks.workspace import BenchmarkError, clean_environment


@contextmanager
def listening(
    command: Sequence[object], threads: int, address_space: int = 0, *, chats: bool = True
) -> Iterator[int]:
    """Yields the server's port, once it has answered a chat, or without `chats` a health check."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, [*command, "--threads", threads, "--port", port])]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, env=clean_environment()) as server:
        try:
            if address_space:
                resource.prlimit(server.pid, resource.RLIMIT_AS, (address_space, address_space))
            while True:
                try:
                    if chats:
                        ask(port, [{"role": "user", "content": "Hi"}], max_tokens=1)
                    else:
                        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                            connection.request("GET", "/health")
                            connection.getresponse().read()
                    break
                except (ConnectionError, BenchmarkError) as error:
                    loading = isinstance(error, ConnectionError) or "503" in str(error)
                    if server.poll() is not None or not loading:
                        raise BenchmarkError(f"{command[0]} did not start: {error}") from error
                    time.sleep(0.01)
            yield port
        finally:
            server.kill()


def ask(port: int, chat: list, leave_after: int = -1, **options: object) -> tuple[str, float, dict]:
    """Returns the answer, the time to its first token, and its usage."""
    body = {"messages": chat, "stream": True, "stream_options": {"include_usage": True}, **options}
    text, first, usage, start = "", 0.0, {}, time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        with connection.getresponse() as response:
            if response.status != 200:
                raise BenchmarkError(f"status {response.status}: {response.read()!r}")
            for number, line in enumerate(response):
                if number == leave_after:
                    break
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if "error" in chunk:
                    raise BenchmarkError(str(chunk))
                for choice in chunk.get("choices", ()):
                    text += choice["delta"].get("content") or ""
                first = first or bool(text) * (time.perf_counter() - start)
                usage = chunk.get("usage") or usage
    return text, first, usage
