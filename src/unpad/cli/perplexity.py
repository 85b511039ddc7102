import math
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unpad.cli import terminal
from unpad.cli.flags import Encoding, EngineFlags, Json, Model
from unpad.cli.loading import loaded
from unpad.cli.text_input import read_standard_input, read_text_file
from unpad.errors import CheckpointError, DataError, OptionError

if TYPE_CHECKING:
    from unpad.frontend.client import Client

DEFAULT_WINDOW = 512
TOKENS_PER_CALL = 2048


class Method(StrEnum):
    ALL = "all"
    LLAMA_CPP = "llama.cpp"


def perplexity(
    model: Model,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A file, or - for standard input.")],
    *,
    window: Annotated[
        int | None,
        typer.Option(min=4, metavar="N", help="Tokens in a window. Default: 512, or the context."),
    ] = None,
    method: Annotated[
        Method,
        typer.Option(help="Score every token, or each window's second half as llama.cpp does."),
    ] = Method.ALL,
    max_windows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score the first N windows only.")
    ] = None,
    encoding: Encoding = None,
    json: Json = False,
    engine: EngineFlags,
) -> None:
    """Measure how well a model predicts a text."""
    import numpy as np

    source = "standard input" if text == "-" else text
    content = read_standard_input(encoding) if text == "-" else read_text_file(Path(text), encoding)

    def cut(client: "Client") -> tuple[int, list[list[int]], int]:
        client.require("score")
        context, tokenizer = client.plan.context, client.inputs.tokenizer
        size = window or min(DEFAULT_WINDOW, context)
        if size > context:
            raise OptionError(f"--window {size} is longer than the context of {context}")
        if tokenizer is None:
            raise CheckpointError(f"{model} has no tokenizer; name one with --tokenizer")
        tokens, first = tokenizer.encode(content), tokenizer.encode("")[:1]
        windows, skipped = cut_windows(tokens, first if tokens[:1] == first else [], size, method)
        if not windows:
            needed = size if method is Method.LLAMA_CPP else 2
            raise DataError(f"{source} is too short: {len(tokens)} tokens, and {needed} are needed")
        return size, windows[:max_windows], skipped

    with loaded(model, engine, cut) as llm:
        window, windows, skipped = cut(llm._client)
        scores = []
        start = time.perf_counter()
        per_call = max(1, TOKENS_PER_CALL // window)
        with terminal.progress("Scoring", len(windows)) as advance:
            for at in range(0, len(windows), per_call):
                group = windows[at : at + per_call]
                scores += [row[skipped:] for row in llm.score(group)]
                advance(len(group))
        rate = sum(map(len, windows)) / (time.perf_counter() - start)

        losses = -np.concatenate(scores).astype(np.float64)
        with np.errstate(over="ignore"):
            value = float(np.exp(losses.mean()))
        error = value * float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))
        if json:
            figures = {"perplexity": value, "standard_error": error, "scored_tokens": len(losses)}
            terminal.write_json(
                {**figures, "windows": len(windows), "window": window, "method": method}
            )
        else:
            terminal.write(f"{value:.4f} +/- {error:.4f}\n")
        terminal.note(
            f"{len(losses)} tokens scored in {len(windows)} windows of up to {window}, "
            f"at {rate:.0f} tokens/s ({llm.description})"
        )


def cut_windows(
    tokens: list[int], bos: list[int], size: int, method: Method
) -> tuple[list[list[int]], int]:
    """The windows, and how many of each one's first predictions do not count.

    `bos` is the token that starts `tokens`, where the model has one. It replaces the first token
    of every window, which is never scored.
    """
    if method is Method.LLAMA_CPP:
        starts, skipped = range(0, len(tokens) - size + 1, size), size // 2
    else:  # overlapping by one, so that each token but the very first is predicted once
        starts, skipped = range(0, len(tokens) - 1, size - 1), 0
    return [bos + tokens[at + len(bos) : at + size] for at in starts], skipped
