"""The generation options that a checkpoint recommends, under transformers' names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unpad.checkpoint.files import read_json
from unpad.checkpoint.strings import StringArray
from unpad.errors import CheckpointError

_EXPECTED = {
    "max_new_tokens": "a whole number",
    "min_new_tokens": "a whole number",
    "do_sample": "true or false",
    "temperature": "a number",
    "top_k": "a whole number",
    "top_p": "a number",
    "min_p": "a number",
    "repetition_penalty": "a number",
    "no_repeat_ngram_size": "a whole number",
    "num_beams": "a whole number",
    "length_penalty": "a number",
    "early_stopping": 'true, false or "never"',
    "eos_token_id": "a token id or a list of them",
    "bos_token_id": "a token id",
}
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
}
# Converters record one EOS id and seldom the others, so the others are recognised by their text.
_END_OF_TURN_TOKENS = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|endoftext|>", "<|end_of_text|>",
)  # fmt: skip
_CONTROL, _USER_DEFINED = 3, 4


def folder_defaults(config_path: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    path = config_path.with_name("generation_config.json")
    if path.exists():
        return _checked(read_json(path), path)
    inner = config.get("text_config")
    outer = {key: value for key, value in config.items() if value is not None}
    return _checked(inner | outer if isinstance(inner, dict) else outer, config_path)


def gguf_defaults(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: metadata.get(key) for name, key in _GGUF_KEYS.items()}
    eos_ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    options["eos_token_id"] = [id_ for id_ in eos_ids if id_ is not None] + _turn_end_ids(metadata)
    options = _checked(options, path)
    for name, value in options.items():
        if isinstance(value, float):
            options[name] = float(f"{value:.7g}")  # stored as float32: 0.6 reads 0.60000002
    if "temperature" in options:
        options["do_sample"] = options["temperature"] > 0
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    return options


def _turn_end_ids(metadata: Mapping[str, Any]) -> list[int]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    types = metadata.get("tokenizer.ggml.token_type")
    if not isinstance(tokens, StringArray) or not isinstance(types, np.ndarray):
        return []
    marked = np.flatnonzero(((types == _CONTROL) | (types == _USER_DEFINED))[: len(tokens)])
    ids = {tokens[id_]: id_ for id_ in marked.tolist()}
    if "<|return|>" in ids:
        ids.pop("<|end|>", None)  # in gpt-oss it ends a message inside a turn
    return [ids[text] for text in _END_OF_TURN_TOKENS if text in ids]


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_token_id(value: Any) -> bool:
    """Configs write "no such token" as -1, and GGUF as 0xFFFFFFFF."""
    return bool(0 <= value < 0xFFFFFFFF)


def _checked(source: Mapping[str, Any], path: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, expected in _EXPECTED.items():
        value = source.get(name)
        if value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if name == "eos_token_id" and all(map(_is_whole, values)):
            if ids := [int(id_) for id_ in dict.fromkeys(values) if _is_token_id(id_)]:
                options[name] = ids
        elif name == "bos_token_id" and _is_whole(value):
            if _is_token_id(value):
                options[name] = int(value)
        elif expected == "a whole number" and _is_whole(value):
            options[name] = int(value)
        elif expected == "a number" and type(value) in (int, float) and abs(value) < 1e38:
            options[name] = float(value)
        elif expected.startswith("true") and type(value) is bool:
            options[name] = value
        elif name == "early_stopping" and isinstance(value, str) and value == "never":
            options[name] = "never"
        else:
            raise CheckpointError(f"{path}: {name} must be {expected}, not {value!r:.60}")
    return options
