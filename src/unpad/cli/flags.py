"""Turns the options of a config class into flags.

A command names a group as a keyword parameter (`engine: EngineFlags`) and receives a dict of the
flags that were given. Defaults and checks therefore stay with the config class.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from unpad.cli.text_input import read_text_file
from unpad.config import EngineConfig
from unpad.decoding.options import GenerationOptions
from unpad.errors import DataError, OptionError
from unpad.options import Option, options_of


class FlagGroup:
    def __init__(self, options: Mapping[str, Option]) -> None:
        self._options = options

    def parameters(self) -> Iterator[inspect.Parameter]:
        for name, (kind, text) in self._options.items():
            text += " Repeatable." * (get_origin(kind.flag_type) is list)
            flag = typer.Option(help=text, metavar=kind.metavar, show_default=False)
            annotation: Any = Annotated[kind.flag_type | None, flag]
            keyword = inspect.Parameter.KEYWORD_ONLY
            yield inspect.Parameter(name, keyword, default=None, annotation=annotation)

    def take(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {}
        for name in self._options:
            if (value := values.pop(name)) is not None and value != []:
                given[name] = _PARSERS[name](value) if name in _PARSERS else value
        return given


class EngineFlagGroup(FlagGroup):
    """One flag gives both `adapter` and `adapters`, as PATH and as NAME=PATH."""

    def __init__(self, help: str, *, by_name: bool) -> None:
        """`by_name` says whether the command has requests that can choose an adapter."""
        options = options_of(EngineConfig)
        kind = options.pop("adapters").kind._replace(metavar="[NAME=]PATH", flag_type=list[str])
        options["adapter"] = Option(kind if by_name else options["adapter"].kind, help)
        super().__init__(options)
        self._by_name = by_name

    def take(self, values: dict[str, Any]) -> dict[str, Any]:
        given = super().take(values)
        if not self._by_name:
            return given | (
                {"adapter": split_name(given["adapter"])[1]} if "adapter" in given else {}
            )
        for name, source in map(split_name, given.pop("adapter", ())):
            into, key = (given.setdefault("adapters", {}), name) if name else (given, "adapter")
            if key in into:
                twice = f"are named {name}" if name else "have no name; give each as NAME=PATH"
                raise OptionError(f"two adapters {twice}")
            into[key] = source
        return given


def split_name(argument: str) -> tuple[str | None, str]:
    """NAME=PATH, unless all of it is a path that exists."""
    given = None if os.path.exists(argument) else re.fullmatch(r"([^=]+)=(.+)", argument)
    return (given[1], given[2]) if given else (None, argument)


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a signature with one parameter for each flag, which typer reads."""
    groups: dict[str, FlagGroup] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        marker = next(iter(get_args(parameter.annotation)[1:]), None)
        if isinstance(marker, FlagGroup):
            groups[name] = marker
            parameters += marker.parameters()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        grouped = {name: group.take(values) for name, group in groups.items()}
        command(**values, **grouped)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _schema(text: str) -> str:
    if text.lstrip().startswith("{"):
        return text
    try:
        return read_text_file(Path(text))
    except (DataError, ValueError) as error:
        raise OptionError(f"--json-schema takes JSON or a file that holds it: {error}") from None


def _logit_bias(entries: list[str]) -> dict[int, float]:
    biases = {}
    for entry in entries:
        token, _, bias = entry.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise OptionError(f"--logit-bias takes ID=BIAS, as in 13=-2.5, not {entry!r}") from None
    return biases


# Flags whose text must be converted to the option's value.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "memory": lambda text: int(text) if text.isdecimal() else text,
    "quant": str.lower,  # so that a batch job resumes under either spelling
    "early_stopping": lambda text: {"true": True, "false": False}.get(text.lower(), text.lower()),
    "json_schema": _schema,
    "logit_bias": _logit_bias,
}

EngineFlags = Annotated[
    dict[str, Any], EngineFlagGroup("A PEFT LoRA adapter: a folder or a hub id.", by_name=False)
]
_NAMED_ADAPTER = (
    "A PEFT LoRA adapter that requests choose by NAME; with no name, it is the default."
)
EngineFlagsWithAdapters = Annotated[dict[str, Any], EngineFlagGroup(_NAMED_ADAPTER, by_name=True)]
GenerationFlags = Annotated[dict[str, Any], FlagGroup(options_of(GenerationOptions))]

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a .gguf file.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Encoding of the input, if not UTF-8 and without a BOM."),
]
