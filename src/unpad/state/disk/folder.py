"""A private folder of files, bounded in size, which several processes may share.

There is no index on disk to go wrong: a file's name says what it holds, and its modification time
when it was last used. A writer locks the folder, makes room, and renames a whole file into place.
Nothing is synced, since the checksum catches what a power cut leaves.
"""

import fcntl
import heapq
import logging
import os
import re
import stat
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from errno import ENOSPC, EPERM
from functools import partial
from pathlib import Path
from typing import NamedTuple

from unpad.backends.base import Fill
from unpad.errors import OptionError
from unpad.state.disk import file_format
from unpad.state.disk.file_format import DamagedError

logger = logging.getLogger("unpad")

MAX_FILES = 100_000  # each takes about 500 bytes of memory
_SUBFOLDER = "unpad-prefix-cache"
_SUFFIX = ".unpad"
_OURS = re.compile(rf"([0-9a-f]{{26,}}){re.escape(_SUFFIX)}")
_UNFINISHED = f"unfinished{_SUFFIX}"
_BLOCK_BYTES = 4096
_LOCK_SECONDS = 5.0
_SPARE_BYTES = 1 << 30  # of the disk, left for others; a fiftieth of a small disk
_LISTING_SHARE = 0.05  # of the time, at most, spent on noticing other processes' files


class _File(NamedTuple):
    used_at: int  # nanoseconds; another process may have used it since
    size: int


class Folder:
    """Names are at least 26 hexadecimal digits. Any thread may read; one at a time writes."""

    def __init__(self, cache_dir: str, limit: int) -> None:
        self.path = Path(cache_dir, _SUBFOLDER)
        self.limit = limit
        self.kept: set[str] = set()  # this process does not evict these
        self._mutex = threading.Lock()  # for the index, which is the next four
        self._files: dict[str, _File] = {}
        self._names: list[str] = []  # sorted
        self._total = 0
        self._by_age: list[tuple[int, str]] = []  # a heap; a file may have been used since
        self._listed: tuple[int, int] | None = None  # the folder's inode and time, as indexed
        self._next_listing = 0.0
        self._is_locked = False
        self._warned: set[str] = set()
        try:
            with self._opened() as folder:
                self._list(folder)
        except OSError as error:
            if error.errno != ENOSPC:
                raise OptionError(f"cache_dir cannot hold {self.path}: {error.strerror}") from None
            self.warn("write", error)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def neighbours(self, name: str) -> list[str]:
        """The names on either side of this one, among which is the one that shares most with it."""
        with self._mutex:
            index = bisect_left(self._names, name)
            return self._names[max(index - 1, 0) : index + 1]

    def refresh(self) -> None:
        """Notices what other processes have added and removed."""
        if self._is_locked or (start := time.monotonic()) < self._next_listing:
            return
        with suppress(OSError), self._opened() as folder:
            began = time.thread_time()
            if self._list(folder):
                self._next_listing = start + (time.thread_time() - began) / _LISTING_SHARE

    def read(self, name: str, label: bytes, size: int, receive: Callable[[Fill], None]) -> bool:
        """As file_format.read. False if the file is gone, or was damaged and has been removed."""
        try:
            with self._opened() as folder, open(name + _SUFFIX, "rb", opener=_in(folder)) as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
                    raise DamagedError("another user could have written it")
                file_format.read(file, label, size, receive)
            return True
        except (OSError, DamagedError) as error:
            if not isinstance(error, FileNotFoundError):
                self.warn("read", error)
            self.remove([name])
            return False

    def write(
        self,
        name: str,
        label: bytes,
        size: int,
        pieces: Iterable[memoryview],
        used_at: int,
        keep: Container[str] = (),
        replaces: Iterable[str] = (),
    ) -> bool:
        """False if there is no room without evicting a file of `keep`. May raise OSError."""
        needed = _whole_blocks(file_format.file_size(label, size))
        with self._locked() as folder:
            disk = os.fstatvfs(folder)
            spare = min(_SPARE_BYTES, disk.f_blocks * disk.f_frsize // 50)
            is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < needed + spare
            limit = min(self.limit, self._total) if is_full else self.limit
            if needed > limit or not self._evict(folder, limit - needed, keep):
                if is_full:
                    raise OSError(ENOSPC, os.strerror(ENOSPC))
                return False
            with open(_UNFINISHED, "xb", opener=_in(folder)) as file:
                file_format.write(file, label, size, pieces)
            os.utime(_UNFINISHED, ns=(used_at, used_at), dir_fd=folder)
            os.replace(_UNFINISHED, name + _SUFFIX, src_dir_fd=folder, dst_dir_fd=folder)
            with self._mutex:
                self._drop(name)
                insort(self._names, name)
                self._record(name, _File(used_at, needed))
            self.remove(replaces)
        return True

    def touch(self, times: Iterable[tuple[str, int]]) -> None:
        """Records when these files were used, and notices those that are gone."""
        with self._opened() as folder:
            for name, used_at in times:
                try:
                    os.utime(name + _SUFFIX, ns=(used_at, used_at), dir_fd=folder)
                except FileNotFoundError:
                    with self._mutex:
                        self._drop(name)

    def remove(self, names: Iterable[str]) -> None:
        for name in filter(self.__contains__, names):
            with suppress(OSError), self._opened() as folder:
                os.unlink(name + _SUFFIX, dir_fd=folder)
            with self._mutex:
                self._drop(name)

    def trim(self) -> None:
        """Brings the folder within its limit, which may be lower than the last process's."""
        with self._locked() as folder:
            self._evict(folder, self.limit, ())

    def warn(self, action: str, error: Exception) -> None:
        """Once for each action, since every prompt may meet the same fault."""
        if action not in self._warned:
            self._warned.add(action)
            cause = getattr(error, "strerror", None) or error
            logger.warning(
                f"Cannot {action} a file of the prefix cache in {self.path}: {cause}. "
                "Prompts that need it are computed again."
            )

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Opened and checked for each use, since it may be deleted or swapped at any time."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            folder = os.open(self.path, flags)
        except FileNotFoundError:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            folder = os.open(self.path, flags)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid():
                raise PermissionError(EPERM, "it belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(folder, 0o700)
            yield folder
        finally:
            os.close(folder)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with self._opened() as folder:
            _lock(folder)
            try:
                self._list(folder)
                self._is_locked = True
                _remove_unfinished(folder)  # of a process that was killed
                yield folder
            finally:
                try:
                    if self._is_locked:
                        _remove_unfinished(folder)
                        # The system's own timestamps may be too coarse to show the change.
                        os.utime(folder, ns=(time.time_ns(),) * 2)
                        self._listed = _version(folder)
                finally:
                    self._is_locked = False
                    fcntl.flock(folder, fcntl.LOCK_UN)  # a forked child may share the descriptor

    def _list(self, folder: int) -> bool:
        """Updates the index, if the folder has changed."""
        with self._mutex:
            if (version := _version(folder)) == self._listed:
                return False
            found = {match[1] for match in map(_OURS.fullmatch, os.listdir(folder)) if match}
            for name in self._files.keys() - found:
                self._drop(name)
            for name in found - self._files.keys():
                if file := _examine(folder, name):
                    self._names.append(name)
                    self._record(name, file)
            self._names.sort()
            self._listed = version
            return True

    def _evict(self, folder: int, limit: int, keep: Container[str]) -> bool:
        passed: list[tuple[int, str]] = []
        while self._total > limit or len(self._files) >= MAX_FILES:
            if (oldest := self._pop_oldest()) is None:
                break
            used_at, name = oldest
            if name in keep or name in self.kept:
                passed.append(oldest)
            elif (file := _examine(folder, name)) and file.used_at > used_at:
                self._push([(file.used_at, name)])
            else:
                if file:
                    with suppress(FileNotFoundError):
                        os.unlink(name + _SUFFIX, dir_fd=folder)
                with self._mutex:
                    self._drop(name)
        self._push(passed)
        return self._total <= limit and len(self._files) < MAX_FILES

    def _pop_oldest(self) -> tuple[int, str] | None:
        with self._mutex:
            while self._by_age:
                if (oldest := heapq.heappop(self._by_age))[1] in self._files:
                    return oldest
        return None

    def _push(self, files: Iterable[tuple[int, str]]) -> None:
        with self._mutex:
            for file in files:
                heapq.heappush(self._by_age, file)

    def _record(self, name: str, file: _File) -> None:
        self._files[name] = file
        self._total += file.size
        heapq.heappush(self._by_age, (file.used_at, name))
        if len(self._by_age) > 2 * len(self._files):  # most are of files that are gone
            self._by_age = sorted((it.used_at, name) for name, it in self._files.items())

    def _drop(self, name: str) -> None:
        if file := self._files.pop(name, None):
            del self._names[bisect_left(self._names, name)]
            self._total -= file.size


def _in(folder: int) -> Callable[[str, int], int]:
    """An opener that follows no link, does not wait for a named pipe, and makes private files."""
    open_there = partial(os.open, mode=0o600, dir_fd=folder)
    return lambda name, flags: open_there(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _lock(folder: int) -> None:
    """Polls, so that a process that is stopped while it holds the lock cannot hang this one."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process holds the folder's lock")


def _version(folder: int) -> tuple[int, int]:
    status = os.fstat(folder)
    return status.st_ino, status.st_mtime_ns


def _examine(folder: int, name: str) -> _File | None:
    with suppress(FileNotFoundError):
        status = os.stat(name + _SUFFIX, dir_fd=folder, follow_symlinks=False)
        if stat.S_ISREG(status.st_mode):
            return _File(status.st_mtime_ns, _whole_blocks(status.st_size))
    return None


def _remove_unfinished(folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(_UNFINISHED, dir_fd=folder)


def _whole_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
