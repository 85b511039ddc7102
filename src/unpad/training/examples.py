"""Turns a row of a data file into token ids and a loss mask."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unpad.datafiles import Row
from unpad.errors import OptionError, PromptError
from unpad.text import Tokenizer
from unpad.training.loss_mask import ChatEncoder

# Each kind of row: (required fields, optional fields). The first kind that fits is used.
_KINDS = {
    "chat messages": (("messages",), ("tools",)),
    "prompt and completion": (("prompt", "completion"), ()),
    "user and assistant": (("user", "assistant"), ("system",)),
    "text": (("text",), ()),
    "token ids": (("input_ids",), ("labels",)),
}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_IGNORED_LABEL = -100
_TEXT_BLOCK = 1 << 18  # characters tokenized at once


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    targets: list[bool] | None = None  # the loss mask; None trains on every token


class Columns:
    """The mapping that `--columns prompt=instruction+input,completion=output` gives."""

    def __init__(self, flag: str | None) -> None:
        self._sources: dict[str, str] = {}
        for entry in flag.split(",") if flag else ():
            part, _, source = (word.strip() for word in entry.partition("="))
            if not source or part.lower() in self._sources:
                raise OptionError(f"--columns takes PART=FIELD, each part once, not {entry!r}")
            self._sources[part.lower()] = source
        self._kinds = {
            kind: (needed, optional)
            for kind, (needed, optional) in _KINDS.items()
            if set(self._sources) <= {*needed, *optional}
        }
        if not self._kinds:
            known = "; ".join(", ".join(needed + optional) for needed, optional in _KINDS.values())
            raise OptionError(f"--columns {flag}: the parts must all be from one of: {known}")

    @property
    def allow_plain_text(self) -> bool:
        return self._sources in ({}, {"text": "text"})

    def names(self) -> list[str]:
        parts = (part for needed, optional in self._kinds.values() for part in needed + optional)
        return [name for part in parts for name in self._source(part).split("+")]

    def kind(self, row: Row) -> str:
        present = [
            kind
            for kind, (needed, _) in self._kinds.items()
            if all(self._keys(row, part) for part in needed)
        ]
        for kind in present:  # a table that mixes kinds leaves the others' cells empty
            if any(self.value(row, part) not in (None, "") for part in self._kinds[kind][0]):
                return kind
        if present:
            return present[0]
        wanted = (" and ".join(map(self._source, needed)) for needed, _ in self._kinds.values())
        raise PromptError(
            f"the row has {', '.join(map(repr, row.fields)) or 'no fields':.200}, but training "
            f"needs {', or '.join(wanted)}. Name other fields with --columns, as in "
            "--columns prompt=question,completion=answer"
        )

    def value(self, row: Row, part: str) -> Any:
        keys = self._keys(row, part)
        if len(keys) < 2:
            return row.fields[keys[0]] if keys else None
        filled = (key for key in keys if row.fields[key] not in (None, ""))
        return "\n\n".join(_as_text(row.fields[key], key) for key in filled)

    def text(self, row: Row, part: str) -> str:
        text = _as_text(self.value(row, part), self._source(part))
        if not text.strip():
            raise PromptError(f"{self._source(part)!r} is empty")
        return text

    def items(self, row: Row, part: str) -> list[Any] | None:
        value = self.value(row, part)
        if isinstance(value, str):  # a table's cell
            try:
                value = json.loads(value) if value.strip() else None
            except (ValueError, RecursionError) as error:
                raise PromptError(f"{self._source(part)!r} is not a JSON list: {error}") from None
        if value is not None and not isinstance(value, list):
            raise PromptError(f"{self._source(part)!r} must be a list, not {value!r:.60}")
        return value

    def _source(self, part: str) -> str:
        return self._sources.get(part, part)

    def _keys(self, row: Row, part: str) -> list[str]:
        source = self._source(part)
        if key := row.key(source):
            return [key]
        keys = [key for name in source.split("+") if (key := row.key(name))]
        return keys if len(keys) == source.count("+") + 1 else []


class ExampleTokenizer:
    """Raises PromptError or TemplateError for a row that cannot be trained on."""

    def __init__(self, tokenizer: Tokenizer | None, eos: int | None, columns: Columns) -> None:
        self._optional_tokenizer, self._optional_eos = tokenizer, eos
        self.columns = columns

    def encode(self, row: Row, kind: str) -> list[Example]:
        """An empty text gives no example, and a conversation may give several."""
        columns = self.columns
        if kind == "token ids":
            return [_from_ids(columns.items(row, "input_ids"), columns.items(row, "labels"))]
        if kind == "text":
            text = _as_text(columns.value(row, "text"), "text")
            return [Example(self._with_eos(self._encode_start(text)))] if text.strip() else []
        if kind == "prompt and completion":
            return [self._encode_pair(columns.text(row, "prompt"), columns.text(row, "completion"))]
        if kind == "chat messages":
            messages = [
                _normalise_message(message) for message in columns.items(row, "messages") or ()
            ]
        else:
            roles = ["system"] * bool(columns.value(row, "system")) + ["user", "assistant"]
            messages = [{"role": role, "content": columns.text(row, role)} for role in roles]
        encoded = self.chat.encode(messages, columns.items(row, "tools") or None)
        return [Example(tokens, targets) for tokens, targets in encoded]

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
        return ChatEncoder(self._tokenizer, self._eos)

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


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise PromptError(f"{name!r} must be text, but is {json.dumps(value, default=repr):.60}")


def _normalise_message(message: Any) -> dict[str, Any]:
    """Also reads ShareGPT's `from` and `value`, and roles in capitals."""
    if not isinstance(message, Mapping):
        raise PromptError(f"a message has a role and content, but this is {message!r:.60}")
    renamed = {"from": "role", "value": "content"}
    normalised = {renamed.get(key.lower(), key.lower()): value for key, value in message.items()}
    if isinstance(role := normalised.get("role"), str):
        role = role.strip().lower()
        normalised["role"] = _SHAREGPT_ROLES.get(role, role)
    return normalised


def _from_ids(tokens: list[Any] | None, labels: Sequence[Any] | None) -> Example:
    if not tokens or any(type(token) is not int for token in tokens):
        raise PromptError(f"'input_ids' must be a list of whole numbers, not {tokens!r:.60}")
    if labels is None:
        return Example(tokens)
    wrong = (label not in (id_, _IGNORED_LABEL) for id_, label in zip(tokens, labels, strict=True))
    if len(labels) != len(tokens) or any(wrong):
        raise PromptError("'labels' must repeat 'input_ids', with -100 where there is no target")
    return Example(tokens, [label != _IGNORED_LABEL for label in labels])
