"""Opens the engine for a command."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from unpad.cli import terminal
from unpad.config import EngineConfig

if TYPE_CHECKING:
    from unpad.frontend.client import Client
    from unpad.frontend.preflight import Check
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
def loaded(model: str, arguments: dict[str, Any], check: "Check | None" = None) -> Iterator["LLM"]:
    """`check` is called before a download, if there is one, to refuse the command's own input."""
    with show_warnings():
        with _without_collecting():
            from unpad.frontend.preflight import download_checked
            from unpad.llm import LLM

            download_checked(model, EngineConfig(**arguments), check)
            llm = LLM(model, **arguments)
        with llm:
            yield llm


@contextmanager
def loaded_together(models: list[str], arguments: dict[str, Any]) -> Iterator[list["LLM"]]:
    with show_warnings(), ExitStack() as stack:
        with _without_collecting():
            from unpad.llm import LLM

            llms = LLM.together(models, **arguments)
        yield list(map(stack.enter_context, llms))


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Loading makes many objects and no garbage; collecting would add a tenth to its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def can_answer(prompt: object, options: dict[str, Any]) -> "Check":
    """A check that text, token ids or a conversation can be answered with these options."""

    def check(client: "Client") -> None:
        from unpad.frontend.prompts import ChatSettings, is_conversation
        from unpad.frontend.tasks import Generate

        client.require("chat" if is_conversation(prompt) else "generate")
        given = dict(options)
        request = ChatSettings.take_from(given).apply_to(prompt)
        client.prepare(request, Generate.of(client, given))

    return check
