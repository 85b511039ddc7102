"""Results to standard output, everything else to standard error. No text is read as markup."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import typer

from unpad.errors import UnpadError

SOME_FAILED = 3  # the exit status when some rows or recordings failed, and the rest finished

# A model's output, or a name inside a checkpoint, must not be able to drive the terminal.
_VISIBLE_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): ""}
_bars: list[Any] = []  # on the screen now


def prepare_streams() -> None:
    """Survive closed streams, and characters that the terminal's encoding lacks."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def write(text: str) -> None:
    try:
        with _bars_hidden():
            sys.stdout.write(_printable(text, sys.stdout))
            sys.stdout.flush()
    except BrokenPipeError:
        raise typer.Exit(141) from None  # quietly, with the status that SIGPIPE would give
    except OSError as error:
        raise UnpadError(f"cannot write the output: {error.strerror}") from error


def write_json(value: object) -> None:
    """One line of strict JSON, in which a number that is not finite is null."""
    import json

    from unpad.jobs.values import json_data

    # JSON escapes survive both the filter of control characters and any encoding.
    utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    write(json.dumps(json_data(value), ensure_ascii=not utf8 or sys.stdout.isatty()) + "\n")


def note(message: str, end: str = "\n") -> None:
    _tell(message, end, dim=True)


def warning(message: str) -> None:
    _tell(f"warning: {message}", fg="yellow")


def error(message: str) -> None:
    _tell(f"error: {message}", fg="red")


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar, which is drawn on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Redrawn only when advanced: a drawing thread would take a core from the model.
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape(label), total=total)
        _bars.append(bar)
        try:
            yield lambda count: bar.update(task, advance=count, refresh=True)
        finally:
            _bars.remove(bar)


@contextmanager
def _bars_hidden() -> Iterator[None]:
    """A result would be printed on the end of a bar's line."""
    for bar in _bars:
        bar.stop()
    yield
    for bar in _bars:
        bar.start()


def _tell(message: str, end: str = "\n", **style: Any) -> None:
    message = _printable(message, sys.stderr)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        message = typer.style(message, **style)
    with suppress(OSError):  # a closed standard error must not stop the command
        print(message, end=end, file=sys.stderr, flush=True)


def _printable(text: str, stream: TextIO) -> str:
    return text.translate(_VISIBLE_CONTROLS) if stream.isatty() else text
