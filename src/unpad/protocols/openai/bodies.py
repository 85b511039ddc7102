"""OpenAI's request bodies, and what they mean as prompts and generation options."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, SkipValidation

from unpad.decoding.options import OPTIONS
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.protocols.base import Body, Json, whole
from unpad.protocols.errors import RequestError
from unpad.text import system_messages
from unpad.text.messages import checked_messages, joined_content

MAX_OUTPUTS = 128  # n, and num_beams
MAX_TOP_LOGPROBS = 20

_Outputs = Annotated[int, whole(1, MAX_OUTPUTS)]
_TokenLimit = Annotated[int, whole(-1)]  # other servers' clients send -1 for no limit
_TopLogprobs = Annotated[int, whole(0, MAX_TOP_LOGPROBS)]


class Function(Body):
    name: str
    description: str | None = None  # these three in a tool,
    parameters: Json | None = None
    strict: bool | None = None
    arguments: str | None = None  # and this in a call


class Tool(Body):
    """A tool, a call of one, or the choice of one."""

    type: Literal["function"]
    function: Function
    id: str | None = None


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str = Field(description="A data URL. The server opens no path and fetches no URL.")


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Tool] | None = None
    tool_call_id: str | None = None


class NamedSchema(Body):
    definition: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # llama.cpp's, with json_object

    def to_schema(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else self.definition or {"type": "object"}
        if self.json_schema is None:
            path = "response_format.json_schema"
            raise RequestError(f"{path} must be a JSON object", path)
        return self.json_schema.definition


class StreamOptions(Body):
    include_usage: bool = False


def _document_options(schema: Json) -> None:
    for name, (kind, text) in OPTIONS.items():
        schema["properties"].setdefault(name, {**kind.schema, "description": text})


class GenerationBody(Body):
    """Also takes each of LLM's generation options, by its own name."""

    model_config = ConfigDict(json_schema_extra=_document_options)
    default_limit: ClassVar[int] = -1

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: _TokenLimit | None = None
    max_tokens: _TokenLimit | None = None
    max_new_tokens: _TokenLimit | None = None
    n: _Outputs | None = None
    num_return_sequences: _Outputs | None = None
    num_beams: _Outputs | None = None
    response_format: ResponseFormat | None = None
    stop_token_ids: list[Annotated[int, whole(0)]] | None = None

    def token_limit(self) -> int | None:
        limits = self.max_completion_tokens, self.max_tokens, self.max_new_tokens
        return next((limit for limit in limits if limit is not None), None)

    def options(self, given: Json, defaults: Mapping[str, Any]) -> Json:
        """`given` is the body's JSON, and `defaults` are the checkpoint's options."""
        options = {name: value for name in OPTIONS if (value := given.get(name)) is not None}
        if type(options.get("seed")) is int and options["seed"] == -1:  # llama.cpp's "random"
            del options["seed"]
        if self.stop_token_ids:  # they end the output even with ignore_eos
            eos = options.get("eos_token_id", defaults["eos_token_id"])
            if options.get("ignore_eos") is True:
                eos, options["ignore_eos"] = [], False
            options["eos_token_id"] = [*(eos if type(eos) is list else [eos]), *self.stop_token_ids]
        if (limit := self.token_limit()) is None:
            limit = self.default_limit
        options["max_new_tokens"] = None if limit == -1 else limit
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if isinstance(stop := options.get("stop"), str | list):  # clients send "" for no stop
            options["stop"] = [s for s in ([stop] if isinstance(stop, str) else stop) if s != ""]
        if self.response_format and (schema := self.response_format.to_schema()) is not None:
            if "json_schema" in options:
                message = "give response_format or json_schema, not both"
                raise RequestError(message, "response_format")
            options["json_schema"] = schema
        count = options["num_return_sequences"] = self.n or self.num_return_sequences or 1
        filters = options.keys() & {"top_p", "top_k", "min_p"}
        beams = defaults.get("num_beams")
        options.setdefault(
            "num_beams", max(beams, count) if type(beams) is int and beams > 1 else 1
        )
        if options["num_beams"] == 1 and (count > 1 or filters):
            options.setdefault("do_sample", True)
            if count > 1 and (options.get("temperature") == 0 or options["do_sample"] is False):
                options |= {"do_sample": True, "temperature": 1.0, "top_k": 1}  # n greedy answers
        return options


class ConversationBody(Body):
    # The frontend checks messages and tools, as it does for LLM.chat.
    messages: list[SkipValidation[Message]]
    tools: list[SkipValidation[Tool]] | None = None
    tool_choice: SkipValidation[
        Literal["auto", "none", "required"] | Tool | AllowedToolsChoice | None
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def chat(self) -> Chat:
        arguments, thinking = dict(self.chat_template_kwargs or {}), None
        if self.reasoning_effort is not None:
            arguments.setdefault("reasoning_effort", self.reasoning_effort)
            thinking = None if "enable_thinking" in arguments else self.reasoning_effort != "none"
        tools: Any = self.tools or None
        choice: Any = self.tool_choice
        messages, continues = _with_one_system_prompt(self.messages), self.continue_final_message
        if continues is None:  # the APIs of Mistral and Moonshot mark the message itself
            continues = True in (messages[-1].get("prefix"), messages[-1].get("partial"))
        if continues and self.add_generation_prompt:
            message = "continue_final_message cannot go with add_generation_prompt"
            raise RequestError(message, "add_generation_prompt")
        if self.add_generation_prompt is not None:
            arguments["add_generation_prompt"] = self.add_generation_prompt
        parallel = self.parallel_tool_calls
        return Chat(messages, ChatSettings(tools, thinking, arguments, choice, parallel, continues))


class ChatBody(GenerationBody, ConversationBody):
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    def options(self, given: Json, defaults: Mapping[str, Any]) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return super().options(given, defaults) | {"logprobs": logprobs}


class CompletionBody(GenerationBody):
    default_limit = 16  # as OpenAI's
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    logprobs: _TopLogprobs | bool | None = None
    echo: bool = False
    suffix: str | None = None

    def prompts(self) -> list[Any]:
        if self.prompt == []:
            raise RequestError("prompt is an empty list", "prompt")
        if self.suffix:
            message = "suffix is not supported: write the model's own infill tokens"
            raise RequestError(message, "suffix")
        if isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list):
            return self.prompt
        return [self.prompt]


def _with_one_system_prompt(messages: list[Any]) -> list[Any]:
    """Many templates take one. Agents begin with several messages, some as `developer`."""
    if not messages:
        raise RequestError("messages is empty", "messages")
    first = system_messages.without_billing_line(messages[0])
    checked = checked_messages([first, *messages[1:]])  # so that errors count messages as sent
    if first is not messages[0] and not checked[0]["content"] and checked[1:]:
        del checked[0]
    prompt = [it["content"] for it in system_messages.leading(checked)]
    rest = [
        {"content": None, **it, "role": "system" if it["role"] == "developer" else it["role"]}
        for it in checked[len(prompt) :]
    ]
    return [{"role": "system", "content": joined_content(prompt)}, *rest] if prompt else rest
