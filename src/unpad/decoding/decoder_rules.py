"""The generation settings that an encoder-decoder's checkpoint adds, as transformers reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unpad.errors import CheckpointError

# transformers' 20 would cut most answers short, and T5's context would let a loop run for minutes.
_DEFAULT_MAX_NEW_TOKENS = 512


@dataclass(frozen=True)
class DecoderRules:
    start: int  # the decoder's prompt
    first: int | None = None  # forced as an output's first token
    last: int | None = None  # forced as its last, at the length limit
    renormalise: bool = False  # beams are scored among the tokens that are not banned


def take_rules(
    defaults: Mapping[str, Any], config: Mapping[str, Any], vocab_size: int
) -> tuple[DecoderRules, dict[str, Any]]:
    """The rules, and the remaining defaults, with those that equal an option under its name."""
    rest = dict(defaults)

    def token(name: str, fallback: Any = None) -> int | None:
        value = rest.pop(name, fallback)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if value is not None and (type(value) is not int or not 0 <= value < vocab_size):
            raise CheckpointError(f"the checkpoint's {name} is {value!r:.60}, not a token id")
        return value

    start = token("decoder_start_token_id", config.get("decoder_start_token_id"))
    # T5 starts from its padding token.
    start = token("pad_token_id", config.get("pad_token_id")) if start is None else start
    if start is None:
        raise CheckpointError("the checkpoint has no decoder_start_token_id")
    forced = token("forced_bos_token_id"), token("forced_eos_token_id")
    rules = DecoderRules(start, *forced, bool(rest.pop("renormalize_logits", False)))
    for end in ("min", "max"):  # these lengths count the start token
        if type(rest.get(f"{end}_length")) is int:
            rest.setdefault(f"{end}_new_tokens", max(rest.pop(f"{end}_length") - 1, 0))
    rest.setdefault("max_new_tokens", _DEFAULT_MAX_NEW_TOKENS)
    words = rest.get("bad_words_ids")
    if isinstance(words, list) and all(_is_one_token(word) for word in words):
        banned = [it for [it] in rest.pop("bad_words_ids") if it not in rest["eos_token_id"]]
        rest["suppress_tokens"] = [*rest.get("suppress_tokens", ()), *banned]
    return rules, rest


def _is_one_token(word: object) -> bool:
    return isinstance(word, list) and len(word) == 1 and type(word[0]) is int
