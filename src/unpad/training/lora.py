"""Which weights get a LoRA adapter, and its initial values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unpad.errors import OptionError
from unpad.graph import Graph, Weight, mtp, ops
from unpad.models import Model
from unpad.training.config import TrainConfig
from unpad.training.init import generator_for
from unpad.training.passes import lower


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    seed: int = 0
    new: frozenset[Weight] = frozenset()  # no pretrained values: trained in full, without LoRA
    kinds: frozenset[str] = frozenset()  # of the modules to adapt; empty for all

    @classmethod
    def of(cls, model: Model, config: TrainConfig) -> "Lora | None":
        if not (rank := config.lora_rank):
            return None
        kinds = frozenset(config.lora_modules.split(",") if config.lora_modules else ())
        known = set(map(module_kind, linear_weights(model.graph)))
        if unknown := kinds - known:
            raise OptionError(
                f"--lora-modules names {min(unknown)!r:.80}, but this model's linear layers are "
                f"{', '.join(sorted(known))}"
            )
        new = frozenset(mtp.for_training(model.graphs).find(Weight)).difference(model.weights)
        return cls(rank, config.lora_alpha or 2 * rank, config.seed, new, kinds)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, weight: Weight) -> bool:
        """For a linear layer's weight."""
        return weight not in self.new and (not self.kinds or module_kind(weight) in self.kinds)

    def initial(self, weight: Weight) -> tuple[Tensor, Tensor]:
        """Down and up, distributed as in PEFT."""
        bound = weight.inputs**-0.5
        down = torch.empty(self.rank, weight.inputs)
        down.uniform_(-bound, bound, generator=generator_for(self.seed, weight.name))
        return down, torch.zeros(weight.outputs, self.rank)


def adapter_names(name: str) -> tuple[str, str]:
    return f"{name}_lora_down", f"{name}_lora_up"


def linear_weights(graph: Graph) -> list[Weight]:
    return [call.op.weight for call in lower(graph) if isinstance(call.op, ops.Linear)]


def module_kind(weight: Weight) -> str:
    """The last part of its module's name, such as q_proj."""
    return weight.name.split(".")[-2]
