"""The tokenizers of BERT, RoBERTa, T5 and Marian, as transformers 5 builds them.

`settings` is tokenizer_config.json, and `class_name` its tokenizer class without the suffix.
"""

import json
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from unpad.checkpoint.files import read_json, read_text
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text.from_sentencepiece import read_scores
from unpad.text.sentencepiece import sentencepiece_decoder

_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# What each class assumes where tokenizer_config.json is silent.
CLASS_TOKENS = {
    "Bert": {f"{it}_token": f"[{it.upper()}]" for it in ("unk", "sep", "pad", "cls", "mask")},
    **dict.fromkeys(("Roberta", "Bart"), _ROBERTA_TOKENS),
    **dict.fromkeys(("T5", "Marian"), _T5_TOKENS),
}
CLASS_OF_MODEL = {
    "bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "bart": "Bart", "t5": "T5",
    "mt5": "T5", "marian": "Marian", "whisper": "Whisper",
}  # fmt: skip
_NEVER_CHOSEN = -1e4  # as a piece's score


def read_wordpiece(path: Path) -> tokenizers.Tokenizer:
    lines = read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    vocabulary = {token: id_ for id_, token in enumerate(lines)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    return backend


def read_t5(path: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    scores, normalizer = read_scores(path)
    count = min(int(settings.get("extra_ids", 100)), 1 << 16)
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(count))]
    backend = _unigram([*scores.items(), *((it, 0.0) for it in sentinels)], normalizer)
    backend.add_tokens([AddedToken(it, special=True, normalized=False) for it in sentinels])
    return backend


def read_marian(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """source.spm splits the text. vocab.json numbers its pieces, and the target language's."""
    if settings.get("separate_vocabs"):
        raise UnsupportedError(
            f"{folder} has a vocabulary for each language; unpad needs one for both"
        )
    scores, normalizer = read_scores(folder / "source.spm")
    ids = read_json(folder / "vocab.json")
    pieces = sorted(ids, key=ids.__getitem__)
    if [ids[piece] for piece in pieces] != list(range(len(pieces))):
        raise CheckpointError(
            f"{folder / 'vocab.json'} must number its tokens from 0, with no gaps"
        )
    backend = _unigram([(it, scores.get(it, _NEVER_CHOSEN)) for it in pieces], normalizer)
    languages = [it for it in pieces if it.startswith(">>") and it.endswith("<<")]
    backend.add_tokens([AddedToken(it, special=True, normalized=False) for it in languages])
    return backend


def configure_by_class(
    backend: tokenizers.Tokenizer, class_name: str, settings: Mapping[str, Any]
) -> None:
    """These classes split text their own way, whatever tokenizer.json says."""
    if class_name == "Bert" and isinstance(backend.model, models.WordPiece):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif class_name in ("T5", "XLMRoberta") and isinstance(backend.model, models.Unigram):
        backend.normalizer = _character_map(backend)
        bare = class_name != "T5" and settings.get("add_prefix_space") is False
        spaces = pre_tokenizers.Metaspace(prepend_scheme="never" if bare else "always")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])


def post_processor(
    backend: tokenizers.Tokenizer, class_name: str, named: Mapping[str, str]
) -> processors.PostProcessor | None:
    """For a folder with no tokenizer.json. None for other classes than these."""
    if class_name not in CLASS_TOKENS:
        return None
    found: dict[str, Any] = {
        role: (token, backend.token_to_id(token)) for role, token in named.items()
    }
    if class_name in ("T5", "Marian"):
        single = ["$A", named["eos_token"]]
        return processors.TemplateProcessing(single, special_tokens=[found["eos_token"]])
    kind = processors.BertProcessing if class_name == "Bert" else processors.RobertaProcessing
    return kind(found["sep_token"], found["cls_token"])


def _unigram(
    scored: list[tuple[str, float]], normalizer: normalizers.Normalizer
) -> tokenizers.Tokenizer:
    unknown = [piece for piece, _ in scored].index("<unk>")
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown))
    backend.normalizer, backend.decoder = normalizer, sentencepiece_decoder(True)
    return backend


def _character_map(backend: tokenizers.Tokenizer) -> normalizers.Normalizer | None:
    whole = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    maps = (step.get("precompiled_charsmap") for step in whole.get("normalizers", [whole]))
    return next((normalizers.Precompiled(b64decode(it)) for it in maps if it), None)
