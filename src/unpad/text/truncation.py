"""Tokenizes texts, or pairs of them, and cuts each to a length as transformers does."""

from collections.abc import Sequence
from typing import NamedTuple

from unpad.errors import ContextLengthError, PromptError
from unpad.text.tokenizer import Tokenizer


class Truncated(NamedTuple):
    ids: list[int]  # with the special tokens, which are never cut
    segments: list[int] | None  # of a pair: transformers' token_type_ids
    was_cut: bool


def encode_truncated(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int, first: str | None = None
) -> list[Truncated]:
    """With `first`, each text is the second of a pair."""
    # The library's own truncation is a setting of the tokenizer, which other threads share.
    backend, is_pair = tokenizer._backend, first is not None
    room = limit - backend.num_special_tokens_to_add(is_pair)
    if room < 1 + is_pair:
        raise ContextLengthError(f"a context of {limit} tokens has no room for any text")
    inputs = [(first, text) for text in texts] if is_pair else list(texts)
    try:
        encodings = backend.encode_batch_fast(inputs)
    except Exception as error:
        for text in texts:
            tokenizer.encode(text)  # its error names the cause
        raise PromptError(f"the text cannot be tokenized: {error}") from error
    results = []
    for text, encoding in zip(texts, encodings, strict=True):
        if was_cut := len(encoding) > limit:
            parts = backend.encode_batch_fast(
                [first, text][not is_pair :], add_special_tokens=False
            )
            for part, length in zip(parts, _shares([*map(len, parts)], room), strict=True):
                part.truncate(length)
            encoding = backend.post_process(parts[0], parts[1] if is_pair else None)
        results.append(Truncated(encoding.ids, encoding.type_ids if is_pair else None, was_cut))
    return results


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair is cut first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
