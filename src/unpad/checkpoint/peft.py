"""A PEFT adapter's folder: adapter_config.json and adapter_model.safetensors."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpad.checkpoint import layout
from unpad.checkpoint.files import read_json
from unpad.checkpoint.open import Checkpoint, Opener, adapter_hint, open_checkpoint
from unpad.checkpoint.safetensors import read_safetensors
from unpad.checkpoint.tensors import StoredTensor
from unpad.errors import CheckpointError, UnsupportedError

# Settings that make more of an adapter than x A' B' times a scale, if they are set.
_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias in LoRA's layers",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "replicated layers",
}
# These initialisations change the base model's weights, so the adapter is wrong without that.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# Left in names by torch.compile, FSDP, activation checkpointing and each call of get_peft_model.
_WRAPPERS = re.compile(
    r"(?<![^.])(base_model\.model|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_FOR_TRAINING = ".lora_velora_embed"  # only VeLoRA's backward pass reads it
_TENSOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
_FLOATS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class LoraModule:
    down: StoredTensor  # A, [rank, inputs]
    up: StoredTensor  # B, [outputs, rank]
    scale: float


@dataclass(frozen=True)
class PeftAdapter:
    name: str  # for messages
    folder: Path
    modules: Mapping[str, LoraModule]  # by their names in transformers
    targets: tuple[str, ...]  # ends of names that it adapts in every layer, if its config says so
    revision: str | None  # of its base model, unless that is the main branch
    headers_only: bool


def open_adapter(source: str | os.PathLike[str], opener: Opener = open_checkpoint) -> PeftAdapter:
    """Reads only the config and the tensors' headers."""
    name = os.fspath(source)
    folder, headers_only = Path(os.path.expanduser(name)).absolute(), False
    if not os.path.isdir(folder):
        if os.path.exists(folder):
            raise CheckpointError(f"{name} is a file; an adapter is a folder in PEFT's format")
        found = opener(source, weights=False)
        found = opener(source) if found.format == "adapter" else found
        folder, headers_only = found.path, found.headers_only
    if not os.path.lexists(folder / layout.ADAPTER_CONFIG):
        hint = adapter_hint(name, folder)
        raise CheckpointError(f"{name} is no PEFT adapter: it lacks {layout.ADAPTER_CONFIG}{hint}")
    settings = _Settings(name, folder)
    tensors = read_safetensors(folder / layout.choose_adapter_weights(name, os.listdir(folder)))
    modules = _modules(settings, tensors)
    return PeftAdapter(name, folder, modules, settings.targets, settings.revision, headers_only)


def base_model_of(adapter: Checkpoint) -> str:
    base = _Settings(adapter.name, adapter.path).values.get("base_model_name_or_path")
    if not isinstance(base, str) or not base.strip():
        raise CheckpointError(
            f"{adapter.name} holds only an adapter, and its base_model_name_or_path names no "
            "model; load the base model, with this as its adapter"
        )
    return base


class _Settings:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.values = name, read_json(folder / layout.ADAPTER_CONFIG)
        values = self.values
        if "peft_type" not in values:  # MLX's has the same file name
            raise UnsupportedError(
                f"the adapter {name} is not in PEFT's format: its {layout.ADAPTER_CONFIG} has no "
                "peft_type. Merge it into its base model with the tool that made it"
            )
        if (kind := values["peft_type"]) != "LORA":
            raise self._refusal(f"has the peft_type {kind!r:.60}")
        for key in ("use_rslora", "use_dora"):
            if not isinstance(values.get(key), bool | None):
                raise self._invalid(key, values[key], "true or false")
        for key, value in values.items():
            if value and (key in _REFUSED or (key.startswith("use_") and key != "use_rslora")):
                what = _REFUSED.get(key, "an unknown variant")
                raise self._refusal(f"uses {what} ({key:.60} is {value!r:.80})")
        # A layer's weight, such as a router's, is adapted as the layer would be.
        parameters = values.get("target_parameters") or []
        if not isinstance(parameters, list) or any(str(it)[-7:] != ".weight" for it in parameters):
            setting = f"target_parameters is {parameters!r:.80}"
            raise self._refusal(f"uses LoRA on parameters, such as experts ({setting})")
        if str(start := values.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
            raise self._refusal(f"changes its base model (init_lora_weights is {start!r:.60})")

    @property
    def targets(self) -> tuple[str, ...]:
        targets = self.values.get("target_modules")
        limits = self.values.get("layers_to_transform"), self.values.get("exclude_modules")
        everywhere = isinstance(targets, list) and all(it in (None, []) for it in limits)
        return tuple(map(str, targets or ())) if everywhere else ()

    @property
    def revision(self) -> str | None:
        revision = self.values.get("revision")
        return None if revision in (None, "", "main") else str(revision)

    def refusal_of(self, key: str) -> UnsupportedError:
        """For a tensor that is no A or B. These settings add none if the model lacks their kind."""
        bias, whole = self.values.get("bias"), self.values.get("modules_to_save")
        if key.endswith(".bias") and bias not in (None, "none"):
            return self._refusal(f"has trained biases (bias is {bias!r:.60})")
        cause = f", a whole module (modules_to_save is {whole!r:.80})" if whole else ""
        return self._refusal(f"has the tensor {key:.200}{cause}")

    def rank(self, module: str) -> int:
        rank = self._of_module("r", "rank_pattern", module)
        if rank < 1 or rank != int(rank):
            raise self._invalid("a rank", rank, "a whole number of at least 1")
        return int(rank)

    def scale(self, module: str) -> float:
        alpha, rank = self._of_module("lora_alpha", "alpha_pattern", module), self.rank(module)
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def _of_module(self, key: str, patterns_key: str, module: str) -> float:
        """The first pattern that matches the end of the module's name decides."""
        value, patterns = self.values.get(key, 8), self.values.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise self._invalid(patterns_key, patterns, "an object")
        for pattern, own in patterns.items():
            try:
                matches = re.match(rf"(.*\.)?({pattern})$", module)
            except (re.error, RecursionError, OverflowError):
                raise self._invalid(f"a key of {patterns_key}", pattern, "a regex") from None
            if matches:
                key, value = f"{patterns_key}[{pattern!r:.80}]", own
                break
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise self._invalid(key, value, "a number")
        return float(value)

    def _invalid(self, key: str, value: Any, wanted: str) -> CheckpointError:
        place = f"{layout.ADAPTER_CONFIG} of {self.name}"
        return CheckpointError(f"in {place}, {key} must be {wanted}, not {value!r:.80}")

    def _refusal(self, finding: str) -> UnsupportedError:
        return unsupported(self.name, finding)


def unsupported(adapter: str, finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"the adapter {adapter} {finding}; unpad runs only plain LoRA on a language model's "
        "linear layers. PEFT may be able to merge it into its base model"
    )


def _modules(settings: _Settings, tensors: Mapping[str, StoredTensor]) -> dict[str, LoraModule]:
    name = settings.name
    pairs: dict[str, dict[str, StoredTensor]] = {}
    # A copy of a base layer comes only with another tensor, which explains more.
    for key, tensor in sorted(tensors.items(), key=lambda item: ".base_layer." in item[0]):
        if key.endswith(_FOR_TRAINING):
            continue
        if not (match := _TENSOR.fullmatch(_WRAPPERS.sub("", key))):
            raise settings.refusal_of(key)
        if tensor.dtype not in _FLOATS:
            raise unsupported(name, f"has the tensor {key:.200} of type {tensor.dtype.upper()}")
        if pairs.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise CheckpointError(f"the adapter {name} has two tensors for {key:.200}")
    if not pairs:
        raise CheckpointError(f"the adapter {name} has no tensors")
    modules = {}
    for module, pair in pairs.items():
        if missing := {"A", "B"} - pair.keys():
            (other,) = pair.values()
            lacked = re.sub(r"lora_[AB]", f"lora_{min(missing)}", other.name)
            raise CheckpointError(f"the adapter {name} lacks the tensor {lacked:.200}")
        rank = settings.rank(module)
        for axis, tensor in enumerate((pair["A"], pair["B"])):
            if len(tensor.shape) > 2:
                raise unsupported(name, f"has the tensor {tensor.name:.200}, for a convolution")
            if len(tensor.shape) < 2 or tensor.shape[axis] != rank:
                raise CheckpointError(
                    f"the tensor {tensor.name:.200} of the adapter {name} has shape "
                    f"{list(tensor.shape)}, but {layout.ADAPTER_CONFIG} gives it rank {rank}"
                )
        modules[module] = LoraModule(pair["A"], pair["B"], settings.scale(module))
    return modules
