import json as jsonlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.flags import Encoding, EngineFlags, GenerationFlags, Model, System
from unpad.cli.loading import loaded, show_warnings
from unpad.cli.log_filter import each_warning_once
from unpad.cli.text_input import checked_text, read_text_file
from unpad.errors import DataError, UnpadError

if TYPE_CHECKING:
    from unpad.jobs.run import FileJob, Progress

SOME_ROWS_FAILED = 3  # the exit status
_REDRAW_SECONDS = 0.25
_FIRST_LOG_SECONDS, _LAST_LOG_SECONDS = 2.0, 60.0


def batch(
    model: Model,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="JSONL, JSON, CSV, Parquet, lines of text, or OpenAI requests."
        ),
    ],
    *,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="JSON lines; or, as .csv or .tsv, the input with results added."
        ),
    ],
    template: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Build prompts from columns: '{subject}: {body}'."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send prompts as user messages.")] = False,
    system: System = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Give each row one of these labels, listed one a line."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", help="Stop after the first N rows. A later run can go on."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, replacing the output.")
    ] = False,
    encoding: Encoding = None,
    json: Annotated[bool, typer.Option("--json", help="Print a summary as JSON.")] = False,
    options: GenerationFlags,
    engine: EngineFlags,
) -> None:
    """Run every row of a file, and write the results in the same order.

    If it is stopped in any way, the same command goes on from there. A row that fails gets an
    error in place of its result, the others finish, and the exit status is 3.
    """
    from unpad.jobs.config import JobConfig
    from unpad.jobs.run import open_job

    config = JobConfig(
        template and checked_text(template, "--template"),
        system and checked_text(system, "--system"),
        chat,
        None if labels is None else _read_labels(labels, encoding),
        options,
    )
    if labels and options:
        terminal.warning(f"labels are scored, not generated; ignoring {', '.join(options)}")
    with ExitStack() as stack:
        with show_warnings():
            job = stack.enter_context(
                open_job(
                    model,
                    engine,
                    data,
                    out,
                    config,
                    encoding=encoding,
                    overwrite=overwrite,
                    limit=limit,
                )
            )
        done, rows = job.progress.resumed, job.progress.rows
        if done:
            terminal.note(f"{out} already holds {done:,} of {job.input_rows:,} rows")
        speed = _run(job, model, engine) if done < rows else {}
    failed, cut = job.progress.failed, job.progress.cut_short
    if json:
        counts = {"rows": rows, "resumed": done, "failed": failed, "cut_short": cut}
        terminal.write_json(counts | speed)
    if (left := job.input_rows - rows) and job.resumable:
        terminal.note(f"{left:,} rows are left. The same command without --limit goes on.")
    if cut:
        terminal.warning(
            f"{cut:,} of {rows:,} rows were cut short by the token limit, so their answers are "
            "incomplete (finish_reason is length). Raise --max-new-tokens or a row's own "
            "max_new_tokens or max_tokens, or else --context, and run again with --overwrite"
        )
    if failed:
        example = f". One is {job.first_error}" if job.first_error else ""
        terminal.error(f"{failed:,} of {rows:,} rows failed; see `error` in {out}{example}")
        raise typer.Exit(SOME_ROWS_FAILED)


def _run(job: "FileJob", model: str, engine: dict[str, Any]) -> dict[str, Any]:
    before = job.progress
    try:
        with loaded(model, engine) as llm, _progress(before) as show, each_warning_once():
            start = time.perf_counter()
            job.run(llm, show)
            seconds, stats = time.perf_counter() - start, llm.stats
    except (UnpadError, MemoryError, KeyboardInterrupt):
        if job.resumable and job.progress.written > before.written:
            terminal.note("The results so far are kept. The same command goes on from there.")
        raise
    rows = before.rows - before.resumed
    terminal.note(
        f"{rows:,} rows in {_duration(seconds)}, {rows / seconds:,.1f} rows/s; "
        f"{stats.tokens_computed:,} tokens computed, {stats.cached_tokens:,} reused "
        f"({llm.description})"
    )
    tokens = {"tokens_computed": stats.tokens_computed, "cached_tokens": stats.cached_tokens}
    return {"seconds": seconds, **tokens}


@contextmanager
def _progress(before: "Progress") -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal. Otherwise log lines, at intervals that double."""
    on_terminal = sys.stderr.isatty()
    start = last = time.monotonic()
    shown = before.finished
    pause = _REDRAW_SECONDS if on_terminal else _FIRST_LOG_SECONDS

    def show(now: "Progress") -> None:
        nonlocal last, shown, pause
        if time.monotonic() < last + pause:
            return
        last = time.monotonic()
        advance(now.finished - shown)
        shown = now.finished
        if not on_terminal:
            terminal.note(describe(now, last - start))
            pause = min(2 * pause, _LAST_LOG_SECONDS)

    remaining = before.rows - before.resumed
    with terminal.progress(f"{remaining:,} rows", remaining) as advance:
        yield show


def describe(progress: "Progress", seconds: float) -> str:
    line = f"{progress.finished:,} of {progress.rows:,} rows"
    if progress.failed:
        line += f", {progress.failed:,} failed"
    if rate := (progress.finished - progress.resumed) / seconds:
        left = _duration((progress.rows - progress.finished) / rate)
        line += f", {rate:,.1f} rows/s, {left} left"
    return line


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _read_labels(path: Path, encoding: str | None) -> tuple[str, ...]:
    """One a line, or a JSON array. `--encoding` describes the input, and perhaps this file too."""
    try:
        text = read_text_file(path)
    except DataError:
        if encoding is None:
            raise
        text = read_text_file(path, encoding)
    labels = [line.strip() for line in text.split("\n") if line.strip()]
    try:
        if isinstance(listed := jsonlib.loads(text), list):
            labels = listed
    except (ValueError, RecursionError) as error:
        if any(label == "[" or label.startswith('["') for label in labels):
            raise DataError(f"{path} looks like a JSON array, but is not one: {error}") from None
    if len(labels) < 2:
        raise DataError(f"{path} must list at least two labels, one a line")
    return tuple(labels)
