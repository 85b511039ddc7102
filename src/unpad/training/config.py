"""What a training run is asked to do. Each field is a flag of `unpad train`."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from unpad.errors import OptionError

_CHOICES = {
    "schedule": ("cosine", "linear", "constant"),
    "dtype": ("auto", "float32", "bfloat16"),
    "parallel": ("ddp", "fsdp"),
}
_AT_LEAST = {
    "batch_tokens": 2,
    "max_length": 2,
    "micro_batch_tokens": 1,
    "epochs": 1,
    "steps": 1,
    "warmup_steps": 0,
    "weight_decay": 0,
    "max_grad_norm": 0,
    "lora_rank": 1,
    "seed": 0,
    "holdout": 0,
    "eval_every": 1,
    "save_every": 1,
    "threads": 1,
}
_MAX_LORA_RANK = 4096
# These change the weights that a run ends with, so a resumed run must repeat them. The data
# options do too, but are compared through the tokens that they give.
_DECISIVE = (
    "batch_tokens", "epochs", "steps", "learning_rate", "warmup_steps", "schedule", "weight_decay",
    "max_grad_norm", "lora_rank", "lora_alpha", "dtype", "seed", "holdout", "mtp_weight",
)  # fmt: skip


@dataclass(frozen=True)
class TrainConfig:
    model: str
    data: tuple[Path, ...]
    out: Path

    columns: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    max_length: int | None = None
    tokenizer: str | None = None
    chat_template: str | None = None

    batch_tokens: int = 4096
    epochs: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    schedule: str = "cosine"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    lora_rank: int | None = None
    lora_alpha: float | None = None
    seed: int = 0

    holdout: float | None = None
    eval_data: Path | None = None
    eval_every: int | None = None
    save_every: int | None = None
    resume: bool = False
    overwrite: bool = False

    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    micro_batch_tokens: int | None = None
    recompute: bool = False
    parallel: str = "ddp"

    mtp_weight: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None:
                continue
            if name in _CHOICES and value not in _CHOICES[name]:
                raise OptionError(f"{flag(name)} is {' or '.join(_CHOICES[name])}, not {value!r}")
            if name in _AT_LEAST and not _AT_LEAST[name] <= value < 2**31:
                raise OptionError(
                    f"{flag(name)} must be at least {_AT_LEAST[name]} and below 2^31, not {value}"
                )
            if name in ("learning_rate", "lora_alpha", "mtp_weight") and not 0 < value < math.inf:
                raise OptionError(f"{flag(name)} must be a positive number, not {value}")
        for one, other in (("epochs", "steps"), ("holdout", "eval_data"), ("resume", "overwrite")):
            if getattr(self, one) and getattr(self, other):
                raise OptionError(f"give {flag(one)} or {flag(other)}, not both")
        if self.holdout and self.holdout >= 1:
            raise OptionError(f"--holdout is a share below 1, such as 0.05, not {self.holdout:g}")
        if (self.lora_rank or 0) > _MAX_LORA_RANK:
            raise OptionError(f"--lora-rank is at most {_MAX_LORA_RANK}, not {self.lora_rank}")
        if self.lora_alpha and not self.lora_rank:
            raise OptionError("--lora-alpha needs --lora-rank")
        if self.lora_rank and self.from_scratch:
            raise OptionError("--lora-rank adapts a trained checkpoint, but MODEL is a config")
        if (self.max_length or 0) > self.batch_tokens:
            raise OptionError(
                f"--max-length {self.max_length} does not fit --batch-tokens {self.batch_tokens}"
            )

    @property
    def from_scratch(self) -> bool:
        return self.model.lower().endswith(".json")

    def decisive(self) -> dict[str, Any]:
        return {flag(name): getattr(self, name) for name in _DECISIVE}

    def learning_rate_at(self, step: int, steps: int) -> float:
        """For the update that follows `step` finished ones, of `steps` in all."""
        usual = 1e-3 if self.from_scratch else 2e-4 if self.lora_rank else 2e-5
        peak = self.learning_rate or usual
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return peak * (step + 1) / warmup
        done = (step - warmup) / (steps - warmup)
        shares = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return peak * shares[self.schedule]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
