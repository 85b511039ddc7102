"""A row's pictures: the columns that hold them, and where their paths start."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unpad.datafiles import Row
from unpad.datafiles.rows import plain_name
from unpad.errors import PromptError
from unpad.jobs.values import is_absent
from unpad.media.images import Picture, SizeCheck, read_picture
from unpad.text.messages import checked_messages, has_pictures, text_part

IMAGE_COLUMNS = ("image", "images")


def row_pictures(row: Row, columns: Iterable[str]) -> list[Any]:
    """A cell holds one picture, a list of them, or none."""
    sources = []
    for column in columns:
        if isinstance(cell := row.get(column), str) and cell.lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        for source in cell if isinstance(cell, list) else [cell]:
            if isinstance(source, Mapping):  # as the datasets library stores a picture
                source = source.get("bytes") or source.get("path") or source.get("url") or source
            if not is_absent(source, in_table=True):
                sources.append(source.strip() if isinstance(source, str) else source)
    return sources


def with_pictures(messages: Any, sources: list[Any]) -> list[dict[str, Any]]:
    """The pictures fill the image parts that have none, or else open the first user message."""
    checked = checked_messages(messages)
    parts = [part for it in checked if has_pictures(it) for part in it["content"]]
    if empty := [part for part in parts if part["type"] == "image" and part["image"] is None]:
        if len(empty) != len(sources):
            raise PromptError(
                f"the row has {len(sources)} picture(s) for {len(empty)} empty image part(s)"
            )
        for part, source in zip(empty, sources, strict=True):
            part["image"] = source
        return checked
    if (first := next((it for it in checked if it["role"] == "user"), None)) is None:
        raise PromptError("the row has a picture, but no user message for it")
    said = first["content"] if has_pictures(first) else [text_part(first["content"])]
    first["content"] = [*({"type": "image", "image": it} for it in sources), *said]
    return checked


def may_have_pictures(row: Row) -> bool:
    """Without checking the row: whether it has a column of pictures, or an image part."""
    for name, value in row.fields.items():
        if (name := plain_name(name)) in IMAGE_COLUMNS and not is_absent(value, in_table=True):
            return True
        if name == "body" and isinstance(value, Mapping):
            name, value = "messages", value.get("messages")
        if name in ("prompt", "messages"):
            if isinstance(value, str) and name == "messages" and '"image' in value:  # a CSV cell
                return True
            if isinstance(value, list) and any(
                isinstance(it, Mapping) and has_pictures(it) for it in value
            ):
                return True
    return False


def read_beside(folder: Path, given: Any, name: str, check: SizeCheck) -> Picture:
    """A relative path starts in the input file's folder, or else in the working directory."""
    if isinstance(given, str) and given and os.path.exists(beside := os.path.join(folder, given)):
        given = beside
    return read_picture(given, name, check)
