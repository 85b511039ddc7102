"""Runs a job from a file to a file, and shows its progress, for `batch` and `embed`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.loading import loaded
from unpad.cli.log_filter import each_warning_once
from unpad.cli.progress import duration, reported
from unpad.errors import UnpadError

if TYPE_CHECKING:
    from pathlib import Path

    from unpad.jobs.file_job import FileJob, Progress

Limit = Annotated[
    int | None,
    typer.Option(metavar="N", help="Stop after the first N rows. A later run can go on."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, replacing the output.")]
Summary = Annotated[bool, typer.Option("--json", help="Print a summary as JSON.")]


def run_job(job: "FileJob[Any]", model: str, engine: dict[str, Any], out: "Path") -> dict[str, Any]:
    """Returns the figures of its speed; none if earlier runs left nothing to do."""
    done, rows = job.progress.resumed, job.progress.rows
    if done:
        terminal.note(f"{out} already holds {done:,} of {job.input_rows:,} rows")
    try:
        speed = _run(job, model, engine) if done < rows else {}
        job.finish()
    except (UnpadError, MemoryError, KeyboardInterrupt):
        if job.resumable and job.progress.written > done:
            terminal.note("The results so far are kept. The same command goes on from there.")
        raise
    if (left := job.input_rows - rows) and job.resumable:
        terminal.note(f"{left:,} rows are left. The same command without --limit goes on.")
    return speed


def _run(job: "FileJob[Any]", model: str, engine: dict[str, Any]) -> dict[str, Any]:
    rows = job.progress.rows - job.progress.resumed
    with (
        loaded(model, engine) as llm,
        reported(f"{rows:,} rows", rows, lambda spent: describe(job.progress, spent)) as report,
        each_warning_once(),
    ):
        start = time.perf_counter()
        job.run(llm, lambda now: report(now.finished - now.resumed))
        seconds, stats = time.perf_counter() - start, llm.stats
    terminal.note(
        f"{rows:,} rows in {duration(seconds)}, {rows / seconds:,.1f} rows/s; "
        f"{stats.tokens_computed:,} tokens computed, {stats.cached_tokens:,} reused "
        f"({llm.description})"
    )
    tokens = {"tokens_computed": stats.tokens_computed, "cached_tokens": stats.cached_tokens}
    return {"seconds": seconds, **tokens}


def describe(progress: "Progress", seconds: float) -> str:
    line = f"{progress.finished:,} of {progress.rows:,} rows"
    if progress.failed:
        line += f", {progress.failed:,} failed"
    if rate := (progress.finished - progress.resumed) / seconds:
        left = duration((progress.rows - progress.finished) / rate)
        line += f", {rate:,.1f} rows/s, {left} left"
    return line
