import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.flags import EngineFlags, GenerationFlags, Json, Model
from unpad.cli.loading import loaded
from unpad.errors import ContextLengthError, OptionError

if TYPE_CHECKING:
    from unpad.llm import LLM

DEFAULT_OPTIONS: dict[str, Any] = {"max_new_tokens": 100, "ignore_eos": True}
ROWS = {
    "first_token_seconds": "First token (s)",
    "total_seconds": "Whole run (s)",
    "prompt_tokens_per_second": "Prompt (tokens/s)",
    "decode_tokens_per_second": "Decode (tokens/s)",
    "output_tokens_per_second": "Output over the whole run (tokens/s)",
}
BASELINE_ROWS = {
    "baseline_tokens_per_second": "The same without buckets (tokens/s)",
    "bucket_gain": "Gain from buckets",
}


def bench(
    model: Model,
    *,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Prompts at once.")] = 1,
    max_input_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="Tokens in each prompt.")
    ] = 128,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Untimed iterations.")] = 1,
    n_iterations: Annotated[int, typer.Option(min=1, metavar="N", help="Timed iterations.")] = 3,
    baseline: Annotated[
        bool,
        typer.Option(
            "--baseline", help="With the torch back end, also attend over the whole reserved cache."
        ),
    ] = False,
    json: Json = False,
    options: GenerationFlags,
    engine: EngineFlags,
) -> None:
    """Time a model on random prompts.

    Each prompt gets 100 new tokens unless --max-new-tokens says otherwise. Nothing is drafted
    unless --draft asks for it.
    """
    import random
    from statistics import median

    options = DEFAULT_OPTIONS | options
    new_tokens = options["max_new_tokens"]
    engine = {"draft": None, **engine}  # what follows a random prompt repeats, and flatters drafts
    rng = random.Random(0)
    rows = ROWS | BASELINE_ROWS if baseline else ROWS
    if baseline:  # it reserves what the run needs, and no more
        if engine.get("backend") == "native":
            raise OptionError(
                "--baseline compares the buckets of the torch back end: --backend torch"
            )
        engine = {"context": max_input_tokens + new_tokens, **engine, "backend": "torch"}
    with loaded(model, engine) as llm:
        if max_input_tokens + new_tokens > llm.context:
            raise ContextLengthError(
                f"--max-input-tokens {max_input_tokens} and --max-new-tokens {new_tokens} "
                f"do not fit the context of {llm.context}"
            )

        def timed(**changes: Any) -> tuple[float, int]:
            # New prompts each time, or the prefix cache would flatter us.
            vocabulary = range(llm.vocab_size)
            prompts = [rng.choices(vocabulary, k=max_input_tokens) for _ in range(batch_size)]
            return _time_generation(llm, prompts, options | changes)

        runs = []
        with terminal.progress("Timing", warmup + n_iterations) as advance:
            for _ in range(warmup + n_iterations):
                whole = timed()
                first = timed(max_new_tokens=1, min_new_tokens=0) if new_tokens > 1 else whole
                runs.append(_figures(batch_size * max_input_tokens, first, whole))
                if baseline:
                    backend: Any = llm._client._engine._backend
                    backend.set_unbucketed(True)
                    seconds, tokens = timed()
                    backend.set_unbucketed(False)
                    runs[-1]["baseline_tokens_per_second"] = tokens / seconds
                    runs[-1]["bucket_gain"] = whole[1] / whole[0] / (tokens / seconds)
                advance(1)
        samples = {name: [run[name] for run in runs[warmup:] if name in run] for name in rows}
        medians = {name: median(values) if values else None for name, values in samples.items()}

        if json:
            sizes = {
                "batch_size": batch_size,
                "input_tokens": max_input_tokens,
                "new_tokens": new_tokens,
            }
            details = {"samples": samples, "plan": asdict(llm.plan), "engine": llm.description}
            terminal.write_json({**sizes, **medians, **details})
        else:
            _print_table(medians, samples)
        terminal.note(
            f"{batch_size} x ({max_input_tokens} in, {new_tokens} out); "
            f"weights {llm.plan.weights / 2**20:.0f} MiB, "
            f"compute {llm.plan.compute / 2**20:.1f} MiB ({llm.description})"
        )


def _time_generation(
    llm: "LLM", prompts: list[list[int]], options: dict[str, Any]
) -> tuple[float, int]:
    start = time.perf_counter()
    results = llm.generate(prompts, **options)
    return time.perf_counter() - start, sum(result.usage.completion_tokens for result in results)


def _figures(
    prompt_tokens: int, first: tuple[float, int], whole: tuple[float, int]
) -> dict[str, float]:
    """From the seconds and new tokens of a run to the first token, and of a whole run."""
    (first_seconds, first_tokens), (seconds, tokens) = first, whole
    figures = {
        "first_token_seconds": first_seconds,
        "total_seconds": seconds,
        "prompt_tokens_per_second": prompt_tokens / first_seconds,
        "output_tokens_per_second": tokens / seconds,
    }
    if tokens > first_tokens and seconds > first_seconds:
        figures["decode_tokens_per_second"] = (tokens - first_tokens) / (seconds - first_seconds)
    return figures


def _print_table(medians: dict[str, float | None], samples: dict[str, list[float]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(name, justify="right") for name in ("Median", "Lowest", "Highest"))
    table = Table("", *numbers, box=None, pad_edge=False)
    for name, label in (ROWS | BASELINE_ROWS).items():
        if values := samples.get(name):
            digits = 1 if name.endswith("_per_second") else 3
            figures = (medians[name], min(values), max(values))
            table.add_row(label, *(f"{figure:.{digits}f}" for figure in figures))
    console = Console(color_system=None, width=100)
    with console.capture() as capture:
        console.print(table)
    terminal.write(capture.get())
