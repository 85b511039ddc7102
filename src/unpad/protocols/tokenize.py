"""/tokenize, /detokenize and /tokenizer_info, with the field names of both vLLM and llama.cpp."""

from typing import Annotated

from pydantic import FailFast, NonNegativeInt, SkipValidation

from unpad.frontend.client import Client
from unpad.frontend.encoding import has_more_tokens, max_characters
from unpad.frontend.request import Request
from unpad.protocols import limits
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
    tokens: Annotated[list[NonNegativeInt], FailFast()]  # an error for each would take gigabytes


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
        limits.check_fields(body, self.client.plan.context)
        given = TokenizeBody.parse(body)
        self.ignored = given.unknown_fields(body, "model")
        special = given.add_special_tokens
        if given.prompt is not None:
            self._encode(given.prompt, special is not False, "prompt")
        elif given.content is not None:
            self._encode(given.content, bool(given.add_special or special), "content")
        elif "messages" in given.model_fields_set:
            self._encode(self.client.inputs.render(given.chat())[0], False, "messages")
        else:
            raise RequestError("give prompt or messages", "prompt")
        return []

    def _encode(self, text: str, special_tokens: bool, param: str) -> None:
        tokenizer, context = (
            self.client.inputs.need_tokenizer("/tokenize"),
            self.client.plan.context,
        )
        limit = max(limits.MAX_TOKENIZED, context)
        characters = max(limits.MAX_TOKENIZED_CHARACTERS, max_characters(context))
        if len(text) > characters or has_more_tokens(tokenizer, text, limit):
            raise RequestError(
                f"the text of {len(text):,} characters is far longer than the context of {context} "
                f"tokens; the limits for tokenizing are {limit:,} tokens and {characters:,} "
                "characters",
                param,
                code="context_length_exceeded",
            )
        self._tokens = tokenizer.encode(text, special_tokens)
        self.response_bytes = 48 * len(self._tokens)

    def response(self, results: list[None]) -> Json:
        context = limits.max_input_tokens(self.client)
        return {"tokens": self._tokens, "count": len(self._tokens), "max_model_len": context}


class Detokenize(Endpoint[None]):
    body_type, response_type = Tokens, Text

    def parse(self, body: object) -> list[Request[None]]:
        tokenizer = self.client.inputs.need_tokenizer("/detokenize")
        tokens = Tokens.parse(body).tokens
        limit = max(limits.MAX_TOKENIZED, self.client.plan.context)
        limits.require(len(tokens), limit, "tokens", "tokens")
        self._text = tokenizer.decode(tokens)
        self.response_bytes = 4 * len(self._text)
        return []

    def response(self, results: list[None]) -> Json:
        return {"prompt": self._text, "content": self._text}


def tokenizer_info(client: Client) -> Json:
    """Under the keys of transformers' tokenizer_config.json."""
    tokenizer = client.inputs.need_tokenizer("/tokenizer_info")
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **tokenizer._spec.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "vocab_size": tokenizer.vocab_size,
        "model_max_length": limits.max_input_tokens(client),
    }
