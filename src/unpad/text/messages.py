"""Checks a conversation, and copies it into the plain data that a template may see."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from unpad.errors import PromptError
from unpad.options import show

_MAX_DEPTH = 100
_MAX_INTEGER_BITS = 14_000  # Python refuses to write more than 4,300 digits
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def to_json_data(value: Any, label: str, depth: int = 0) -> Any:
    """A copy in JSON's types, since a template could call the methods of any other object."""
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise PromptError(f"{label} holds a number that is too long to write")
    if value is None or type(value) in (str, bool, int, float):
        return value
    if depth > _MAX_DEPTH:
        raise PromptError(f"{label} is nested too deeply")
    copy = partial(to_json_data, label=label, depth=depth + 1)
    if isinstance(value, Mapping):
        return {copy(key): copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(copy, value)) if isinstance(value, list) else tuple(map(copy, value))
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, not its name
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if not isinstance(value, type) and hasattr(value, "model_dump"):  # the OpenAI client's objects
        return copy(value.model_dump())
    raise PromptError(f"{label} holds a {type(value).__name__}, which is not JSON data")


def checked_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError(f"a conversation is a non-empty list of messages, not {show(messages)}")
    return [_checked_message(message, f"message {index}") for index, message in enumerate(messages)]


def checked_tools(tools: object) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    copy = to_json_data(tools, "tools") if isinstance(tools, list | tuple) else None
    if copy is None or not all(isinstance(tool, dict) for tool in copy):
        raise PromptError(f"tools must be a list of JSON schemas, not {show(tools)}")
    return list(copy)


def _checked_message(raw: object, label: str) -> dict[str, Any]:
    copy = to_json_data(raw, label)
    if not isinstance(copy, dict):
        raise PromptError(f"{label} must be a dict with a role and content, not {show(raw)}")
    # Drop nulls: templates test whether a key is present, and would print "None".
    message = {key: value for key, value in copy.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise PromptError(f"{label} needs a role, such as 'user'")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:  # templates differ in the name that they read
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if "content" in message:
        message["content"] = _checked_content(message["content"], message["role"], label)
    elif message["role"] != "assistant" or (len(message) == 1 and "content" not in copy):
        raise PromptError(f"{label} has no content")
    return message


def _checked_content(content: Any, role: str, label: str) -> Any:
    is_list = isinstance(content, list | tuple)
    has_parts = is_list and all(isinstance(part, dict) and "type" in part for part in content)
    if isinstance(content, str) or (role in ("tool", "ipython") and not has_parts):
        return content  # templates write a tool's result as JSON themselves
    if not has_parts:
        raise PromptError(
            f"the content of {label} must be a string or a list of text parts, not {show(content)}"
        )
    for part in content:
        if part["type"] != "text":
            raise PromptError(f"{label} has a part of type {part['type']!r:.40}; only text is read")
        if not isinstance(part.get("text"), str):
            raise PromptError(f"{label} has a text part without a string under 'text'")
    return "".join(part["text"] for part in content)
