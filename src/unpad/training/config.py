"""The options of a training run. Each is a flag of `unpad train`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unpad.errors import OptionError
from unpad.options import (
    BOOLEAN,
    Kind,
    check_options,
    choice,
    integer,
    number,
    option,
    options_of,
    text,
)


def _check_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise OptionError(f"{name} must be a positive number, not {value}")
    return value


def _check_names(name: str, value: str) -> str:
    return ",".join(sorted({part.strip() for part in value.split(",")}))


_MAX = 2**31 - 1
_INDEX, _COUNT, _TOKENS = integer(0, _MAX), integer(1, _MAX), integer(2, _MAX)
_NUMBER, _POSITIVE = number(0, _MAX), Kind(_check_positive, {}, float, "X")
_SCHEDULE, _DTYPE = choice("cosine", "linear", "constant"), choice("auto", "float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The options that change the trained weights, so a resumed run must repeat them.

    The data options do too, but are compared through the tokens that they give.
    """

    objective: str | None = option(
        None, choice("sft", "dpo"), "sft or dpo. Default: dpo for rows with chosen and rejected."
    )
    beta: float | None = option(
        None, _POSITIVE, "DPO's: higher stays nearer to the initial model. Default: 0.1."
    )
    batch_tokens: int = option(4096, _TOKENS, "Tokens per step, in all processes. Default: 4096.")
    epochs: int | None = option(None, _COUNT, "Passes over the data. Default: 1.")
    steps: int | None = option(None, _COUNT, "Optimiser steps, in place of --epochs.")
    learning_rate: float | None = option(
        None, _POSITIVE, "Default: 2e-5; LoRA 2e-4; from scratch 1e-3; DPO 2e-6, with LoRA 2e-5."
    )
    warmup_steps: int | None = option(None, _INDEX, "Default: 5% of the steps.")
    schedule: str = option("cosine", _SCHEDULE, "cosine (the default), linear or constant.")
    weight_decay: float = option(0.0, _NUMBER, "AdamW's, on matrices. Default: 0.")
    max_grad_norm: float = option(1.0, _NUMBER, "Clip the gradient norm; 0 does not. Default: 1.")
    lora_rank: int | None = option(
        None, integer(1, 4096), "Train LoRA adapters on every projection, for DIR/adapter."
    )
    lora_alpha: float | None = option(None, _POSITIVE, "LoRA scale is X / rank. Default: 2 * rank.")
    lora_modules: str | None = option(
        None, text("NAME,...", _check_names), "Adapt only these projections: q_proj,v_proj."
    )
    quant: str | None = option(
        None, choice("q8_0", "q4_0"), "With LoRA, hold the frozen weights as q8_0 or q4_0."
    )
    mtp_weight: float | None = option(
        None, _POSITIVE, "Also train Qwen3.5's MTP head, with its loss weighted by X."
    )
    dtype: str = option("auto", _DTYPE, "Of matmuls: float32, or bfloat16 (the default on a GPU).")
    seed: int = option(0, _INDEX, "For data order, dropout and new weights. Default: 0.")
    holdout: float | None = option(
        None, _NUMBER, "Share to hold out. Default: 0.05 from 100 sequences up."
    )


@dataclass(frozen=True)
class TrainConfig(Hyperparameters):
    model: str
    data: tuple[Path, ...]
    out: Path

    columns: str | None = option(
        None, text("PART=FIELD,..."), "Other field names: prompt=question,completion=answer."
    )
    encoding: str | None = option(None, text("NAME"), "Of data that is not UTF-8 or UTF-16.")
    skip_bad_rows: bool = option(False, BOOLEAN, "Report rows that cannot be used, and go on.")
    max_length: int | None = option(
        None, _TOKENS, "Longest sequence. Default: what the context and a batch allow."
    )
    tokenizer: str | None = option(None, text("MODEL"), "Use another checkpoint's tokenizer.")
    chat_template: str | None = option(
        None, text("TEMPLATE"), "Train with this chat template, and save it."
    )

    eval_data: Path | None = option(
        None, text("FILE")._replace(flag_type=Path), "In place of --holdout."
    )
    eval_every: int | None = option(None, _COUNT, "In steps. Default: a tenth of the run.")
    save_every: int | None = option(None, _COUNT, "In steps. Default: every five minutes.")
    save_dtype: str | None = option(
        None,
        choice("float32", "bfloat16", "float16", "none"),
        "float32, bfloat16, float16, or none for only the adapter. Default: float32; "
        "none with --quant.",
    )
    resume: bool = option(False, BOOLEAN, "Go on from the checkpoint in DIR, if there is one.")
    overwrite: bool = option(False, BOOLEAN, "Replace the checkpoint in DIR.")

    device: str = option("auto", text("NAME"), "auto, cpu, cuda or cuda:N.")
    threads: int | None = option(None, _COUNT, "Default: the cores that this process may use.")
    micro_batch_tokens: int | None = option(
        None, _COUNT, "Accumulate gradients over micro-batches of at most N tokens."
    )
    recompute: bool | None = option(
        None, BOOLEAN, "Recompute activations, to save memory. Default: in large quantised models."
    )
    parallel: str = option("ddp", choice("ddp", "fsdp"), "Under torchrun: ddp (default) or fsdp.")

    def __post_init__(self) -> None:
        check_options(self, flag)
        for one, other in (("epochs", "steps"), ("holdout", "eval_data"), ("resume", "overwrite")):
            if getattr(self, one) and getattr(self, other):
                raise OptionError(f"give {flag(one)} or {flag(other)}, not both")
        if self.holdout and self.holdout >= 1:
            raise OptionError(f"--holdout is a share below 1, such as 0.05, not {self.holdout:g}")
        for name in ("lora_alpha", "lora_modules", "quant"):
            if getattr(self, name) is not None and not self.lora_rank:
                raise OptionError(f"{flag(name)} needs --lora-rank")
        if self.adapter_only and not self.lora_rank:
            raise OptionError("--save-dtype none saves only an adapter, and so needs --lora-rank")
        if self.adapter_only and self.mtp_weight:
            raise OptionError("an adapter holds no MTP head: pass --save-dtype bfloat16 or float32")
        if self.lora_rank and self.from_scratch:
            raise OptionError("--lora-rank adapts a trained checkpoint, but MODEL is a config")
        if self.beta and self.objective == "sft":
            raise OptionError("--beta is for --objective dpo")
        if self.objective == "dpo" and self.from_scratch:
            raise OptionError("DPO tunes a trained checkpoint, but MODEL is a config")
        if self.objective == "dpo" and self.mtp_weight:
            raise OptionError("DPO trains no MTP head: leave out --mtp-weight")
        if (self.max_length or 0) > self.batch_tokens:
            raise OptionError(
                f"--max-length {self.max_length} does not fit --batch-tokens {self.batch_tokens}"
            )

    @property
    def from_scratch(self) -> bool:
        return self.model.lower().endswith(".json")

    @property
    def adapter_only(self) -> bool:
        """Whether no merged model is saved."""
        return self.save_dtype == "none" or (self.save_dtype is None and bool(self.quant))

    @property
    def asked_objective(self) -> str | None:
        """None leaves it to the rows."""
        return "dpo" if self.beta else self.objective

    def for_data(self, *, paired: bool) -> "TrainConfig":
        """With the objective as it is recorded, so that a resumed run may leave the flag out."""
        if paired:
            return replace(self, objective="dpo", beta=self.beta or 0.1)
        return replace(self, objective=None)

    def hyperparameters(self) -> dict[str, Any]:
        return {flag(name): getattr(self, name) for name in options_of(Hyperparameters)}

    def learning_rate_at(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 0, in a run of `steps`."""
        default = 1e-3 if self.from_scratch else 2e-4 if self.lora_rank else 2e-5
        peak = self.learning_rate or (default / 10 if self.objective == "dpo" else default)
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return peak * (step + 1) / warmup
        progress = (step - warmup) / (steps - warmup)
        factors = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
        }
        return peak * factors[self.schedule]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
