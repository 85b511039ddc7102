"""Reshapes a conversation's messages. No step drops anything that was said."""

import hashlib
import json
import re
from collections import defaultdict, deque
from itertools import groupby
from typing import Any

from unpad.errors import PromptError
from unpad.text.messages import checked_messages
from unpad.text.tool_syntaxes import Call, Syntax, to_json

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalized(messages: object) -> list[Message]:
    """Checked messages. Each call has an id and an object as its arguments, and each result has
    its call's id and name. A call's results follow it in the order of the calls."""
    history, results = list[Message](), list[Message]()
    calls: list[Message] = []
    for index, message in enumerate(checked_messages(messages)):
        if message["role"] in (*RESULT_ROLES, "function") and calls:
            results.append(message | {"role": "tool"} if message["role"] == "function" else message)
            continue
        history += _paired(calls, results)
        given = message.pop("tool_calls", [])
        if not isinstance(given, list | tuple):
            raise PromptError(f"the tool_calls of message {index} must be a list")
        if "function_call" in message:  # OpenAI's older shape
            given = [*given, message.pop("function_call")]
        calls, results = [_call(call, index, at) for at, call in enumerate(given)], []
        history.append({**message, "tool_calls": calls} if calls else {"content": "", **message})
    return history + _paired(calls, results)


def _call(call: Any, index: int, place: int) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PromptError(f"a tool call of message {index} has no function with a name")
    arguments = given = function.get("arguments") or {}
    for _ in range(2):  # some clients encode them twice
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments.strip() or "{}", strict=False)
            except (ValueError, RecursionError):
                break
    if not isinstance(arguments, dict):
        # Clients send a truncated call back in every later turn, so it must not be an error.
        arguments = {} if arguments is None else {"arguments": given}
    outer = {key: it for key, it in call.items() if it is not None and call is not function}
    outer["id"] = str(call.get("id") or f"call{index:03}{place:02}")
    inner = {"name": function["name"], "arguments": arguments}
    return {**outer, "type": outer.get("type", "function"), "function": inner}


def _paired(calls: list[Message], results: list[Message]) -> list[Message]:
    """A result with no id, or an unknown one, answers the first call that has no result."""
    places: dict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call["id"]].append(place)
    found = [
        waiting.popleft() if (waiting := places.get(str(it.get("tool_call_id")))) else None
        for it in results
    ]
    free = iter(sorted(set(range(len(calls))) - set(found)))
    chosen = [next(free, len(calls) - 1) if place is None else place for place in found]
    return [
        {"name": calls[place]["function"]["name"], **result, "tool_call_id": calls[place]["id"]}
        for place, result in sorted(zip(chosen, results, strict=True), key=lambda pair: pair[0])
    ]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: object) -> str:
        if re.fullmatch("[A-Za-z0-9]{9}", text := str(given)):
            return text
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [{**it, "id": short(it["id"])} for it in calls]}
        if message["role"] in RESULT_ROLES:
            return {**message, "tool_call_id": short(message.get("tool_call_id"))}
        return message

    return list(map(shortened, messages))


def with_text_arguments(messages: list[Message]) -> list[Message]:
    def encoded(call: Message) -> Message:
        function = call["function"]
        return {**call, "function": {**function, "arguments": to_json(function["arguments"])}}

    return [
        {**it, "tool_calls": list(map(encoded, it["tool_calls"]))} if "tool_calls" in it else it
        for it in messages
    ]


def with_text_results(messages: list[Message]) -> list[Message]:
    return [{**it, "content": _text(it)} if it["role"] in RESULT_ROLES else it for it in messages]


def with_one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    history, index = list[Message](), 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            history.append(message)
            continue
        for place, call in enumerate(calls):
            history.append({**(_silent(message) if place else message), "tool_calls": [call]})
            is_last = place == len(calls) - 1
            while (
                index < len(messages)
                and messages[index]["role"] in RESULT_ROLES
                and (is_last or messages[index].get("tool_call_id") == call["id"])
            ):
                history.append(messages[index])
                index += 1
                if not is_last and calls[place + 1]["id"] == call["id"]:
                    break
    return history


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """What the assistant said beside its calls becomes a message of its own."""
    history = []
    for message in messages:
        if message.get("content") and "tool_calls" in message:
            said = {key: it for key, it in message.items() if key != "tool_calls"}
            history += [said, _silent(message)]
        else:
            history.append(message)
    return history


def with_text_in_answers(messages: list[Message]) -> list[Message]:
    """What the assistant said beside calls is joined to its next plain message in the same turn,
    or else to the last that has calls, for templates that allow one such message in a turn."""
    history, last = list(messages), None
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if last is not None and (said := history[last].get("content")):
                history[last] = {**history[last], "content": ""}
                history[index] = {**message, "content": _joined(said, message.get("content"))}
            last = index if "tool_calls" in message else None
        elif message["role"] not in RESULT_ROLES:
            last = None
    return with_text_before_calls(history)


def with_answers_after_results(messages: list[Message]) -> list[Message]:
    """An empty answer goes between a result and the user's next message."""
    history, answered = list[Message](), True
    for message in messages:
        if message["role"] == "user" and not answered and history[-1]["role"] in RESULT_ROLES:
            history.append({"role": "assistant", "content": " ", "weight": 0})
        if message["role"] not in RESULT_ROLES and "tool_calls" not in message:
            answered = message["role"] != "user"
        history.append(message)
    return history


def with_calls_as_text(messages: list[Message], syntax: Syntax) -> list[Message]:
    def written(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        rest = {key: it for key, it in message.items() if key != "tool_calls"}
        calls = [Call(**it["function"], id=it["id"]) for it in message["tool_calls"]]
        return {**rest, "content": _joined(message.get("content"), syntax.write(calls), gap="\n")}

    return list(map(written, messages))


def with_results_from(role: str, messages: list[Message]) -> list[Message]:
    return [{**it, "role": role} if it["role"] in RESULT_ROLES else it for it in messages]


def with_results_from_user(messages: list[Message], request: str) -> list[Message]:
    """Each run of results becomes a user's message, which ends with `request`."""
    history = []
    for are_results, group in groupby(messages, lambda it: it["role"] in RESULT_ROLES):
        if are_results:
            blocks = (f"<tool_response>\n{_text(it)}\n</tool_response>" for it in group)
            history.append({"role": "user", "content": "\n".join([*blocks, request])})
        else:
            history += group
    return history


def with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [it for it in messages if it["role"] in SYSTEM_ROLES]
    if not system:
        return messages
    merged = {**system[0], "role": "system", "content": "\n\n".join(map(_text, system))}
    return [merged, *(it for it in messages if it["role"] not in SYSTEM_ROLES)]


def with_system_text(messages: list[Message], text: str = "", **more: str) -> list[Message]:
    """Adds text and keys to the system message, which is made if there is none."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    first = messages[0]
    return [{**first, **more, "content": _joined(first["content"], text)}, *messages[1:]]


def with_text_after(message: Message, text: str) -> Message:
    return {**message, "content": _joined(_text(message), text)}


def with_system_from_user(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": _joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [{"role": "user", "content": system["content"]}, *rest]


def with_roles_alternating(messages: list[Message]) -> list[Message]:
    """Plain messages in a row from one speaker become one."""

    def speaker(message: Message) -> object:
        is_plain = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return message["role"] if is_plain else object()

    history = []
    for _, group in groupby(messages, speaker):
        first, *rest = run = list(group)
        history.append({**first, "content": _joined(*map(_text, run))} if rest else first)
    return history


def _silent(message: Message) -> Message:
    return {key: it for key, it in message.items() if key not in ("content", *_REASONING_KEYS)}


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else to_json(content)


def _joined(*texts: str | None, gap: str = "\n\n") -> str:
    return gap.join(filter(None, texts))
