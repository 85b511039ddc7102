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
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_BREAKS = r"[\r\n]*"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_CHINESE_JAPANESE = "\u4e00-\u9fa5\u3040-\u30ff"
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
    "[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+|"
    f"[{_CHINESE_JAPANESE}]+"
)
# DeepSeek LLM's: the letters that have case, but for some scripts and late additions to Unicode.
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _words(
    digits: str,
    letters: str = r"\p{L}+",
    symbols: str = _SYMBOLS + _BREAKS,
    spaces: str = _SPACES,
) -> str:
    return "|".join([_CONTRACTION, _PREFIX + letters, digits, symbols, spaces])


def _cased_words(
    digits: str, ending: str = "", symbols: str = _SYMBOLS + r"[\r\n/]*", only: str = ""
) -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = [f"{_PREFIX}{upper}*{lower}+{ending}", f"{_PREFIX}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, symbols, _SPACES])


def _deepseek_words(rest: str = f"{_PUNCTUATION}{_BREAKS}|{_SPACES}") -> str:
    return r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|" + rest


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in order
    nfc: bool = False  # normalise to Unicode NFC first
    ignore_merges: bool = False  # a word in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # the default of tokenizer.ggml.add_bos_token


def _split(*patterns: str, **flags: bool) -> PreTokenizer:
    return PreTokenizer(patterns, **flags)


_SUFFIX = f"{_CONTRACTION}?"
_LLAMA3, _QWEN2 = _words(_THREE_DIGITS), _words(_DIGIT)
_GPT4O = _cased_words(_THREE_DIGITS, _SUFFIX)
_DEEPSEEK3 = _THREE_DIGITS, f"[{_CHINESE_JAPANESE}]+"
_LONG_SPACES = "|".join(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1))

_FAMILIES = {
    # As GPT-2.
    "gpt-2 phi-2 exaone4 granite-docling gigachat a.x-4.0 mellum jais trillion roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _split(_GPT2),
    "mpt olmo modern-bert": _split(_GPT2, nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": _split(_DIGIT, _GPT2),
    "command-r": _split(_DIGIT, _GPT2, nfc=True),
    "falcon": _split(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "chameleon": _split(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
        add_bos=True,
    ),
    # As Llama 3.
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": _split(
        _LLAMA3, ignore_merges=True, add_bos=True
    ),
    "dbrx chatglm-bpe": _split(_LLAMA3),
    "glm4 glm5 smaug-bpe": _split(_LLAMA3, ignore_merges=True),  # smaug-bpe is also SmolLM3's
    "minicpm5": _split(_THREE_DIGITS, _words(r"\p{N}+"), ignore_merges=True),
    "k2-horizon": _split(_words(_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+")),
    "jais-2": _split(
        _words(_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_LONG_SPACES}|\s{{1,2}}(?!\S)|\s")
    ),
    # As Qwen, with single digits.
    "qwen2 deepseek-r1-qwen": _split(_QWEN2, nfc=True),
    "stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _split(_QWEN2),
    "qwen35": _split(
        _words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+" + _BREAKS), nfc=True
    ),
    "seed-coder": _split(_words(_DIGIT, symbols=_SYMBOLS)),
    "ufakzeka": _split(_QWEN2.removeprefix(f"{_CONTRACTION}|")),
    "laguna": _split(r"\n+", _QWEN2),
    "exaone-moe": _split(
        _words(_DIGIT, r"(?:\p{L}\p{M}*(?: (?=\p{L}))?)+", _SYMBOLS + r"[\r\n/]?")
    ),
    # Where the case changes.
    "tekken pixtral nemotron-3.5-embed": _split(
        _cased_words(_DIGIT), ignore_merges=True, add_bos=True
    ),
    "tekken-num3": _split(_cased_words(_THOUSANDS), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _split(_GPT4O),
    "inkling2 granite-embed-multi-97m": _split(_GPT4O, ignore_merges=True),
    "tiny_aya cohere2moe": _split(r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O),
    "youtu": _split(_YOUTU_SCRIPTS, _cased_words(_DIGIT, _SUFFIX), ignore_merges=True),
    "kimi-k2": _split(
        r"\p{Han}+|" + _cased_words(_THREE_DIGITS, _SUFFIX, _SYMBOLS + _BREAKS, r"&&[^\p{Han}]")
    ),
    "flint": _split(*_DEEPSEEK3, _cased_words(_THREE_DIGITS, _SUFFIX, _PUNCTUATION + _BREAKS)),
    # By script, as DeepSeek.
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _split(*_DEEPSEEK3, _deepseek_words()),
    "spark2_5": _split(
        *_DEEPSEEK3, _deepseek_words(rf"{_PUNCTUATION}|[\r\n]|\s+(?!\S)|\s+"), _DIGIT
    ),
    "deepseek-coder": _split(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": _split(
        r"[\r\n]",
        rf"\s?{_CASED_LETTERS}+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _DEEPSEEK_SCRIPTS,
        r"\p{N}+",
    ),
    # With tokens that may span punctuation or words.
    "bloom poro-chat gpt3-finnish": _split(_BLOOM),
    "viking": _split(_BLOOM, _DIGIT),
    "superbpe": _split(r"\p{N}+", r"(?=(\d{3})+(?!\d))"),
    "zonos3": _split(_THREE_DIGITS + r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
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
