"""Rows as release 0.1.0 read them, so that a run which it began resumes on the same tokens.

That release knew fewer fields and rendered chats with the bare template. Nothing here may change.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from unpad.datafiles import Row
from unpad.errors import PromptError
from unpad.text import Tokenizer
from unpad.training.answers import PROBE, common_prefix
from unpad.training.columns import COMPLETION, MESSAGES, TEXT, TOKEN_IDS, TURN, Columns, Parts
from unpad.training.examples import Example, ExampleTokenizer
from unpad.training.loss_mask import end_of_turn, mask_spans

_KINDS = (MESSAGES, COMPLETION, TURN, TEXT, TOKEN_IDS)
_PARTS = {*(part for kind in _KINDS for part in kind.needed), "tools", "system", "labels"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation")


class LegacyTokenizer(ExampleTokenizer):
    def __init__(self, tokenizer: Tokenizer | None, eos: int | None, flag: str | None) -> None:
        super().__init__(tokenizer, eos, _Columns(flag))

    def parts(self, row: Row) -> Parts:
        return _Parts(row.as_stored(), self.columns)

    def encode(self, parts: Parts) -> list[Example]:
        if parts.kind is COMPLETION:
            return [self._encode_pair(parts.text("prompt"), parts.text("completion"))]
        if parts.kind is MESSAGES:
            messages = list(map(_message, parts.items("messages") or ()))
            return self._encode_chat(messages, parts.items("tools") or None)
        if parts.kind is TURN:
            roles = ["system"] * bool(parts.value("system")) + ["user", "assistant"]
            messages = [{"role": role, "content": parts.text(role)} for role in roles]
            return self._encode_chat(messages, parts.items("tools") or None)
        return super().encode(parts)

    def _encode_chat(self, messages: list[dict[str, Any]], tools: Any) -> list[Example]:
        def render(some: list[dict[str, Any]], prompt: bool = False) -> str:
            return self._tokenizer.render_chat(some, tools=tools, add_generation_prompt=prompt)

        full_text, spans = render(messages), dict[str, list[tuple[int, int]]]()
        end = self._tokenizer.decode([self._eos if self._eot is None else self._eot]).strip()
        for index in reversed(_answer_indices(messages)):
            history = messages[:index]
            prompt, turn = render(history, prompt=True), render(messages[: index + 1])
            start = common_prefix(prompt, turn)
            if start < len(prompt) and start < len(render(history)):
                probed = render([*history, {"role": "assistant", "content": PROBE}])
                opening = probed.rpartition(PROBE)[0]
                turn, start = prompt + turn[common_prefix(opening, turn) :], len(prompt)
            if self._eot is None:
                turn += end
            elif (at := turn.rfind(end, start)) >= 0:
                turn = turn[: at + len(end)]
            text = next((text for text in (full_text, *spans) if text.startswith(turn)), turn)
            spans.setdefault(text, []).append((start, len(turn)))
        return [Example(*mask_spans(self._tokenizer, *item)) for item in reversed(spans.items())]

    @cached_property
    def _eot(self) -> int | None:
        return end_of_turn(self._tokenizer, self._eos, self._tokenizer.render_chat)


class _Columns(Columns):
    def __init__(self, flag: str | None) -> None:
        super().__init__(flag)
        self.kinds = [kind for kind in self.kinds if kind in _KINDS] or list(_KINDS)

    def candidates(self, part: str) -> list[str]:
        return [self.sources.get(part, part)] if part in _PARTS else []


class _Parts(Parts):
    def has(self, part: str) -> bool:
        return self.value(part) not in (None, "")

    def items(self, part: str) -> list[Any] | None:
        if isinstance(text := self.value(part), str) and text.strip():
            try:
                json.loads(text)
            except (ValueError, RecursionError) as error:
                raise PromptError(f"{self.name(part)} is not a JSON list: {error}") from None
        items = super().items(part)
        if part == "input_ids" and any(type(token) is not int for token in items or ()):
            raise PromptError(f"{self.name(part)} must be a list of whole numbers")
        return items


def _message(raw: Any) -> dict[str, Any]:
    if not isinstance(raw, Mapping):
        raise PromptError(f"a message has a role and content, but this is {raw!r:.60}")
    keys, roles = {"from": "role", "value": "content"}, {"human": "user", "gpt": "assistant"}
    message = {keys.get(key.lower(), key.lower()): value for key, value in raw.items()}
    role = str(message.get("role")).strip().lower()
    if (role := roles.get(role, role)) not in _ROLES:
        raise PromptError(f"a message has the unknown role {role!r}")
    return message | {"role": role}


def _answer_indices(messages: list[dict[str, Any]]) -> list[int]:
    found = [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not found or not all(
        messages[i].get("content") or messages[i].get("tool_calls") for i in found
    ):
        raise PromptError("the conversation has no answer, or an empty one")
    return found
