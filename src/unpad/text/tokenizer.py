"""Text and conversations to token ids, and back."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import tokenizers

from unpad.cancellation import raise_if_cancelled
from unpad.errors import PromptError, TemplateError
from unpad.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    from unpad.text.chat import ChatTemplates

_RELEASE_GIL_CHARACTERS = 2048
_BATCH_TEXTS = 2048  # the library's record of each text takes far more memory than its ids


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer as it was read from a folder or a GGUF file."""

    source: str  # for messages
    backend: tokenizers.Tokenizer
    special_tokens_map: Mapping[str, str]  # "bos_token" and the like, which templates may use
    templates: Mapping[str, str]  # Jinja source by name: "default", "tool_use", "pictures"
    template_error: str | None = None  # why the templates could not be read
    min_vocab_size: int = 0  # the highest id plus one, for a vocabulary that may have gaps


def set_post_processor(backend: tokenizers.Tokenizer, bos: str | None, eos: str | None) -> None:
    """Makes `add_special_tokens=True` put these tokens around a text."""
    ends = {name: token for name, token in (("bos", bos), ("eos", eos)) if token is not None}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name == "$A" or name in ends],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
            for name, token in ends.items()
        ],
    )


class Tokenizer:
    """A model's tokenizer and chat template: `llm.tokenizer`. Safe to use from several threads.

    It also has `vocab_size`, `bos_token_id`, `eos_token_id` and `chat_template`. The examples are
    SmolLM2's.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self._spec = spec
        self._backend = spec.backend
        self._token_bytes = TokenBytes(spec.backend)
        self.special: Mapping[int, str] = self._token_bytes.special  # special tokens' text, by id
        self.bos_token_id = self._special_token_id("bos_token")
        self.eos_token_id = self._special_token_id("eos_token")
        self.chat_template: str | None = spec.templates.get("default")
        self.vocab_size: int = max(
            spec.min_vocab_size,
            spec.backend.get_vocab_size(with_added_tokens=False),
            max(spec.backend.get_added_tokens_decoder(), default=-1) + 1,
        )

    def _special_token_id(self, name: str) -> int | None:
        token = self._spec.special_tokens_map.get(name)
        token_id: int | None = None if token is None else self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a text.

        Args:
            text: Special tokens that are written out in it get their own ids.
            add_special_tokens: Add BOS or EOS, if this tokenizer does. A text that already starts
                with BOS does not get a second one.

        >>> tokenizer.encode("Hello world")
        [19556, 905]
        """
        if not isinstance(text, str):
            raise PromptError(f"text must be a string, not {type(text).__name__}")
        raise_if_cancelled()
        try:
            text.encode()
            special = bool(add_special_tokens)
            if len(text) < _RELEASE_GIL_CHARACTERS:
                encoding = self._backend.encode(text, add_special_tokens=special)
            else:  # only the batch methods release the GIL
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
        """Tokenizes a batch of texts, without adding special tokens.

        >>> tokenizer.encode_plain(["Hello", " world"])
        [[19556], [905]]
        """
        ids: list[list[int]] = []
        unread = iter(texts)
        while batch := list(islice(unread, _BATCH_TEXTS)):
            raise_if_cancelled()
            try:
                encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
            except Exception:  # `encode` raises an error that names the cause
                ids += [self.encode(text, add_special_tokens=False) for text in batch]
            else:
                ids += [encoding.ids for encoding in encodings]
        return ids

    def _encode_as_text(self, text: str, starts: Sequence[int]) -> list[int]:
        """As `encode` with nothing added, but added tokens at these indices are ordinary text."""
        backend, typed = self._backend, set(starts)
        added = backend.get_added_tokens_decoder()
        plain = tokenizers.Tokenizer(backend.model)  # shares the vocabulary, and has no added token
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        encoding = backend.encode(text, add_special_tokens=False)
        ids, done = list[int](), 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in added and typed.isdisjoint(range(start, end)):
                ids += [*plain.encode(text[done:start]).ids, token]
                done = end
        return [*ids, *plain.encode(text[done:]).ids]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Turns token ids into text. Bytes that are not a whole character become U+FFFD.

        Args:
            ids: A list or array. An id outside the vocabulary raises PromptError.
            skip_special_tokens: Leave out BOS, EOS and the other special tokens.

        >>> tokenizer.decode([19556, 905, 2], skip_special_tokens=True)
        'Hello world'
        """
        checked = self._checked_ids(ids)
        token_bytes = self._token_bytes
        if skip_special_tokens:
            checked = [token_id for token_id in checked if token_id not in token_bytes.special]
        if not token_bytes.exact or not checked:
            return str(self._backend.decode(checked, skip_special_tokens=False))
        rest = b"".join(map(token_bytes.__getitem__, checked[1:]))
        return (token_bytes.at_start(checked[0]) + rest).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of one token, which may be part of a character. Empty for an unknown id.

        >>> tokenizer.token_bytes(905)
        b' world'
        """
        return self._token_bytes[token_id]

    def template_for(self, *, tools: bool) -> str:
        """The Jinja source that `render_chat` uses; empty if there is none.

        Args:
            tools: Whether tools are passed. Some checkpoints have a second template for them.

        >>> "<|im_start|>" in tokenizer.template_for(tools=False)
        True
        """
        templates = self._spec.templates
        return templates.get("tool_use" if tools and "tool_use" in templates else "default", "")

    def _checked_ids(self, ids: Sequence[int]) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError(f"got {type(ids).__name__}")
            checked = list(map(operator.index, ids))
        except TypeError as error:
            raise PromptError(f"token ids must be a sequence of integers: {error}") from None
        for token_id in checked:
            # A vocabulary with gaps has ids past its size.
            if not 0 <= token_id < self.vocab_size and not self._token_bytes[token_id]:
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
        r"""The prompt for a conversation, as transformers' `apply_chat_template` writes it.

        Args:
            messages: Dicts with a `role` and `content`, as in OpenAI's API.
            tools: JSON schemas of functions, for a template that takes them.
            add_generation_prompt: End with the opening of the assistant's turn.
            **template_kwargs: More variables for the template, such as `enable_thinking=False`.

        >>> tokenizer.render_chat([{"role": "system", "content": "Be brief."}])
        '<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n'
        """
        variables = {**self._spec.special_tokens_map, **template_kwargs}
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
        """The token ids of `render_chat`'s prompt. Takes the same arguments.

        >>> ids = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
        >>> tokenizer.decode(ids[-4:]).split()
        ['<|im_start|>assistant']
        """
        text = self.render_chat(
            messages, tools=tools, add_generation_prompt=add_generation_prompt, **template_kwargs
        )
        return self.encode(text, add_special_tokens=False)  # the template has written them

    @cached_property
    def _chat(self) -> "ChatTemplates":
        spec = self._spec
        if not spec.templates:
            cause = spec.template_error or f"{spec.source} has no chat template"
            raise TemplateError(f"{cause}. Give one as chat_template, or use a plain prompt")

        from unpad.text.chat import ChatTemplates  # importing Jinja would delay plain prompts

        return ChatTemplates(spec.source, spec.templates)
