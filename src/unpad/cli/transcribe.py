import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unpad.cli import terminal, transcripts
from unpad.cli.flags import EngineFlags, FlagGroup, Model
from unpad.cli.loading import loaded, show_warnings
from unpad.cli.progress import duration, reported
from unpad.cli.text_input import checked_text
from unpad.cli.transcripts import STDIN, Format
from unpad.config import EngineConfig
from unpad.decoding.options import GenerationOptions
from unpad.errors import DataError, OptionError, UnpadError
from unpad.options import options_of

if TYPE_CHECKING:
    from unpad.decoding.results import Transcription
    from unpad.frontend.client import Client
    from unpad.llm import LLM
    from unpad.media.audio import Audio

# The generation options that apply to each window. --num-beams has a default of its own.
_DECODING = (
    "length_penalty", "early_stopping", "temperature", "seed", "max_new_tokens", "min_new_tokens",
    "repetition_penalty", "no_repeat_ngram_size", "suppress_tokens",
)  # fmt: skip
DecodingFlags = Annotated[
    dict[str, Any], FlagGroup({name: options_of(GenerationOptions)[name] for name in _DECODING})
]


class Task(StrEnum):
    TRANSCRIBE = "transcribe"
    TRANSLATE = "translate"


def transcribe(
    model: Model,
    audio: Annotated[
        list[str],
        typer.Argument(metavar="AUDIO...", help="Audio or video files, or - for standard input."),
    ],
    *,
    form: Annotated[
        Format,
        typer.Option("--format", case_sensitive=False, help="srt and vtt imply --timestamps."),
    ] = Format.TXT,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a file for each recording here. Default: print."),
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as de or German. Default: detected.")
    ] = None,
    task: Annotated[Task, typer.Option(help="translate gives English.")] = Task.TRANSCRIBE,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Split the text into timed segments.")
    ] = False,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Text that seems to come first, such as names to spell."),
    ] = None,
    num_beams: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Width of beam search. Default: 5, or 1 with a temperature."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace transcripts that --out already holds.")
    ] = False,
    skip_existing: Annotated[
        bool, typer.Option("--skip-existing", help="Keep them, and skip their recordings.")
    ] = False,
    options: DecodingFlags,
    engine: EngineFlags,
) -> None:
    """Turn speech into text or subtitles, with a Whisper model.

    A file that is damaged fails alone: the others finish, and the exit status is 3.
    """
    from unpad.frontend.transcription import Transcribe

    options |= {
        "language": language,
        "task": task.value,
        "timestamps": timestamps or form in (Format.SRT, Format.VTT),
        "prompt": prompt and checked_text(prompt, "--prompt"),
        "num_beams": num_beams,
    }
    if overwrite and skip_existing:
        raise OptionError("--overwrite and --skip-existing cannot go together")
    names = _checked_names(audio)
    paths: dict[str, Path] = {}
    if out is not None:
        paths = _paths_to_write(names, out.expanduser(), form, overwrite, skip_existing)
        if not (names := list(paths)):
            return
    with show_warnings():
        _check_model(model, engine, lambda client: Transcribe(client, options))
        recordings = _open_all(names)
    if not recordings:
        raise typer.Exit(1)
    written = 0
    with loaded(model, engine) as llm, closing(_results(llm, recordings, options)) as results:
        for name, result in results if paths else _in_order(results, list(recordings)):
            try:
                if isinstance(result, UnpadError):
                    raise result
                if paths:
                    transcripts.save(
                        paths[name], transcripts.render(name, result, form, timestamps)
                    )
            except UnpadError as error:
                shown = recordings[name][0].name
                terminal.error(str(error) if shown in str(error) else f"{shown}: {error}")
                continue
            written += 1
            if not result.text:
                terminal.warning(f"{recordings[name][0].name} has no speech")
            if paths:
                terminal.write(f"{paths[name]}\n")
            elif form is Format.JSON:
                terminal.write_json(transcripts.json_fields(name, result))
            else:
                title = f"==> {name} <==\n" * (len(names) > 1)
                terminal.write(title + transcripts.render(name, result, form, timestamps))
    if written < len(names):
        if len(names) > 1:
            terminal.error(f"{len(names) - written:,} of {len(names):,} recordings failed")
        raise typer.Exit(terminal.SOME_FAILED if written else 1)


def _checked_names(given: list[str]) -> list[str]:
    """A path that is named twice counts once."""
    names: dict[str, str] = {}
    for name in map(os.path.expanduser, given):
        if name == STDIN:
            if sys.stdin.isatty():
                raise OptionError("- reads audio from standard input, but that is a terminal")
        elif os.path.isdir(name):
            raise DataError(
                f"{name} is a folder; name its files, as in {os.path.join(name, '*.mp3')}"
            )
        elif not os.path.exists(name):
            raise DataError(f"{name} does not exist" + "; download it first" * ("://" in name))
        names.setdefault(name if name == STDIN else os.path.abspath(name), name)
    return list(names.values())


def _paths_to_write(
    names: list[str], out: Path, form: Format, overwrite: bool, skip_existing: bool
) -> dict[str, Path]:
    transcripts.check_folder(out)
    paths = dict(zip(names, transcripts.output_paths(names, out, form), strict=True))
    existing = [name for name in names if os.path.lexists(paths[name])]
    if not existing or overwrite:
        return paths
    if not skip_existing:
        more = f", as do {len(existing) - 1:,} more" * (len(existing) > 1)
        raise OptionError(
            f"{paths[existing[0]]} exists{more}; use another --out, --overwrite or --skip-existing"
        )
    terminal.note(f"{out} already holds {len(existing):,} of {len(names):,} transcripts")
    for name in existing:
        del paths[name]
    return paths


def _check_model(model: str, engine: dict[str, Any], check: Callable[["Client"], object]) -> None:
    """From the model's headers alone: its weights are neither downloaded nor read."""
    from unpad.frontend.client import Client
    from unpad.models.preview import muted_log, previews

    with muted_log(), previews() as preview:
        check(Client(model, EngineConfig(**engine), preview))


def _open_all(names: list[str]) -> dict[str, tuple["Audio", float]]:
    """The recordings that can be opened, with their seconds. The others are reported."""
    from unpad.media.audio import Audio

    recordings = {}
    for name in names:
        try:
            audio = Audio(sys.stdin.buffer, "standard input") if name == STDIN else Audio(name)
            audio.check()
            recordings[name] = audio, audio.estimated_seconds()
        except DataError as error:
            terminal.error(str(error))
    return recordings


Ended = tuple[str, "Transcription | UnpadError"]


def _results(
    llm: "LLM", recordings: dict[str, tuple["Audio", float]], options: dict[str, Any]
) -> Generator[Ended, None, None]:
    """Yields each recording as it ends, and shows the progress."""
    from unpad.frontend.transcription import Transcribe, Transcriber

    names, (audios, lengths) = list(recordings), zip(*recordings.values(), strict=True)
    total, done, heard = sum(lengths), 0.0, 0.0
    shares = [0.0] * len(names)

    def advance(index: int, seconds: float, whole: float) -> None:
        nonlocal done
        share = seconds / whole if whole else 1.0  # a header's length may be wrong
        done += (share - shares[index]) * lengths[index]
        shares[index] = share
        report(done)

    def describe(spent: float) -> str:
        left = f", {duration(max(total - done, 0) * spent / done)} left" if done else ""
        return f"{duration(done)} of {duration(total)} of audio{left}"

    transcriber = Transcriber(Transcribe(llm._client, options), audios, advance)
    start = time.perf_counter()
    with (
        # Windows end in bursts, so a skipped redraw would leave the bar behind until the next.
        reported(f"{duration(total)} of audio", total, describe, redraw_seconds=0) as report,
        closing(transcriber.run()) as ends,
    ):
        for index, result in ends:
            advance(index, 1, 1)
            heard += 0 if isinstance(result, UnpadError) else result.duration
            yield names[index], result
    seconds = time.perf_counter() - start
    terminal.note(
        f"{duration(heard)} of audio in {duration(seconds)}, "
        f"{heard / seconds:,.1f} times real time ({llm.description})"
    )


def _in_order(results: Iterator[Ended], names: list[str]) -> Iterator[Ended]:
    held: dict[str, Transcription | UnpadError] = {}
    waiting = names[::-1]
    for name, result in results:
        held[name] = result
        while waiting and waiting[-1] in held:
            yield waiting[-1], held.pop(waiting.pop())
