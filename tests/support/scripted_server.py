"""The chat page before a server whose streams a test writes, piece by piece."""

import json
import queue
import socket
import threading
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from unpad.server import page

CHAT = "/v1/chat/completions"
MODELS = [
    dict(id="embedder", routes=["/v1/embeddings"], input_modalities=["text"]),
    dict(
        id="HuggingFaceTB/SmolVLM-256M-Instruct", routes=[CHAT], input_modalities=["text", "image"]
    ),
    dict(id="writer", routes=[CHAT], input_modalities=["text"]),
]
USAGE = dict(prompt_tokens=5, completion_tokens=3, prompt_tokens_details=dict(cached_tokens=0))


class Stream:
    def __init__(self, body):
        self.body, self._events = body, queue.Queue()

    def send(self, data):
        self._events.put(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")

    def write(self, text, field="content", index=0, **more):
        self.send(dict(choices=[dict(index=index, delta={field: text}, **more)]))

    def finish(self, text="", reason="stop"):
        self.write(text, finish_reason=reason)
        self.send(dict(choices=[], usage=USAGE))
        self.send("[DONE]")
        self.close()

    def close(self, abruptly=False):
        self._events.put(ConnectionAbortedError() if abruptly else None)

    def events(self):
        for event in iter(self._events.get, None):
            if isinstance(event, Exception):
                raise event
            yield event


@contextmanager
def scripted_server():
    """Yields its port, and the list of the streams that it has opened."""
    streams = []

    async def chat(request):
        streams.append(stream := Stream(await request.json()))
        return StreamingResponse(stream.events(), media_type="text/event-stream")

    models = Route("/v1/models", lambda request: JSONResponse(dict(data=MODELS)))
    app = Starlette(routes=[models, Route(CHAT, chat, methods=["POST"]), *page.ROUTES])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1], streams
        finally:
            for stream in streams:
                stream.close()
            server.should_exit = True
            thread.join()
