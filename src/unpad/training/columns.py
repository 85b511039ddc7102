"""The kinds of training row, and which field of a row plays each part in its kind."""

import ast
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from unpad.datafiles import Row
from unpad.datafiles.rows import plain_name
from unpad.errors import OptionError, PromptError


class Kind(NamedTuple):
    name: str
    needed: tuple[str, ...]
    optional: tuple[str, ...]

    @property
    def parts(self) -> tuple[str, ...]:
        return self.needed + self.optional


LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask",
)  # fmt: skip
_OF_CHATS = ("system", "tools", "chat_template_kwargs", "enable_thinking", "label", "weight")
_OF_IDS = ("labels", "attention_mask", *LOSS_MASKS, "position_ids", "seq_lengths", "weight")

MESSAGES = Kind("chat messages", ("messages",), _OF_CHATS)
COMPLETION = Kind("prompt and completion", ("prompt", "completion"), _OF_CHATS)
TURN = Kind("user and assistant", ("user", "assistant"), ("history", *_OF_CHATS))
TEXT = Kind("text", ("text",), ("weight",))
TOKEN_IDS = Kind("token ids", ("input_ids",), _OF_IDS)
SHAREGPT = Kind("ShareGPT conversations", ("conversations",), _OF_CHATS)
ALPACA = Kind("instruction and output", ("instruction", "output"), ("input", "history", *_OF_CHATS))
# The first of these that a pair has is its prompt. With none, the answers start with the prompt.
PAIR_PROMPTS = ("prompt", "user", "instruction", "messages", "conversations")
PAIR = Kind(
    "preference pairs",
    ("chosen", "rejected"),
    (*PAIR_PROMPTS, "input", "history", *(part for part in _OF_CHATS if part != "label")),
)
# The first that fits wins.
KINDS = (MESSAGES, COMPLETION, TURN, TEXT, TOKEN_IDS, SHAREGPT, ALPACA, PAIR)

OTHER_NAMES = {
    "conversations": ("conversation",),
    "input": ("context",),
    "output": ("response",),
    "system": ("system_prompt", "system_message"),
    "tools": ("functions",),
    "label": ("kto_tag",),
    "weight": ("sample_weight", "loss_weight"),
}

_ASKERS = {"user", "human", "tool", "observation", "function", "ipython", "function_response"}

_cached_plain_name = lru_cache(1024)(plain_name)


class Columns:
    """The mapping that `--columns prompt=instruction+input,completion=output` gives.

    `label=` gives that part no field. The `objective` "dpo" reads every row as a pair, and "sft"
    reads only the chosen answer of one.
    """

    def __init__(self, flag: str | None, objective: str | None = None) -> None:
        self.objective = objective
        self.sources: dict[str, str] = {}
        for entry in flag.split(",") if flag else ():
            part, equals, source = (word.strip() for word in entry.partition("="))
            if not equals or part.lower() in self.sources:
                raise OptionError(f"--columns takes PART=FIELD, each part once, not {entry!r}")
            self.sources[part.lower()] = source
        named = {part for part, source in self.sources.items() if source}
        self.kinds = [
            kind
            for kind in KINDS
            if named <= set(kind.parts) and all(self.sources.get(p) != "" for p in kind.needed)
        ]
        if not self.kinds or not set(self.sources) <= {p for kind in KINDS for p in kind.parts}:
            known = "; ".join(", ".join(kind.needed) for kind in KINDS)
            raise OptionError(
                f"--columns {flag}: the parts must all be of one kind of row ({known}), "
                "or optional parts of that kind, such as system"
            )
        if objective == "dpo":
            if PAIR not in self.kinds:
                raise OptionError(f"--columns {flag}: DPO's parts are prompt, chosen and rejected")
            self.kinds = [PAIR]
        self._taken = {
            plain_name(name)
            for source in self.sources.values()
            for name in (source, *source.split("+"))
        }

    @property
    def allow_plain_text(self) -> bool:
        return self.sources in ({}, {"text": "text"})

    def names(self) -> list[str]:
        """The names that mark a table's header."""
        parts = {*self.sources, *(part for kind in self.kinds for part in kind.needed)}
        sources = (source for part in parts for source in self.candidates(part))
        return [name for source in sources for name in source.split("+")]

    def candidates(self, part: str) -> list[str]:
        """After `completion=label`, the field `label` is an answer, and not a verdict on one."""
        if part in self.sources:
            return [self.sources[part]] if self.sources[part] else []
        names = (part, *OTHER_NAMES.get(part, ()))
        is_needed = any(part in kind.needed for kind in self.kinds)
        return [name for name in names if is_needed or name not in self._taken]


class Parts:
    """A row, read by part. It records which fields were read, so that the rest can be reported."""

    def __init__(self, row: Row, columns: Columns) -> None:
        self.row, self.columns = row, columns
        self.warnings: set[str] = set()  # each continues "3 rows ..."
        self.unused_keys: set[str] = set()  # of its messages
        self._names = set(map(_cached_plain_name, row.fields))
        self._read: set[str] = set()
        self.kind = self._find_kind()

    @property
    def is_pair(self) -> bool:
        """Whether it gives two sequences, for DPO."""
        return self.kind is PAIR and self.columns.objective != "sft"

    def has(self, part: str) -> bool:
        return any(not is_empty(self.row.fields[key]) for key in self._keys(part))

    def field(self, part: str) -> str:
        """The name of the part's field, as the file spells it."""
        return "+".join(self._keys(part)) or part

    def name(self, part: str) -> str:
        return repr(self.field(part))

    def value(self, part: str) -> Any:
        fields, keys = self.row.fields, self._keys(part)
        self._read.update(keys)
        if len(keys) < 2:
            return fields[keys[0]] if keys else None
        return "\n\n".join(as_text(fields[k], repr(k)) for k in keys if not _is_null(fields[k]))

    def text(self, part: str) -> str:
        text = as_text(self.value(part), self.name(part))
        if not text.strip():
            raise PromptError(f"{self.name(part)} is empty")
        return text

    def items(self, part: str) -> list[Any] | None:
        items: list[Any] | None = as_data(self.value(part), list, self.name(part))
        return items

    @contextmanager
    def ignored_unless(self, part: str, wanted: str) -> Iterator[None]:
        """For reading an optional part. A field that only has its name, such as a `history` that
        is prose, gets a warning. One that `--columns` names must fit."""
        try:
            yield
        except PromptError:
            if part in self.columns.sources:
                raise
            self.warnings.add(f"whose {self.name(part)} is ignored: it is not {wanted}")

    def unread(self) -> list[str]:
        fields = self.row.fields
        return [key for key in fields if key not in self._read and not is_empty(fields[key])]

    def _find_kind(self) -> Kind:
        kinds = self.columns.kinds
        present = [kind for kind in kinds if all(map(self._keys, kind.needed))]
        if PAIR in present and all(map(self.has, PAIR.needed)):
            present = [kind for kind in present if not self._is_unanswered(kind)]
        for kind in present:  # a table that mixes kinds leaves the others' cells empty
            if any(map(self.has, kind.needed)):
                return kind
        if present:
            return present[0]
        wanted = (" and ".join(self.columns.candidates(p)[0] for p in k.needed) for k in kinds)
        example = "user=question,assistant=answer"
        if kinds == [PAIR]:
            example = "prompt=question,chosen=better,rejected=worse"
        raise PromptError(
            f"the row has {', '.join(map(repr, self.row.fields)) or 'no fields':.200}, but "
            f"training needs {', or '.join(wanted)}. Name other fields with --columns, as in "
            f"--columns {example}"
        )

    def _is_unanswered(self, kind: Kind) -> bool:
        """Whether its fields only hold the prompt of a pair."""
        if kind not in (MESSAGES, SHAREGPT):
            return kind is not PAIR and not self.has(kind.needed[-1])
        try:
            fields, keys = self.row.fields, self._keys(kind.needed[0])
            last = as_data(fields[keys[0]], list, "")[-1]
            said = {str(key).lower(): str(value).strip().lower() for key, value in last.items()}
        except (PromptError, TypeError, LookupError, AttributeError):
            return False  # reported when the messages are read
        return bool({said.get("role"), said.get("from")} & _ASKERS)

    def _keys(self, part: str) -> list[str]:
        """The part's field, or the fields to join. Of several names, the first with a value."""
        first: list[str] = []
        for source in self.columns.candidates(part):
            names = [source] if _cached_plain_name(source) in self._names else source.split("+")
            if all(_cached_plain_name(name) in self._names for name in names):
                keys = [key for name in names if (key := self.row.key(name))]
                if any(not is_empty(self.row.fields[key]) for key in keys):
                    return keys
                first = first or keys
        return first


def is_empty(value: Any) -> bool:
    return _is_null(value) or value in ([], {}) or (isinstance(value, str) and value.isspace())


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise PromptError(f"{name} must be text, but is {json.dumps(value, default=repr):.60}")


def as_number(value: Any) -> float | None:
    """Reads true and false as 1 and 0, and a table's cell with either decimal mark. Else None."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value.replace(",", "."))
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def as_data(value: Any, wanted: type[list[Any] | Mapping[str, Any]], name: str) -> Any:
    """A list or an object, which may be written as text. None if there is no value."""
    what = "list" if wanted is list else "object"
    if isinstance(value, str) and value.strip():
        try:
            value = parse(value)
        except ValueError as error:
            raise PromptError(f"{name} is not a JSON {what}: {error}") from None
    elif isinstance(value, str) or _is_null(value):
        return None
    if value is not None and not isinstance(value, wanted):
        raise PromptError(f"{name} must be a JSON {what}, not {value!r:.60}")
    return value


def parse(text: str) -> Any:
    """JSON, or the Python literal that pandas writes into a cell. Raises ValueError."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(error) from None


def _is_null(value: Any) -> bool:
    """Data frames write a missing value as NaN, and tables as an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))
