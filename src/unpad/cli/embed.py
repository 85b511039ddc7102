from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from unpad.cli import terminal
from unpad.cli.flags import Encoding, EngineFlags, Model
from unpad.cli.job_display import Limit, Overwrite, Summary, run_job
from unpad.cli.loading import show_warnings
from unpad.cli.text_input import checked_text


def embed(
    model: Model,
    data: Annotated[
        Path, typer.Argument(metavar="INPUT", help="JSONL, JSON, CSV, Parquet or lines of text.")
    ],
    *,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .npy, .jsonl or .parquet file.")],
    column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column to embed. Default: text, or prompt."),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Build texts from columns: '{title}: {body}'."),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Put before each text, such as 'passage: '."),
    ] = None,
    prompt_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One of the checkpoint's prompts, such as query."),
    ] = None,
    dimensions: Annotated[
        int | None, typer.Option(metavar="N", help="Keep the first N values of each embedding.")
    ] = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    encoding: Encoding = None,
    json: Summary = False,
    engine: EngineFlags,
) -> None:
    """Embed every row of a file, in the same order.

    If it is stopped in any way, the same command goes on from there. A row that fails gets an
    error, or NaN in a .npy file, the others finish, and the exit status is 3.
    """
    from unpad.jobs.embed_config import EmbedConfig
    from unpad.jobs.embedding import open_embedding_job

    config = EmbedConfig(
        template and checked_text(template, "--template"),
        column,
        prompt and checked_text(prompt, "--prompt"),
        prompt_name,
        dimensions,
    )
    opening = open_embedding_job(
        model, engine, data, out, config, encoding=encoding, overwrite=overwrite, limit=limit
    )
    with ExitStack() as stack:
        with show_warnings():
            job, max_tokens = stack.enter_context(opening)
        speed = run_job(job, model, engine, out)
    rows, done = job.progress.rows, job.progress.resumed
    failed, cut = job.progress.failed, job.progress.cut_short
    if json:
        counts = {"rows": rows, "resumed": done, "failed": failed, "truncated": cut}
        terminal.write_json(counts | speed)
    if cut:
        among = f"{rows:,}" if job.keeps_status or not done else f"this run's {rows - done:,}"
        terminal.warning(
            f"{cut:,} of {among} texts {'are' if cut > 1 else 'is'} longer than "
            f"{max_tokens:,} tokens, and cut to that length"
        )
    if failed:
        where = f"see `error` in {out}" if job.keeps_status else f"they are NaN in {out}"
        example = f". One is {job.first_error}" if job.first_error else ""
        terminal.error(f"{failed:,} of {rows:,} rows failed; {where}{example}")
        raise typer.Exit(terminal.SOME_FAILED)
