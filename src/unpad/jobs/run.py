"""Generates or labels every row of an input file into an output file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from unpad.config import EngineConfig
from unpad.datafiles import BadRow, Row
from unpad.errors import UnpadError
from unpad.frontend.client import Client
from unpad.frontend.preflight import download_checked
from unpad.jobs.config import JobConfig
from unpad.jobs.file_job import FileJob, MakeTask, output_path
from unpad.jobs.fingerprint import fingerprint
from unpad.jobs.formats import Format, choose_formats
from unpad.jobs.output import OutputFile, Status
from unpad.jobs.row_processor import Record, RowProcessor, record_head
from unpad.jobs.runner import RowTask, row_error
from unpad.jobs.validate import Input, validate_input, warn_of_unread_pictures
from unpad.options import whole_number


class BatchJob(FileJob[Format]):
    def __init__(
        self,
        source: Input,
        config: JobConfig,
        output: OutputFile[Format],
        model: str,
        job: Mapping[str, Any],
        limit: int | None,
    ) -> None:
        self._config, self._model = config, model
        super().__init__(source, output, job, limit)

    def _task_maker(self, client: Client) -> MakeTask:
        warn_of_unread_pictures(self._source, self._config, client.inputs.vision is not None)
        return partial(self._task, RowProcessor(client, self._model, self._config, self._source))

    def _task(self, processor: RowProcessor, item: Row | BadRow, number: int) -> RowTask[bytes]:
        item, prefix = self._with_prefix(item, number, self._output.format.prefix)
        task = processor.task(self._source.with_prompt(item), number)

        def finish(results: list[Any] | UnpadError) -> bytes:
            record = task.finish(results)
            rest = {name: record[name] for name in record if name not in ("id", "custom_id")}
            written = prefix + self._output.format.suffix(rest)
            self._count(item, self._output.format.status(written))
            if (cause := record.get("error")) is not None:
                message = cause["message"] if isinstance(cause, dict) else cause
                self.first_error = self.first_error or message
            return written

        again = partial(self._task, processor, item, number)
        return RowTask(task.requests, finish, len(prefix), again)

    def _count(self, item: Row | BadRow, status: Status) -> None:
        self._failed += status.failed
        if status.at_limit:
            self._cut_short += status.has_calls or self._config.is_constrained(item)

    def _begins(self, record: bytes, row: tuple[int, Row | BadRow]) -> bool:
        (number, item), out_format = row, self._output.format
        ways = out_format.prefix, out_format.released_prefix
        return any(record.startswith(self._with_prefix(item, number, way)[1]) for way in ways)

    def _with_prefix(
        self, item: Row | BadRow, number: int, prefix: Callable[[Row | BadRow, Record], bytes]
    ) -> tuple[Row | BadRow, bytes]:
        """A row whose own values cannot be written becomes a bad row."""
        is_openai = self._config.is_openai(item, self._source.is_openai)
        try:
            return item, prefix(item, record_head(item, number, is_openai))
        except Exception as error:
            bad = BadRow(item.place, str(row_error(error)))
            is_openai = self._config.is_openai(bad, self._source.is_openai)
            return bad, prefix(bad, record_head(bad, number, is_openai))


@contextmanager
def open_job(
    model: str,
    arguments: Mapping[str, Any],
    data: Path,
    out: Path,
    config: JobConfig,
    *,
    encoding: str | None = None,
    overwrite: bool = False,
    limit: int | None = None,
) -> Iterator[BatchJob]:
    """Validates the job and finds where to resume, before the model is loaded."""
    limit = None if limit is None else whole_number("--limit", limit, 1)
    source = validate_input(data, config, encoding)
    out = output_path(out, source)
    with OutputFile(out, choose_formats(out, source, config), overwrite) as output:
        output.earlier_job()  # its errors come before the download
        check = partial(RowProcessor, model=model, config=config, source=source)
        download_checked(model, EngineConfig(**arguments), check)
        flags = {"encoding": encoding, **config.flags}
        job = fingerprint(model, arguments, source.data.path, flags, pictures=source.has_pictures)
        yield BatchJob(source, config, output, model, job, limit)
