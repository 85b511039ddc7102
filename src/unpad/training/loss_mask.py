"""The loss mask of a conversation: which of its tokens the assistant wrote."""

from collections.abc import Callable, Collection
from contextlib import suppress

from unpad.errors import TemplateError
from unpad.text import Tokenizer
from unpad.text.conversation import AdaptedChat, adapt_chat
from unpad.training.answers import ANSWER, PROBE, QUESTION, Answers, common_prefix
from unpad.training.columns import Parts
from unpad.training.conversations import Conversation, Message

_USUAL_KEYS = {
    "role", "content", "weight", "tool_calls", "tool_call_id", "reasoning_content", "reasoning",
    "thinking",
}  # fmt: skip
_MAX_OTHER_KEYS = 64
_TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {}}}


def end_of_turn(
    tokenizer: Tokenizer, eos: int | None, render: Callable[..., str] | None = None
) -> int | None:
    """EOS if the template writes it after every answer, or else the first special token there."""
    render = render or _probe_chat(tokenizer).render
    tail = _after_answer(tokenizer, render)
    if eos in tail and eos in _after_answer(tokenizer, render, QUESTION):
        return eos
    return next((t for t in tail if tokenizer.decode([t], True) != tokenizer.decode([t])), None)


def _after_answer(tokenizer: Tokenizer, render: Callable[..., str], *later: Message) -> list[int]:
    """What the template writes after an answer, up to the next message's text."""
    text = render([QUESTION, ANSWER, *later], add_generation_prompt=False)
    _, found, tail = text.rpartition(PROBE)
    tail = tail.partition(QUESTION["content"])[0]
    return tokenizer.encode(tail, add_special_tokens=False) if found else []


def _stop_before(role: str, tokenizer: Tokenizer, eos: int, stops: Collection[int]) -> str:
    """The next speaker's tag if generation stops at it, as GLM's does, or else EOS."""
    tail = []
    with suppress(TemplateError):
        tail = _after_answer(tokenizer, _probe_chat(tokenizer).render, QUESTION | {"role": role})
    return tokenizer.decode([next((t for t in tail if t in stops), eos)]).strip()


def _probe_chat(tokenizer: Tokenizer) -> AdaptedChat:
    """Some templates are made for tools alone, and fail without any."""
    chat = adapt_chat(tokenizer, [QUESTION])
    return chat if chat.traits.default_prompt else adapt_chat(tokenizer, [QUESTION], [_TOOL])


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        eos: int,
        stops: Collection[int] = (),
        *,
        merges_system: bool = False,
    ) -> None:
        """`stops` are the checkpoint's EOS ids, and `merges_system` is for `adapt_chat`."""
        self._tokenizer, self._merges_system = tokenizer, merges_system
        eot = end_of_turn(tokenizer, eos)
        self._end = None if eot is None else tokenizer.decode([eot]).strip()
        # Where the template ends no turn, the model would otherwise never learn to stop.
        self._answer_end, self._call_end = (
            _stop_before(role, tokenizer, eos, stops) if eot is None else ""
            for role in ("user", "tool")
        )
        self._is_rendered: dict[str, bool] = {}  # by an unusual key of messages

    def encode(
        self, conversation: Conversation, parts: Parts
    ) -> list[tuple[list[int], list[bool]]]:
        """Token ids and loss mask, usually of one sequence. `parts` is told what is left out.

        Some templates rewrite earlier turns, for example to drop their reasoning. An answer that
        differs in the full conversation from how it was generated gets a sequence of its own.
        """
        answers, full_text = self._answers(conversation, parts)
        spans: dict[str, list[tuple[int, int]]] = {}
        for prompt, turn in reversed(self._turns(answers)):
            text = next((text for text in (full_text, *spans) if text.startswith(turn)), turn)
            spans.setdefault(text, []).append((len(prompt), len(turn)))
        return [mask_spans(self._tokenizer, *item) for item in reversed(spans.items())]

    def encode_answer(self, conversation: Conversation, parts: Parts) -> tuple[list[int], int]:
        """Token ids, and where the first answer starts. All from there on counts, as in TRL."""
        answers, text = self._answers(conversation, parts)
        (prompt, turn), *later = self._turns(answers)
        if not later and not text.startswith(turn):
            text = turn
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return tokens, common_prefix(
            self._tokenizer.encode(prompt, add_special_tokens=False), tokens
        )

    def _answers(self, conversation: Conversation, parts: Parts) -> tuple[Answers, str]:
        """With the text of the whole conversation."""
        answers = Answers(
            self._tokenizer, conversation, self._end, parts.warnings, self._merges_system
        )
        text = answers.chat.render(add_generation_prompt=False)
        parts.unused_keys.update(self._unused_keys(answers.chat, text))
        return answers, text

    def _turns(self, answers: Answers) -> list[tuple[str, str]]:
        """Each answer's prompt, alone and with the answer."""
        return [
            (prompt, prompt + reply + (self._call_end if has_calls else self._answer_end))
            for prompt, reply, has_calls in answers
        ]

    def _unused_keys(self, chat: AdaptedChat, text: str) -> list[str]:
        """Those that make no difference to the first conversation that has them."""
        said = (message for message in chat.messages if message["role"] != "tool")
        keys = sorted({key for message in said for key in message} - _USUAL_KEYS)
        for key in keys:
            if key not in self._is_rendered and len(self._is_rendered) < _MAX_OTHER_KEYS:
                self._is_rendered[key] = True
                without = [{k: v for k, v in it.items() if k != key} for it in chat.messages]
                with suppress(TemplateError):
                    self._is_rendered[key] = (
                        chat.render(without, add_generation_prompt=False) != text
                    )
        return [key for key in keys if self._is_rendered.get(key) is False]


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
