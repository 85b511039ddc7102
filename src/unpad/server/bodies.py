"""What a request's body asks for, in the terms of `LLM`. Null always means absent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unpad.decoding.options import OPTIONS
from unpad.errors import OptionError
from unpad.frontend.prompts import ChatSettings
from unpad.options import whole_number
from unpad.server.errors import RequestError
from unpad.text.messages import checked_messages

MAX_OUTPUTS = 128  # n, and num_beams
MAX_SEQUENCES = 2048  # of one request: its prompts times its outputs or beams
MAX_TOP_LOGPROBS = 20
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Fields that change nothing about an answer, and so deserve no warning.
_INERT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
)
_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class ParsedRequest:
    prompts: list[Any]  # strings or lists of ids; for a chat, one conversation
    chat: ChatSettings | None
    options: dict[str, Any]
    model: str | None
    stream: bool
    include_usage: bool
    echo: bool
    ignored: tuple[str, ...]


class Fields:
    """Hands each field out once, so that those left over are the unknown ones."""

    def __init__(self, body: object, prefix: str = "") -> None:
        if not isinstance(body, Mapping):
            name = prefix.rstrip(".")
            raise RequestError(f"{name or 'the body'} must be a JSON object", name or None)
        self._left = {name: value for name, value in body.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, kind: type | None = None, *, required: bool = False) -> Any:
        value, path = self._left.pop(name, None), self._prefix + name
        if value is None and required:
            raise RequestError(f"{path} is required", path)
        if value is not None and kind and not isinstance(value, kind):
            raise RequestError(f"{path} must be {_KINDS[kind]}, not {value!r:.60}", path)
        return value

    def number(self, name: str, low: int, high: int | None = None) -> int | None:
        value = self.take(name)
        try:
            return None if value is None else whole_number(name, value, low, high)
        except OptionError as error:
            raise RequestError(str(error), name) from None

    def inside(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), f"{self._prefix}{name}.")

    def unknown(self) -> tuple[str, ...]:
        return tuple(name for name in self._left if name not in _INERT)


def read_chat(body: object) -> ParsedRequest:
    fields = Fields(body)
    messages, settings = read_conversation(fields)
    wanted, top = fields.take("logprobs", bool), fields.number("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not wanted:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    options = _options(fields, None) | {"logprobs": (top or 0) if wanted else None}
    return _asked(fields, [messages], settings, options, echo=False)


def read_completion(body: object) -> ParsedRequest:
    fields = Fields(body)
    prompt = fields.take("prompt", required=True)
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if prompt == []:
        raise RequestError("prompt is an empty list", "prompt")
    if fields.take("suffix", str):
        raise RequestError("suffix is not supported: write the model's own infill tokens", "suffix")
    logprobs = fields.take("logprobs")
    if not isinstance(logprobs, bool):
        logprobs = Fields({"logprobs": logprobs}).number("logprobs", 0, MAX_TOP_LOGPROBS)
    options = _options(fields, _COMPLETION_TOKENS) | {"logprobs": logprobs}
    echo = bool(fields.take("echo", bool))
    return _asked(fields, prompt if several else [prompt], None, options, echo)


def read_conversation(fields: Fields) -> tuple[list[Any], ChatSettings]:
    messages = _with_one_system_message(fields.take("messages", list, required=True))
    arguments = dict(fields.take("chat_template_kwargs", dict) or {})
    thinking = None
    if (effort := fields.take("reasoning_effort", str)) is not None:
        arguments.setdefault("reasoning_effort", effort)
        thinking = None if "enable_thinking" in arguments else effort != "none"
    settings = ChatSettings(
        tools=fields.take("tools", list) or None,
        thinking=thinking,
        chat_template_kwargs=arguments,
        tool_choice=fields.take("tool_choice"),
        parallel_tool_calls=fields.take("parallel_tool_calls", bool),
    )
    return messages, settings


def _with_one_system_message(messages: list[Any]) -> list[Any]:
    """Agents send several, anywhere, and call some `developer`. Many templates take one, first."""
    if not messages:
        raise RequestError("messages is empty", "messages")
    checked = checked_messages(messages)  # first, so that errors count messages as they were sent
    orders = [m["content"] for m in checked if m["role"] in ("system", "developer")]
    others = [{"content": None, **m} for m in checked if m["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(orders)}, *others] if orders else others


def _options(fields: Fields, default_tokens: int | None) -> dict[str, Any]:
    names = ("max_completion_tokens", "max_tokens", "max_new_tokens")
    limits = [limit for name in names if (limit := fields.number(name, -1)) is not None]
    limit = limits[0] if limits else default_tokens
    counts = [fields.number(name, 1, MAX_OUTPUTS) for name in ("n", "num_return_sequences")]
    beams = fields.number("num_beams", 1, MAX_OUTPUTS)
    schema = _response_schema(fields.inside("response_format"))
    options = {name: value for name in OPTIONS if (value := fields.take(name)) is not None}
    # Clients of other servers write -1 for "no limit", and an empty string for no stop.
    options["max_new_tokens"] = None if limit == -1 else limit
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if isinstance(stop := options.get("stop"), str | list):
        options["stop"] = [s for s in ([stop] if isinstance(stop, str) else stop) if s != ""]
    if schema is not None:
        if "json_schema" in options:
            raise RequestError("give response_format or json_schema, not both", "response_format")
        options["json_schema"] = schema

    count = counts[0] or counts[1] or 1
    options |= {"num_return_sequences": count, "num_beams": beams}
    if (beams or 1) == 1 and (count > 1 or options.keys() & {"top_p", "top_k", "min_p"}):
        options.setdefault("do_sample", True)
        if count > 1 and (options.get("temperature") == 0 or options["do_sample"] is False):
            options |= {"do_sample": True, "temperature": 1.0, "top_k": 1}  # n greedy answers
    return options


def _response_schema(fields: Fields) -> Any:
    match fields.take("type", str):
        case None | "text":
            return None
        case "json_object":
            return fields.take("schema", dict) or {"type": "object"}
        case "json_schema":
            described = Fields(fields.take("json_schema"), "response_format.json_schema.")
            schema = described.take("schema", dict)
            return {"type": "object"} if schema is None else schema
        case other:
            raise RequestError(
                f"response_format.type must be text, json_object or json_schema, not {other!r:.60}",
                "response_format.type",
            )


def _asked(
    fields: Fields,
    prompts: list[Any],
    chat: ChatSettings | None,
    options: dict[str, Any],
    echo: bool,
) -> ParsedRequest:
    sequences = len(prompts) * max(options["num_return_sequences"], options["num_beams"] or 1)
    if sequences > MAX_SEQUENCES:
        raise RequestError(
            f"the request has {sequences:,} sequences (prompts times n or num_beams); "
            f"the limit is {MAX_SEQUENCES:,}",
            "prompt",
        )
    return ParsedRequest(
        prompts,
        chat,
        options,
        model=fields.take("model", str),
        stream=bool(fields.take("stream", bool)),
        include_usage=bool(fields.inside("stream_options").take("include_usage", bool)),
        echo=echo,
        ignored=fields.unknown(),
    )
