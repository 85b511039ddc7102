"""Pictures as marks in a message's text, so that whatever reshapes messages handles strings alone.

The marks become lists of parts again just before a template runs. They hold a random number, so
no user's text has one.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unpad.errors import TemplateError
from unpad.text.messages import has_pictures, text_part

_STEM = f"Mark{os.urandom(12).hex()}"
_TEXT_END = f"{_STEM}T"  # of a text part: some templates trim each part
_PICTURE = re.compile(rf"{_STEM}(\d+)P")
_PART_END = re.compile(rf"({_TEXT_END}|{_STEM}\d+P)")
_TYPED = re.compile(rf"{_STEM}(\d+)Q")


def with_marks(
    messages: Sequence[dict[str, Any]],
) -> tuple[list[dict[str, Any]], list[tuple[int, Any]]]:
    """Checked messages with strings as content; and each picture's message number and source."""
    marked, sources = [], list[tuple[int, Any]]()
    for index, message in enumerate(messages):
        if has_pictures(message):
            pieces = []
            for part in message["content"]:
                if part["type"] == "text":
                    pieces.append(part["text"] + _TEXT_END)
                else:
                    pieces.append(picture_mark(len(sources)))
                    sources.append((index, part["image"]))
            message = {**message, "content": "".join(pieces)}
        marked.append(message)
    return marked, sources


def picture_mark(number: int) -> str:
    return f"{_STEM}{number}P"


def marked_pictures(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The pictures' numbers, in the order that these messages have them."""
    texts = [text for it in messages if isinstance(text := it.get("content"), str)]
    return [int(number) for text in texts for number in _PICTURE.findall(text)]


def with_parts(messages: Sequence[dict[str, Any]], always: bool = False) -> list[dict[str, Any]]:
    """Content with pictures, or with `always` any text, as transformers' templates take it."""

    def with_own_parts(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(content := message.get("content"), str):
            return message
        if not _PICTURE.search(content):
            return {**message, "content": [text_part(content)]} if always else message
        pieces, parts = _PART_END.split(content), []
        for text, end in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
            parts += [text_part(text)] if text or end == _TEXT_END else []
            parts += [{"type": "image"}] if _PICTURE.match(end) else []
        return {**message, "content": parts}

    return list(map(with_own_parts, messages))


def needs_parts(render: Callable[[list[dict[str, Any]]], str]) -> bool:
    """Whether a template shows text only in a list of parts, as some vision models' do."""
    for as_parts in (False, True):
        with suppress(TemplateError):
            if "Probe" in render(with_parts([{"role": "user", "content": "Probe"}], as_parts)):
                return as_parts
    return False


def hide_typed(data: Any, tokens: Sequence[str]) -> Any:
    """JSON data with marks for these tokens, to tell them from those that a template writes."""
    if isinstance(data, str):
        for number, token in enumerate(tokens):
            mark = f"{_STEM}{number}Q"
            data = data.replace(token, mark)
            if _TEXT_END in data:  # the token may be split between two text parts
                data = re.sub(f"(?:{_TEXT_END})*".join(map(re.escape, token)), mark, data)
        return data
    if isinstance(data, dict):
        return {hide_typed(key, tokens): hide_typed(it, tokens) for key, it in data.items()}
    return (
        type(data)(hide_typed(it, tokens) for it in data) if type(data) in (list, tuple) else data
    )


def show_typed(text: str, tokens: Sequence[str]) -> tuple[str, list[int]]:
    """The text with the tokens that `hide_typed` hid, and where each starts."""
    first, *rest = _TYPED.split(text)
    pieces, starts, length = [first], [], len(first)
    for number, after in zip(rest[::2], rest[1::2], strict=True):
        starts.append(length)
        pieces.append(tokens[int(number)] + after)
        length += len(pieces[-1])
    return "".join(pieces), starts
