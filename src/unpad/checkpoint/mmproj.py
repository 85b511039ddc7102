"""Finds the file that holds a GGUF model's vision tower, beside it or in its repository."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from unpad.checkpoint import gguf, layout
from unpad.checkpoint.headers import NoHeadersError
from unpad.checkpoint.open import Checkpoint
from unpad.errors import CheckpointError, UnsupportedError

# Words of a file's name that do not tell one model from another.
_GENERIC = re.compile(
    r"(?<![a-z0-9])(mmproj|ggml|model|gguf|ud|i1|imat|[bm]?x?fp?(?:4|16|32)(?:_moe)?"
    r"|[it]?q\d(?:_[a-z0-9]{1,3}){0,3}|\d{5}-of-\d{5})(?![a-z0-9])"
)
_FLOATS = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Candidate:
    name: str
    open: Callable[[], Checkpoint]  # reads its header alone


def find(model: Checkpoint, named: str | os.PathLike[str] | None) -> list[Candidate]:
    """The files that may be the model's, best first. The caller checks that their shapes fit.

    `named` is a path, or the end of a file's name.
    """
    if named is not None and os.path.isfile(path := os.path.expanduser(named)):
        return [Candidate(os.fspath(named), partial(_open, Path(path).absolute()))]
    if model.repo:
        from unpad.checkpoint import hub

        commit, files = hub.listing(model.repo, model.path)
        opener: Callable[[str], Checkpoint] = partial(
            _open_on_hub, model.repo, commit, is_named=named is not None
        )
    else:
        files = _files_beside(model.path)
        opener = lambda name: _open(model.path.parent / name)  # noqa: E731
    towers = sorted(filter(layout.is_mmproj, files), key=partial(_rank, model.path.name))
    if named is not None:
        towers = _named(towers, os.fspath(named))
    elif not towers:
        raise CheckpointError(
            f"{'its repository' if model.repo else 'its folder'} has no mmproj file, which would "
            "hold the vision tower. Name one with mmproj="
        )
    else:
        towers = _own(model, towers, files, opener)
    return [Candidate(name, partial(opener, name)) for name in towers]


def _own(
    model: Checkpoint,
    towers: list[str],
    files: Collection[str],
    opener: Callable[[str], Checkpoint],
) -> list[str]:
    """Fine-tunes of one model have towers of the same shapes, so only names tell them apart."""
    label = _label(model.path.name)
    if label and (same := [name for name in towers if _label(name) == label]):
        return same
    # A folder may have gathered files from anywhere. What a repository holds belongs together.
    is_alone = {_label(name) for name in layout.gguf_models(files)} <= {label}
    found = [name for name in towers if (is_alone or model.repo) and label.startswith(_label(name))]
    if is_alone and not found and (model.repo or not label):
        found = towers
    if not model.repo and (title := model.config.get("general.name")):
        found = [name for name in towers if _title(opener, name) == str(title)] or found
    if len({_label(name) for name in found} - {""}) > 1 or not found:
        raise CheckpointError(
            f"it is not clear that {' or '.join(towers[:5])} holds the vision tower of "
            f"{model.path.name}. Name its mmproj file with mmproj="
        )
    return found


def _named(towers: list[str], end: str) -> list[str]:
    pattern = rf"(.*[-./_])?{re.escape(end.lower().removesuffix('.gguf'))}\.gguf"
    found = [name for name in towers if re.fullmatch(pattern, name.lower())]
    if len(found) != 1:
        there = (
            f"The model has {', '.join(found or towers[:20])}" if towers else "The model has none"
        )
        fits = "fits several files" if found else "is no file, nor the end of an mmproj file's name"
        raise CheckpointError(f"mmproj {end!r:.300} {fits}. {there}")
    return found


def _files_beside(model: Path) -> list[str]:
    """Large quantisations each come in a folder of their own, with the mmproj file above it."""
    files = os.listdir(model.parent)
    if not _label(model.parent.name) and not any(map(layout.is_mmproj, files)):
        files += [f"../{name}" for name in os.listdir(model.parent.parent)]
    return files


def _label(name: str) -> str:
    return re.sub(r"[\W_]", "", _GENERIC.sub("", name.rpartition("/")[2].lower()))


def _rank(model: str, name: str) -> tuple[int, str]:
    """A model in floats prefers its own type. A quantised one prefers Q8_0, which is faster."""
    own, its = (_GENERIC.findall(it.lower().replace("fp", "f")) for it in (model, name))
    is_quantised = any("q" in word or "4" in word for word in own)
    order = [*(["q8_0"] if is_quantised else set(own) & set(_FLOATS)), *_FLOATS, "q8_0"]
    return min((order.index(word) for word in its if word in order), default=len(order)), name


def _title(opener: Callable[[str], Checkpoint], name: str) -> str | None:
    try:
        return str(opener(name).config.get("general.name"))
    except (CheckpointError, UnsupportedError):
        return None


def _open(path: Path) -> Checkpoint:
    header = gguf.read_header(path)
    return Checkpoint(path.name, "gguf", path, header.metadata, gguf.read_tensor_table(header), {})


def _open_on_hub(repo: str, commit: str, name: str, *, is_named: bool) -> Checkpoint:
    from unpad.checkpoint import hub

    file, origin = hub.LateFile(repo, commit, name), f"{commit}/{name}"
    if file.path.is_file():
        return replace(_open(file.path), origin=origin)
    try:
        header = file.header()
    except NoHeadersError as error:  # a mirror may refuse to send a part of a file
        if not is_named:
            raise CheckpointError(f"{error}. Naming it with mmproj= downloads all of it") from error
        return replace(_open(file.fetch().path), origin=origin)
    tensors = {it.name: it.read_from(file, file.path) for it in gguf.list_tensors(header)}
    return Checkpoint(
        name, "gguf", file.path, header.metadata, tensors, {}, origin=origin, fetch=file.fetch
    )
