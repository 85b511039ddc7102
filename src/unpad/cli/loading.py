"""Opens the engine for a command."""

import gc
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
def show_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("unpad"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def loaded(model: str, arguments: dict[str, Any]) -> Iterator["LLM"]:
    with show_warnings():
        # Loading makes many objects and no garbage; collecting would add a tenth to its time.
        gc.disable()
        try:
            from unpad.llm import LLM

            llm = LLM(model, **arguments)
        finally:
            gc.freeze()
            gc.enable()
        with llm:
            yield llm
