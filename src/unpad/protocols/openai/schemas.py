"""OpenAI's response bodies, for the OpenAPI document."""

from typing import Literal

from unpad.protocols.base import Body, Json
from unpad.protocols.openai.bodies import Message


class Usage(Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class Choice(Body):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    message: Message | None = None  # in a chat completion
    text: str | None = None  # in a completion
    logprobs: Json | None
    score: float | None = None  # of a beam


class Completion(Body):
    id: str
    object: Literal["chat.completion", "text_completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    ignored_fields: list[str] | None = None  # of the request, which unpad does not know


class ErrorDetail(Body):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Body):
    error: ErrorDetail
