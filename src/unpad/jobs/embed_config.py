"""An embedding job's settings, and the text that they take from each row."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from unpad.datafiles import Row
from unpad.datafiles.rows import plain_name
from unpad.errors import DataError, OptionError, PromptError
from unpad.frontend.client import Client
from unpad.frontend.embeddings import Embed
from unpad.jobs.config import JobConfig
from unpad.jobs.validate import Input, check_template, listed, scan_input
from unpad.jobs.values import as_text, is_absent

TEXT_FIELDS = ("text", "prompt")


@dataclass(frozen=True)
class EmbedConfig:
    template: str | None = None
    column: str | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None

    def __post_init__(self) -> None:
        if self.template is not None and self.column is not None:
            raise OptionError("--template and --column cannot go together")
        if self.prompt is not None and self.prompt_name is not None:
            raise OptionError("--prompt and --prompt-name cannot go together")

    @cached_property
    def _rows(self) -> JobConfig:
        return JobConfig(self.template)

    def task(self, client: Client) -> Embed:
        return Embed(client, self.prompt, self.prompt_name, self.dimensions)

    def validate_input(self, path: Path, encoding: str | None) -> tuple[Input, "EmbedConfig"]:
        """The input, and these settings with its column of text chosen."""
        template = self._rows.parsed_template
        wanted = TEXT_FIELDS if self.column is None else (self.column,)
        source = scan_input(path, self._rows, encoding, template.columns if template else wanted)
        if template:
            check_template(source, template)
            return source, self
        path, columns = source.data.path, source.columns
        names = set(map(plain_name, columns))
        found = [name for name in map(plain_name, wanted) if name in names]
        if len(found) > 1:
            raise DataError(f"{path} has both text and prompt; choose one, as in --column text")
        if found:
            return source, replace(self, column=found[0])
        if self.column is None:
            raise DataError(
                f"{path} has no text or prompt, only {listed(columns)}; "
                "name the one to embed with --column, or join several with --template"
            )
        close = get_close_matches(self.column, columns, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {listed(columns)}"
        raise OptionError(f"{path} has no column {self.column!r}; {hint}")

    def text(self, row: Row, *, in_table: bool) -> Any:
        """Text, or token ids. `Embed` refuses anything else."""
        if template := self._rows.parsed_template:
            return template.fill(row)
        assert self.column is not None
        if is_absent(value := row.get(self.column), in_table):
            raise PromptError(f"the row has nothing under {self.column!r}")
        return value if isinstance(value, list | dict) else as_text(value)
