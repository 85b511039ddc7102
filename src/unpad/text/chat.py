"""Chat templates, run in a sandbox with the dialect of Jinja that transformers defines."""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes

from unpad.errors import TemplateError
from unpad.text.messages import checked_messages, checked_tools, to_json_data
from unpad.text.picture_marks import needs_parts, with_marks, with_parts
from unpad.text.template_traits import TemplateTraits

_CACHED_TRAITS = 32
_MAX_CACHED_CHARACTERS = 1 << 16  # of a template's variables, which may hold whole documents

# What templates take for the present. Training fixes it, so that a run resumes on another day.
template_time: ContextVar[datetime | None] = ContextVar("template_time", default=None)


class ChatTemplates:
    def __init__(self, source: str, templates: Mapping[str, str]) -> None:
        self._description = f"the chat template of {source}"
        self._templates = templates
        self._compiled: dict[str, jinja2.Template] = {}
        self._traits: dict[tuple[str, str], TemplateTraits] = {}

    def traits(
        self,
        tools: bool,
        variables: Mapping[str, Any],
        token_id: Callable[[str], int | None],
        pictures: bool = False,
    ) -> TemplateTraits:
        """The template with these variables, and what has been found out about it."""
        name = self._variant(tools, pictures)
        template, source = self._template(name), self._templates[name]
        context = {"documents": None} | {k: to_json_data(v, k) for k, v in variables.items()}
        if (traits := self._traits.get(key := (source, repr(context)))) is None:
            traits = TemplateTraits(partial(self._run, template), source, context, token_id, _now)
            if len(self._traits) >= _CACHED_TRAITS:
                self._traits.clear()
            if len(key[1]) < _MAX_CACHED_CHARACTERS:
                self._traits[key] = traits
        return traits

    def render(self, messages: object, tools: object, variables: Mapping[str, Any]) -> str:
        marked, sources = with_marks(checked_messages(messages))
        context = {"documents": None} | {k: to_json_data(v, k) for k, v in variables.items()}
        context["tools"] = checked_tools(tools)
        template = self._template(self._variant(tools is not None, bool(sources)))
        conversation = with_parts(marked, always=self._needs_parts(template, context))
        try:
            return self._run(template, context | {"messages": conversation})
        except TemplateError:
            if all("content" in message for message in conversation):
                raise
        # A message of tool calls alone has no content, which many templates need: retry with "".
        filled = [{**message, "content": message.get("content", "")} for message in conversation]
        return self._run(template, context | {"messages": filled})

    def _needs_parts(self, template: jinja2.Template, context: Mapping[str, Any]) -> bool:
        return needs_parts(lambda messages: self._run(template, {**context, "messages": messages}))

    def _variant(self, tools: bool, pictures: bool) -> str:
        wanted = ["pictures"] * pictures + ["tool_use"] * tools
        return next((name for name in wanted if name in self._templates), "default")

    def _template(self, name: str) -> jinja2.Template:
        if name not in self._templates:
            names = ", ".join(self._templates)
            raise TemplateError(f"{self._description} has no default variant, only: {names}")
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._templates[name])
            except Exception as error:
                line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
                raise TemplateError(f"{self._description} is broken{line}: {error}") from error
        return self._compiled[name]

    def _run(self, template: jinja2.Template, context: Mapping[str, Any]) -> str:
        try:
            return template.render(context)
        except _RejectionError as error:
            raise TemplateError(f"{self._description} rejects the conversation: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"{self._description} failed: {error}") from error


class _RejectionError(Exception):
    """The template called `raise_exception`."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks assistant tokens for transformers. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(jinja2.utils.Namespace):
    """Refuses names such as `__html__`, with which a namespace could pose as any other object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _now() -> datetime:
    return template_time.get() or datetime.now()


def _reject(message: object) -> NoReturn:
    raise _RejectionError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_reject,
        strftime_now=lambda pattern: _now().strftime(pattern),
        # Functions, not classes: `dict.update(message, ...)` would get past the sandbox.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=lambda *args, **kwargs: _Namespace(*args, **kwargs),
    )
    return environment
