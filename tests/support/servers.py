"""A live server on a loopback port, in this process."""

import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from prometheus_client.parser import text_string_to_metric_families

from unpad.server.serve import build_server
from unpad.server.settings import ServerSettings

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = dict(prompt="a", max_tokens=60_000, ignore_eos=True)


@dataclass
class Live:
    llm: object
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
        )

    def chat(self, messages=HI, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="any", prompt=prompt, **fields)

    def send(self, path, body=None, method=None, **headers):
        """The connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def fetch(self, *arguments, **headers):
        connection = self.send(*arguments, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def json(self, *arguments, **headers):
        response = self.fetch(*arguments, **headers)
        return response.status, json.loads(response.text)


@contextmanager
def serving(llm, **settings):
    server = build_server(llm, ServerSettings("tiny", **{"drain_seconds": 1, **settings}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Live(llm, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def metrics(live):
    families = text_string_to_metric_families(live.fetch("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
