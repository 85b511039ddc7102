"""Byte-level BPE: how each family splits text into words before it merges their bytes.

GGUF stores only a name for this, `tokenizer.ggml.pre`. A wrong split still gives valid ids and
quietly worse output, so a name that is not listed here is refused.
"""

from dataclasses import dataclass

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits what the one before it left
    nfc: bool = False  # accents are composed first
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


_FAMILIES = {
    "gpt-2 phi-2 exaone4": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), nfc=True),
    "stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "bloom": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
}
SCHEMES = {name: scheme for names, scheme in _FAMILIES.items() for name in names.split()}


def merge_pairs(halves: list[str], count: int) -> list[tuple[str, str]]:
    """Pair up the words of `count` merges. One split of all is twice as fast as one for each."""
    if len(halves) != 2 * count:
        raise ValueError("each merge must be two tokens with a space between them")
    alternating = iter(halves)
    return list(zip(alternating, alternating, strict=True))


def configure_byte_level(
    backend: tokenizers.Tokenizer, scheme: PreTokenizer, space_prefix: bool = False
) -> None:
    if scheme.nfc:
        backend.normalizer = normalizers.NFC()
    built_in = scheme.patterns[-1] == _GPT2  # the last step has this pattern of its own
    patterns = scheme.patterns[:-1] if built_in else scheme.patterns
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        + [pre_tokenizers.ByteLevel(add_prefix_space=space_prefix, use_regex=built_in)]
    )
    backend.decoder = decoders.ByteLevel()
