"""Keeps rows and requests, which have their own options, from repeating a warning without end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_WARNINGS = 1024


@contextmanager
def each_warning_once() -> Iterator[None]:
    seen: set[int] = set()  # hashes, since a message can quote a long schema

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno > logging.WARNING:
            return True
        if (key := hash(record.getMessage())) in seen or len(seen) >= _MAX_WARNINGS:
            return False
        seen.add(key)
        return True

    logger = logging.getLogger("unpad")
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
