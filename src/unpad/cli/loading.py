"""Opens the engine for a command."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from unpad.cli import terminal

if TYPE_CHECKING:
    from unpad.llm import LLM


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.warning(record.getMessage())


@contextmanager
def loaded(model: str, arguments: dict[str, Any]) -> Iterator["LLM"]:
    from unpad.llm import LLM

    logger, handler = logging.getLogger("unpad"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        with LLM(model, **arguments) as llm:
            yield llm
    finally:
        logger.removeHandler(handler)
