"""Embeds every row of an input file into an output file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.datafiles import BadRow, Row
from unpad.errors import DataError, OptionError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.embeddings import Embed
from unpad.frontend.preflight import download_checked
from unpad.jobs.config import row_id
from unpad.jobs.embed_config import EmbedConfig
from unpad.jobs.file_job import FileJob, MakeTask, output_path
from unpad.jobs.fingerprint import fingerprint
from unpad.jobs.formats import warn_of_json_lines
from unpad.jobs.output import OutputFile, Status
from unpad.jobs.parquet_output import ParquetFile, check_parquet_path
from unpad.jobs.runner import RowTask, row_error
from unpad.jobs.validate import Input
from unpad.jobs.vector_formats import Npy, NpyFile, VectorLines
from unpad.models.preview import muted_log
from unpad.options import whole_number

_MAX_WARNINGS = 20

logger = logging.getLogger("unpad")


class EmbeddingJob(FileJob[VectorLines | Npy]):
    def __init__(
        self,
        source: Input,
        config: EmbedConfig,
        output: OutputFile[Any],
        job: Mapping[str, Any],
        limit: int | None,
    ) -> None:
        self._config, self._in_table, self._warnings = config, source.data.format == "csv", 0
        self.keeps_status: bool = output.format.keeps_status
        super().__init__(source, output, job, limit)

    def _task_maker(self, client: Client) -> MakeTask:
        return partial(self._task, self._config.task(client))

    def _task(self, embed: Embed, item: Row | BadRow, number: int) -> RowTask[bytes]:
        item, prefix = self._with_prefix(item, number)
        place, cut_before = f"{item.place}: ", embed.cut
        try:
            if isinstance(item, BadRow):
                raise DataError(item.cause)
            requests = embed.requests([self._config.text(item, in_table=self._in_table)])
        except BaseException as error:
            record = prefix + self._failure(place, row_error(error))
            return RowTask((), lambda _: record)
        was_cut = embed.cut > cut_before

        def finish(results: list[Any] | UnpadError) -> bytes:
            if isinstance(results, UnpadError):
                return prefix + self._failure(place, results)
            self._count(item, Status(failed=False, at_limit=was_cut))
            return prefix + self._output.format.embedded(results[0], was_cut)

        return RowTask(requests, finish, len(prefix), partial(self._task, embed, item, number))

    def _failure(self, place: str, error: UnpadError) -> bytes:
        message = place + str(error).removeprefix(place)
        self._failed += 1
        self.first_error = self.first_error or message
        if not self.keeps_status and self._warnings < _MAX_WARNINGS:
            self._warnings += 1
            logger.warning(message)
        return self._output.format.failed(message)

    def _begins(self, record: bytes, row: tuple[int, Row | BadRow]) -> bool:
        return record.startswith(self._with_prefix(row[1], row[0])[1])

    def _with_prefix(self, item: Row | BadRow, number: int) -> tuple[Row | BadRow, bytes]:
        """A row whose id cannot be written becomes a bad row."""
        prefix = self._output.format.prefix
        try:
            return item, prefix(item, {"id": row_id(item, number)})
        except Exception as error:
            return BadRow(item.place, str(row_error(error))), prefix(item, {"id": number})


@contextmanager
def open_embedding_job(
    model: str,
    arguments: Mapping[str, Any],
    data: Path,
    out: Path,
    config: EmbedConfig,
    *,
    encoding: str | None = None,
    overwrite: bool = False,
    limit: int | None = None,
) -> Iterator[tuple[EmbeddingJob, int]]:
    """Validates the job and finds where to resume, before the model is loaded.

    Yields the job, and the number of tokens at which a text is cut.
    """
    limit = None if limit is None else whole_number("--limit", limit, 1)
    kind, engine = _output_kind(out.expanduser()), EngineConfig(**arguments)
    source, config = config.validate_input(data, encoding)
    out = output_path(out, source)
    if out.is_file():  # its errors come before the download, which the width needs
        with _output(kind, out, 1, overwrite) as trial:
            trial.earlier_job()
    download_checked(model, engine, config.task)
    with muted_log():
        width, max_tokens = _sizes(config.task(Client(model, engine, open_checkpoint)))
    with _output(kind, out, width, overwrite) as output:
        flags = {"encoding": encoding, **asdict(config)}
        job = fingerprint(model, arguments, source.data.path, flags, embeds=True)
        job |= {"command": "embed", "output format": kind}
        yield EmbeddingJob(source, config, output, job, limit), max_tokens


def _sizes(task: Embed) -> tuple[int, int]:
    return task.width, task.max_tokens


def _output_kind(out: Path) -> str:
    suffix = out.suffix.lower()
    if suffix == ".parquet":
        check_parquet_path(out)
    if suffix in (".npy", ".parquet"):
        return suffix
    is_stream = out.exists() and (not out.is_file() or out.parts[1:2] == ("dev",))
    if suffix not in (".jsonl", ".ndjson", ".json") and not is_stream:
        raise OptionError(f"cannot write embeddings to {out}; name it .npy, .jsonl or .parquet")
    warn_of_json_lines(out)
    return ".jsonl"


def _output(kind: str, out: Path, width: int, overwrite: bool) -> OutputFile[Any]:
    if kind == ".parquet":
        return ParquetFile(out, width, overwrite)
    if kind == ".npy":
        return NpyFile(out, [Npy(width)], overwrite)
    return OutputFile(out, [VectorLines(width)], overwrite)
