import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.flags import Encoding, Flag, FlagGroup, Json
from unpad.extras import require_extra

if TYPE_CHECKING:
    from unpad.training.run import Summary

TRAINING = (
    Flag("columns", str, "PART=FIELD,...", "Other field names: prompt=question,completion=answer."),
    Flag("max_length", int, "N", "Longest sequence. Default: what the context and a batch allow."),
    Flag("tokenizer", str, "MODEL", "Take the tokenizer from another checkpoint."),
    Flag("chat_template", str, "TEMPLATE", "Train with this chat template, and save it."),
    Flag("batch_tokens", int, "N", "Tokens in one step, over all processes. Default: 4096."),
    Flag("epochs", int, "N", "Passes over the data. Default: 1."),
    Flag("steps", int, "N", "Optimiser steps, in place of --epochs."),
    Flag("learning_rate", float, "X", "Default: 2e-5; 2e-4 with LoRA; 1e-3 from scratch."),
    Flag("warmup_steps", int, "N", "Default: 5% of the steps."),
    Flag("schedule", str, "NAME", "After warm-up: cosine (the default), linear or constant."),
    Flag("weight_decay", float, "X", "AdamW's, on matrices. Default: 0."),
    Flag("max_grad_norm", float, "X", "Clip gradients to this norm; 0 does not. Default: 1."),
    Flag("lora_rank", int, "N", "Train adapters on every projection, and save them merged."),
    Flag("lora_alpha", float, "X", "Adapters count X / rank times. Default: twice the rank."),
    Flag("mtp_weight", float, "X", "Also train Qwen3.5's MTP head, whose loss counts X times."),
    Flag("seed", int, "N", "For order, dropout and new weights. Default: 0."),
    Flag("holdout", float, "X", "Share to hold out. Default: 0.05 from 100 sequences up."),
    Flag("eval_data", Path, "FILE", "Measure held-out loss on this file instead."),
    Flag("eval_every", int, "N", "Steps between held-out losses. Default: a tenth of the run."),
    Flag("save_every", int, "N", "Steps between checkpoints. Default: every five minutes."),
    Flag("device", str, "NAME", "auto, cpu, cuda or cuda:N."),
    Flag("dtype", str, "TYPE", "Of products: float32 or bfloat16. Default: bfloat16 on a GPU."),
    Flag("threads", int, "N", "Default: the cores that this process may use."),
    Flag("micro_batch_tokens", int, "N", "Accumulate gradients over passes of N tokens at most."),
    Flag("parallel", str, "NAME", "Under torchrun: ddp (the default) or fsdp."),
)
_LOG_SECONDS = 10

Start = Annotated[
    str, typer.Argument(metavar="MODEL", help="A checkpoint, or a config.json to start anew.")
]
Data = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="JSONL, JSON, CSV, Parquet or text files.")
]


def train(
    model: Start,
    data: Data,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the checkpoint and its metrics.")],
    training: Annotated[dict[str, Any], FlagGroup(TRAINING)],
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Recompute activations, to save memory.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in DIR, if there is one.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the checkpoint in DIR.")
    ] = False,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Report rows that cannot be used, and go on.")
    ] = False,
    encoding: Encoding = None,
    json: Json = False,
) -> None:
    """Train or tune a model on packed sequences."""
    from unpad.training.config import TrainConfig

    options = TrainConfig(
        model,
        tuple(data),
        out,
        recompute=recompute,
        resume=resume,
        overwrite=overwrite,
        skip_bad_rows=skip_bad_rows,
        encoding=encoding,
        **training,
    )
    require_extra("torch", "training", "torch", "safetensors")
    from unpad.training import run
    from unpad.training.distributed import is_first_process

    with ExitStack() as stack:
        display = _Display(stack, shown=is_first_process())
        summary = run.train(options, display)
    if is_first_process():
        _report(summary, json)
    if not summary.finished:
        raise typer.Exit(128 + (display.signal or signal.SIGTERM))


def _report(summary: "Summary", json: bool) -> None:
    if rate := summary.tokens_per_second:
        held_out = summary.held_out_loss
        terminal.note(
            f"step {summary.steps:,}: loss {summary.loss:.4f}, "
            + ("" if held_out is None else f"held out {held_out:.4f}, ")
            + f"{rate:,.0f} tokens/s, {summary.padding_saved:.0%} padding saved"
        )
    if not summary.finished:
        terminal.warning("stopped early; the same command with --resume goes on from here")
    if json:
        terminal.write_json(summary)
    elif summary.finished:
        terminal.write(f"{summary.out}\n")


class _Display:
    """A bar on a terminal, and elsewhere a line now and then. Ctrl-C ends the run after a save."""

    def __init__(self, stack: ExitStack, *, shown: bool) -> None:
        self._stack, self._shown = stack, shown
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=20)
        self._held_out = ""
        self._bar: Any = None
        self._logged_at = -float("inf")
        self._listening = False
        self.signal = 0

    def tell(self, message: str) -> None:
        if self._shown:
            terminal.note(message)

    def wants_to_stop(self) -> bool:
        if not self._listening:  # before the first step there is nothing to save
            self._stack.enter_context(self._catching_signals())
            self._listening = True
        return bool(self.signal)

    def measured(self, entry: Mapping[str, Any], steps: int) -> None:
        if "held_out_loss" in entry:
            self._held_out = f" (held out {entry['held_out_loss']:.2f})"
        elif self._shown:
            self._recent.append(entry)
            tokens, padded, seconds = (
                sum(past[name] for past in self._recent)
                for name in ("tokens", "padded_tokens", "seconds")
            )
            left = timedelta(seconds=round((steps - entry["step"]) * seconds / len(self._recent)))
            self._show(
                entry["step"],
                steps,
                f"{entry['step']}/{steps}, {left} left",
                f"loss {entry['loss']:.3f}{self._held_out}, {tokens / seconds:,.0f} tokens/s, "
                f"{1 - tokens / padded:.0%} padding saved",
            )

    def _show(self, step: int, steps: int, place: str, status: str) -> None:
        if not sys.stderr.isatty():
            if time.monotonic() - self._logged_at > _LOG_SECONDS:
                self._logged_at = time.monotonic()
                terminal.note(f"{place}, {status}")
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
        top.add_row(ProgressBar(steps, step, width=40), Text(place))
        self._bar.update(Group(top, Text(status)), refresh=True)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def caught(number: int, frame: object) -> None:
            if self.signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        before = {n: signal.signal(n, caught) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
