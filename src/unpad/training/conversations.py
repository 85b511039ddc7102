"""Reads the many layouts of a chat as OpenAI's messages. An untrained answer has `"weight": 0`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from unpad.errors import PromptError
from unpad.training.columns import (
    ALPACA,
    COMPLETION,
    MESSAGES,
    PAIR,
    PAIR_PROMPTS,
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
    if parts.kind is PAIR:
        if (prompt := _prompt_part(parts)) == "prompt":
            answers = (parts.value(side) for side in PAIR.needed)
            listed = any(isinstance(answer, list | Mapping) for answer in answers)
            # In a table they are text, and then they usually repeat the prompt.
            whole = all(_holds_messages(parts.value(side)) for side in PAIR.needed)
            return listed or whole or _holds_messages(parts.value("prompt"))
        return bool(prompt) or any(_holds_messages(parts.value(side)) for side in PAIR.needed)
    return parts.kind in (MESSAGES, SHAREGPT, TURN, ALPACA)


def read_conversation(parts: Parts) -> Conversation:
    if parts.kind is COMPLETION:
        messages = _prompt_and_completion(parts)
    elif parts.kind in (MESSAGES, SHAREGPT):
        messages = _messages(parts, parts.kind.needed[0])
    else:
        messages = _turns(parts)
    return _conversation(messages, parts)


def read_pair(parts: Parts) -> list[Conversation]:
    """The prompt with the chosen answer, and with the rejected one."""
    answers = [_answer(parts, side) for side in PAIR.needed]
    prompt = _pair_prompt(parts)
    if not prompt or all(answer[0]["role"] != "assistant" for answer in answers):
        # Each answer is a whole chat, and the prompt is what they have in common.
        length = 0
        while length + 1 < min(map(len, answers)) and answers[0][length] == answers[1][length]:
            length += 1
        if not length and not prompt:
            raise no_prompt_error(parts)
        common, answers = answers[0][:length], [answer[length:] for answer in answers]
        prompt = _joined(prompt, common, parts)
    conversations = []
    for side, answer in zip(PAIR.needed, answers, strict=True):
        if answer[0]["role"] != "assistant":
            raise PromptError(
                f"after the prompt that both share, {parts.name(side)} goes on with a message by "
                f"the {answer[0]['role']}, and not with an answer"
            )
        if len(answer) > 1 and parts.is_pair:
            parts.warnings.add("with several messages in an answer: all of them are scored")
        with naming_side(parts, side):
            conversations.append(_conversation([*_untrained(prompt), *answer], parts))
    return conversations


@contextmanager
def naming_side(parts: Parts, side: str) -> Iterator[None]:
    """For errors about the chat that one answer of a pair makes with the prompt."""
    try:
        yield
    except PromptError as error:
        raise PromptError(f"with {parts.name(side)}: {error}") from None


def no_prompt_error(parts: Parts) -> PromptError:
    return PromptError(
        f"the row has no prompt, and {parts.name('chosen')} and {parts.name('rejected')} do not "
        "start with the same one. Name its field with --columns user=FIELD for a chat, or "
        "prompt=FIELD for plain text"
    )


def _answer(parts: Parts, side: str) -> list[Message]:
    """LLaMA-Factory gives one message and no list, which a table's cell holds as text."""
    if isinstance(text := parts.value(side), str) and _holds_messages(f"[{text}]"):
        return _read_messages([as_data(text, Mapping, parts.name(side))], parts, side)
    return _text_or_messages(parts, side, "assistant")


def _prompt_part(parts: Parts) -> str | None:
    named = [part for part in PAIR_PROMPTS if parts.columns.sources.get(part)]
    return next(iter(named), None) or next(filter(parts.has, PAIR_PROMPTS), None)


def _pair_prompt(parts: Parts) -> list[Message]:
    match part := _prompt_part(parts):
        case None:
            return []
        case "messages" | "conversations":
            messages = _messages(parts, part)
            return messages[:-1] if messages[-1]["role"] == "assistant" else messages
        case "prompt":
            return _text_or_messages(parts, "prompt", "user")
    return _asked(parts, part)


def _joined(prompt: list[Message], common: list[Message], parts: Parts) -> list[Message]:
    """A prompt beside whole chats repeats a part of them, unless it is their earlier turns."""
    if not (prompt and common) or (prompt[-1]["role"] != "user" and prompt[0] != common[0]):
        return prompt + common
    if not any(_words(prompt[-1]) == _words(message) for message in common):
        parts.warnings.add("whose prompt is ignored: both answers start with another one")
    return common


def _words(message: Message) -> list[str]:
    return str(message.get("content")).split()


def _conversation(messages: list[Message], parts: Parts) -> Conversation:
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


def _text_or_messages(parts: Parts, part: str, role: str) -> list[Message]:
    if _holds_messages(parts.value(part)):
        return _messages(parts, part)
    return [{"role": role, "content": parts.text(part)}]


def _prompt_and_completion(parts: Parts) -> list[Message]:
    prompt = _text_or_messages(parts, "prompt", "user")
    completion = _text_or_messages(parts, "completion", "assistant")
    start = int(completion[0]["role"] == "system" != prompt[0]["role"])
    if completion[start : start + len(prompt)] == prompt:  # some data sets repeat the prompt
        prompt, completion = completion[: start + len(prompt)], completion[start + len(prompt) :]
    return [*_untrained(prompt), *completion]


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if is_trained(message) else message for message in messages]


def _turns(parts: Parts) -> list[Message]:
    question, answer = parts.kind.needed
    return [*_asked(parts, question), {"role": "assistant", "content": parts.text(answer)}]


def _asked(parts: Parts, part: str) -> list[Message]:
    """The question, `user` or `instruction`, after the turns of the row's `history`."""
    history: list[Message] = []
    with parts.ignored_unless("history", "a list of messages, or of [question, answer] pairs"):
        history = _history(parts)
    given = [it for it in ("instruction", "input") if part == "instruction" and parts.has(it)]
    return [*history, {"role": "user", "content": "\n\n".join(map(parts.text, given or [part]))}]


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
    is_one = isinstance(value, Mapping) and part in ("completion", *PAIR.needed)
    given = [value] if is_one else parts.items(part)
    if not given:
        raise PromptError(f"{parts.name(part)} must be a non-empty list of messages")
    return _read_messages(given, parts, part)


def _read_messages(given: list[Any], parts: Parts, part: str) -> list[Message]:
    where = f" of {parts.name(part)}" if parts.kind is PAIR else ""
    messages: list[Message] = []
    for index, raw in enumerate(given):
        message = _message(raw, f"message {index}{where}", parts.warnings)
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
