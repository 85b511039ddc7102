"""Runs a job from an input file to an output file."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from unpad.config import EngineConfig
from unpad.datafiles import BadRow, Row
from unpad.errors import OptionError, UnpadError
from unpad.frontend.preflight import download_checked
from unpad.jobs.config import JobConfig
from unpad.jobs.fingerprint import fingerprint
from unpad.jobs.formats import Status, choose_formats
from unpad.jobs.output import OutputFile
from unpad.jobs.row_processor import Record, RowProcessor, record_head
from unpad.jobs.runner import OrderedRunner, RowTask, row_error
from unpad.jobs.validate import Input, validate_input
from unpad.llm import LLM
from unpad.options import whole_number


@dataclass(frozen=True)
class Progress:
    rows: int
    resumed: int  # done by earlier runs
    finished: int  # this and the rest include earlier runs
    written: int
    failed: int
    cut_short: int = 0  # answers to a schema or the like, and tool calls, that ran out of tokens


class FileJob:
    def __init__(
        self,
        source: Input,
        config: JobConfig,
        output: OutputFile,
        model: str,
        job: Mapping[str, Any],
        limit: int | None,
    ) -> None:
        self._source, self._config, self._output, self._model = source, config, output, model
        self._failed = self._cut_short = done = 0
        for (_, item), status in output.recover(job, enumerate(source.items()), self._begins):
            self._count(item, status)
            done += 1
        self.resumable, self.input_rows = output.resumable, source.rows
        rows = max(min(source.rows, limit or source.rows), done)
        self.progress = Progress(rows, done, done, done, self._failed, self._cut_short)
        self.first_error: str | None = None  # of this run

    def run(self, llm: LLM, on_progress: Callable[[Progress], None]) -> None:
        source, output, start = self._source, self._output, self.progress.resumed
        processor = RowProcessor(llm._client, self._model, self._config, source)
        output.begin()
        stop = self.progress.rows if self.progress.rows < source.rows else None
        rest = islice(enumerate(source.items()), start, stop)
        runner = OrderedRunner(llm._client, (self._task(processor, item, n) for n, item in rest))
        with closing(runner.results()) as results:
            for records in results:
                output.append(records)
                self.progress = replace(
                    self.progress,
                    finished=start + runner.finished,
                    written=self.progress.written + len(records),
                    failed=self._failed,
                    cut_short=self._cut_short,
                )
                on_progress(self.progress)
        output.sync()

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
) -> Iterator[FileJob]:
    """Validates the job and finds where to resume, before the model is loaded."""
    limit = None if limit is None else whole_number("--limit", limit, 1)
    source, out = validate_input(data, config, encoding), out.expanduser()
    if os.path.exists(out) and out.samefile(source.data.path):
        raise OptionError(f"--out is the input itself, {data}; name another file")
    with OutputFile(out, choose_formats(out, source, config), overwrite) as output:
        output.earlier_job()  # its errors come before the download
        check = partial(RowProcessor, model=model, config=config, source=source)
        download_checked(model, EngineConfig(**arguments), check)
        job = fingerprint(model, arguments, source.data.path, encoding, config)
        yield FileJob(source, config, output, model, job, limit)
