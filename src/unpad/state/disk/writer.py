"""The thread that writes files.

A step waits for all its threads, so any other work delays it. While the engine is busy, the writer
therefore rests between files, and it catches up when the engine is idle or needs the pages.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from unpad.state.disk.folder import Folder

_BUSY_SHARE = 0.005  # of one core
_LONG_QUEUE = 64  # jobs; with more, the writer does not rest
# The engine waits for the writer when it needs pages back: this long at once, and this share of the
# time in the long run. Past that, unwritten pages are given up.
_MAX_WAIT_SECONDS = 2.0
_WAIT_SHARE = 0.1
_STALLED_SECONDS = 20.0  # with no file finished, after which closing gives up


class DiskThread(threading.Thread):
    """The engine may be waiting for one of these, so a finaliser there must not wait for it."""


@dataclass(eq=False)
class Job:
    work: Callable[["Job"], Iterator[None]]  # yields after each file
    done: threading.Event = field(default_factory=threading.Event)
    cancelled: bool = False  # from then on, its pages may be overwritten


class Writer:
    def __init__(self, folder: Folder, *, rests: bool) -> None:
        """`rests` is False if steps run on a GPU, where they do not compete for cores."""
        self.folder = folder
        self._rests = rests
        self._jobs: deque[Job | None] = deque()  # None ends the thread
        self._signals: SimpleQueue[None] = SimpleQueue()  # unlike a lock, safe in a finaliser
        self._hurry = threading.Event()
        self._hurry.set()
        self._progress = 0
        self._patience, self._waited_at = _MAX_WAIT_SECONDS, time.monotonic()
        # Started now, since Python starts no thread while it exits.
        self._thread = DiskThread(target=self._run, name="unpad-disk-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job | None) -> None:
        self._jobs.append(job)
        if self._signals.empty():
            self._signals.put(None)

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        with suppress(ValueError):
            self._jobs.remove(job)

    def set_busy(self, busy: bool) -> None:
        """Whether the engine is running steps."""
        if busy and self._rests and len(self._jobs) < _LONG_QUEUE:
            self._hurry.clear()
        else:
            self._hurry.set()

    def wait_for(self, job: Job) -> bool:
        """False if the disk is too slow."""
        if job.done.is_set():
            return True
        start = time.monotonic()
        earned = (start - self._waited_at) * _WAIT_SHARE
        patience = min(self._patience + earned, _MAX_WAIT_SECONDS)
        self._hurry.set()
        done = job.done.wait(max(patience, 0))
        self._waited_at = time.monotonic()
        self._patience = patience - (self._waited_at - start)
        return done

    def close(self) -> None:
        """Waits until all is written, unless the disk stalls."""
        self.submit(None)
        if isinstance(threading.current_thread(), DiskThread):
            return
        self._hurry.set()
        progress = -1
        while self._thread.is_alive() and progress != self._progress:
            progress = self._progress
            self._thread.join(_STALLED_SECONDS)

    def _next_job(self) -> Job | None:
        while True:
            with suppress(IndexError):
                return self._jobs.popleft()
            self._signals.get()

    def _run(self) -> None:
        with suppress(OSError):  # the first write reports it
            self.folder.trim()
        used = time.thread_time()
        while job := self._next_job():
            try:
                for _ in job.work(job):
                    self._progress += 1
                    self._hurry.wait((time.thread_time() - used) / _BUSY_SHARE)
                    used = time.thread_time()
            except Exception as error:
                if not job.cancelled:
                    self.folder.warn("write", error)
            job.done.set()
            del job  # it refers to the back end's memory
