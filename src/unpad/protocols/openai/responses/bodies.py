"""The request's body and its parts, and the response's body for the OpenAPI document."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from unpad.protocols.base import Body, Json, whole
from unpad.protocols.openai.bodies import MAX_TOP_LOGPROBS


class Typed(Body):
    type: str


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: SkipValidation[str | None] = None


Content = SkipValidation[str | list[Part]]


class MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Body):
    id: str = ""
    content: list[Part] = []  # noqa: RUF012, pydantic copies it
    summary: list[Part] = []  # noqa: RUF012
    encrypted_content: str = ""


class CallItem(Body):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    arguments: str


class CustomCallItem(CallItem):
    input: str


class SearchCallItem(Body):
    call_id: str
    arguments: Any = None


class CallOutputItem(Body):
    call_id: str | None = None
    output: Content


class ToolsItem(Body):
    tools: list[Any]
    call_id: str | None = None  # of the search that found them


class ItemReference(Body):
    id: str


class ResponsesTool(Body):
    type: str
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None  # of a function
    strict: bool | None = None
    format: Json | None = None  # of a custom tool
    tools: list[Any] = []  # noqa: RUF012, of a namespace


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    definition: Json | None = Field(None, alias="schema")


class TextSettings(Body):
    format: TextFormat | None = None


class ReasoningSettings(Body):
    effort: str | None = None


_Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | ToolsItem
    | ItemReference
)


class ResponsesBody(Body):
    """Also takes each of LLM's generation options, by its own name."""

    model: str | None = None
    input: SkipValidation[str | list[_Item] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[int, whole(1)] | None = None
    tools: list[SkipValidation[ResponsesTool]] = []  # noqa: RUF012
    tool_choice: SkipValidation[Literal["auto", "none", "required"] | Json] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include: list[str] = []  # noqa: RUF012
    top_logprobs: Annotated[int, whole(0, MAX_TOP_LOGPROBS)] = 0
    metadata: dict[str, str] = {}  # noqa: RUF012


class ResponseUsage(Body):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(Body):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[Json]
    usage: ResponseUsage
    ignored_fields: list[str] | None = None  # and tools and items, which unpad does not know
