"""What a run saves: its model, its LoRA adapter, or both."""

import numpy as np
import torch
from torch import Tensor

from unpad.checkpoint import dequantize, layout
from unpad.models import Model
from unpad.training.config import TrainConfig
from unpad.training.distributed import DistributedEnv
from unpad.training.folder import ADAPTER, ADAPTER_WEIGHTS, WEIGHTS, CheckpointWriter
from unpad.training.initial_model import InitialModel
from unpad.training.peft_export import PeftExport
from unpad.training.trainer import Trainer
from unpad.training.weight_files import merged_weights


class Saver:
    """Every process must make the same calls in the same order."""

    def __init__(
        self,
        initial: InitialModel,
        trainer: Trainer,
        config: TrainConfig,
        env: DistributedEnv,
        writer: CheckpointWriter,
    ) -> None:
        self._trainer, self._env, self._writer = trainer, env, writer
        self._dtype = "float32" if config.save_dtype in (None, "none") else config.save_dtype
        files = initial.config_files(self._dtype)
        self.model_files = {} if config.adapter_only else files  # all but the weights
        self.export: PeftExport | None = None
        self._unwritten: dict[str, bytes] = {}
        if trainer.lora:
            self.export = PeftExport(initial.checkpoint, initial.model, trainer.lora)
            # As TRL does, for the chat template and end-of-turn token that the adapter has learned.
            self._unwritten = {name: it for name, it in files.items() if name != "config.json"}
            self._unwritten[layout.ADAPTER_CONFIG] = self.export.config()

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        adapters, dtype, files = self._trainer.adapters(), getattr(torch, self._dtype), {}
        if self.export:
            files[ADAPTER_WEIGHTS] = self.export.tensors(adapters, dtype)
        if self.model_files:
            files[WEIGHTS] = merged_weights(self._trainer.weights(), adapters, dtype)

        def write() -> None:
            for name, content in self._unwritten.items():
                self._writer.write(f"{ADAPTER}/{name}", content)
            self._unwritten = {}
            self._writer.save(step, files, state)
            if self.model_files:
                self._writer.name_dtype(self._dtype)

        self._env.on_main(write)


def advice_on_rounding(model: Model, config: TrainConfig, steps: int) -> str | None:
    """AdamW moves a weight by about the learning rate a step at most, which 16 bits may lose."""
    if config.save_dtype not in ("bfloat16", "float16") or config.lora_rank or config.from_scratch:
        return None
    matrices = (source for weight, source in model.weights.items() if weight.is_matrix)
    rows = [dequantize(source.open()(0, 1), source.dtype).ravel() for source in matrices]
    spacing = (
        np.median(np.abs(np.concatenate(rows))) * torch.finfo(getattr(torch, config.save_dtype)).eps
    )
    if (reach := steps * config.learning_rate_at(steps // 2, steps)) > spacing / 2:
        return None
    return (
        f"--save-dtype {config.save_dtype} will round most of the training away: this run moves a "
        f"weight by up to about {reach:.0e}, and that type's values are about {spacing:.0e} apart. "
        "Save in float32, or use --lora-rank, whose adapter keeps the change"
    )
