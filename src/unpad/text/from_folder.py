"""A tokenizer from a folder's files. `settings` is tokenizer_config.json."""

from collections.abc import Mapping
from contextlib import suppress
from os.path import lexists  # so that a dangling link is reported, not skipped
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import OpenFile, read_json, read_text
from unpad.checkpoint.layout import LEGACY_VOCABULARIES, MISTRAL_TOKENIZERS
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text import encoder_tokenizers
from unpad.text.byte_level import PRE_TOKENIZERS, configure_byte_level, merge_pairs
from unpad.text.from_sentencepiece import read_sentencepiece
from unpad.text.from_tekken import read_tekken
from unpad.text.sentencepiece import sentencepiece_decoder
from unpad.text.tokenizer import TokenizerSpec, set_post_processor

# By priority.
_FILES = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    *MISTRAL_TOKENIZERS,
    *LEGACY_VOCABULARIES,
)
_TOKEN_KEYS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EOT = "<|endoftext|>"
# What transformers' tokenizer classes assume where tokenizer_config.json is silent.
_CLASS_TOKENS = {
    "GPT2": {"bos_token": _EOT, "eos_token": _EOT, "unk_token": _EOT},
    "GPTNeoX": {"bos_token": _EOT, "eos_token": _EOT, "unk_token": _EOT},
    "Qwen2": {"eos_token": _EOT, "unk_token": _EOT, "pad_token": _EOT},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    **encoder_tokenizers.CLASS_TOKENS,
}
_CLASS_OF_MODEL = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX", "qwen2": "Qwen2", "qwen3": "Qwen2"}
_CLASS_OF_MODEL |= encoder_tokenizers.CLASS_OF_MODEL
_PRE_TOKENIZER_OF_CLASS = {"GPT2": "gpt-2", "GPTNeoX": "olmo", "Qwen2": "qwen2"}
_PRE_TOKENIZER_OF_CLASS |= dict.fromkeys(("Roberta", "Bart", "Whisper"), "gpt-2")


def spec_from_folder(checkpoint: Checkpoint) -> TokenizerSpec | None:
    folder = checkpoint.path
    path = next((folder / name for name in _FILES if lexists(folder / name)), None)
    is_decoder = str(checkpoint.config.get("model_type")) not in encoder_tokenizers.CLASS_OF_MODEL
    if path is None or (path.name in LEGACY_VOCABULARIES and is_decoder):
        return None
    settings = _tokenizer_config(folder)
    class_name = _tokenizer_class(settings, checkpoint.config)
    has_json = path.name == "tokenizer.json"
    by_class = checkpoint.config.get("model_type") in (None, "llama", "gpt2")
    if has_json:
        backend = _from_json(path)
    elif class_name == "Marian":
        backend = encoder_tokenizers.read_marian(folder, settings)
    elif path.name == "vocab.txt":
        backend, class_name = encoder_tokenizers.read_wordpiece(path), "Bert"
    elif path.name == "spiece.model":
        backend, class_name = encoder_tokenizers.read_t5(path, settings), "T5"
    elif path.name == "vocab.json":
        backend = _from_vocab(folder, class_name, settings)
    else:
        backend, own_tokens = _from_original(path, settings)
        # Every model with such a tokenizer was trained with BOS before each text.
        given = {key: value for key, value in settings.items() if value is not None}
        settings = {"add_bos_token": True, **own_tokens, **given}
        by_class |= settings.get("legacy") is False
    if by_class and path.name != "vocab.json":
        _override_pre_tokenizer(backend, class_name, settings)
    encoder_tokenizers.configure_by_class(backend, class_name, settings)

    # Skip defaults that the vocabulary lacks: adding them would make ids past the embedding.
    defaults = _CLASS_TOKENS.get(class_name, {}).items()
    settings = {k: v for k, v in defaults if backend.token_to_id(v) is not None} | settings
    named = _add_tokens(backend, settings)
    # transformers trusts the post-processor in tokenizer.json.
    if not has_json and (own := encoder_tokenizers.post_processor(backend, class_name, named)):
        backend.post_processor = own
    elif not has_json:
        bos, eos = (
            named.get(name) if settings.get(f"add_{name}") else None
            for name in ("bos_token", "eos_token")
        )
        set_post_processor(backend, bos, eos)
    backend.encode_special_tokens = settings.get("split_special_tokens") is True
    try:
        return TokenizerSpec(checkpoint.name, backend, named, _templates(folder, settings))
    except CheckpointError as error:
        return TokenizerSpec(checkpoint.name, backend, named, {}, str(error))


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if lexists(path) else {}


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    settings = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= _optional_json(folder / "special_tokens_map.json")
        added = _optional_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {id_: token for token, id_ in added.items()}
    return settings


def _tokenizer_class(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str:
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
    # Truncation, padding or dropout left on by a training run would silently change prompts.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _from_original(
    path: Path, settings: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    if path.suffix == ".json":
        return read_tekken(path)
    names = {id_: _added_token(entry).content for id_, entry in _listed_tokens(settings)}
    return read_sentencepiece(path, names)


def _override_pre_tokenizer(
    backend: tokenizers.Tokenizer, class_name: str, settings: Mapping[str, Any]
) -> None:
    """For these classes transformers 5 splits text its own way, whatever tokenizer.json says."""
    if class_name == "GPT2" and isinstance(backend.decoder, decoders.ByteLevel):
        prefix = settings.get("add_prefix_space") is True
        backend.normalizer = None
        configure_byte_level(backend, PRE_TOKENIZERS["gpt-2"], prefix)
    elif class_name == "Llama" and getattr(backend.model, "byte_fallback", False):
        prefix = settings.get("add_prefix_space") is not False
        prepend = "never" if not prefix else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
        backend.decoder = sentencepiece_decoder(prefix)


def _from_vocab(folder: Path, class_name: str, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if class_name not in _PRE_TOKENIZER_OF_CLASS:
        raise UnsupportedError(
            f"{folder} has no tokenizer.json, and vocab.json does not say how its tokenizer class "
            f"({class_name or 'none is named'}) splits words"
        )
    lines = read_text(folder / "merges.txt").replace("\r\n", "\n").split("\n")
    lines = [line for line in lines if line and not line.startswith("#version")]
    merges = merge_pairs([half for line in lines for half in line.split(" ")], len(lines))
    backend = tokenizers.Tokenizer(models.BPE(read_json(folder / "vocab.json"), merges))
    prefix = settings.get("add_prefix_space") is True
    configure_byte_level(backend, PRE_TOKENIZERS[_PRE_TOKENIZER_OF_CLASS[class_name]], prefix)
    return backend


def _added_token(entry: object, **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    if isinstance(entry, dict) and isinstance(entry.get("content"), str):
        return AddedToken(entry["content"], **{k: entry[k] for k in _FLAGS if k in entry} | flags)
    raise ValueError(f"{entry!r:.60} in tokenizer_config.json is not a token")


def _listed_tokens(settings: Mapping[str, Any]) -> list[tuple[int, object]]:
    listed = settings.get("added_tokens_decoder") or {}
    if not isinstance(listed, dict) or not all(str(id_).isdecimal() for id_ in listed):
        raise ValueError("added_tokens_decoder in tokenizer_config.json must map ids to tokens")
    return sorted(((int(id_), entry) for id_, entry in listed.items()), key=lambda item: item[0])


def _add_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    """Adds the tokens that only tokenizer_config.json has. Returns "bos_token" and the like."""
    entries = {name: settings.get(name) for name in _TOKEN_KEYS}
    extra = settings.get("extra_special_tokens") or []
    if isinstance(extra, dict):
        entries, extra = entries | extra, []
    named = {name: _added_token(entry, special=True) for name, entry in entries.items() if entry}
    unnamed = extra or settings.get("additional_special_tokens") or []
    special = [*named.values(), *(_added_token(entry, special=True) for entry in unnamed)]
    texts = {token.content for token in special}

    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    wanted: dict[str, AddedToken] = {}
    for _, entry in _listed_tokens(settings):
        token = _added_token(entry)
        if isinstance(entry, str) and entry in present:
            continue
        wanted[token.content] = (
            _added_token(entry, special=True) if token.content in texts else token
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
    if found := {name: read_text(path) for name, path in files.items() if lexists(path)}:
        return found
    saved = settings.get("chat_template")
    processors = folder / "chat_template.json"
    if saved and isinstance(saved, str):
        # transformers' processor reads that file first, and its tokenizer never does.
        with suppress(CheckpointError):
            if isinstance(other := _optional_json(processors).get("chat_template"), str):
                return {"default": saved, "pictures": other}
    saved = saved or _optional_json(processors).get("chat_template") or {}
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        saved = {str(entry.get("name")): entry.get("template") for entry in saved}
    templates = saved if isinstance(saved, dict) else {"default": saved}
    if not all(isinstance(source, str) for source in templates.values()):
        raise CheckpointError(f"chat_template in {folder / 'tokenizer_config.json'} is not text")
    return templates
