"""Checks a conversation, and copies it into the plain data that a template may see."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from unpad.errors import PromptError
from unpad.options import show

_MAX_DEPTH = 100
_MAX_INTEGER_BITS = 14_000  # Python refuses to write more than 4,300 digits
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path")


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
    """Content is a string, unless it has pictures. Then it is a list of text parts and of
    `{"type": "image", "image": source}`, with each source as it was given, and not yet read."""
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


def has_pictures(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    return _is_parts(content) and any(map(_is_image_part, message["content"]))


def joined_content(contents: Sequence[Any], gap: str = "\n\n") -> str | list[dict[str, Any]]:
    """The contents of several checked messages, as that of one."""
    if all(isinstance(content, str) for content in contents):
        return gap.join(contents)
    parts: list[dict[str, Any]] = []
    for content in contents:
        parts += [text_part(gap)] if parts else []
        parts += [text_part(content)] if isinstance(content, str) else content
    return parts


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _checked_message(raw: object, label: str) -> dict[str, Any]:
    if isinstance(raw, Mapping) and _is_parts(raw.get("content")):
        copy = to_json_data({**raw, "content": None}, label)
        copy["content"] = raw["content"]  # a picture need not be JSON data
    else:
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
    has_parts = _is_parts(content)
    if isinstance(content, str) or (role in ("tool", "ipython") and not has_parts):
        return content  # templates write a tool's result as JSON themselves
    if not has_parts:
        raise PromptError(
            f"the content of {label} must be a string or a list of text and image parts, "
            f"not {show(content)}"
        )
    parts = [_checked_part(part, label) for part in content]
    return parts if any(map(_is_image_part, parts)) else "".join(part["text"] for part in parts)


def _checked_part(part: Mapping[str, Any], label: str) -> dict[str, Any]:
    if _is_image_part(part):
        return _image_part(part)
    if (kind := part["type"]) != "text":
        media = next((it for it in ("audio", "video") if it in str(kind)), None)
        cause = f"chat takes no {media}, only" if media else "chat takes only"
        raise PromptError(f"{label} has a part of type {kind!r:.40}; {cause} text and images")
    if not isinstance(text := part.get("text"), str):
        raise PromptError(f"{label} has a text part without a string under 'text'")
    return text_part(to_json_data(text, label))


def _is_parts(content: Any) -> bool:
    is_list = isinstance(content, list | tuple)
    return is_list and all(isinstance(it, Mapping) and "type" in it for it in content)


def _is_image_part(part: Mapping[str, Any]) -> bool:
    return part["type"] in _IMAGE_TYPES


def _image_part(part: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's and transformers' spellings as one. The source is None if the part has none."""
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None and isinstance(data := part.get("base64"), str):
        source = data if data.startswith("data:") else f"data:;base64,{data}"
    return {"type": "image", "image": source}
