"""Byte-level BPE: how each family splits text into words before it merges their bytes.

GGUF stores only the pre-tokenizer's name, `tokenizer.ggml.pre`. A wrong split gives valid ids and
silently worse output, so a name that is not listed here is refused.
"""

from dataclasses import dataclass

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_PREFIX}[{letters}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    words = [f"{_PREFIX}{_UPPER}*{_LOWER}+{ending}", f"{_PREFIX}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in order
    nfc: bool = False  # normalise to Unicode NFC first
    ignore_merges: bool = False  # a word in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # the default of tokenizer.ggml.add_bos_token


_FAMILIES = {
    "gpt-2 phi-2 exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), nfc=True),
    "stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "bloom": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
}
PRE_TOKENIZERS = {name: pre for names, pre in _FAMILIES.items() for name in names.split()}


def merge_pairs(tokens: list[str], count: int) -> list[tuple[str, str]]:
    """Pairs up the tokens of `count` merges. Splitting all merges at once is twice as fast."""
    if len(tokens) != 2 * count:
        raise ValueError("each merge must be two tokens with a space between them")
    remaining = iter(tokens)
    return list(zip(remaining, remaining, strict=True))


def configure_byte_level(
    backend: tokenizers.Tokenizer, pre: PreTokenizer, add_prefix_space: bool = False
) -> None:
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    built_in = pre.patterns[-1] == _GPT2  # ByteLevel applies GPT-2's pattern itself
    patterns = pre.patterns[:-1] if built_in else pre.patterns
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        + [pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=built_in)]
    )
    backend.decoder = decoders.ByteLevel()
