"""What every job from a file to a file does: finds where to resume, and writes rows in order."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Generic

from unpad.datafiles import BadRow, Row
from unpad.errors import OptionError
from unpad.frontend.client import Client
from unpad.jobs.output import F, OutputFile, Status
from unpad.jobs.runner import OrderedRunner, RowTask
from unpad.jobs.validate import Input
from unpad.llm import LLM

MakeTask = Callable[[Row | BadRow, int], RowTask[bytes]]  # from a row and its index


@dataclass(frozen=True)
class Progress:
    rows: int
    resumed: int  # done by earlier runs
    finished: int  # this and the rest include earlier runs
    written: int
    failed: int
    cut_short: int = 0  # constrained answers, tool calls or embedded texts that met a token limit


class FileJob(ABC, Generic[F]):
    def __init__(
        self, source: Input, output: OutputFile[F], job: Mapping[str, Any], limit: int | None
    ) -> None:
        """`job` is its fingerprint."""
        self._source, self._output = source, output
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
        task = self._task_maker(llm._client)
        output.begin(self.progress.rows)
        stop = self.progress.rows if self.progress.rows < source.rows else None
        tasks = (task(item, n) for n, item in islice(enumerate(source.items()), start, stop))
        # A model with an encoder has no prefix cache.
        by_prefix = not llm._client.capacity.sizer.footprint.encoder
        runner = OrderedRunner(llm._client, tasks, by_prefix=by_prefix)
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

    def finish(self) -> None:
        """Completes the output, once this run or earlier ones have written the rows."""
        self._output.finish(self.progress.rows, is_whole=self.progress.rows == self.input_rows)

    def _count(self, item: Row | BadRow, status: Status) -> None:
        self._failed += status.failed
        self._cut_short += status.at_limit

    @abstractmethod
    def _task_maker(self, client: Client) -> MakeTask:
        """Raises for settings that do not suit the model. Its tasks count their rows."""

    @abstractmethod
    def _begins(self, record: bytes, row: tuple[int, Row | BadRow]) -> bool:
        """Whether a stored record starts as this row's must."""


def output_path(out: Path, source: Input) -> Path:
    if os.path.exists(out := out.expanduser()) and out.samefile(source.data.path):
        raise OptionError(f"--out is the input itself, {source.data.path}; name another file")
    return out
