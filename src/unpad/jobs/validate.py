"""Reads the input once before any work, to count its rows and find errors that affect them all."""

import logging
import os
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from unpad.datafiles import BadRow, DataFile, Row, open_data
from unpad.datafiles.rows import plain_name
from unpad.errors import DataError, OptionError
from unpad.jobs.config import OPTIONS, PROMPT_FIELDS, JobConfig, row_id
from unpad.jobs.pictures import IMAGE_COLUMNS, may_have_pictures
from unpad.jobs.template import Template
from unpad.jobs.values import as_text

MAX_COLUMNS = 16384  # Excel's limit
MAX_SCHEMAS = 256  # of the rows' own, that give a table columns

_MAX_LISTED = 12
_UNWRITABLE = (DataError, TypeError, ValueError, RecursionError)  # the row will fail

logger = logging.getLogger("unpad")


@dataclass(frozen=True)
class Input:
    data: DataFile
    rows: int
    columns: tuple[str, ...]  # of JSON, every key that some row has, up to one past MAX_COLUMNS
    is_openai: bool  # an OpenAI batch file
    plain_lines: bool  # each line of a text file is a prompt
    stamp: tuple[int, ...]  # the file's size and modification time
    schemas: tuple[str, ...] = ()  # the distinct values of the rows' `json_schema`
    has_pictures: bool = False  # for a model that takes them

    def with_prompt(self, item: Row | BadRow) -> Row | BadRow:
        if self.plain_lines and isinstance(item, Row):
            return replace(item, fields={"prompt": item.fields["text"]})
        return item

    def items(self) -> Iterator[Row | BadRow]:
        for item in self.data.items():
            self._require_unchanged()
            yield item
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if _stamp(self.data) != self.stamp:
            raise DataError(f"{self.data.path} was changed while it was being read")


def validate_input(path: os.PathLike[str], config: JobConfig, encoding: str | None) -> Input:
    wanted = config.parsed_template.columns if config.parsed_template else PROMPT_FIELDS
    source = scan_input(path, config, encoding, (*wanted, *config.images))
    for name in config.images:
        if plain_name(name) not in map(plain_name, source.columns):
            raise OptionError(
                f"--image names the column {name!r}, but {source.data.path} has only "
                f"{listed(source.columns)}"
            )
    if source.is_openai and (config.system is not None or config.labels is not None):
        raise OptionError(
            f"{source.data.path} holds OpenAI requests, which take no --system or --labels"
        )
    if config.parsed_template:
        check_template(source, config.parsed_template)
    elif not source.plain_lines and not source.is_openai:
        _check_columns(source.data, source.columns, config.images)
    return source


def scan_input(
    path: os.PathLike[str], config: JobConfig, encoding: str | None, wanted: Collection[str]
) -> Input:
    """`wanted` holds the columns that will be read, which help to find a table's header."""
    data = open_data(path, expect=wanted, encoding=encoding)
    stamp, rows, requests = _stamp(data), 0, 0
    columns = dict.fromkeys(data.columns or ())
    first_bad, has_pictures = None, bool(config.images)
    schemas: dict[str, None] = {}
    id_hashes = array("q")  # 8 bytes a row, however long the ids are
    for item in data.items():
        rows += 1
        if isinstance(item, BadRow):
            first_bad = first_bad or item
        elif data.columns is None and len(columns) <= MAX_COLUMNS:
            columns.update(dict.fromkeys(item.fields))
        requests += isinstance(item, Row) and config.is_openai(item)
        if isinstance(item, Row) and config.template is None:
            has_pictures = has_pictures or may_have_pictures(item)
        if (name := _id_of(item, config)) is not None:
            id_hashes.append(hash(name))
        if isinstance(item, Row) and config.template is None and len(schemas) < MAX_SCHEMAS:
            with suppress(*_UNWRITABLE):
                if schema := as_text(item.get("json_schema")).strip():
                    schemas[schema] = None
    _warn_of_repeated_ids(data, config, np.frombuffer(id_hashes, np.int64))
    for note in data.notes:
        logger.warning(note)
    if not rows:
        raise DataError(f"{data.path} has no rows")
    if first_bad and not columns:
        raise first_bad.place.error(f"{first_bad.cause}. No other row can be read either")
    plain_lines = data.format == "text" and config.template is None
    return Input(
        data, rows, tuple(columns), requests > 0, plain_lines, stamp, tuple(schemas), has_pictures
    )


def _id_of(item: Row | BadRow, config: JobConfig) -> str | None:
    """The field that names the row's result, with its value. Under a template, `id` is data."""
    if not isinstance(item, Row) or config.template is not None:
        return None
    name = "custom_id" if config.is_openai(item) else "id"
    value = item.fields.get(name) if name == "custom_id" else row_id(item, None)
    with suppress(*_UNWRITABLE):
        return None if value is None else f"{name} {value!r}"
    return None


def _warn_of_repeated_ids(data: DataFile, config: JobConfig, hashes: np.ndarray) -> None:
    hashes.sort()
    if not len(repeated := np.unique(hashes[1:][hashes[1:] == hashes[:-1]])):
        return
    wanted, names = set(repeated[:_MAX_LISTED].tolist()), []
    for item in data.items():
        if (name := _id_of(item, config)) is not None and hash(name) in wanted:
            wanted.remove(hash(name))
            names.append(f"{name:.100}")
            if not wanted:
                break
    more = f", and {len(repeated) - len(names):,} more" * (len(repeated) > len(names))
    logger.warning(
        f"several rows have the {', '.join(names)}{more}; all run, "
        "and only their order tells their results apart"
    )


def check_template(source: Input, template: Template) -> None:
    path, columns = source.data.path, source.columns
    names = set(map(plain_name, columns))
    for name in template.columns:
        if plain_name(name) not in names:
            close = get_close_matches(name, columns, 1)
            hint = f"did you mean {{{close[0]}}}?" if close else f"it has {listed(columns)}"
            raise OptionError(f"the template names {name!r}, but {path} does not; {hint}")


def _check_columns(data: DataFile, columns: tuple[str, ...], images: tuple[str, ...]) -> None:
    if set(map(plain_name, columns)).isdisjoint(PROMPT_FIELDS):
        example = f"--template '{{{columns[-1]:.40}}}'"
        if pictures := images or [it for it in columns if plain_name(it) in IMAGE_COLUMNS]:
            example = f"--image {pictures[0]} --template 'Describe the picture.'"
        raise DataError(
            f"{data.path} has no prompt or messages, only {listed(columns)}; "
            f"build prompts from those, as in {example}"
        )
    if data.format == "json":
        known = {"id", *PROMPT_FIELDS, *OPTIONS, *IMAGE_COLUMNS, *map(plain_name, images)}
        if others := [column for column in columns if plain_name(column) not in known]:
            logger.warning(f"these fields are not options, and change nothing: {listed(others)}")


def warn_of_unread_pictures(source: Input, config: JobConfig, model_sees: bool) -> None:
    column = next((it for it in source.columns if plain_name(it) in IMAGE_COLUMNS), None)
    if column is None or config.images:
        return
    if config.template is None and not model_sees:
        logger.warning(f"the model takes no images, so the column {column!r} is not read")
    elif config.template is not None and model_sees:
        logger.warning(f"under --template, pictures are sent only with --image {column}")


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    return ", ".join(shown[:_MAX_LISTED]) + (", ..." if shown[_MAX_LISTED:] else "")


def _stamp(data: DataFile) -> tuple[int, ...]:
    try:
        status = data.path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns
