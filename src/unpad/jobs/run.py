"""Runs a job from an input file to an output file."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from unpad.datafiles import BadRow, Row
from unpad.errors import OptionError, UnpadError
from unpad.jobs.config import JobConfig
from unpad.jobs.fingerprint import fingerprint
from unpad.jobs.formats import Format, choose_format
from unpad.jobs.output import OutputFile
from unpad.jobs.row_processor import RowProcessor, record_head
from unpad.jobs.runner import OrderedRunner, RowTask
from unpad.jobs.validate import Input, validate_input
from unpad.llm import LLM


@dataclass(frozen=True)
class Progress:
    rows: int
    resumed: int  # done by earlier runs
    finished: int  # `finished`, `written` and `failed` include earlier runs
    written: int
    failed: int


class FileJob:
    def __init__(
        self, source: Input, config: JobConfig, out_format: Format, output: OutputFile, model: str
    ) -> None:
        self._source, self._config, self._format, self._output = source, config, out_format, output
        self._model = model
        output.recover(self._prefix(item, number) for number, item in enumerate(source.items()))
        self.resumable = output.resumable
        self.progress = Progress(source.rows, output.rows, output.rows, output.rows, output.failed)
        self._failed = output.failed
        self.first_error: str | None = None  # of this run

    def run(self, llm: LLM, on_progress: Callable[[Progress], None]) -> None:
        source, output, start = self._source, self._output, self.progress.resumed
        processor = RowProcessor(llm._client, self._model, self._config, source)
        output.begin()
        rest = islice(enumerate(source.items()), start, None)
        runner = OrderedRunner(llm._client, (self._task(processor, item, n) for n, item in rest))
        with closing(runner.results()) as results:
            for records in results:
                output.append(records)
                self.progress = replace(
                    self.progress,
                    finished=start + runner.finished,
                    written=self.progress.written + len(records),
                    failed=self._failed,
                )
                on_progress(self.progress)
        output.sync()

    def _task(self, processor: RowProcessor, item: Row | BadRow, number: int) -> RowTask[bytes]:
        prefix = self._prefix(item, number)
        task = processor.task(self._source.with_prompt(item), number)

        def finish(results: list[Any] | UnpadError) -> bytes:
            record = task.finish(results)
            if (cause := record.get("error")) is not None:
                self._failed += 1
                message = cause["message"] if isinstance(cause, dict) else cause
                self.first_error = self.first_error or message
            rest = {name: record[name] for name in record if name not in ("id", "custom_id")}
            return prefix + self._format.suffix(rest)

        return RowTask(task.requests, finish, len(prefix))

    def _prefix(self, item: Row | BadRow, number: int) -> bytes:
        is_openai = self._config.is_openai(item, self._source.is_openai)
        return self._format.prefix(item, record_head(item, number, is_openai))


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
) -> Iterator[FileJob]:
    """Validates the job and finds where to resume, before the model is loaded."""
    source, out = validate_input(data, config, encoding), out.expanduser()
    if os.path.exists(out) and out.samefile(source.data.path):
        raise OptionError(f"--out is the input itself, {data}; name another file")
    out_format = choose_format(out, source, config)
    job = fingerprint(model, arguments, source.data.path, encoding, config)
    with OutputFile(out, out_format, job, overwrite) as output:
        yield FileJob(source, config, out_format, output, model)
