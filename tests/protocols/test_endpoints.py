"""A new API is one endpoint class and one route."""

import unpad
from tests.support.chat_models import thinker
from tests.support.servers import HI, serving
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.frontend.tasks import Generate
from unpad.protocols.base import Body, Endpoint, ServerSentEvent
from unpad.server import app


class MessagesBody(Body):
    messages: list
    max_tokens: int
    stream: bool = False


class Messages(Endpoint):
    """Differs from OpenAI's in all that the server might assume: event names, ending and errors."""

    body_type, response_type = MessagesBody, Body

    def parse(self, body):
        given = MessagesBody.parse(body)
        self.streams = given.stream
        task = Generate.of(self.client, {"max_new_tokens": given.max_tokens}, stream=given.stream)
        return [self.client.prepare(Chat(given.messages, ChatSettings()), task)]

    def response(self, results):
        return {"content": results[0].text}

    def stream_piece(self, index, piece):
        return [ServerSentEvent({"text": piece.text}, "delta")] if piece.text else []

    def stream_end(self, results):
        return [ServerSentEvent({}, "stop")]

    @staticmethod
    def error(error):
        return 400, {"type": "error", "why": str(error)}


def test_another_api_needs_no_change_to_the_server(monkeypatch):
    monkeypatch.setitem(app.POST_ROUTES, path := "/v1/toy", Messages)
    body = {"messages": HI, "max_tokens": 20}
    with unpad.LLM(thinker(), threads=1, context=256) as llm, serving(llm) as live:
        assert live.json(path, body) == (200, {"content": "Yes!"})
        assert live.fetch(path, body | {"stream": True}).text.split("\n\n") == [
            'event: delta\ndata: {"text":"Yes"}',
            'event: delta\ndata: {"text":"!"}',
            "event: stop\ndata: {}",
            "",
        ]
        refusal = {"type": "error", "why": "max_tokens is required"}
        assert live.json(path, {"messages": HI, "max_tokens": None}) == (400, refusal)
        assert "requestBody" in live.json("/openapi.json")[1]["paths"][path]["post"]
