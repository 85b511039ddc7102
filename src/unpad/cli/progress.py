"""Progress of a long run: a bar on a terminal, or else log lines at intervals that double."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unpad.cli import terminal

_FIRST_LOG_SECONDS, _LAST_LOG_SECONDS = 2.0, 60.0


@contextmanager
def reported(
    label: str, total: float, describe: Callable[[float], str], redraw_seconds: float = 0.25
) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the amount done. `describe` gets the seconds spent."""
    on_terminal = sys.stderr.isatty()
    start = last = time.monotonic()
    shown = 0.0
    pause = redraw_seconds if on_terminal else _FIRST_LOG_SECONDS

    def report(done: float) -> None:
        nonlocal last, shown, pause
        if time.monotonic() < last + pause:
            return
        last = time.monotonic()
        advance(done - shown)
        shown = done
        if not on_terminal:
            terminal.note(describe(last - start))
            pause = min(2 * pause, _LAST_LOG_SECONDS)

    with terminal.progress(label, total) as advance:
        yield report


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
