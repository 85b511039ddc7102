"""Tokenizes text that may be far too long, in time and memory that a limit bounds."""

from unpad.errors import ContextLengthError, PromptError
from unpad.text import Tokenizer

_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 64  # cutting a text in two adds fewer tokens than this


def max_characters(tokens: int) -> int:
    """No token has over 256 characters, and no long text averages 16 for each token."""
    return min(256 * tokens, 16 * tokens + (1 << 21))


def encode_prompt(
    tokenizer: Tokenizer, text: str, context: int, special_tokens: bool = False
) -> list[int]:
    """Refuses a text that is far longer than the context. The caller checks the exact count."""
    if len(text) > max_characters(context):
        raise ContextLengthError(
            f"the prompt has {len(text):,} characters, far more than the context of "
            f"{context} tokens can hold"
        )
    if has_more_tokens(tokenizer, text, context):
        raise ContextLengthError(
            f"the prompt has {len(text):,} characters, which make more tokens than the "
            f"{context} that the context holds"
        )
    return tokenizer.encode(text, special_tokens)


def has_more_tokens(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    """True once the text's first pieces pass the limit. False leaves the question open."""
    if len(text) <= 2 * _PIECE_CHARACTERS:
        return False
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        try:
            count += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False))
        except PromptError as error:
            raise PromptError(f"counting from character {start:,}, {error}") from None
        if (count := count - _TOKENS_PER_CUT) > limit:
            return True
    return False
