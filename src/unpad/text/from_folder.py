"""A tokenizer from the files that transformers saves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import OpenFile, read_json, read_text
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text.byte_level import SCHEMES, configure_byte_level, merge_pairs
from unpad.text.sentencepiece import sentencepiece_decoder
from unpad.text.tokenizer import TokenizerParts, surround

_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END = "<|endoftext|>"
# What transformers' tokenizer classes assume where tokenizer_config.json is silent.
_CLASS_TOKENS = {
    "GPT2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoX": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_CLASS_OF_MODEL = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX", "qwen2": "Qwen2", "qwen3": "Qwen2"}
_SCHEME_OF_CLASS = {"GPT2": "gpt-2", "GPTNeoX": "olmo", "Qwen2": "qwen2"}


def parts_from_folder(checkpoint: Checkpoint) -> TokenizerParts | None:
    folder = checkpoint.path
    has_json = _present(folder / "tokenizer.json")
    if not has_json and not _present(folder / "vocab.json"):
        if _present(folder / "tokenizer.model"):
            raise UnsupportedError(
                f"{checkpoint.name} has tokenizer.model but no tokenizer.json: save its tokenizer "
                "again with transformers, or use another checkpoint's"
            )
        return None
    settings = _settings(folder)
    family = _family(settings, checkpoint.config)
    if has_json:
        backend = _from_json(folder / "tokenizer.json")
        if checkpoint.config.get("model_type") in (None, "llama", "gpt2"):
            _split_as_class(backend, family, settings)
    else:
        backend = _from_vocabulary(folder, family, settings)

    # A default that the vocabulary lacks would be an id that the model lacks.
    assumed = _CLASS_TOKENS.get(family, {}).items()
    settings = {k: v for k, v in assumed if backend.token_to_id(v) is not None} | settings
    named = _add_tokens(backend, settings, folder)
    if not has_json:  # otherwise transformers trusts the post-processor in tokenizer.json
        bos, eos = (
            named.get(name) if settings.get(f"add_{name}") else None
            for name in ("bos_token", "eos_token")
        )
        surround(backend, bos, eos)
    backend.encode_special_tokens = settings.get("split_special_tokens") is True
    try:
        return TokenizerParts(checkpoint.name, backend, named, _templates(folder, settings))
    except CheckpointError as error:
        return TokenizerParts(checkpoint.name, backend, named, {}, str(error))


def _present(path: Path) -> bool:
    return path.exists() or path.is_symlink()  # a dangling link is a fault to report


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if _present(path) else {}


def _settings(folder: Path) -> dict[str, Any]:
    settings = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= _optional_json(folder / "special_tokens_map.json")
        added = _optional_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {id_: token for token, id_ in added.items()}
    return settings


def _family(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if declared:
        return str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    return _CLASS_OF_MODEL.get(str(config.get("model_type")), "")


def _from_json(path: Path) -> tokenizers.Tokenizer:
    OpenFile(path).refuse_placeholder()
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error
    # Whatever a training run left switched on would silently change prompts.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _split_as_class(
    backend: tokenizers.Tokenizer, family: str, settings: Mapping[str, Any]
) -> None:
    """For these classes transformers 5 splits text its own way, whatever tokenizer.json says."""
    if family == "GPT2" and isinstance(backend.decoder, decoders.ByteLevel):
        backend.normalizer = None
        configure_byte_level(backend, SCHEMES["gpt-2"], settings.get("add_prefix_space") is True)
    elif family == "Llama" and getattr(backend.model, "byte_fallback", False):
        prefix = settings.get("add_prefix_space") is not False
        scheme = "never" if not prefix else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = sentencepiece_decoder(prefix)


def _from_vocabulary(
    folder: Path, family: str, settings: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    if family not in _SCHEME_OF_CLASS:
        raise UnsupportedError(
            f"{folder} has no tokenizer.json, and vocab.json does not say how its tokenizer class "
            f"({family or 'none is named'}) splits words"
        )
    lines = read_text(folder / "merges.txt").replace("\r\n", "\n").split("\n")
    lines = [line for line in lines if line and not line.startswith("#version")]
    merges = merge_pairs([half for line in lines for half in line.split(" ")], len(lines))
    backend = tokenizers.Tokenizer(models.BPE(read_json(folder / "vocab.json"), merges))
    prefix = settings.get("add_prefix_space") is True
    configure_byte_level(backend, SCHEMES[_SCHEME_OF_CLASS[family]], prefix)
    return backend


def _token(entry: object, folder: Path, **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    if isinstance(entry, dict) and isinstance(entry.get("content"), str):
        return AddedToken(entry["content"], **{k: entry[k] for k in _FLAGS if k in entry} | flags)
    raise CheckpointError(f"{folder / 'tokenizer_config.json'}: {entry!r:.60} is not a token")


def _add_tokens(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], folder: Path
) -> dict[str, str]:
    """Add the tokens that only the settings know. Returns those that have names."""
    entries = {name: settings.get(name) for name in _NAMES}
    extra = settings.get("extra_special_tokens") or []
    if isinstance(extra, dict):
        entries, extra = entries | extra, []
    named = {name: _token(entry, folder, special=True) for name, entry in entries.items() if entry}
    unnamed = extra or settings.get("additional_special_tokens") or []
    special = [*named.values(), *(_token(entry, folder, special=True) for entry in unnamed)]
    spellings = {token.content for token in special}

    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = settings["added_tokens_decoder"] or {}
    if not isinstance(listed, dict) or not all(str(id_).isdecimal() for id_ in listed):
        raise CheckpointError(
            f"{folder / 'tokenizer_config.json'}: added_tokens_decoder must map ids to tokens"
        )
    wanted: dict[str, AddedToken] = {}
    for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        token = _token(entry, folder)
        if isinstance(entry, str) and entry in present:
            continue
        wanted[token.content] = (
            _token(entry, folder, special=True) if token.content in spellings else token
        )
    for token in special:
        if token.content not in present:
            wanted.setdefault(token.content, token)
    backend.add_tokens([t for text, t in wanted.items() if repr(t) != repr(present.get(text))])
    return {name: token.content for name, token in named.items()}


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: read_text(path) for name, path in files.items() if _present(path)}:
        return found
    saved = settings.get("chat_template")
    saved = saved or _optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        saved = {str(entry.get("name")): entry.get("template") for entry in saved}
    templates = saved if isinstance(saved, dict) else {"default": saved}
    if not all(isinstance(source, str) for source in templates.values()):
        raise CheckpointError(f"chat_template in {folder / 'tokenizer_config.json'} is not text")
    return templates
