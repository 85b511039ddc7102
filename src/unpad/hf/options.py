"""Sorts the arguments of `generate`: for the engine, for transformers' loop, or unsupported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from unpad.errors import OptionError, UnsupportedError
from unpad.options import is_collection, whole_number

_DEFAULT_NEW_TOKENS = 20
_DEFAULT_TOP_K = 50

# Options that LLM.generate has under the same name, each with the value that turns it off.
_ALWAYS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_BEAMS = {"length_penalty": 1.0, "early_stopping": False}
_TRANSLATED = {
    "max_length", "max_new_tokens", "min_length", "min_new_tokens",
    "bos_token_id", "eos_token_id", "pad_token_id", "return_dict_in_generate", "streamer",
    "tokenizer", *_SUPPRESSED,
}  # fmt: skip

# transformers applies these to each step's logits or tokens.
_STEPWISE = {
    "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "output_scores",
    "output_logits", "stop_strings", "max_time", "bad_words_ids", "sequence_bias",
    "forced_bos_token_id", "forced_eos_token_id",
    "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "exponential_decay_length_penalty",
    "encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "remove_invalid_values",
    "renormalize_logits", "watermarking_config",
}  # fmt: skip

# These change no result. A saved config may hold them; a call that asks for one is refused.
_TUNING = {
    "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "prefill_chunk_size", "decoder_start_token_id", "transformers_version", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind",
    "target_lookbehind", "max_matching_ngram_size",
}  # fmt: skip

# The value at which each option has no effect.
_OFF_AT = {
    "typical_p": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1, "num_beam_groups": 1,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_no_repeat_ngram_size": 0, "penalty_alpha": 0,
    "diversity_penalty": 0,
}  # fmt: skip


@dataclass(frozen=True)
class GenerateArguments:
    values: Mapping[str, Any]  # keywords override generation_config, which overrides the model's
    stepwise: Mapping[str, Any]  # those that need transformers' loop

    @classmethod
    def merge(
        cls, of_model: GenerationConfig, of_call: Any, keywords: Mapping[str, Any]
    ) -> "GenerateArguments":
        if not isinstance(of_call, GenerationConfig | None):
            raise OptionError(
                f"generation_config must be a GenerationConfig, not {type(of_call).__name__}"
            )
        fields = vars(GenerationConfig.from_dict({})).keys()
        names = [name for name in fields - _TUNING if not name.startswith("_")]
        values: dict[str, Any] = {"top_k": _DEFAULT_TOP_K}
        for config in (of_model, of_call):
            given = ((name, getattr(config, name, None)) for name in names)
            values.update((name, value) for name, value in given if value is not None)
        values.update(keywords)

        known = {*_ALWAYS, *_SAMPLING, *_BEAMS, *_TRANSLATED, "use_cache"}
        asked = {name: value for name, value in values.items() if not is_off(name, value)}
        if refused := asked.keys() - known - _STEPWISE:
            raise UnsupportedError(f"generate does not support {', '.join(sorted(refused))}")
        stepwise = {name: asked[name] for name in asked.keys() & _STEPWISE}
        if not values.get("return_dict_in_generate"):  # then transformers returns neither
            stepwise.pop("output_scores", None)
            stepwise.pop("output_logits", None)
        return cls(values, stepwise)

    def token_ids(self, name: str) -> list[int]:
        value: Any = self.values.get(name)
        value = value.tolist() if hasattr(value, "tolist") else value
        listed = [] if value is None else value if is_collection(value) else [value]
        return [whole_number(name, token, -(2**31), 2**31) for token in listed]

    def for_engine(self, width: int, room: int, vocab_size: int) -> dict[str, Any]:
        """Every option is given, so that transformers' defaults apply and unpad's do not.

        Total lengths count the prompts' padded `width`. At most `room` new tokens fit the context.
        """
        wanted = dict(_ALWAYS)
        wanted |= _SAMPLING if self.values.get("do_sample") else {}
        wanted |= _BEAMS if self.values.get("num_beams") not in (None, 1) else {}
        options = {
            name: off if self.values.get(name) is None else self.values[name]
            for name, off in wanted.items()
        }
        most = self._new_tokens("max", width, _DEFAULT_NEW_TOKENS)
        if most < 1:
            if self.values.get("max_new_tokens") is not None:
                raise OptionError("max_new_tokens must be at least 1")
            raise OptionError(
                f"max_length is {most + width}, but the prompt alone has {width} tokens; "
                "pass max_new_tokens="
            )
        most = min(most, max(room, 1))
        # An id that the model cannot produce ends nothing, and need not be suppressed.
        for name in ("eos_token_id", *_SUPPRESSED):
            options[name] = [id_ for id_ in self.token_ids(name) if 0 <= id_ < vocab_size]
        return options | {
            "max_new_tokens": most,
            "min_new_tokens": min(max(self._new_tokens("min", width, 0), 0), most),
        }

    def _new_tokens(self, bound: str, width: int, default: int) -> int:
        for name, before in ((f"{bound}_new_tokens", 0), (f"{bound}_length", width)):
            if (value := self.values.get(name)) is not None:
                return whole_number(name, value, 0) - before
        return default


def is_off(name: str, value: Any) -> bool:
    if value is None or value is False or (isinstance(value, list | tuple) and not value):
        return True
    return isinstance(value, int | float) and value == _OFF_AT.get(name)
