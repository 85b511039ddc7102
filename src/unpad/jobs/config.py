"""A job's settings, and the prompt and options that they give each row."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any

from unpad.datafiles import BadRow, Row
from unpad.datafiles.rows import plain_name
from unpad.decoding import options as generation
from unpad.errors import DataError, OptionError, PromptError
from unpad.frontend.prompts import ChatSettings, is_conversation
from unpad.jobs.pictures import row_pictures, with_pictures
from unpad.jobs.template import Template
from unpad.jobs.values import is_absent

OPTIONS = frozenset((*generation.OPTIONS, *(setting.name for setting in fields(ChatSettings))))
PROMPT_FIELDS = ("prompt", "messages")
_CONSTRAINTS = (
    "json_schema", "regex", "choices",
    "guided_json", "guided_regex", "guided_choice", "structured_outputs",
)  # fmt: skip
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OPENAI_NAMES = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens")


@dataclass(frozen=True)
class JobConfig:
    template: str | None = None
    system: str | None = None
    chat: bool = False
    labels: tuple[str, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # a row's own options override these
    images: tuple[str, ...] = ()  # the columns that hold pictures

    @cached_property
    def parsed_template(self) -> Template | None:
        return None if self.template is None else Template(self.template, bool(self.images))

    @property
    def is_chat(self) -> bool:
        return self.chat or self.system is not None or bool(self.images)

    def is_openai(self, item: Row | BadRow, in_openai_file: bool = False) -> bool:
        """Whether the row is an OpenAI request. In an OpenAI file, any row without a prompt is."""
        given = item.fields if isinstance(item, Row) else {}
        if self.template is not None or any(given.get(name) is not None for name in PROMPT_FIELDS):
            return False
        has_body = isinstance(given.get("body"), Mapping)
        return in_openai_file or (has_body and ("custom_id" in given or "url" in given))

    @property
    def flags(self) -> dict[str, Any]:
        """For the job's fingerprint."""
        own = {"template": self.template, "system": self.system, "chat": self.is_chat}
        return {**own, "labels": self.labels, "image": self.images or None, **self.options}

    def prompt(self, row: Row, *, in_table: bool, images: Sequence[str] = ()) -> Any:
        """Text, token ids or a conversation. With `in_table`, every value is a CSV cell.
        `images` names columns of pictures, if the job does not."""
        template = self.parsed_template
        prompt: Any = template.fill(row) if template else _row_prompt(row, in_table)
        pictures = row_pictures(row, self.images or images)
        if self.images and not pictures:  # or "Describe it" would get an answer about nothing
            raise PromptError(f"the row has no picture under {' or '.join(map(repr, self.images))}")
        if not is_conversation(prompt):
            if not self.is_chat and not pictures:
                return prompt
            if not isinstance(prompt, str):
                raise PromptError(f"a prompt for a chat must be text, not {prompt!r:.60}")
            prompt = [{"role": "user", "content": prompt}]
        return self.with_system(with_pictures(prompt, pictures) if pictures else prompt)

    def with_system(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """A conversation's own system message wins."""
        if self.system is None or any(m.get("role") in ("system", "developer") for m in messages):
            return list(messages)
        return [{"role": "system", "content": self.system}, *messages]

    def is_constrained(self, item: Row | BadRow) -> bool:
        """Whether the row's answer must fit a schema or the like, and so is useless if cut."""
        own = item.fields if isinstance(item, Row) and self.template is None else {}
        if self.is_openai(item):
            own = own["body"]
        given = {plain_name(name): value for name, value in own.items()}
        if isinstance(form := given.get("response_format"), Mapping) and form.get("type") != "text":
            return True
        return any(
            name in self.options or not is_absent(given.get(name), in_table=True)
            for name in _CONSTRAINTS
        )

    def row_options(self, row: Row, *, in_table: bool) -> dict[str, Any]:
        """Under a template every column is data, even one called `temperature`."""
        options = {}
        for key, value in row.fields.items() if self.template is None else ():
            name = _option_meant_by(key)
            if name is None or is_absent(value, in_table):
                continue
            if name != plain_name(key):
                raise OptionError(f"{key} is not a generation option; did you mean {name}?")
            if isinstance(value, str) and (in_table or name != "stop"):  # such as a quoted number
                value = _from_cell(name, value)
            # A data frame turns a column of whole numbers with gaps into floats.
            options[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        return options


def row_id(item: Row | BadRow, default: int | None) -> Any:
    with suppress(DataError):  # two columns could be the id
        if isinstance(item, Row) and not is_absent(given := item.get("id"), in_table=True):
            return given
    return default


def _row_prompt(row: Row, in_table: bool) -> Any:
    prompt, messages = row.get("prompt"), row.get("messages")
    if is_absent(messages, in_table=True):
        if is_absent(prompt, in_table):
            raise PromptError("the row has neither a prompt nor messages")
        if not is_conversation(prompt):
            return prompt
        messages = prompt  # as many published data sets have it
    elif not is_absent(prompt, in_table=True):
        raise PromptError("the row has both a prompt and messages; keep one")
    if isinstance(messages, str):
        messages = _from_cell("messages", messages)
    if not (messages and isinstance(messages, list)) or not all(
        isinstance(message, Mapping) for message in messages
    ):
        raise PromptError(
            f"messages must be a list of objects with a role and content, not {messages!r:.60}"
        )
    return list(map(_with_plain_role, messages))


def _with_plain_role(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A chat template would take "User " for another role. Custom roles stay as they are."""
    role = str(message.get("role")).strip().lower()
    return {**message, "role": role} if role in _ROLES else message


def _from_cell(name: str, cell: str) -> Any:
    """Parses a cell as JSON, or else keeps its text. The option's own check validates it."""
    if name == "regex" or (name == "stop" and not cell.startswith('["')):
        return cell
    text = cell.strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


@lru_cache(1024)
def _option_meant_by(key: str) -> str | None:
    """The option that a field names or misspells. None if the field is the user's data."""
    name = plain_name(key)
    if name in OPTIONS:
        return name
    # Short names are too often real words: `step` and `speed` are not `stop` and `seed`.
    close = get_close_matches(name, OPTIONS, 1, 0.9) if 8 < len(name) < 40 else []
    return _OPENAI_NAMES.get(name) or next(iter(close), None)
