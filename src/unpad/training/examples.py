"""Turns a row of a data file into token ids and a loss mask."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from unpad.datafiles import Row
from unpad.errors import OptionError
from unpad.text import Tokenizer
from unpad.training.answers import common_prefix
from unpad.training.columns import PAIR, TEXT, TOKEN_IDS, Columns, Parts, as_text
from unpad.training.conversations import (
    is_conversation,
    naming_side,
    no_prompt_error,
    read_conversation,
    read_pair,
)
from unpad.training.loss_mask import ChatEncoder
from unpad.training.token_rows import read_token_ids

_TEXT_BLOCK = 1 << 18  # characters tokenized at once


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    targets: list[bool] | None = None  # the loss mask; None trains on every token


class ExampleTokenizer:
    """Raises PromptError or TemplateError for a row that cannot be trained on."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        eos: int | None,
        columns: Columns,
        stops: Collection[int] = (),
        *,
        merges_system: bool = False,
    ) -> None:
        self._optional_tokenizer, self._optional_eos, self._stops = tokenizer, eos, stops
        self.columns, self._merges_system = columns, merges_system

    def parts(self, row: Row) -> Parts:
        return Parts(row, self.columns)

    def encode(self, parts: Parts) -> list[Example]:
        """An empty text gives no example, and a conversation or a packed row may give several.

        A pair gives two: with the chosen answer, and with the rejected one.
        """
        if parts.kind is PAIR:
            return self._encode_preference(parts) if parts.is_pair else self._encode_chosen(parts)
        if parts.kind is TOKEN_IDS:
            return [Example(*sequence) for sequence in read_token_ids(parts)]
        if parts.kind is TEXT:
            text = as_text(parts.value("text"), parts.name("text"))
            return [Example(self._with_eos(self._encode_start(text)))] if text.strip() else []
        if not is_conversation(parts):
            return [self._encode_pair(parts.text("prompt"), parts.text("completion"))]
        encoded = self.chat.encode(read_conversation(parts), parts)
        return [Example(*sequence) for sequence in encoded]

    def encode_document(self, lines: Iterable[Row]) -> Iterator[list[int]]:
        """A text file is one document. Yields its tokens a block at a time."""
        block, last_line, before = "", 0, ""
        for row in lines:
            # Blocks end before a line break, where tokenizers start a new token anyway.
            if len(block) > _TEXT_BLOCK:
                yield self._encode_after(before, block)
                block, before = "", block[-1]
            block += "\n" * (row.place.line - last_line if last_line else 0) + row.fields["text"]
            last_line = row.place.line
        if block:
            yield self._with_eos(self._encode_after(before, block))

    @cached_property
    def chat(self) -> ChatEncoder:
        merges = self._merges_system
        return ChatEncoder(self._tokenizer, self._eos, self._stops, merges_system=merges)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._optional_tokenizer is None:
            raise OptionError("the model has no tokenizer; take another's with --tokenizer MODEL")
        return self._optional_tokenizer

    @property
    def _eos(self) -> int:
        if self._optional_eos is None:
            raise OptionError("the tokenizer has no end-of-sequence token to end documents with")
        return self._optional_eos

    def _encode_pair(self, prompt: str, completion: str) -> Example:
        # The prompt keeps the ids that it will have at inference, even if it ends inside a word.
        prefix = self._encode_start(prompt)
        answer = self._with_eos(self._encode_after(prompt[-1], completion))
        return Example(prefix + answer, [False] * len(prefix) + [True] * len(answer))

    def _encode_preference(self, parts: Parts) -> list[Example]:
        """Plain text is tokenized together with its prompt, as in TRL."""
        if is_conversation(parts):
            sides = []
            for side, chat in zip(PAIR.needed, read_pair(parts), strict=True):
                with naming_side(parts, side):
                    sides.append(self.chat.encode_answer(chat, parts))
        else:
            prompt, *answers = _texts_of_pair(parts)
            before = self._encode_start(prompt)
            texts = (self._with_eos(self._encode_start(prompt + answer)) for answer in answers)
            sides = [(tokens, common_prefix(before, tokens)) for tokens in texts]
        start = min(common_prefix(sides[0][0], sides[1][0]), *(start for _, start in sides))
        return [Example(ids, [at >= start for at in range(len(ids))]) for ids, _ in sides]

    def _encode_chosen(self, parts: Parts) -> list[Example]:
        parts.warnings.add(f"trained on {parts.name('chosen')} alone, as the objective is sft")
        if is_conversation(parts):
            return [Example(*it) for it in self.chat.encode(read_pair(parts)[0], parts)]
        prompt, chosen, _ = _texts_of_pair(parts)
        return [self._encode_pair(prompt, chosen)]

    def _encode_start(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text)
        return tokens[:-1] if self._appends_eos else tokens

    def _encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` as it continues the character `before`, or starts a document."""
        if not before:
            return self._encode_start(text)
        # SentencePiece puts a space before a text on its own, but not before one that follows.
        for anchor in (before, "\n", "\0") if self._prepends_space else ():
            start = self._tokenizer.encode(anchor, add_special_tokens=False)
            tokens = self._tokenizer.encode(anchor + text, add_special_tokens=False)
            if tokens[: len(start)] == start:
                return tokens[len(start) :]
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _with_eos(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[-1:] == [self._eos] else [*tokens, self._eos]

    @cached_property
    def _appends_eos(self) -> bool:
        return self._tokenizer.encode("a")[-1:] == [self._eos]

    @cached_property
    def _prepends_space(self) -> bool:
        tokens = self._tokenizer.encode("a", add_special_tokens=False)
        return self._tokenizer.decode(tokens * 2).endswith(" a")


def _texts_of_pair(parts: Parts) -> tuple[str, str, str]:
    """The prompt and both answers. With no prompt, it is the words that both start with."""
    chosen, rejected = map(parts.text, PAIR.needed)
    if parts.has("prompt") or parts.field("prompt") in parts.row.fields:
        return parts.text("prompt"), chosen, rejected
    common = chosen[: min(common_prefix(chosen, rejected), len(chosen) - 1, len(rejected) - 1)]
    if not (prompt := re.sub(r"(?<!\s)\s+\S*\Z", "", common)).strip():
        raise no_prompt_error(parts)
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]
