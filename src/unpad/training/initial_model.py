"""The model that a run starts from, and the config and tokenizer files of its output."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from unpad.checkpoint import Checkpoint, Opener, open_checkpoint
from unpad.errors import OptionError, TemplateError, UnsupportedError
from unpad.models import Model, load_model
from unpad.text import Tokenizer, load_tokenizer
from unpad.text.loading import read_spec
from unpad.training.config import TrainConfig
from unpad.training.loss_mask import end_of_turn

_STALE_KEYS = (
    *("_name_or_path", "auto_map", "tokenizer_class", "torch_dtype"),
    *("quantization_config", "compression_config"),
)


@dataclass(frozen=True)
class InitialModel:
    checkpoint: Checkpoint
    model: Model
    tokenizer_source: Checkpoint
    tokenizer: Tokenizer | None
    config_ids_valid: bool  # the config's BOS and EOS ids belong to this tokenizer

    @classmethod
    def open(cls, config: TrainConfig, opener: Opener = open_checkpoint) -> "InitialModel":
        checkpoint = source = opener(config.model, weights=not config.from_scratch)
        if config.tokenizer:
            source = opener(config.tokenizer, weights=False)
        tokenizer = load_tokenizer(source, config.chat_template)
        if tokenizer is None and (config.tokenizer or config.chat_template):
            raise OptionError(f"{source.name} has no tokenizer; take another's with --tokenizer")
        if config.from_scratch and "vocab_size" not in checkpoint.config:
            if tokenizer is None:
                raise OptionError(f"{checkpoint.name} has no vocab_size; give it a --tokenizer")
            values = {**checkpoint.config, "vocab_size": tokenizer.vocab_size}
            checkpoint = replace(checkpoint, config=values)
        model = load_model(
            checkpoint,
            random_weights=config.from_scratch,
            context=config.max_length or config.batch_tokens,
            for_saving=True,
            mtp="trained" if config.mtp_weight else "skip",
        )
        if model.encoder:
            raise UnsupportedError(f"{checkpoint.name} has an encoder; unpad trains only decoders")
        ids_valid = tokenizer is None or not (config.tokenizer or config.from_scratch)
        return cls(checkpoint, model, source, tokenizer, ids_valid)

    @property
    def eos(self) -> int | None:
        named = self.tokenizer.eos_token_id if self.tokenizer else None
        return next(iter(self.listed_eos_ids()), None) if named is None else named

    def config_files(self, dtype: str = "float32") -> dict[str, bytes]:
        """All files of the trained checkpoint except its weights, by name."""
        config = {key: value for key, value in self.model.config.items() if key not in _STALE_KEYS}
        config["dtype"] = dtype
        if config.get("rescale_prenorm_residual"):
            # Meant for initialisation, but transformers also rescales the weights that it loads.
            config["rescale_prenorm_residual"] = False
        generation = dict(self.checkpoint.generation_defaults)
        if self.tokenizer:
            if not self.config_ids_valid or self.checkpoint.format == "gguf":
                bos = self.tokenizer.bos_token_id
                config |= {"bos_token_id": bos, "eos_token_id": self.eos, "pad_token_id": None}
                generation["bos_token_id"] = bos
            generation["eos_token_id"] = self._eos_ids(self.tokenizer) or None
        # Without the key, transformers takes its family's id, which a small vocabulary may lack.
        generation["pad_token_id"] = config.setdefault("pad_token_id", None)
        files = {"config.json": _json(config), "generation_config.json": _json(generation)}
        return files | self._tokenizer_files()

    def listed_eos_ids(self) -> list[int]:
        trusted = self.config_ids_valid or self.tokenizer_source.path != self.checkpoint.path
        return self.tokenizer_source.generation_defaults.get("eos_token_id", []) if trusted else []

    def _eos_ids(self, tokenizer: Tokenizer) -> list[int]:
        ids = [self.eos, *self.listed_eos_ids()]
        with suppress(TemplateError):  # no chat template, or a broken one
            ids.insert(0, end_of_turn(tokenizer, self.eos))
        return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]

    def _tokenizer_files(self) -> dict[str, bytes]:
        """Serialised, not copied: the originals may rely on their own model type's defaults."""
        source = self.tokenizer_source
        spec = read_spec(source)
        if spec is None or self.tokenizer is None:
            return {}
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": spec.backend.encode_special_tokens,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": self.model.context,
            **spec.special_tokens_map,
        }
        files = {
            "tokenizer.json": spec.backend.to_str().encode(),
            "tokenizer_config.json": _json(settings),
        }
        if template := self.tokenizer.chat_template:
            files["chat_template.jinja"] = template.encode()
        if "tool_use" in spec.templates and template == spec.templates.get("default"):
            files["additional_chat_templates/tool_use.jinja"] = spec.templates["tool_use"].encode()
        if (path := source.path / "tokenizer.model").is_file():  # llama.cpp's converter reads it
            files[path.name] = path.read_bytes()
        return files


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, default=lambda array: array.tolist()) + "\n").encode()
