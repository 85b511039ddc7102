"""The loss mask of a conversation: which of its tokens the assistant wrote.

Few templates mark them, so an answer is the text that its message adds to its generation prompt.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from unpad.errors import PromptError
from unpad.text import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_PROBE = "Zq7"
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PROBE}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation")


def end_of_turn(tokenizer: Tokenizer, eos: int | None) -> int | None:
    """EOS if the template writes it after every answer, or else the first special token there."""

    def after_answer(*later: Mapping[str, str]) -> list[int]:
        chat = [_QUESTION, _ANSWER, *later]
        _, found, tail = tokenizer.render_chat(chat, add_generation_prompt=False).rpartition(_PROBE)
        tail = tail.partition(_QUESTION["content"])[0]
        return tokenizer.encode(tail, add_special_tokens=False) if found else []

    tail = after_answer()
    if eos in tail and eos in after_answer(_QUESTION):
        return eos
    return next((t for t in tail if tokenizer.decode([t], True) != tokenizer.decode([t])), None)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, eos: int) -> None:
        self._tokenizer = tokenizer
        eot = end_of_turn(tokenizer, eos)
        self._template_ends_turns = eot is not None
        self._eot_text = tokenizer.decode([eos if eot is None else eot]).strip()

    def encode(
        self, messages: Messages, tools: Messages | None
    ) -> list[tuple[list[int], list[bool]]]:
        """Token ids and loss mask, usually of one sequence.

        Some templates rewrite earlier turns, for example to drop their reasoning. An answer that
        differs in the full conversation from how it was generated gets a sequence of its own.
        """
        full_text = self._render(messages, tools)
        spans: dict[str, list[tuple[int, int]]] = {}
        for index in reversed(_answer_indices(messages)):
            turn, start = self._turn(messages[:index], messages[index], tools)
            if not self._template_ends_turns:
                turn += self._eot_text  # or the model would never learn to stop
            elif (at := turn.rfind(self._eot_text, start)) >= 0:
                turn = turn[: at + len(self._eot_text)]
            text = next((text for text in (full_text, *spans) if text.startswith(turn)), turn)
            spans.setdefault(text, []).append((start, len(turn)))
        return [self._mask(text, found) for text, found in reversed(spans.items())]

    def _turn(
        self, history: Messages, answer: Mapping[str, Any], tools: Messages | None
    ) -> tuple[str, int]:
        """The text up to the answer's end, and where the answer starts in it."""
        prompt = self._render(history, tools, prompt=True)
        turn = self._render([*history, answer], tools)
        start = _common_prefix(prompt, turn)
        if start == len(prompt) or start >= len(self._render(history, tools)):
            return turn, start
        # Adding the answer changed how the history is rendered: Mistral's system message moves.
        opening = self._render([*history, _ANSWER], tools).rpartition(_PROBE)[0]
        return prompt + turn[_common_prefix(opening, turn) :], len(prompt)

    def _mask(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        tokens = self._ids(text)
        targets = [False] * len(tokens)
        for span in spans:
            start, stop = (_common_prefix(self._ids(text[:edge]), tokens) for edge in span)
            targets[start:stop] = [True] * (stop - start)
        return tokens, targets

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _render(self, messages: Messages, tools: Messages | None, prompt: bool = False) -> str:
        return self._tokenizer.render_chat(messages, tools=tools, add_generation_prompt=prompt)


def _answer_indices(messages: Messages) -> list[int]:
    """Assistant messages to train on: not the first message, nor one with `"weight": 0`."""
    found = []
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:  # a misspelt answer would go untrained
            raise PromptError(f"message {index} has the unknown role {message['role']!r}")
        if index and message["role"] == "assistant" and message.get("weight") != 0:
            if not message.get("content") and not message.get("tool_calls"):
                raise PromptError(f"message {index}, an answer, is empty")
            found.append(index)
    if not found:
        raise PromptError("the conversation has no answer by the assistant to learn from")
    return found


def _common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix."""
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
