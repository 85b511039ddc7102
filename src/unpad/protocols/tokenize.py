"""/tokenize and /detokenize, with the field names of both vLLM and llama.cpp."""

from pydantic import NonNegativeInt, SkipValidation

from unpad.frontend.request import Request
from unpad.protocols.base import Body, Endpoint, Json
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.bodies import ConversationBody, Message


class TokenizeBody(ConversationBody):
    messages: list[SkipValidation[Message]] = []  # noqa: RUF012, pydantic copies it
    prompt: str | None = None
    add_special_tokens: bool | None = None
    content: str | None = None
    add_special: bool = False


class Tokens(Body):
    tokens: list[NonNegativeInt]


class TokenCount(Tokens):
    count: int
    max_model_len: int


class Text(Body):
    prompt: str
    content: str


class Tokenize(Endpoint[None]):
    """It counts text that is longer than the context too: that is how a client finds out."""

    body_type, response_type = TokenizeBody, TokenCount

    def parse(self, body: object) -> list[Request[None]]:
        given, inputs = TokenizeBody.parse(body), self.client.inputs
        encode, special = inputs.need_tokenizer("/tokenize").encode, given.add_special_tokens
        if given.prompt is not None:
            self._tokens = encode(given.prompt, special is not False)
        elif given.content is not None:
            self._tokens = encode(given.content, bool(given.add_special or special))
        elif "messages" in given.model_fields_set:
            text, _, _ = inputs.render(given.chat())
            self._tokens = encode(text, False)
        else:
            raise RequestError("give prompt or messages", "prompt")
        return []

    def response(self, results: list[None]) -> Json:
        context = self.client.plan.context
        return {"tokens": self._tokens, "count": len(self._tokens), "max_model_len": context}


class Detokenize(Endpoint[None]):
    body_type, response_type = Tokens, Text

    def parse(self, body: object) -> list[Request[None]]:
        tokenizer = self.client.inputs.need_tokenizer("/detokenize")
        self._text = tokenizer.decode(Tokens.parse(body).tokens)
        return []

    def response(self, results: list[None]) -> Json:
        return {"prompt": self._text, "content": self._text}
