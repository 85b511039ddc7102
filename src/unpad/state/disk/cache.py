"""Saves one model's snapshots to a folder, and reads them back into pages and slots."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unpad.backends.base import StateAccess
from unpad.ragged import NOWHERE, PAGE_TOKENS, pages_for
from unpad.state.disk.names import Entry, Names, Search, closest, shorter_names
from unpad.state.disk.writer import DiskThread, Job, Writer
from unpad.state.prefix_cache import PrefixKey
from unpad.state.store import SequenceState, StateStore

MAX_UNWRITTEN = 256  # snapshots
_BYTES_PER_READER = 4 << 20  # a smaller share is not worth starting a thread for


@dataclass(eq=False)
class Restore:
    """A state that is being read. Until then, its new pages and its slot hold anything."""

    state: SequenceState
    entries: list[Entry]
    unread: deque[Entry]
    damaged: bool = False


class _Unwritten(NamedTuple):
    key: PrefixKey
    snapshot: SequenceState  # keeps its pages and slot from being overwritten
    job: Job


class DiskCache:
    """Only the engine's thread calls it."""

    def __init__(
        self,
        store: StateStore,
        access: StateAccess,
        writer: Writer,
        identity: bytes,
        readers: int = 1,
        is_current: Callable[[], bool] = lambda: True,
    ) -> None:
        """`identity` is a hash of all that the bits depend on, but for the PrefixKey. It still
        describes the model as long as `is_current` says so."""
        self.writer = writer
        self._store, self._access, self._folder = store, access, writer.folder
        self._identity, self._readers, self._is_current = identity, readers, is_current
        self._unwritten: deque[_Unwritten] = deque()

    def search(self, key: PrefixKey, held: int) -> Search:
        self._folder.refresh()
        return Search(self._folder, self._store, Names(self._identity, key), held)

    def read(self, restore: Restore, deadline: float) -> None:
        """Reads files until none is left, or `time.monotonic` passes the deadline. Damage does not
        end it: the other files are checked too, so that the next save replaces all that are bad."""
        self._make_copies()
        sizes = [pool.unit_bytes for pool in self._store.pools]
        errors: list[Exception] = []

        def read_some() -> None:
            while True:
                try:
                    entry = restore.unread.popleft()
                except IndexError:
                    return
                receive = partial(self._access.write, entry.pool, _unit(restore.state, entry))
                try:
                    if not self._folder.read(entry.name, entry.label, sizes[entry.pool], receive):
                        restore.damaged = True
                except Exception as error:  # of the back end
                    return errors.append(error)
                if time.monotonic() >= deadline:
                    return

        wanted = sum(sizes[it.pool] for it in restore.unread) // _BYTES_PER_READER
        others: list[DiskThread] = []
        with suppress(RuntimeError):  # no more threads can start
            for _ in range(min(wanted, self._readers) - 1):
                (thread := DiskThread(target=read_some, name="unpad-disk-reader")).start()
                others.append(thread)
        read_some()
        for thread in others:
            thread.join()
        if errors:
            raise errors[0]

    def save(self, key: PrefixKey, state: SequenceState) -> None:
        """Queues a snapshot. Its files that exist are only marked as used."""
        self._submit(key, self._store.fork(state, cached=True))

    def save_progress(self, key: PrefixKey, state: SequenceState) -> None:
        """Queues the finished pages of a prefill if the writer is free, so that few are left for
        it to write during decode."""
        self.release_written()
        if state.length >= PAGE_TOKENS and not all(self._store.windows) and not self._unwritten:
            pages = self._store.fork_whole_pages(state, cached=True)
            self._submit(key.prefix(pages.length), pages)

    def release_written(self) -> None:
        while self._unwritten and self._unwritten[0].job.done.is_set():
            self._store.release(self._unwritten.popleft().snapshot)

    def finish_oldest(self, wanted: PrefixKey | None = None) -> bool:
        """Releases the oldest snapshot, once it is written. False if none is held, or if `wanted`
        names one that is not."""
        if not any(wanted in (None, it.key) for it in self._unwritten):
            return False
        if not self.writer.wait_for(job := self._unwritten[0].job):
            self.writer.cancel(job)
        self._store.release(self._unwritten.popleft().snapshot)
        return True

    def discard(self, key: PrefixKey, read: Iterable[Entry]) -> None:
        """Removes the files that a sequence wrote or read, and gives up those not yet written."""
        while self._unwritten:
            _, snapshot, job = self._unwritten.pop()
            self.writer.cancel(job)
            self._store.release(snapshot)
        names = Names(self._identity, key)
        doomed = [it.name for it in read]
        for pool in range(len(self._store.pools)):
            doomed += (
                names.entry(pool, it, key.length).name for it in range(pages_for(key.length))
            )

        def remove(job: Job) -> Iterator[None]:
            for name in doomed:
                self._folder.remove([name, *shorter_names(name)])
            yield

        self.writer.submit(job := Job(remove))
        self.writer.wait_for(job)

    def close(self) -> None:
        self.writer.close()
        self._unwritten.clear()

    def _submit(self, key: PrefixKey, snapshot: SequenceState) -> None:
        self._make_copies()
        self.release_written()
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self.finish_oldest()
        pinned = SequenceState(snapshot.length, [it[:] for it in snapshot.tables], snapshot.slot)
        job = Job(partial(self._write, key, pinned))
        self._unwritten.append(_Unwritten(key, snapshot, job))
        self.writer.submit(job)

    def _make_copies(self) -> None:
        """Copies on write are normally left to the next step, which would come too late."""
        for group, source, target in self._store.take_copies():
            pieces = self._access.read(group, source)
            self._access.write(group, target, partial(_fill_from, pieces))

    def _write(self, key: PrefixKey, state: SequenceState, job: Job) -> Iterator[None]:
        """Runs on the writer's thread."""
        folder, pools, groups = self._folder, self._store.pools, len(state.tables)
        if not self._is_current():
            raise OSError("the model's files have changed since they were loaded")
        entries = self._entries(key, state)
        total = sum(pools[it.pool].unit_bytes for it in entries)
        if total > folder.limit and not self._store.rewinds:  # a part of it would serve nothing
            raise OSError(f"a snapshot of {total:,} bytes is larger than cache_dir_size")

        def stored(entry: Entry) -> str | None:
            """A page that has more tokens serves too."""
            name = closest(folder, entry.name)[1] if entry.pool < groups else entry.name
            return name if name.startswith(entry.name) and name in folder else None

        # Later pages count as older, so that a prefix is evicted from its end.
        now = time.time_ns()
        times = [now - 1000 * index for index in range(len(entries))]
        folder.refresh()
        found = {name: at for it, at in zip(entries, times, strict=True) if (name := stored(it))}
        folder.touch(found.items())
        yield
        keep = {*found, *(it.name for it in entries)}
        for entry, used_at in zip(entries, times, strict=True):
            if stored(entry):
                continue
            size, pieces = pools[entry.pool].unit_bytes, self._pieces(state, entry, job)
            shorter = shorter_names(entry.name) if entry.pool < groups else ()
            if not folder.write(entry.name, entry.label, size, pieces, used_at, keep, shorter):
                return
            yield

    def _entries(self, key: PrefixKey, state: SequenceState) -> list[Entry]:
        names, length = Names(self._identity, key), state.length
        entries = [
            names.entry(pool, page, length)
            for page in range(pages_for(length))
            for pool, table in enumerate(state.tables)
            if table[page] != NOWHERE
        ]
        if state.slot != NOWHERE:
            entries.append(names.entry(len(state.tables), pages_for(length) - 1, length))
        return entries

    def _pieces(self, state: SequenceState, entry: Entry, job: Job) -> Iterator[memoryview]:
        yield from self._access.read(entry.pool, _unit(state, entry))
        if job.cancelled:  # the checksum may then be of another sequence's data
            raise CancelledError


def _unit(state: SequenceState, entry: Entry) -> int:
    return state.tables[entry.pool][entry.page] if entry.pool < len(state.tables) else state.slot


def _fill_from(pieces: Iterator[memoryview], target: memoryview) -> None:
    target[:] = next(pieces)
