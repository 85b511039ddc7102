import signal
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.flags import FlagGroup, Json
from unpad.extras import require_extra
from unpad.options import options_of
from unpad.training.config import TrainConfig
from unpad.training.totals import Totals

if TYPE_CHECKING:
    from unpad.training.run import Summary

_LOG_SECONDS = 10

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A checkpoint, or a config.json for a new model.")
]
Data = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="JSONL, JSON, CSV, Parquet or text files.")
]


def train(
    model: Model,
    data: Data,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the checkpoint and its metrics.")],
    options: Annotated[dict[str, Any], FlagGroup(options_of(TrainConfig))],
    json: Json = False,
) -> None:
    """Train or tune a model on packed sequences."""
    config = TrainConfig(model, tuple(data), out, **options)
    require_extra("torch", "training", "torch", "safetensors")
    from unpad.training import run
    from unpad.training.distributed import is_main_process

    with ExitStack() as stack:
        progress = _ProgressDisplay(stack, enabled=is_main_process())
        summary = run.train(config, progress)
    if is_main_process():
        _report(summary, json)
    if not summary.finished:
        raise typer.Exit(128 + (progress.signal or signal.SIGTERM))


def _report(summary: "Summary", json: bool) -> None:
    if rate := summary.tokens_per_second:
        held_out, accuracy = summary.held_out_loss, summary.held_out_reward_accuracy
        terminal.note(
            f"step {summary.steps:,}: loss {summary.loss:.4f}, "
            + ("" if held_out is None else f"held out {held_out:.4f}, ")
            + ("" if accuracy is None else f"held-out reward accuracy {accuracy:.0%}, ")
            + _speed(rate, summary.padding_saved, summary.sharing_saved)
        )
    if not summary.finished:
        terminal.warning("stopped early; the same command with --resume goes on from here")
    if json:
        terminal.write_json(summary)
    elif summary.finished:
        terminal.write(f"{summary.out}\n")


def _speed(rate: float, padding_saved: float, sharing_saved: float) -> str:
    sharing = f", {sharing_saved:.0%} saved by shared prefixes" if sharing_saved >= 0.005 else ""
    return f"{rate:,.0f} tokens/s, {padding_saved:.0%} padding saved{sharing}"


class _ProgressDisplay:
    """A progress bar on a terminal, else periodic log lines. Ctrl-C ends the run after a save."""

    def __init__(self, stack: ExitStack, *, enabled: bool) -> None:
        self._stack, self._enabled = stack, enabled
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=20)
        self._held_out = ""
        self._bar: Any = None
        self._logged_at = -float("inf")
        self._handlers_installed = False
        self.signal = 0

    def tell(self, message: str) -> None:
        from unpad.training.data_report import WARNING

        if self._enabled:
            say = terminal.warning if message.startswith(WARNING) else terminal.note
            say(message.removeprefix(WARNING))

    def wants_to_stop(self) -> bool:
        if not self._handlers_installed:  # before the first step there is nothing to save
            for number in (signal.SIGINT, signal.SIGTERM):
                self._stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self._handlers_installed = True
        return bool(self.signal)

    def measured(self, entry: Mapping[str, Any], steps: int) -> None:
        if "held_out_loss" in entry:
            self._held_out = f" (held out {entry['held_out_loss']:.2f})"
        elif self._enabled:
            self._recent.append(entry)
            recent, count = Totals(self._recent), len(self._recent)
            left = timedelta(seconds=round((steps - entry["step"]) * recent.seconds / count))
            status = f"loss {entry['loss']:.3f}{self._held_out}, "
            if "reward_accuracy" in entry:  # a step has few pairs
                accuracy = sum(past["reward_accuracy"] for past in self._recent) / count
                status += f"reward accuracy {accuracy:.0%}, "
            status += _speed(recent.rate or 0.0, recent.padding_saved, recent.sharing_saved)
            self._show(entry["step"], steps, f"{entry['step']}/{steps}, {left} left", status)

    def _show(self, step: int, steps: int, position: str, status: str) -> None:
        if not sys.stderr.isatty():
            if time.monotonic() - self._logged_at > _LOG_SECONDS:
                self._logged_at = time.monotonic()
                terminal.note(f"{position}, {status}")
            return
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._bar is None:
            # Redrawn only when advanced: a drawing thread would take a core from the model.
            live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar = self._stack.enter_context(live)
        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(steps, step, width=40), Text(position))
        self._bar.update(Group(top, Text(status)), refresh=True)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signal and number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
            raise KeyboardInterrupt
        self.signal = number
