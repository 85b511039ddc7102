import json as jsonlib
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from unpad.cli import terminal
from unpad.cli.flags import Encoding, EngineFlagsWithAdapters, GenerationFlags, Model, System
from unpad.cli.job_display import Limit, Overwrite, Summary, run_job
from unpad.cli.loading import show_warnings
from unpad.cli.text_input import checked_text, read_text_file
from unpad.errors import DataError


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
    image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="A column of pictures' paths. Default: image, with no template."
        ),
    ] = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    encoding: Encoding = None,
    json: Summary = False,
    options: GenerationFlags,
    engine: EngineFlagsWithAdapters,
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
        tuple(image or ()),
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
        speed = run_job(job, model, engine, out)
    rows, done = job.progress.rows, job.progress.resumed
    failed, cut = job.progress.failed, job.progress.cut_short
    if json:
        counts = {"rows": rows, "resumed": done, "failed": failed, "cut_short": cut}
        terminal.write_json(counts | speed)
    if cut:
        terminal.warning(
            f"{cut:,} of {rows:,} rows were cut short by the token limit, so their answers are "
            "incomplete (finish_reason is length). Raise --max-new-tokens or a row's own "
            "max_new_tokens or max_tokens, or else --context, and run again with --overwrite"
        )
    if failed:
        example = f". One is {job.first_error}" if job.first_error else ""
        terminal.error(f"{failed:,} of {rows:,} rows failed; see `error` in {out}{example}")
        raise typer.Exit(terminal.SOME_FAILED)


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
