"""Threads for the work that grows with a request's size, which would block the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from unpad.cancellation import cancellable

T = TypeVar("T")


class Workers:
    """Runs a bounded number of jobs at once, in order of arrival. Cancelling the task that awaits a
    job drops or stops it. Unlike an executor's threads, these do not delay the process's exit."""

    def __init__(self, name: str, threads: int) -> None:
        self.jobs = 0  # waiting or running; a cancelled one runs until it notices
        self._name = name
        self._free = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], T]) -> T:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.jobs += 1
        try:
            await self._free.acquire()
        except BaseException:
            self.jobs -= 1
            raise
        with cancellable(work) as job:
            target = partial(self._in_thread, job, result)
            try:
                threading.Thread(target=target, name=self._name, daemon=True).start()
            except RuntimeError as error:  # the system has no more threads
                self._finish(result, None, error)
            return await result

    def _in_thread(self, job: Callable[[], T], result: "asyncio.Future[T]") -> None:
        value, error = None, None
        try:
            value = job()
        except BaseException as caught:  # a library in Rust panics with one
            error = caught if isinstance(caught, Exception) else RuntimeError(type(caught).__name__)
        with suppress(RuntimeError):  # the event loop has closed
            result.get_loop().call_soon_threadsafe(self._finish, result, value, error)
        # The error's traceback has this frame, and the cycle would keep the request's data.
        del result, error

    def _finish(self, result: "asyncio.Future[Any]", value: Any, error: Exception | None) -> None:
        self.jobs -= 1
        self._free.release()
        if result.done():
            return
        if error:
            result.set_exception(error)
        else:
            result.set_result(value)
