"""The OpenAPI description of the bodies. `bodies` and `LLM` do the checking."""

from typing import Any

from unpad.server.bodies import MAX_OUTPUTS, MAX_TOP_LOGPROBS

Schema = dict[str, Any]

_STRING, _BOOLEAN, _INTEGER, _OBJECT, _NUMBER, _NULL = (
    {"type": name} for name in ("string", "boolean", "integer", "object", "number", "null")
)


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _list(item: Schema, **more: int) -> Schema:
    return {"type": "array", "items": item, **more}


def _range(kind: Schema, low: float, high: float | None = None) -> Schema:
    return {**kind, "minimum": low} | ({} if high is None else {"maximum": high})


def _record(required: dict[str, Schema], **optional: Schema) -> Schema:
    nullable = {name: _any_of(schema, _NULL) for name, schema in optional.items()}
    return {**_OBJECT, "properties": required | nullable, "required": list(required)}


_IDS = _list(_range(_INTEGER, 0))
_FUNCTION = {"const": "function"}
_CALL = _record(
    {"type": _FUNCTION, "function": _record({"name": _STRING, "arguments": _STRING})}, id=_STRING
)
_MESSAGE = _record(
    {"role": {"enum": ["system", "developer", "user", "assistant", "tool"]}},
    content=_any_of(_STRING, _list(_record({"type": {"const": "text"}, "text": _STRING}))),
    reasoning_content=_STRING,
    tool_calls=_list(_CALL),
    tool_call_id=_STRING,
)
_MESSAGES = _list(_MESSAGE, minItems=1)
_TOOL = _record({"name": _STRING}, description=_STRING, parameters=_OBJECT)
_CONVERSATION = {
    "tools": _list(_record({"type": _FUNCTION, "function": _TOOL})),
    "tool_choice": _any_of(
        {"enum": ["auto", "none", "required"]},
        _record({"type": _FUNCTION, "function": _record({"name": _STRING})}),
    ),
    "parallel_tool_calls": _BOOLEAN,
    "reasoning_effort": _STRING,
    "chat_template_kwargs": _OBJECT,
}
_GENERATION = {
    "model": _STRING,
    "stream": _BOOLEAN,
    "stream_options": _record({}, include_usage=_BOOLEAN),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), _range(_INTEGER, -1)),
    **dict.fromkeys(("n", "num_beams"), _range(_INTEGER, 1, MAX_OUTPUTS)),
    **dict.fromkeys(("top_p", "min_p"), _range(_NUMBER, 0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _range(_NUMBER, -100, 100)),
    **dict.fromkeys(("top_k", "min_new_tokens", "no_repeat_ngram_size"), _range(_INTEGER, 0)),
    **dict.fromkeys(("do_sample", "ignore_eos"), _BOOLEAN),
    "temperature": _range(_NUMBER, 0, 1e6),
    "repetition_penalty": _range(_NUMBER, 1e-6, 1e6),
    "length_penalty": _range(_NUMBER, -10, 10),
    "early_stopping": _any_of(_BOOLEAN, {"const": "never"}),
    "seed": _range(_INTEGER, -(2**63), 2**64 - 1),
    "stop": _any_of(_STRING, _list(_STRING)),
    "eos_token_id": _any_of(_range(_INTEGER, 0), _IDS),
    "logit_bias": {**_OBJECT, "additionalProperties": _NUMBER},
    "response_format": _record(
        {"type": {"enum": ["text", "json_object", "json_schema"]}},
        json_schema=_record({}, name=_STRING, schema=_OBJECT),
    ),
    "choices": _list(_STRING, minItems=1),
    "json_schema": _OBJECT,
    "regex": _STRING,
}
_TOP = _range(_INTEGER, 0, MAX_TOP_LOGPROBS)
_COUNTS = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _INTEGER)
_USAGE = _record(_COUNTS | {"prompt_tokens_details": _record({"cached_tokens": _INTEGER})})
_ERROR = _record(
    {"error": _record({"message": _STRING, "type": _STRING}, param=_STRING, code=_STRING)}
)


def _operation(request: Schema, response: Schema, *, streams: bool = False) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"application/json": {"schema": schema}}

    events: Schema = {"text/event-stream": {}} if streams else {}
    return {
        "requestBody": {"required": True, "content": content(request)},
        "responses": {
            "200": {"content": content(response) | events},
            "4XX": {"description": "The request is refused", "content": content(_ERROR)},
        },
    }


def _answer(kind: str, **written: Schema) -> Schema:
    ending: Schema = {
        "index": _INTEGER,
        "finish_reason": {"enum": ["stop", "length", "tool_calls"]},
    }
    choices = _list(_record(ending | written, logprobs=_OBJECT, score=_NUMBER))
    head = {"id": _STRING, "object": {"const": kind}, "created": _INTEGER, "model": _STRING}
    return _record(head | {"choices": choices, "usage": _USAGE})


CHAT = _operation(
    _record(
        {"messages": _MESSAGES},
        **_CONVERSATION,
        **_GENERATION,
        logprobs=_BOOLEAN,
        top_logprobs=_TOP,
    ),
    _answer("chat.completion", message=_MESSAGE),
    streams=True,
)
COMPLETIONS = _operation(
    _record(
        {"prompt": _any_of(_STRING, _IDS, _list(_STRING), _list(_IDS))},
        **_GENERATION,
        logprobs=_TOP,
        echo=_BOOLEAN,
    ),
    _answer("text_completion", text=_STRING),
    streams=True,
)
TOKENIZE = _operation(
    _record({}, prompt=_STRING, add_special_tokens=_BOOLEAN, messages=_MESSAGES, **_CONVERSATION),
    _record({"tokens": _IDS, "count": _INTEGER, "max_model_len": _INTEGER}),
)
DETOKENIZE = _operation(_record({"tokens": _IDS}), _record({"prompt": _STRING}))
