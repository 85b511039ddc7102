"""Reads the many layouts of a chat as OpenAI's messages. An untrained answer has `"weight": 0`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unpad.errors import PromptError
from unpad.training.columns import (
    ALPACA,
    COMPLETION,
    MESSAGES,
    SHAREGPT,
    TURN,
    Parts,
    as_data,
    as_number,
    as_text,
    is_empty,
    parse,
)

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
# What other trainers call a message's weight, and its opposite.
_WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_MASKS = ("mask", "masked")
_RESERVED_VARIABLES = {
    "messages", "tools", "self", "add_generation_prompt", "continue_final_message",
}  # fmt: skip
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Message] | None
    variables: dict[str, Any]  # for the chat template


def is_conversation(parts: Parts) -> bool:
    if parts.kind is COMPLETION:
        # A completion that only looks like messages may be the JSON that its prompt asks for.
        prompt, completion = parts.value("prompt"), parts.value("completion")
        return _holds_messages(prompt) or isinstance(completion, list | Mapping)
    return parts.kind in (MESSAGES, SHAREGPT, TURN, ALPACA)


def read_conversation(parts: Parts) -> Conversation:
    if parts.kind is COMPLETION:
        messages = _prompt_and_completion(parts)
    elif parts.kind in (MESSAGES, SHAREGPT):
        messages = _messages(parts, parts.kind.needed[0])
        if parts.is_preference() and messages[-1]["role"] != "assistant":
            raise parts.preference_error()
    else:
        messages = _turns(parts)
    if parts.has("system"):
        with parts.ignored_unless("system", "text"):
            messages = _with_system(messages, parts)
    if messages[0]["role"] == "assistant":  # no prompt comes before it
        messages[0]["weight"] = 0
    answers = [(at, message) for at, message in enumerate(messages) if is_trained(message)]
    if not answers:
        raise PromptError("the conversation has no answer by the assistant to learn from")
    for at, answer in answers:
        if not answer.get("content") and not answer.get("tool_calls"):
            raise PromptError(f"message {at}, an answer, is empty")
    return Conversation(messages, _tools(parts), _variables(parts))


def is_trained(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _holds_messages(value: Any) -> bool:
    """Text does if all of it is a list of objects, of which the first has a chat's role."""
    if not isinstance(value, str):
        return isinstance(value, list | Mapping)
    try:
        first = parse(value)[0] if _LIST_OF_OBJECTS.fullmatch(value) else None
    except ValueError:  # numpy prints messages without commas, and that must be refused
        return "'role':" in value
    return isinstance(first, Mapping) and any(
        _key(key) == "role" and _role(given) for key, given in first.items()
    )


def _key(key: object) -> str:
    return _KEYS.get(str(key).lower(), str(key).lower())


def _role(given: object) -> str | None:
    return _ROLES.get(str(given).strip().lower().replace("-", "_"))


def _prompt_and_completion(parts: Parts) -> list[Message]:
    prompt, completion = (
        _messages(parts, part)
        if _holds_messages(parts.value(part))
        else [{"role": role, "content": parts.text(part)}]
        for part, role in (("prompt", "user"), ("completion", "assistant"))
    )
    start = int(completion[0]["role"] == "system" != prompt[0]["role"])
    if completion[start : start + len(prompt)] == prompt:  # some data sets repeat the prompt
        prompt, completion = completion[: start + len(prompt)], completion[start + len(prompt) :]
    return [*(m | {"weight": 0} if is_trained(m) else m for m in prompt), *completion]


def _turns(parts: Parts) -> list[Message]:
    """The question and its answer, after those of the row's `history`."""
    history: list[Message] = []
    with parts.ignored_unless("history", "a list of messages, or of [question, answer] pairs"):
        history = _history(parts)
    if parts.kind is TURN:
        return history + _turn(parts.text("user"), parts.text("assistant"))
    given = [part for part in ("instruction", "input") if parts.has(part)] or ["instruction"]
    return history + _turn("\n\n".join(map(parts.text, given)), parts.text("output"))


def _history(parts: Parts) -> list[Message]:
    items, name = parts.items("history") or [], parts.name("history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
        return _messages(parts, "history")
    turns = (_turn(*(as_text(text, f"an item of {name}") for text in pair)) for pair in items)
    return [message for turn in turns for message in turn]


def _turn(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _with_system(messages: list[Message], parts: Parts) -> list[Message]:
    text, first = _plain_text(parts.value("system"), parts.name("system")), messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = first.get("content")
    if is_empty(own) or (isinstance(own, str) and own.strip() == text.strip()):
        return [first | {"content": own or text}, *messages[1:]]
    parts.warnings.add(
        f"with both {parts.name('system')} and a system message: the two are joined, "
        "and --columns system= keeps only the message"
    )
    if isinstance(own, list):
        joined: Any = [{"type": "text", "text": f"{text}\n\n"}, *own]
    else:
        joined = f"{text}\n\n{as_text(own, 'the system message')}"
    return [first | {"content": joined}, *messages[1:]]


def _plain_text(value: Any, name: str) -> str:
    """Of text, a message, a text part or a list of these."""
    if isinstance(value, list):
        return "\n\n".join(_plain_text(item, name) for item in value)
    if isinstance(value, Mapping):
        return _plain_text(value.get("content", value.get("text")), name)
    return as_text(value, name)


def _messages(parts: Parts, part: str) -> list[Message]:
    value = parts.value(part)
    given = [value] if isinstance(value, Mapping) and part == "completion" else parts.items(part)
    if not given:
        raise PromptError(f"{parts.name(part)} must be a non-empty list of messages")
    messages: list[Message] = []
    for index, raw in enumerate(given):
        message = _message(raw, f"message {index}", parts.warnings)
        if message["role"] != "call":
            messages.append(message)
            continue
        # ShareGPT gives each call a message, after any text of the same turn.
        message["role"], last = "assistant", messages[-1] if messages else {}
        if last.get("role") == "assistant" and is_trained(last) == is_trained(message):
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def _message(raw: Any, label: str, warnings: set[str]) -> Message:
    if not isinstance(raw, Mapping):
        raise PromptError(f"a message has a role and content, but this is {raw!r:.60}")
    message: Message = {}
    for key, value in raw.items():
        name = _key(key)
        if value is None or value != value:  # a data frame's NaN
            continue
        if message.setdefault(name, value) != value:
            raise PromptError(f"{label} has two values for its {name}")
    if not isinstance(given := message.get("role"), str):
        raise PromptError(f"{label} needs a role, such as 'user'")
    if (role := _role(given)) is None:
        raise PromptError(f"{label} has the unknown role {given!r:.60}")  # a misspelt answer?
    message["role"] = role

    weight = _take_weight(message, label, warnings)
    if role not in ("assistant", "call"):
        if weight:
            warnings.add(f"with a weight on a {role} message: only answers are trained")
    elif weight == 0:
        message["weight"] = 0
    elif weight not in (None, 1):
        warnings.add("with a message whose weight is neither 0 nor 1: it counts as 1")

    calls = message.pop("tool_calls", None), message.pop("function_call", None)
    if role == "call" and all(map(is_empty, calls)):
        calls = message.pop("content", None), None
    if found := [_call(it, label, weight != 0) for some in calls for it in _objects(some, label)]:
        if role not in ("assistant", "call"):
            raise PromptError(f"{label} has tool calls, but its role is {role}")
        message["tool_calls"] = found
    elif role == "call":
        raise PromptError(f"{label}, a call, is empty")
    return message


def _take_weight(message: Message, label: str, warnings: set[str]) -> float | None:
    """The least of the message's weights, under any name."""
    weights = []
    for key in (*_WEIGHTS, *_MASKS):
        if is_empty(value := message.pop(key, None)):
            continue
        if (number := as_number(value)) is not None and number >= 0:
            weights.append(float(not number) if key in _MASKS else number)
        elif key == "weight":
            raise PromptError(f"the {key!r} of {label} must be 0 or 1, not {value!r:.60}")
        else:  # the data set means something else by the name
            warnings.add(f"with a message whose {key!r} is ignored: it is neither 0 nor 1")
    return min(weights, default=None)


def _objects(value: Any, label: str) -> list[Message]:
    """One object or a list of them. Any of these may be written as JSON text."""
    name = f"a tool or call of {label}"
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        value = as_data(value, list, name)
    items = value if isinstance(value, list) else [value]
    return [dict(found) for item in items if (found := as_data(item, Mapping, name))]


def _call(call: Message, label: str, trained: bool) -> Message:
    """Broken arguments are never learnt. In an untrained answer they pass, as in inference."""
    if "function" not in call:
        call = {key: call.pop(key) for key in ("id", "type") if key in call} | {"function": call}
    function = dict(as_data(call["function"], Mapping, f"a call of {label}") or {})
    if not isinstance(function.get("name"), str):
        raise PromptError(f"a tool call of {label} has no function with a name")
    arguments = function.get("arguments") or function.pop("parameters", function.pop("args", None))
    try:
        function["arguments"] = as_data(arguments, Mapping, f"'arguments' in {label}") or {}
    except PromptError:
        if trained:
            raise
        function["arguments"] = arguments
    return call | {"type": call.get("type") or "function", "function": function}


def _tools(parts: Parts) -> list[Message] | None:
    given, name, tools = parts.value("tools"), parts.name("tools"), []
    if parts.field("tools").lower() != "functions":
        tools = _objects(given, name)
    else:  # OpenAI's older form
        with parts.ignored_unless("tools", "a list of objects"):
            functions = _objects(given, name)
            tools = [
                f if "function" in f else {"type": "function", "function": f} for f in functions
            ]
    return list(map(_with_parsed_schema, tools)) or None


def _with_parsed_schema(tool: Message) -> Message:
    """Data sets store schemas as text, so that different ones fit one Parquet column."""
    if isinstance(function := tool.get("function"), dict):
        return tool | {"function": _with_parsed_schema(function)}
    if isinstance(schema := tool.get("parameters"), str):
        return tool | {"parameters": as_data(schema, Mapping, "a tool's 'parameters'") or {}}
    return tool


def _variables(parts: Parts) -> dict[str, Any]:
    name = parts.name("chat_template_kwargs")
    variables = dict(as_data(parts.value("chat_template_kwargs"), Mapping, name) or {})
    if wrong := [key for key in variables if key in _RESERVED_VARIABLES or type(key) is not str]:
        raise PromptError(f"{name} cannot set {wrong[0]!r:.60}")
    if parts.has("enable_thinking"):
        with parts.ignored_unless("enable_thinking", "true or false"):
            if (thinking := as_number(parts.value("enable_thinking"))) not in (0, 1):
                raise PromptError(f"{parts.name('enable_thinking')} must be true or false")
            variables["enable_thinking"] = bool(thinking)
    return variables
