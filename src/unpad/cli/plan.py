from dataclasses import asdict
from typing import TYPE_CHECKING

from unpad.cli import terminal
from unpad.cli.flags import EngineFlagsWithAdapters, Json, Model
from unpad.cli.loading import show_warnings
from unpad.config import EngineConfig
from unpad.sizes import show_bytes

if TYPE_CHECKING:
    from unpad import models
    from unpad.frontend.planning import EnginePlan

BAR_WIDTH = 32


def plan(model: Model, *, json: Json = False, engine: EngineFlagsWithAdapters) -> None:
    """Show the memory that a model needs, from its headers alone.

    A model on the hub is not downloaded.
    """
    from unpad.checkpoint.repacking import describe
    from unpad.frontend.adapters import open_model
    from unpad.frontend.fallback import with_cpu_fallback
    from unpad.frontend.planning import plan_checkpoint
    from unpad.models.preview import previews

    def attempt(config: EngineConfig) -> "tuple[EngineConfig, models.Model, EnginePlan]":
        checkpoint, config = open_model(model, config, preview)
        loaded, planned = plan_checkpoint(checkpoint, config, opener=preview)
        if config.device == "auto":  # a named device may be another machine's
            planned.backend.check_device()
        return config, loaded, planned

    with show_warnings(), previews(will_download=False) as preview:
        config, loaded, planned = with_cpu_fallback(attempt, EngineConfig(**engine))
    figures = _figures(planned)
    if json:
        conversions = [asdict(it) for it in loaded.conversions]
        terminal.write_json(figures | ({"conversions": conversions} if conversions else {}))
    else:
        _print_table(figures, planned.backend.description, planned.backend.footprint.on_device)
        if exact := [it for it in loaded.conversions if not it.loss]:  # the rest had a warning
            terminal.note(f"The {describe(exact)}.")
        if refusal := planned.vision_refusal:
            terminal.note(f"With these flags it takes only text: {refusal}.")
        if planned.vision and (cause := planned.vision.gpu_refusal):
            terminal.note(f"The vision tower will run on the CPU: {cause}.")
        if config.tensor_parallel > 1:
            terminal.note(f"The figures are those of each of the {config.tensor_parallel} ranks.")


def _figures(planned: "EnginePlan") -> dict[str, int]:
    from unpad.ragged import PAGE_TOKENS

    sizer, plan = planned.joint_sizer, planned.budget.plan
    footprint = sizer.footprint
    groups = zip(footprint.page_bytes, footprint.windows, strict=True)
    one_sequence = sizer.bytes(sizer.of(plan.context)) + sizer.source_bytes
    return {
        **asdict(plan),
        "cache_per_token": sum(size for size, window in groups if not window) // PAGE_TOKENS,
        "recurrent_state": footprint.slot_bytes,
        **({"source": sizer.source_bytes} if sizer.source_bytes else {}),
        "cache_for_one_sequence": one_sequence,
        "least_total": plan.total - plan.cache + one_sequence,
        "longest_context": planned.budget.longest_context,
    }


def _print_table(figures: dict[str, int], description: str, on_gpu: bool) -> None:
    context, state = figures["context"], figures["recurrent_state"]
    source = figures.get("source", 0)
    parts = {
        "Weights": figures["weights"],
        f"KV cache, {context:,} tokens": figures["cache_for_one_sequence"] - state - source,
        **({"KV cache of the longest source": source} if source else {"Recurrent state": state}),
        "Compute buffer": figures["compute"],
        "CUDA and its graphs" if on_gpu else "Interpreter and tokenizer": figures["runtime"],
        **({"Vision tower, at the first picture": figures["vision"]} if figures["vision"] else {}),
    }
    lines = []
    for name, size in parts.items():
        bar = "#" * max(round(BAR_WIDTH * size / max(parts.values())), size > 0)
        lines.append(f"{name:<36}{show_bytes(size):>12}  {bar}".rstrip())
    totals = {
        "One sequence in all": show_bytes(figures["least_total"]),
        "With the whole cache in use": show_bytes(figures["total"]),
        "Cache per token": show_bytes(figures["cache_per_token"]),
        "Longest context that fits": f"{figures['longest_context']:,}",
    }
    lines += ["", *(f"{name:<36}{value:>12}" for name, value in totals.items())]
    terminal.write("\n".join(lines) + "\n")
    terminal.note(description)
