"""Describes a Python function as a tool, from its signature and docstring."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from unpad.errors import OptionError

_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns?|Raises|Yields|Examples?):\s*$", re.M)
_ARGUMENT = re.compile(r"^(\w+)(?: *\([^)]*\))?:", re.M)


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's shape. Arguments are described by a Google-style `Args:` section."""
    import pydantic  # slow to import

    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise OptionError(f"a function in tools needs a name, and {function!r:.80} has none")
    summary, notes = _read_docstring(inspect.getdoc(function) or "")
    try:
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for number, it in enumerate(inspect.signature(function).parameters.values()):
            if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
                # An alias, since an argument's name may be one that pydantic reserves.
                note = {"description": notes[it.name]} if it.name in notes else {}
                field = pydantic.Field(alias=it.name, **note)  # type: ignore[call-overload]
                annotation: Any = Annotated[hints.get(it.name, Any), field]
                fields[f"f{number}"] = annotation, ... if it.default is it.empty else it.default
        schema = pydantic.create_model(name, **fields).model_json_schema()
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        cause = str(error).partition("\n")[0]
        raise OptionError(
            f"the arguments of the tool {name} have no JSON schema: {cause}"
        ) from None
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)  # it repeats the name, and lengthens the prompt
    tool = {"name": name, "description": summary, "parameters": schema}
    return {"type": "function", "function": tool}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    summary, *sections = _SECTION.split(text)
    notes = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Arguments", "Parameters"):
            _, *entries = _ARGUMENT.split(inspect.cleandoc("\n" + body))
            for name, note in zip(entries[::2], entries[1::2], strict=True):
                notes[name] = " ".join(note.split())
    return summary.strip(), notes
