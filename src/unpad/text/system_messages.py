"""Keeps a conversation's start the same from turn to turn, so that the prefix cache serves it.

Agents add system messages as they go. Moving one to the front would change every later token.
"""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from unpad.text import history
from unpad.text.history import RESULT_ROLES, SYSTEM_ROLES, Message

# Claude Code puts it first in the system prompt, with values that change in every request.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:.*[\r\n]*", re.IGNORECASE)


def without_billing_line(message: Any) -> Any:
    """The message itself if it has none. It is not checked yet, since that joins its parts."""
    if not isinstance(message, Mapping) or message.get("role") not in SYSTEM_ROLES:
        return message
    match message.get("content"):
        case str(text) if line := _BILLING_LINE.match(text):
            return {**message, "content": text[line.end() :]}
        case [{"text": str(text)} as first, *rest] if line := _BILLING_LINE.match(text):
            return {**message, "content": [{**first, "text": text[line.end() :]}, *rest]}
    return message


def leading(messages: list[Message]) -> list[Message]:
    return list(takewhile(_is_system, messages))


def has_later(messages: list[Message]) -> bool:
    return any(map(_is_system, messages[len(leading(messages)) :]))


def with_leading_merged(messages: list[Message]) -> list[Message]:
    """The system messages at the start become one, and none has the role `developer`."""
    first = leading(messages)
    later = [it | {"role": "system"} if _is_system(it) else it for it in messages[len(first) :]]
    return history.with_one_system_message(first) + later


def after_results(messages: list[Message]) -> list[Message]:
    """Those that come between a call and its results move behind the results."""
    moved, waiting = list[Message](), list[Message]()
    for message in messages:
        if _is_system(message):
            waiting.append(message)
        elif message["role"] in (*RESULT_ROLES, "function") and moved:
            moved.append(message)
        else:
            moved += [*waiting, message]
            waiting = []
    return moved + waiting


def inside_user_turns(messages: list[Message]) -> list[Message]:
    """Each later system message joins the user's message before it, or else the one after it.

    After a tool's result it joins that: a new message of the user would end the tool loop, for
    which many templates drop the loop's reasoning.
    """
    folded = leading(messages)
    joins_next = False
    for message in messages[len(folded) :]:
        before = folded[-1] if folded else {"role": ""}
        if before["role"] == "user" and (
            _is_system(message) or (joins_next and message["role"] == "user")
        ):
            folded[-1] = history.with_text_after(before, message["content"])
            joins_next &= _is_system(message)
        elif not _is_system(message):
            folded.append(message)
            joins_next = False
        elif before["role"] in RESULT_ROLES:
            marked = f"<system>\n{message['content']}\n</system>"  # as it is no part of the result
            folded[-1] = history.with_text_after(before, marked)
        else:
            folded.append({"role": "user", "content": message["content"]})
            joins_next = True
    return folded


def inside_last_user_turn(messages: list[Message]) -> list[Message]:
    """The leading system message opens the user's last message. Mistral's templates put it there
    when the user speaks, so anywhere else would change the history during a tool loop."""
    users = [index for index, it in enumerate(messages) if it["role"] == "user"]
    if not (users and _is_system(messages[0])):
        return history.with_system_from_user(messages)
    moved = history.with_system_from_user([messages[0], *messages[users[-1] :]])
    return messages[1 : users[-1]] + moved


def _is_system(message: Mapping[str, Any]) -> bool:
    return message["role"] in SYSTEM_ROLES
