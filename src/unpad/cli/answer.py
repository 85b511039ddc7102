"""Prints one answer and its speed, for `generate` and `chat`."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal
from unpad.cli.text_input import checked_text

if TYPE_CHECKING:
    from unpad.llm import LLM
    from unpad.media.images import Picture

Messages = list[dict[str, Any]]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image", metavar="FILE", help="Send a picture with the message. Repeat it for several."
    ),
]


@dataclass(frozen=True)
class RunSummary:
    speed: str
    context_full: bool


def system_messages(system: str | None) -> Messages:
    if system is None:
        return []
    return [{"role": "system", "content": checked_text(system, "--system")}]


def user_message(text: str, pictures: "Sequence[Picture]" = ()) -> dict[str, Any]:
    parts = [*({"type": "image", "image": it} for it in pictures), {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def open_pictures(paths: Sequence[str] | None) -> "list[Picture]":
    """Each file is read once, now: it may be a pipe, or be replaced during a chat."""
    from unpad.media.images import read_picture

    return [read_picture(path, keep=True) for path in paths or ()]


def print_answer(
    llm: "LLM",
    prompt: str | Messages,
    options: dict[str, Any],
    as_json: bool,
    on_text: Callable[[str], object] = lambda text: None,
) -> RunSummary:
    """`on_text` gets the best output as it is printed, so the caller keeps it after Ctrl-C."""
    beams = options.get("num_beams", llm._client.generation_defaults.get("num_beams", 1))
    outputs = max(beams, options.get("num_return_sequences", 1))
    if outputs <= 1 and not as_json:
        return _print_stream(llm, prompt, options, on_text)
    start = time.perf_counter()
    if isinstance(prompt, str):
        result = llm.generate(prompt, **options)
    else:
        result = llm.chat(prompt, **options)
    seconds = time.perf_counter() - start
    on_text(result.text)
    if as_json:
        names = ("text", "token_ids", "finish_reason", "outputs", "usage")
        terminal.write_json({name: getattr(result, name) for name in names})
    else:
        if reasoning := result.outputs[0].reasoning:
            terminal.note(reasoning)
        terminal.write("\n---\n".join(output.text for output in result.outputs) + "\n")
    usage = result.usage
    return RunSummary(
        f"{usage.prompt_tokens} prompt tokens, {usage.completion_tokens} new in {seconds:.2f} s",
        result.finish_reason == "length"
        and _fills_context(llm, usage.prompt_tokens, len(result.token_ids)),
    )


def _print_stream(
    llm: "LLM", prompt: str | Messages, options: dict[str, Any], on_text: Callable[[str], object]
) -> RunSummary:
    start = time.perf_counter()
    arrivals: list[float] = []  # of each token
    reasoning = False
    try:
        with closing(llm.stream(prompt, **options)) as pieces:
            for piece in pieces:
                if piece.index == 0:  # a checkpoint's defaults can ask for more outputs
                    arrivals += [time.perf_counter()] * len(piece.token_ids)
                    if note := piece.reasoning + "\n" * (reasoning and bool(piece.text)):
                        terminal.note(note, end="")
                    reasoning = (reasoning or bool(piece.reasoning)) and not piece.text
                    on_text(piece.text)
                    terminal.write(piece.text)
    finally:
        if arrivals:
            terminal.write("\n")
    assert piece.usage is not None
    speed = f"{piece.usage.prompt_tokens} prompt tokens"
    if arrivals:
        speed += f", first token in {arrivals[0] - start:.2f} s; {len(arrivals)} new tokens"
        if seconds := arrivals[-1] - arrivals[0]:
            speed += f" at {(len(arrivals) - 1) / seconds:.1f} tokens/s"
    is_full = _fills_context(llm, piece.usage.prompt_tokens, len(arrivals))
    return RunSummary(speed, piece.finish_reason == "length" and is_full)


def _fills_context(llm: "LLM", prompt_tokens: int, new_tokens: int) -> bool:
    """An encoder-decoder's output follows its start token, not the prompt."""
    return (1 if llm._client.decoder_rules else prompt_tokens) + new_tokens >= llm.context
