"""`unpad bench`: times prefill and decode on random prompts."""

import random
import time
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.flags import EngineFlags, GenerationFlags, Json, Model
from unpad.cli.loading import loaded
from unpad.config import EngineConfig
from unpad.errors import ContextLengthError, OptionError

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
    from statistics import median

    from unpad.frontend.client import Client
    from unpad.frontend.tasks import Generate

    options = DEFAULT_OPTIONS | options
    new_tokens, iterations = options["max_new_tokens"], warmup + n_iterations
    # Output after a random prompt repeats itself, which would inflate the gain from drafts.
    engine = {"draft": None, **engine}
    if baseline:  # a fair baseline reserves only the context that the run needs
        if engine.get("backend") == "native":
            raise OptionError(
                "--baseline compares the buckets of the torch back end: --backend torch"
            )
        engine = {"context": max_input_tokens + new_tokens, **engine, "backend": "torch"}
    rng = random.Random(0)

    def timed(client: Client, **changes: Any) -> tuple[float, int]:
        # New prompts each time, so that the prefix cache never hits.
        vocabulary = range(client.inputs.vocab_size)
        prompts = [rng.choices(vocabulary, k=max_input_tokens) for _ in range(batch_size)]
        start = time.perf_counter()
        results = client.run(client.prepare_all(prompts, Generate.of(client, options | changes)))
        return time.perf_counter() - start, sum(it.usage.completion_tokens for it in results)

    def check(client: Client) -> None:
        client.require("generate")
        # An encoder-decoder's prompt has a context of its own. Its output follows a start token.
        if (1 if client.decoder_rules else max_input_tokens) + new_tokens > client.plan.context:
            raise ContextLengthError(
                f"--max-input-tokens {max_input_tokens} and --max-new-tokens {new_tokens} "
                f"do not fit the context of {client.plan.context}"
            )
        client.prepare([0] * max_input_tokens, Generate.of(client, options))

    runs = []
    with loaded(model, engine, check) as llm, terminal.progress("Timing", iterations) as advance:
        check(llm._client)
        for _ in range(iterations):
            whole = first = timed(llm._client)
            if new_tokens > 1:
                first = timed(llm._client, max_new_tokens=1, min_new_tokens=0)
            runs.append(_figures(batch_size * max_input_tokens, first, whole))
            advance(1)
    if baseline:  # loaded after the first engine has closed, since each may fill the GPU
        client = Client(model, EngineConfig(**engine, unbucketed=True))
        with closing(client), terminal.progress("Timing the baseline", iterations) as advance:
            for run in runs:
                seconds, tokens = timed(client)
                run["baseline_tokens_per_second"] = tokens / seconds
                run["bucket_gain"] = run["output_tokens_per_second"] / (tokens / seconds)
                advance(1)

    rows = ROWS | BASELINE_ROWS if baseline else ROWS
    samples = {name: [run[name] for run in runs[warmup:] if name in run] for name in rows}
    medians = {name: median(values) if values else None for name, values in samples.items()}
    if json:
        sizes = {"batch_size": batch_size, "input_tokens": max_input_tokens}
        details = {"samples": samples, "plan": asdict(llm.plan), "engine": llm.description}
        terminal.write_json({**sizes, "new_tokens": new_tokens, **medians, **details})
    else:
        _print_table(medians, samples)
    terminal.note(
        f"{batch_size} x ({max_input_tokens} in, {new_tokens} out); "
        f"weights {llm.plan.weights / 2**20:.0f} MiB, "
        f"compute {llm.plan.compute / 2**20:.1f} MiB ({llm.description})"
    )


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
    table = [["", "Median", "Lowest", "Highest"]]
    for name, label in (ROWS | BASELINE_ROWS).items():
        if values := samples.get(name):
            digits = 1 if name.endswith("_per_second") else 3
            figures = (medians[name], min(values), max(values))
            table.append([label, *(f"{figure:.{digits}f}" for figure in figures)])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for label, *cells in table:
        terminal.write("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) + "\n")
