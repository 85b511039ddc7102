"""The bodies of Anthropic's Messages API. Fields that change nothing here are not declared."""

from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from unpad.protocols.base import Body, Json, whole

_Content = SkipValidation[str | list[Json]]  # each block is checked by its type


class TextBlock(Body):
    text: str


class BlockSource(Body):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: _Content = ""


class ImageBlock(Body):
    source: BlockSource


class DocumentBlock(Body):
    source: BlockSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Body):
    source: str
    title: str
    content: _Content


class ThinkingBlock(Body):
    thinking: str
    signature: str = ""


class ToolUseBlock(Body):
    id: str
    name: str
    input: Json


class ToolResultBlock(Body):
    tool_use_id: str
    content: _Content = ""
    is_error: bool = False


class ToolReferenceBlock(Body):
    tool_name: str


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: _Content | None = None  # a system message may hold only settings


class ToolDefinition(Body):
    type: str = "custom"  # any other is a tool that Anthropic defines
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ChangedTool(Body):
    name: str | None = None
    definition: ToolDefinition | None = None


class ToolChangeBlock(Body):
    tool: ChangedTool


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    model: str | None = None
    system: _Content = ""
    messages: Annotated[list[InputMessage], Field(fail_fast=True)]
    tools: Annotated[list[ToolDefinition], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: Json | None = None


class MessagesBody(CountTokensBody):
    """Also takes LLM's generation options, such as temperature and seed, by their own names."""

    max_tokens: Annotated[int, whole(0)]
    stream: bool = False
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None


class MessageUsage(Body):
    input_tokens: int  # that did not come from the cache
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int


class OutputMessage(Body):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal[
        "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage
    ignored_fields: list[str] | None = None  # of the request, which unpad does not know


class InputTokens(Body):
    input_tokens: int


class MessagesErrorDetail(Body):
    type: str
    message: str
    details: Json | None = None


class MessagesError(Body):
    type: Literal["error"]
    error: MessagesErrorDetail
