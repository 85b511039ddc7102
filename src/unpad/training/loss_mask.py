"""The loss mask of a conversation: which of its tokens the assistant wrote.

Few templates mark them, so an answer is the text that its message adds to its generation prompt.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from unpad.text import Tokenizer
from unpad.training.conversations import Conversation, is_trained

Messages = Sequence[Mapping[str, Any]]

PROBE = "Zq7"
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}


def end_of_turn(tokenizer: Tokenizer, eos: int | None) -> int | None:
    """EOS if the template writes it after every answer, or else the first special token there."""

    def after_answer(*later: Mapping[str, str]) -> list[int]:
        chat = [_QUESTION, _ANSWER, *later]
        _, found, tail = tokenizer.render_chat(chat, add_generation_prompt=False).rpartition(PROBE)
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
        self, conversation: Conversation, warnings: set[str]
    ) -> list[tuple[list[int], list[bool]]]:
        """Token ids and loss mask, usually of one sequence.

        Some templates rewrite earlier turns, for example to drop their reasoning. An answer that
        differs in the full conversation from how it was generated gets a sequence of its own.
        """
        messages = conversation.messages
        full_text = self._render(messages, conversation)
        spans: dict[str, list[tuple[int, int]]] = {}
        for index in reversed([at for at, message in enumerate(messages) if is_trained(message)]):
            turn, start = self._turn(messages[:index], messages[index], conversation)
            if not self._template_ends_turns:
                turn += self._eot_text  # or the model would never learn to stop
            elif (at := turn.rfind(self._eot_text, start)) >= 0:
                turn = turn[: at + len(self._eot_text)]
            text = next((text for text in (full_text, *spans) if text.startswith(turn)), turn)
            spans.setdefault(text, []).append((start, len(turn)))
        return [mask_spans(self._tokenizer, *item) for item in reversed(spans.items())]

    def _turn(
        self, history: Messages, answer: Mapping[str, Any], chat: Conversation
    ) -> tuple[str, int]:
        """The text up to the answer's end, and where the answer starts in it."""
        prompt = self._render(history, chat, prompt=True)
        turn = self._render([*history, answer], chat)
        start = common_prefix(prompt, turn)
        if start == len(prompt) or start >= len(self._render(history, chat)):
            return turn, start
        # Adding the answer changed how the history is rendered: Mistral's system message moves.
        opening = self._render([*history, _ANSWER], chat).rpartition(PROBE)[0]
        return prompt + turn[common_prefix(opening, turn) :], len(prompt)

    def _render(self, messages: Messages, chat: Conversation, prompt: bool = False) -> str:
        return self._tokenizer.render_chat(
            messages, tools=chat.tools, add_generation_prompt=prompt, **chat.variables
        )


def mask_spans(
    tokenizer: Tokenizer, text: str, spans: list[tuple[int, int]]
) -> tuple[list[int], list[bool]]:
    """The text's ids, and which of them lie in a span of characters."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    targets = [False] * len(tokens)
    for span in spans:
        prefixes = (tokenizer.encode(text[:edge], add_special_tokens=False) for edge in span)
        start, stop = (common_prefix(prefix, tokens) for prefix in prefixes)
        targets[start:stop] = [True] * (stop - start)
    return tokens, targets


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix."""
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
