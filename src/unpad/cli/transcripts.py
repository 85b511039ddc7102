"""A transcription's text in each format, and the file that it goes to."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpad.errors import OptionError, UnpadError

if TYPE_CHECKING:
    from unpad.decoding.results import Transcription

STDIN = "-"


class Format(StrEnum):
    TXT = "txt"
    SRT = "srt"
    VTT = "vtt"
    JSON = "json"


def json_fields(name: str, result: "Transcription") -> dict[str, Any]:
    from unpad.jobs.values import json_data

    return {"file": name, **json_data(result)}


def render(name: str, result: "Transcription", form: Format, timestamps: bool) -> str:
    from unpad.frontend.subtitles import as_srt, as_vtt

    if form is Format.JSON:
        return json.dumps(json_fields(name, result), ensure_ascii=False) + "\n"
    if form is not Format.TXT:
        return as_srt(result) if form is Format.SRT else as_vtt(result)
    if timestamps:
        return "".join(f"[{it.start:.2f} - {it.end:.2f}] {it.text}\n" for it in result.segments)
    return result.text + "\n"


def output_paths(names: Sequence[str], folder: Path, form: Format) -> list[Path]:
    """Each recording's stem; where those clash its whole name, and then its folders too."""
    paths = [Path(os.path.abspath("stdin" if name == STDIN else name)) for name in names]
    common = os.path.commonpath([path.parent for path in paths])
    chosen = [path.stem for path in paths]
    for longer in ([it.name for it in paths], [str(it.relative_to(common)) for it in paths]):
        counts = Counter(map(str.casefold, chosen))  # some file systems ignore case
        pairs = zip(chosen, longer, strict=True)
        chosen = [new if counts[old.casefold()] > 1 else old for old, new in pairs]
    owners: dict[str, str] = {}
    for name, stem in zip(names, chosen, strict=True):
        if (owner := owners.setdefault(stem.casefold(), name)) != name:
            raise OptionError(f"{owner} and {name} would share {stem}.{form}; rename one")
    return [folder / f"{stem}.{form}" for stem in chosen]


def check_folder(folder: Path) -> None:
    """Raises unless it can be made or written to. It is made only when there is a result."""
    existing = next(it for it in (folder, *folder.absolute().parents) if os.path.lexists(it))
    if not existing.is_dir():
        raise OptionError(f"--out takes a folder, but {existing} is not one")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OptionError(f"cannot write in {existing}: permission denied")


def save(path: Path, text: str) -> None:
    """The file appears whole or not at all, so --skip-existing can trust it."""
    unfinished = path.with_name(f".unpad-{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(text.encode(errors="backslashreplace"))
        unfinished.replace(path)
    except OSError as error:
        raise UnpadError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            unfinished.unlink()
