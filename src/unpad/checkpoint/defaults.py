"""The generation options that a checkpoint recommends, under transformers' names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unpad.checkpoint.end_tokens import turn_end_ids
from unpad.checkpoint.files import read_json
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
    "suppress_tokens": "a token id or a list of them",
    "begin_suppress_tokens": "a token id or a list of them",
    "stop_strings": "a string or a list of them",
}
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
}
# Other fields that change transformers' output, each with the value that turns it off. They are
# kept as they are, so that the user can be told and a trained checkpoint has them too.
_UNAPPLIED = {
    "max_length": None, "min_length": 0, "max_time": None, "num_return_sequences": 1,
    "bad_words_ids": None, "sequence_bias": None, "forced_bos_token_id": None,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "guidance_scale": 1,
    "token_healing": False, "watermarking_config": None, "remove_invalid_values": False,
    "renormalize_logits": False, "typical_p": 1, "top_h": None, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "penalty_alpha": 0, "dola_layers": None, "num_beam_groups": 1,
    "diversity_penalty": 0, "constraints": None, "force_words_ids": None,
    "assistant_ensemble_weight": None,
}  # fmt: skip
# Kept as they are, for an encoder-decoder alone.
_DECODER_KEYS = (
    "decoder_start_token_id", "is_multilingual", "language", "max_initial_timestamp_index",
)  # fmt: skip
# The digest in a stored batch job covers only these.
_VERSION_1 = _EXPECTED.keys() - {"suppress_tokens", "begin_suppress_tokens", "stop_strings"}


def folder_defaults(config_path: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    path = config_path.with_name("generation_config.json")
    if path.exists():
        source = read_json(path)
    else:
        path, inner = config_path, config.get("text_config")
        outer = {key: value for key, value in config.items() if value is not None}
        source = inner | outer if isinstance(inner, dict) else outer
    kept = _DECODER_KEYS if config.get("is_encoder_decoder") else ()
    return _checked(source, path) | {
        key: source[key] for key in kept if source.get(key) is not None
    }


def gguf_defaults(
    path: Path, metadata: Mapping[str, Any], *, version_1: bool = False
) -> dict[str, Any]:
    options = {name: metadata.get(key) for name, key in _GGUF_KEYS.items()}
    eos_ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    eos_ids += turn_end_ids(metadata, version_1=version_1)
    options["eos_token_id"] = [id_ for id_ in eos_ids if id_ is not None]
    options = _checked(options, path)
    for name, value in options.items():
        if isinstance(value, float):
            options[name] = float(f"{value:.7g}")  # stored as float32: 0.6 reads 0.60000002
    if "temperature" in options:
        options["do_sample"] = options["temperature"] > 0
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    return options


def unapplied_defaults(defaults: Mapping[str, Any], context: int) -> list[str]:
    """The defaults that would change transformers' output, and that `LLM` has no option for."""
    names = [name for name in _UNAPPLIED if name in defaults]
    longest = defaults.get("max_length", 0)
    moot = {
        "max_length": "max_new_tokens" in defaults or (_is_whole(longest) and longest >= context),
        "min_length": "min_new_tokens" in defaults,
    }
    return [name for name in names if not moot.get(name)]


def version_1_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if name in _VERSION_1}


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
        if expected == "a token id or a list of them" and all(map(_is_whole, values)):
            if ids := [int(id_) for id_ in dict.fromkeys(values) if _is_token_id(id_)]:
                options[name] = ids
        elif name == "stop_strings" and all(isinstance(text, str) for text in values):
            if texts := list(filter(None, values)):
                options[name] = texts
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
    for name, off in _UNAPPLIED.items():
        if source.get(name) not in (None, off, [], {}):
            options[name] = source[name]
    return options
