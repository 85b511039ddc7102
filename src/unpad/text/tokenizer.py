"""Text and conversations to token ids, and back."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers

from unpad.errors import PromptError, TemplateError
from unpad.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    from unpad.text.chat import ChatTemplates

_LONG_TEXT = 2048


@dataclass(frozen=True)
class TokenizerParts:
    """What a folder or a GGUF file says about its text."""

    source: str  # for messages
    backend: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]  # "bos_token" and the like, which templates may use
    templates: Mapping[str, str]  # Jinja source by name: "default", "tool_use"
    template_fault: str | None = None  # why the templates could not be read
    size: int = 0  # the highest id plus one, if the vocabulary may have gaps


def surround(backend: tokenizers.Tokenizer, bos: str | None, eos: str | None) -> None:
    """Make `backend` put these tokens around a text when special tokens are asked for."""
    ends = {name: token for name, token in (("bos", bos), ("eos", eos)) if token is not None}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name == "$A" or name in ends],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
            for name, token in ends.items()
        ],
    )


class Tokenizer:
    """Made by `load_tokenizer`. Safe to use from several threads."""

    def __init__(self, parts: TokenizerParts) -> None:
        self._parts = parts
        self._backend = parts.backend
        self._pieces = TokenBytes(parts.backend)
        self.special: Mapping[int, str] = self._pieces.special  # each special token's spelling
        self.bos_token_id = self._named_id("bos_token")
        self.eos_token_id = self._named_id("eos_token")
        self.chat_template: str | None = parts.templates.get("default")
        self.vocab_size: int = max(
            parts.size,
            parts.backend.get_vocab_size(with_added_tokens=False),
            max(parts.backend.get_added_tokens_decoder(), default=-1) + 1,
        )

    def _named_id(self, name: str) -> int | None:
        token = self._parts.named_tokens.get(name)
        token_id: int | None = None if token is None else self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that itself starts with the BOS token is not given a second one."""
        if not isinstance(text, str):
            raise PromptError(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
            special = bool(add_special_tokens)
            if len(text) < _LONG_TEXT:
                encoding = self._backend.encode(text, add_special_tokens=special)
            else:  # only the batch methods let other threads run meanwhile
                [encoding] = self._backend.encode_batch([text], add_special_tokens=special)
        except UnicodeEncodeError as error:
            raise PromptError(
                f"the text holds a lone surrogate, {text[error.start]!r}, at index {error.start}"
            ) from None
        except Exception as error:  # such as a character outside a vocabulary with no unknown token
            raise PromptError(f"the text cannot be tokenized: {error}") from error
        ids: list[int] = encoding.ids
        if ids[:2] == [self.bos_token_id] * 2 and encoding.sequence_ids[:2] == [None, 0]:
            del ids[0]
        return ids

    def encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        """Many texts at once, with no special tokens added."""
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception:
            return [
                self.encode(text, add_special_tokens=False) for text in texts
            ]  # names the fault
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        checked = self._checked(ids)
        pieces = self._pieces
        if skip_special_tokens:
            checked = [token_id for token_id in checked if token_id not in pieces.special]
        if not pieces.exact or not checked:
            return str(self._backend.decode(checked, skip_special_tokens=False))
        data = pieces.first(checked[0]) + b"".join(map(pieces.__getitem__, checked[1:]))
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self._pieces[token_id]

    def template_for(self, *, tools: bool) -> str:
        """The source of the template that `render_chat` uses; empty if there is none."""
        templates = self._parts.templates
        return templates.get("tool_use" if tools and "tool_use" in templates else "default", "")

    def _checked(self, ids: Sequence[int]) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError(f"got {type(ids).__name__}")
            checked = list(map(operator.index, ids))
        except TypeError as error:
            raise PromptError(f"token ids must be a sequence of integers: {error}") from None
        for token_id in checked:
            # A vocabulary with gaps has ids past its size.
            if not 0 <= token_id < self.vocab_size and not self._pieces[token_id]:
                raise PromptError(
                    f"token id {token_id} is outside the vocabulary of {self.vocab_size} tokens"
                )
        return checked

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> str:
        """The prompt for a conversation, as transformers' `apply_chat_template` writes it."""
        variables = {**self._parts.named_tokens, **template_kwargs}
        variables["add_generation_prompt"] = add_generation_prompt
        return self._chat.render(messages, tools, variables)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> list[int]:
        text = self.render_chat(
            messages, tools=tools, add_generation_prompt=add_generation_prompt, **template_kwargs
        )
        return self.encode(text, add_special_tokens=False)  # the template writes its own

    @cached_property
    def _chat(self) -> "ChatTemplates":
        parts = self._parts
        if not parts.templates:
            cause = parts.template_fault or f"{parts.source} has no chat template"
            raise TemplateError(f"{cause}. Give one as chat_template, or use a plain prompt")

        from unpad.text.chat import ChatTemplates  # importing Jinja would delay plain prompts

        return ChatTemplates(parts.source, parts.templates)
