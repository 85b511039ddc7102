"""Lets work on another thread, such as tokenizing, stop once nobody waits for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler of errors takes it for one."""


def raise_if_cancelled() -> None:
    """Long work calls this between its parts."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise Cancelled


@contextmanager
def cancellable(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Yields the work for another thread to call. Leaving the block cancels it."""
    abandoned = threading.Event()

    def run() -> T:
        token = _abandoned.set(abandoned)
        try:
            raise_if_cancelled()
            return work()
        finally:
            _abandoned.reset(token)

    try:
        yield run
    finally:
        abandoned.set()
