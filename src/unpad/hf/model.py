"""A model that takes and returns what transformers' do, and runs on the engine."""

import os
from functools import cache
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.files import read_json
from unpad.errors import CheckpointError, OptionError, PromptError, UnsupportedError
from unpad.hf import generation
from unpad.hf.options import GenerateArguments, is_off
from unpad.hf.padding import PaddedBatch
from unpad.llm import LLM
from unpad.models import load_model
from unpad.options import whole_number

_IGNORED_LABEL = -100
_KV_DTYPES = {
    "auto": "float32",
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "float16",
}
# These arguments choose how transformers loads or computes, and change no result.
_LOADING_HINTS = (
    "attn_implementation",
    "low_cpu_mem_usage",
    "trust_remote_code",
    "use_safetensors",
)


class AutoModelForCausalLM(torch.nn.Module):
    """A stand-in for transformers' class of this name, which runs on unpad's engine.

    >>> model = AutoModelForCausalLM.from_pretrained(name, quant="q8_0")
    >>> model.generate(**tokenizer("Roses are", return_tensors="pt"), max_new_tokens=20)

    For inference only: the weights are not parameters. They live in `llm`, an `unpad.LLM`, and
    `model.llm.close()` frees them.
    """

    main_input_name = "input_ids"
    input_modalities = "text"
    output_modalities = ("text",)
    device = torch.device("cpu")  # of the tensors that it takes and returns
    dtype = torch.float32

    def __init__(
        self, llm: LLM, config: PreTrainedConfig, generation_config: GenerationConfig
    ) -> None:
        super().__init__()
        self.llm = llm
        self.config = config
        self.generation_config = generation_config
        self.name_or_path = config.name_or_path
        self.eval()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> Self:
        """Loads a hub id, a folder or a GGUF file.

        >>> AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype="float16")

        Args:
            dtype, torch_dtype: The KV cache's type: float32 (the default), or float16 for either
                16-bit type. Weights stay as stored, or as `quant` says.
            device_map: "auto" or one device.
            **arguments: Those of `unpad.LLM`. `attn_implementation`, `low_cpu_mem_usage`,
                `trust_remote_code` and `use_safetensors` are accepted, and have no effect.
        """
        arguments = _llm_arguments(arguments)
        llm = LLM(pretrained_model_name_or_path, **arguments)
        try:
            config, defaults = _configs(pretrained_model_name_or_path)
        except BaseException:
            llm.close()
            raise
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, cls.__name__)
        model: Self = _named(cls, name)(llm, config, defaults)  # type: ignore[arg-type]
        return model

    def can_generate(self) -> bool:
        """Always True. Pipelines ask this."""
        return True

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        *,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        """Takes and returns what transformers' `generate` does, with the same defaults.

        >>> inputs = tokenizer(["Roses are", "In 1887"], padding=True, return_tensors="pt")
        >>> tokenizer.batch_decode(model.generate(**inputs, num_beams=4, max_new_tokens=20))

        Lengths, sampling, beams and repetition penalties run in the engine. Callbacks, scores and
        the rarer logits processors run in transformers' own loop, which is slower. Any other
        option raises UnsupportedError. docs/transformers.md lists all three groups. Padding is
        found from `attention_mask` alone, and may be on either side.
        """
        if inputs is not None and input_ids is not None:
            raise PromptError("pass the prompts as inputs or as input_ids, not as both")
        keywords.update(
            logits_processor=logits_processor,
            stopping_criteria=stopping_criteria,
            prefix_allowed_tokens_fn=prefix_allowed_tokens_fn,
        )
        arguments = GenerateArguments.merge(self.generation_config, generation_config, keywords)
        ids = input_ids if inputs is None else inputs
        return generation.generate(self.llm, ids, attention_mask, arguments)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        position_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """Returns `logits`, which are zero at padding. There are no gradients and no KV cache.

        >>> perplexity = model(input_ids, labels=input_ids).loss.exp()

        Args:
            position_ids: If given, they must count each row's unmasked tokens from 0.
            labels: Also return the `loss`. -100 leaves a token out of it.
            logits_to_keep: Return only this many of the last positions; 0 returns all.
            use_cache: Has no effect.
            return_dict: False returns a tuple.
        """
        if refused := sorted(name for name, value in others.items() if not is_off(name, value)):
            raise UnsupportedError(f"forward does not support {', '.join(refused)}")
        prompts = PaddedBatch.of(input_ids, attention_mask)
        kept = whole_number("logits_to_keep", logits_to_keep, 0)
        if position_ids is not None:
            _check_positions(position_ids, prompts)
        logits = torch.zeros((*prompts.ids.shape, self.llm.vocab_size), device=prompts.ids.device)
        rows = {index: row for index, row in enumerate(prompts.rows()) if row}
        for index, found in zip(rows, self.llm.logits(list(rows.values())), strict=True):
            logits[index, prompts.mask[index]] = torch.from_numpy(found).to(logits.device)
        loss = None if labels is None else _loss(logits, labels, prompts)
        fields: dict[str, Any] = {"loss": loss, "logits": logits[:, -kept:]}
        output = CausalLMOutputWithPast(**fields)
        return output.to_tuple() if return_dict is False else output

    def compute_transition_scores(
        self,
        sequences: torch.Tensor,
        scores: tuple[torch.Tensor],
        beam_indices: torch.Tensor | None = None,
        normalize_logits: bool = False,
    ) -> Any:
        """Each generated token's score, as in transformers.

        >>> out = model.generate(**inputs, output_scores=True, return_dict_in_generate=True)
        >>> model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
        """
        from unpad.hf.logits_model import LogitsModel

        model: Any = LogitsModel(self.llm.vocab_size)
        return model.compute_transition_scores(sequences, scores, beam_indices, normalize_logits)

    def train(self, mode: bool = True) -> Self:
        """Only `train(False)` and `eval()` are allowed."""
        if mode:
            raise UnsupportedError("this model cannot train; `unpad train` does")
        return super().train(False)


@cache
def _named(base: type, name: str) -> type:
    """Pipelines tell by a model's class name whether they support it."""
    return type(name, (base,), {"__module__": __name__})


def _llm_arguments(given: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in given.items() if name not in _LOADING_HINTS}
    old, new = arguments.pop("torch_dtype", None), arguments.pop("dtype", None)
    dtype = str(new or old or "auto").removeprefix("torch.")
    if dtype not in _KV_DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(_KV_DTYPES)}, not {dtype}")
    arguments.setdefault("kv_dtype", _KV_DTYPES[dtype])
    if (place := arguments.pop("device_map", None)) is not None:
        if not isinstance(place, str | torch.device):
            raise UnsupportedError(f'device_map must be "auto" or one device, not {place!r:.60}')
        arguments.setdefault("device", str(place))
    return arguments


def _configs(source: str | os.PathLike[str]) -> tuple[PreTrainedConfig, GenerationConfig]:
    checkpoint = open_checkpoint(source, weights=False)
    gguf = checkpoint.format == "gguf"
    values = dict(load_model(checkpoint, images=None).config if gguf else checkpoint.config)
    saved = checkpoint.path / "generation_config.json"
    try:
        config = AutoConfig.for_model(values.pop("model_type"), **_with_infinities(values))
        if gguf:
            defaults = GenerationConfig.from_dict(dict(checkpoint.generation_defaults))
        elif saved.exists():
            defaults = GenerationConfig.from_dict(dict(read_json(saved)))
        else:
            defaults = GenerationConfig.from_model_config(config)
    except Exception as error:  # transformers' checks raise errors of several packages
        raise CheckpointError(
            f"transformers rejects the configuration of {checkpoint.name}: {error}"
        ) from error
    config.name_or_path = checkpoint.name
    return config, defaults


def _with_infinities(value: Any) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}, as in Mamba-2's step limits."""
    if isinstance(value, list):
        return [_with_infinities(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_infinities(item) for key, item in value.items()}


def _check_positions(positions: Any, prompts: PaddedBatch) -> None:
    counted = prompts.mask.cumsum(1) - 1
    shapes = (counted.shape, (1, prompts.width))
    fits = isinstance(positions, torch.Tensor) and positions.shape in shapes
    if not fits or ((positions != counted) & prompts.mask).any():
        raise UnsupportedError("position_ids must count each row's unmasked tokens from 0")


def _loss(logits: torch.Tensor, labels: Any, prompts: PaddedBatch) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor) or labels.shape != prompts.ids.shape:
        raise PromptError(f"labels must be a tensor shaped as input_ids, {list(prompts.ids.shape)}")
    # Padding predicts nothing.
    targets = labels[:, 1:].long().masked_fill(~prompts.mask[:, :-1], _IGNORED_LABEL)
    if (((targets < 0) & (targets != _IGNORED_LABEL)) | (targets >= logits.shape[-1])).any():
        raise PromptError(f"labels must be token ids, or {_IGNORED_LABEL} to ignore")
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten())
