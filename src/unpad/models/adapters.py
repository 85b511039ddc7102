"""Matches PEFT adapters' modules to a model's linear layers."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

from unpad.checkpoint import Checkpoint, Opener, layout, open_checkpoint
from unpad.checkpoint.peft import LoraModule, PeftAdapter, open_adapter, unsupported
from unpad.config import EngineConfig, Source
from unpad.errors import CheckpointError, UnpadError
from unpad.graph import Graph, Weight, ops
from unpad.graph.sharding import WeightShard
from unpad.models.architecture import Architecture
from unpad.models.config import Config
from unpad.models.families import ARCHITECTURES
from unpad.models.lora import Adapter, Lora
from unpad.models.model import Model
from unpad.models.weight_mapper import stored_names, text_name

logger = logging.getLogger("unpad")

_OF_A_TOWER = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_tower|connector|\w*_projector|embed_\w+)\."
)
_NUMBER = re.compile(r"\.\d+\.")


def adapter_sources(config: EngineConfig) -> dict[str | None, Source]:
    """By name. The one that is on by default has none."""
    sources: dict[str | None, Source] = {**(config.adapters or {})}  # type: ignore[dict-item]
    return sources | ({None: config.adapter} if config.adapter else {})


def with_adapters(
    model: Model, checkpoint: Checkpoint, config: EngineConfig, opener: Opener = open_checkpoint
) -> Model:
    """Checks the config's adapters against the model. Their values are read later."""
    if not (sources := adapter_sources(config)):
        if (checkpoint.path / layout.ADAPTER_CONFIG).exists():  # the model may have it merged in
            logger.warning(
                f"{checkpoint.name} holds both a model and an adapter, which is left off. Unless "
                f"it is merged in already, load it with --adapter {checkpoint.name}, or adapter=."
            )
        return model
    matcher = _Matcher(model, checkpoint)
    found = (Adapter(name, matcher.match(open_adapter(it, opener))) for name, it in sources.items())
    return replace(model, adapters=tuple(found))


def _kv_b_proj(to_latent: ops.HeadLinear, to_values: ops.HeadLinear) -> Weight:
    """Latent attention's weight in transformers, which a GGUF file may hold as two."""
    name = to_values.weight.name.replace(".v_b_proj.", ".kv_b_proj.")
    outputs = to_values.heads * (to_latent.inputs + to_values.outputs)
    return Weight(name, (outputs, to_values.inputs))


class _Matcher:
    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        self._base = checkpoint.name
        self._commit = checkpoint.path.name if checkpoint.repo else None
        self._architecture: Architecture = ARCHITECTURES[model.config["model_type"]]
        # An MTP head only drafts, so it is left as it is.
        graph = Graph.union(it for name, it in model.graphs.items() if name != "mtp")
        config, gguf = Config(model.config), checkpoint.format == "gguf"
        self._parts: dict[Weight, WeightShard] = {}  # of the weights that transformers has
        self._others: set[str] = set()  # the names of modules that take no adapter
        maps = [node.op for node in graph.nodes if isinstance(node.op, ops.HeadLinear)]
        for to_latent, to_values in zip(maps[::2], maps[1::2], strict=True):
            whole = WeightShard(_kv_b_proj(to_latent, to_values))
            self._parts |= {to_latent.weight: whole, to_values.weight: whole}
        for node in graph.nodes:
            if isinstance(op := node.op, ops.Linear) and not op.weight.taps:
                part = self._architecture.gguf_layout(op.weight, config) if gguf else None
                self._parts[op.weight] = part or WeightShard(op.weight)
            else:
                names = [weight.name for weight in op.find(Weight)]
                names += [f"{node.scope}.weight"] * isinstance(op, ops.LMHead)
                self._others.update(module for it in names for module in self._modules(it))

    def match(self, adapter: PeftAdapter) -> dict[Weight, Lora]:
        stored = {text_name(name): module for name, module in adapter.modules.items()}
        loras, used = {}, set()
        for weight, part in self._parts.items():
            if name := next((it for it in self._modules(part.whole.name) if it in stored), None):
                self._check_shapes(adapter, stored[name], part.whole)
                loras[weight] = Lora(stored[name], (part,))
                used.add(name)
        for name, module in stored.items():
            if name not in used and (error := self._unused(adapter, name, module)):
                raise error
        self._check_layers(adapter, loras)
        if adapter.revision and self._commit and not self._commit.startswith(adapter.revision):
            logger.warning(
                f"The adapter {adapter.name} names the revision {adapter.revision!r:.60} of its "
                f"base model, but runs over the main branch of {self._base}."
            )
        return loras

    def _modules(self, weight: str) -> list[str]:
        return [it.removesuffix(".weight") for it in stored_names(self._architecture, weight)]

    def _check_shapes(self, adapter: PeftAdapter, module: LoraModule, weight: Weight) -> None:
        rank = module.down.shape[0]
        shapes = (rank, weight.inputs), (weight.outputs, rank)
        for tensor, shape in zip((module.down, module.up), shapes, strict=True):
            if tensor.shape != shape:
                raise self._mismatch(
                    adapter,
                    f"its tensor {tensor.name} has shape {list(tensor.shape)}, not {list(shape)}",
                )

    def _unused(self, adapter: PeftAdapter, name: str, module: LoraModule) -> UnpadError | None:
        tensor = f"{module.down.name:.200}"
        if name.startswith("mtp."):
            return None
        if not (name in self._others or ".experts." in name or _OF_A_TOWER.search(name)):
            return self._mismatch(adapter, f"the model has no layer for its tensor {tensor}")
        # Training on text alone leaves a tower's B at zero, where PEFT starts it.
        if adapter.headers_only or not module.up.to_float32().any():
            return None
        return unsupported(adapter.name, f"has the tensor {tensor}, for a module that takes none")

    def _check_layers(self, adapter: PeftAdapter, loras: Mapping[Weight, Lora]) -> None:
        """An adapter for a model with fewer layers lacks some that its config targets."""
        kinds = {_NUMBER.sub(".", weight.name) for weight in loras}
        ends = tuple(f".{target}.weight" for target in adapter.targets)
        for weight, part in self._parts.items():
            is_targeted = part.whole.name.endswith(ends) and _NUMBER.sub(".", weight.name) in kinds
            if is_targeted and weight not in loras:
                lacked = part.whole.name.removesuffix("weight") + "lora_A.weight"
                raise self._mismatch(adapter, f"it lacks the tensor {lacked}")

    def _mismatch(self, adapter: PeftAdapter, cause: str) -> CheckpointError:
        return CheckpointError(f"the adapter {adapter.name} does not fit {self._base}: {cause}")
