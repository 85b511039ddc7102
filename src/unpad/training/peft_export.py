"""A run's LoRA adapters as PEFT stores them, for the model that transformers makes of the base."""

import json
from collections.abc import Mapping

import torch

from unpad.checkpoint import Checkpoint
from unpad.graph import Weight, ops
from unpad.models import Model
from unpad.training.lora import Lora, linear_weights, module_kind
from unpad.training.matmul import Adapter
from unpad.training.weight_files import LazyTensor

# Where a multimodal model keeps its text model, unless that is model.language_model.
_TEXT_MODELS = {"idefics3": "model.text_model.", "smolvlm": "model.text_model."}
# PEFT refuses out_proj in these families. It accepts dt_proj, but transformers never calls it.
_OUT_OF_PEFTS_REACH = dict.fromkeys(("mamba", "mamba2", "nemotron_h"), ("dt_proj", "out_proj"))


class PeftExport:
    """An MTP head's adapters are left out, since transformers' models have no such head."""

    def __init__(self, checkpoint: Checkpoint, model: Model, lora: Lora) -> None:
        self._checkpoint, self._model, self._lora = checkpoint, model, lora
        self._family, kind = model.config["model_type"], checkpoint.config.get("model_type")
        self._prefix = "model."
        if checkpoint.config.get("text_config"):
            self._prefix = _TEXT_MODELS.get(str(kind), "model.language_model.")
        self._modules = {
            weight: weight.name.removesuffix(".weight").replace("model.", self._prefix, 1)
            for weight in linear_weights(model.graph)
            if lora.adapts(weight)
        }

    def tensors(
        self, adapters: Mapping[Weight, Adapter], dtype: torch.dtype
    ) -> dict[str, LazyTensor]:
        return {
            f"base_model.model.{module}.lora_{letter}.weight": LazyTensor.of(matrix, dtype)
            for weight, module in self._modules.items()
            for letter, matrix in zip("AB", adapters[weight][:2], strict=True)
        }

    def config(self) -> bytes:
        """adapter_config.json."""
        base, nodes, lora = self._checkpoint, self._model.graph.nodes, self._lora
        scores = {node.inputs[0] for node in nodes if isinstance(node.op, ops.Route)}
        routers = {weight for n in nodes if n.output in scores for weight in n.op.find(Weight)}
        if routers or self._prefix != "model.":  # short names would match experts, or the tower
            targets = [name for weight, name in self._modules.items() if weight not in routers]
        else:
            targets = sorted(set(map(module_kind, self._modules)))
        values = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name if base.repo else str(base.path),
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": any(weight.transposed for weight in self._modules),
            "inference_mode": True,
            "target_modules": targets,
        }
        # Most routers are no nn.Linear in transformers, so PEFT reaches only their parameter.
        if names := [
            f"{name}.weight" for weight, name in self._modules.items() if weight in routers
        ]:
            values["target_parameters"] = names
        return (json.dumps(values, indent=2) + "\n").encode()

    def limit(self) -> str | None:
        """Says why the PEFT library cannot run this adapter, if it cannot."""
        kinds = set(map(module_kind, self._modules))
        beyond = [it for it in _OUT_OF_PEFTS_REACH.get(self._family, ()) if it in kinds]
        if not beyond:
            return None
        others = ",".join(sorted(kinds.difference(beyond)))
        return (
            f"unpad runs this adapter, but the PEFT library cannot adapt Mamba's "
            f"{' or '.join(beyond)}"
            + (f"; for PEFT, pass --lora-modules {others}" if others else "")
        )
