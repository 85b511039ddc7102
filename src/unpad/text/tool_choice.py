"""Checks `tools` and `tool_choice`, and says which calls a reply may have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unpad.errors import OptionError, PromptError
from unpad.options import show
from unpad.text.custom_tools import InputGrammar, as_function, grammar_of, is_custom
from unpad.text.messages import checked_tools
from unpad.text.tool_syntaxes import DEFAULT_SYNTAX, SYNTAXES, Syntax

Tool = dict[str, Any]

_WORD = re.compile(r"[A-Za-z0-9_]+")


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Any] = field(hash=False)  # of each tool that may be called, by name
    syntax: Syntax = DEFAULT_SYNTAX
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # tools whose arguments must fit, even if not required
    restricted: bool = False  # the request has other tools, which must not be called
    grammars: tuple[tuple[str, InputGrammar], ...] = ()  # of custom tools' inputs, by name

    @property
    def enforced(self) -> bool:
        """Whether a grammar holds the calls to the syntax."""
        return self.required or self.restricted or bool(self.strict)

    @property
    def syntaxes(self) -> tuple[Syntax, ...]:
        """The template's own, and those that a model without a grammar may slip into."""
        if self.enforced:
            return (self.syntax,)
        markers = {self.syntax.marker, DEFAULT_SYNTAX.marker} - {""}
        others = [it for it in SYNTAXES.values() if it.marker in markers and it != self.syntax]
        return self.syntax, *others


def read_tools(
    tools: object, tool_choice: object, parallel: object
) -> tuple[list[Tool] | None, Tools | None]:
    """The tools for the prompt, and the calls that the reply may have; None for none."""
    listed = checked_tools(tools) or []
    custom = {tool["name"]: grammar_of(tool) for tool in listed if is_custom(tool)}
    listed = [as_function(tool) if is_custom(tool) else tool for tool in listed]
    functions = [function_of(tool, index) for index, tool in enumerate(listed)]
    names = [function["name"] for function in functions]
    if not isinstance(parallel, bool | None):
        raise OptionError(f"parallel_tool_calls must be True or False, not {show(parallel)}")
    chosen, required = names, False
    match tool_choice:
        case None | str("auto"):
            pass
        case str("none"):
            return None, None
        case str("required"):
            required = True
        case {"function": {"name": str(name)}} | {"type": "function" | "custom", "name": str(name)}:
            chosen, required, parallel = [name], True, False
        case {"type": str("allowed_tools"), **rest}:
            chosen, required = _allowed_tools(rest.get("allowed_tools", rest))
            listed = [tool for tool, name in zip(listed, names, strict=True) if name in chosen]
        case _:
            raise OptionError(
                'tool_choice must be "auto", "none", "required", {"type": "function", "function": '
                f'{{"name": ...}}}} or {{"type": "allowed_tools", ...}}, not {show(tool_choice)}'
            )
    if unknown := set(chosen) - set(names):
        raise OptionError(f"tool_choice names {min(unknown)!r:.60}, which is not among the tools")
    if not chosen:
        if required:
            raise OptionError('tool_choice is "required", but there are no tools')
        return None, None
    by_name = dict(zip(names, functions, strict=True))
    allowed = {name: by_name[name] for name in chosen}
    return listed, Tools(
        {name: function.get("parameters") or {} for name, function in allowed.items()},
        required=required,
        parallel=parallel is not False,
        strict=frozenset(
            name for name, it in allowed.items() if it.get("strict") is True or name in custom
        ),
        restricted=len(allowed) < len(set(names)),
        grammars=tuple((name, it) for name, it in custom.items() if it and name in allowed),
    )


def function_of(tool: Tool, index: int) -> Tool:
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PromptError(f"tool {index} must be a function with a name")
    if not isinstance(function.get("parameters") or {}, dict):
        raise PromptError(f"the parameters of tool {index} must be a JSON schema")
    return function


def names_all(prompt: str, tools: list[Tool]) -> bool:
    """Whether the prompt has every tool's name."""
    words = set(_WORD.findall(prompt))  # a search for each name would be quadratic
    names = (function_of(tool, index)["name"] for index, tool in enumerate(tools))
    return all(words.issuperset(_WORD.findall(name)) or name in prompt for name in names)


def _allowed_tools(given: object) -> tuple[list[str], bool]:
    """The names, and whether one of them must be called."""
    match given:
        case {"tools": list(tools) | tuple(tools), **rest}:
            mode = rest.get("mode") or "auto" if isinstance(rest.get("mode"), str | None) else ""
            if mode in ("auto", "required"):
                listed = enumerate(checked_tools(tools) or ())
                return [function_of(tool, at)["name"] for at, tool in listed], mode == "required"
    raise OptionError(
        f'allowed_tools must be {{"mode": "auto" or "required", "tools": [...]}}, not {show(given)}'
    )
