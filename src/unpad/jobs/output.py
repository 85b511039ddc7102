"""The output file, which is also the record of how far a job has come.

FILE.resume holds the job's fingerprint. It is written once, while the output is empty, and the
output is append-only. So the two cannot disagree, and a crash leaves at worst a partial last
record.
"""

import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, Protocol, Self, TypeVar

from unpad.errors import DataError, OptionError, UnpadError

T = TypeVar("T")

FORMAT_VERSION = 1
_SYNC_SECONDS = 5.0
START_AGAIN = "use another --out, or --overwrite to start again"


class Status(NamedTuple):
    """How a written row ended."""

    failed: bool
    at_limit: bool  # of tokens
    has_calls: bool = False


class RecordFormat(Protocol):
    """What resuming needs to know of a file's format."""

    header: bytes  # of a new file; it may be empty

    def has_header(self, header: bytes) -> bool:
        """Whether a file that starts so is in this format."""

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        """The header, if the format has one, and then the complete records."""

    def status(self, record: bytes) -> Status:
        """Raises ValueError if unpad did not write the record."""


F = TypeVar("F", bound=RecordFormat)


class OutputFile(Generic[F]):
    """Nothing in an existing file changes before `begin`."""

    def __init__(
        self, path: Path, formats: Sequence[F], overwrite: bool, name: Path | None = None
    ) -> None:
        """A new file takes the first of `formats`, and a resumed one keeps its own.

        `name` is the user's --out, if the records gather in another file.
        """
        self.format = formats[0]
        self._path, self._formats, self._overwrite = path, formats, overwrite
        self._name = name or path
        self._state = Path(f"{os.path.realpath(self._name)}.resume")
        self._size = 0  # bytes of complete records
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._unused = not os.path.lexists(self._path)
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self.resumable = stat.S_ISREG(os.fstat(self._file).st_mode)
        try:
            if self.resumable:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._file)
            raise OptionError(f"another job is writing {self._name}") from None
        except OSError:
            pass  # some network file systems have no locks
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            if self._unused:
                self._path.unlink()
        with suppress(OSError):
            os.close(self._file)

    def earlier_job(self) -> dict[str, Any] | None:
        """The fingerprint of the job to resume, if there is one."""
        if self._overwrite or not self.resumable or not self._has_results():
            return None
        try:
            state = json.loads(self._state.read_bytes())
            if (version := state["format_version"]) != FORMAT_VERSION:
                raise DataError(
                    f"{self._state} has format version {version!r:.20}, but this release reads "
                    f"{FORMAT_VERSION}; finish with the release that began it, {START_AGAIN}"
                )
            return dict(state["job"])
        except FileNotFoundError:
            raise OptionError(
                f"{self._name} exists, and no {self._state.name} says what wrote it; {START_AGAIN}"
            ) from None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise DataError(f"{self._state} is damaged or unreadable; {START_AGAIN}") from None

    def recover(
        self, job: Mapping[str, Any], rows: Iterator[T], begins: Callable[[bytes, T], bool]
    ) -> Iterator[tuple[T, Status]]:
        """Yields the finished rows. `begins` says whether a record starts as its row's must."""
        self._job = job
        if (earlier := self.earlier_job()) is None:
            return
        if changed := [name for name in {**job, **earlier} if earlier.get(name) != job.get(name)]:
            raise OptionError(
                f"{self._name} holds results for a different {' and '.join(changed)}; "
                f"repeat the command that began it, {START_AGAIN}"
            )
        yield from self._finished(rows, begins)

    def begin(self, rows: int) -> None:
        """`rows` is how many the file will hold at the end of this run."""
        with self._writing():
            if self.resumable and os.fstat(self._file).st_size != self._size:
                os.ftruncate(self._file, self._size)
                os.fsync(self._file)
            if self.resumable and not self._size:
                self._write_state()
        self._unused = False
        if not self._size:
            self.append([self.format.header])

    def append(self, records: Sequence[bytes]) -> None:
        data, written = memoryview(b"".join(records)), 0
        with self._writing():
            try:
                while written < len(data):
                    written += os.write(self._file, data[written:])
            except OSError:
                whole = max(n for n in accumulate(map(len, records), initial=0) if n <= written)
                with suppress(OSError):  # if this fails, the next run truncates
                    os.ftruncate(self._file, self._size + whole)
                raise
        self._size += written
        if written and time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            if self.resumable:
                os.fsync(self._file)
                if not os.fstat(self._file).st_nlink:
                    raise DataError(f"{self._path} was deleted or replaced while it was written")
        self._synced = time.monotonic()

    def finish(self, rows: int, *, is_whole: bool) -> None:
        """For formats that need more than records. `is_whole` if no row of the input is left."""

    def _has_results(self) -> bool:
        return os.fstat(self._file).st_size > 0

    def _finished(
        self, rows: Iterator[T], begins: Callable[[bytes, T], bool]
    ) -> Iterator[tuple[T, Status]]:
        with self._writing(), self._path.open("rb") as file:
            records = self.format.records(file)
            if self.format.header and (header := next(records, None)):
                if not (fitting := [it for it in self._formats if it.has_header(header)]):
                    raise self._edited("its header")
                self.format, self._size = fitting[0], len(header)
            for number, record in enumerate(records, 1):
                try:
                    if (row := next(rows, None)) is None or not begins(record, row):
                        raise ValueError
                    status = self.format.status(record)
                except (ValueError, RecursionError):
                    raise self._edited(f"result {number:,}") from None
                self._size += len(record)
                yield row, status

    def _write_state(self) -> None:
        # No rename is needed: the file is not read while the output is empty.
        with self._state.open("w", encoding="ascii") as file:
            json.dump({"format_version": FORMAT_VERSION, "job": self._job}, file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())

    def _edited(self, part: str) -> DataError:
        return DataError(f"{self._name} was changed after {part} was written; {START_AGAIN}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = error.filename or self._path
            raise UnpadError(f"cannot write {name}: {error.strerror or error}") from error
