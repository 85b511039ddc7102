"""What a chat template takes and writes, found by rendering small conversations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from unpad.errors import TemplateError
from unpad.text import history
from unpad.text.history import Message
from unpad.text.reasoning import Reasoning
from unpad.text.tool_choice import Tool, names_all
from unpad.text.tool_probes import CALLS, SCHEMA, find_syntax
from unpad.text.tool_syntaxes import (
    SYNTAXES,
    Call,
    Syntax,
    common_end,
    common_start,
    pieces,
    to_json,
)

# OpenAI's words for `reasoning_effort`, in order, after one template's word for "none".
_EFFORTS = ("no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max")
_THOUGHT = "ProbeThought"
_TOOLS = [
    {"type": "function", "function": {"name": it.name, "description": "A.", "parameters": SCHEMA}}
    for it in CALLS
]


def _said(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"Probe{role.title()}{number}"}


_SYSTEM, _USER, _ANSWER, _LATER = (
    _said("system"),
    _said("user"),
    _said("assistant"),
    _said("user", 2),
)


class CallForm(NamedTuple):
    """How a template needs a message with calls."""

    short_ids: bool
    text_arguments: bool
    no_content: Mapping[str, str | None]  # the `content` key of a message with no text, if any

    def apply(self, messages: list[Message]) -> list[Message]:
        messages = history.with_short_ids(messages) if self.short_ids else messages
        messages = history.with_text_arguments(messages) if self.text_arguments else messages
        return [
            {**it, **self.no_content} if "tool_calls" in it and not it.get("content") else it
            for it in messages
        ]


class TemplateTraits:
    """Each trait is found when it is first needed, so a plain chat pays for few."""

    def __init__(
        self,
        run: Callable[[Mapping[str, Any]], str],
        source: str,
        variables: Mapping[str, Any],
        token_id: Callable[[str], int | None],
        now: Callable[[], datetime],
    ) -> None:
        self._now, self._reads_functions = now, False
        self._run, self._source, self._token_id = run, source, token_id
        self._variables = dict(variables)
        self._assistant_keys: Message = {}
        self._choose_effort()
        if not self._shows([_USER]):  # FireFunction's fails without variables of its own
            self._reads_functions = True
            self._reads_functions = self._shows([_USER])
        if not self._shows([_USER, _ANSWER, _LATER]):
            self._assistant_keys = {"reasoning_content": ""}  # some templates insist on it
        # What drops ordinary turns is not made for conversations, and gets them as they are.
        self.is_chat = self._shows([_USER, _ANSWER, _LATER])

    def render(
        self, messages: Sequence[Message], tools: list[Message] | None = None, **variables: Any
    ) -> str:
        given = [self._assistant_keys | it if it["role"] == "assistant" else it for it in messages]
        context = {"add_generation_prompt": True, **self._variables, **variables}
        if self._reads_functions:
            today = f"{self._now():%b %d %Y}"
            context = {"functions": to_json(tools or []), "datetime": today, **context}
        return self._run(context | {"messages": given, "tools": tools})

    @cached_property
    def takes_system(self) -> bool:
        return self._shows([_SYSTEM, _USER])

    @cached_property
    def takes_more_system(self) -> bool:
        """Whether system messages may come anywhere, and as `developer`."""
        more = [_said("system", 2), _USER, _ANSWER, _said("system", 3), _said("developer"), _LATER]
        return self._shows([_SYSTEM, *more])

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows([_USER, _LATER, _ANSWER, _said("assistant", 2), _said("user", 3)])

    @cached_property
    def default_prompt(self) -> str:
        return self._try([_USER])

    @cached_property
    def reasoning(self) -> Reasoning | None:
        thought = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        turn = self._try([_USER, _ANSWER | thought], add_generation_prompt=False)
        return Reasoning.find(self.default_prompt + turn, _THOUGHT, self._source)

    @cached_property
    def answer_opening(self) -> str:
        """Words that the model writes before a plain answer, such as the name of a channel."""
        prompt = self.default_prompt.rpartition(_USER["content"])[2]
        turn = self._try([_USER, _ANSWER], add_generation_prompt=False)
        head, found, _ = turn.rpartition(_USER["content"])[2].partition(_ANSWER["content"])
        if not (found and prompt and head.startswith(prompt)):
            return ""
        opening = head.removeprefix(prompt)
        if self.reasoning:
            opening = opening.rpartition(self.reasoning.closing)[2]
        # Tags alone are special tokens, which are never in the text.
        return opening if any(piece.isalpha() for piece in pieces(opening)) else ""

    @cached_property
    def tools_place(self) -> Literal["variable", "system"] | None:
        """Where the template reads tools: from `tools`, or from that key of the system message."""
        if CALLS[0].name in self._try([_USER], _TOOLS):
            return "variable"
        in_system = self._try([_SYSTEM | {"tools": to_json(_TOOLS)}, _USER])
        return "system" if CALLS[0].name in in_system else None

    def shows_tools(self, tools: list[Tool]) -> bool:
        return names_all(self._try([_USER], tools), tools)

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if the template writes no calls."""
        call = CALLS[0]._replace(id="call_" + "0" * 24)
        blanks: list[dict[str, str | None]] = [{}, {"content": ""}, {"content": None}]
        fallback = None
        for form in map(CallForm._make, product((False, True), (False, True), blanks)):
            text = self._try_calls(form.apply(_exchange([call]))).rpartition(_USER["content"])[2]
            if "value_b" in text:
                fallback = fallback or form
                if not any(it in text for it in ('\\"key_a', "'key_a'", "None")):
                    return form
        return fallback

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._writes(_exchange(CALLS)).count("value_b") == len(CALLS)

    @cached_property
    def takes_text_with_calls(self) -> bool:
        question, calls, result = _exchange(CALLS[:1])
        calls |= {**_ANSWER, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        text = self._writes([question, calls, result])
        return "value_b" in text and _ANSWER["content"] in text

    @cached_property
    def takes_user_after_result(self) -> bool:
        return _LATER["content"] in self._writes([*_exchange(CALLS[:1]), _LATER])

    @cached_property
    def knows_results(self) -> bool:
        """Whether the role `tool` means something to the template, which may print any role."""
        turns = [self._try([_USER, _ANSWER, {**_LATER, "role": it}]) for it in ("tool", "quux")]
        return self.tools_place == "variable" or turns[0] != turns[1].replace("quux", "tool")

    @cached_property
    def written_syntax(self) -> Syntax | None:
        """None if the template writes no calls, or in a syntax that cannot be parsed."""
        return find_syntax(self.reply_with, self.takes_several_calls) if self.call_form else None

    @cached_property
    def known_syntax(self) -> Syntax | None:
        """For a template that writes no calls: the syntax whose marker is in its tool prompt, or
        else whose tags are all tokens of the vocabulary."""
        prompt = self._try([_USER], _TOOLS)
        marked = [it for it in SYNTAXES.values() if it.marker]
        if named := next((it for it in marked if it.marker in prompt), None):
            return named
        for syntax in sorted(marked, key=lambda it: it is not SYNTAXES["phi4"]):  # before Granite's
            tags = [it for it in pieces(syntax.write(CALLS)) if it[0] in "<[" and len(it) > 1]
            if all(self._token_id(tag) is not None for tag in tags):
                return syntax
        return None

    def reply_with(self, calls: Sequence[Call]) -> str:
        """What a model writes to make these calls, from after its reasoning to its turn's end."""
        user = _USER["content"]
        prompt = self._try_calls([_USER]).rpartition(user)[2]
        plain = self._try_calls([_USER, _ANSWER], add_generation_prompt=False)
        opening, _, ending = plain.rpartition(user)[2].partition(_ANSWER["content"])
        reply = self._writes(_exchange(calls)[:2], add_generation_prompt=False).rpartition(user)[2]
        if not reply.startswith(prompt):
            prompt = "".join(common_start(pieces(opening), pieces(reply)))
        reply = reply.removeprefix(prompt)
        if self.reasoning and 0 <= reply.find(self.reasoning.closing) < reply.find(calls[0].name):
            reply = reply.partition(self.reasoning.closing)[2]
        arguments_end = max(map(reply.rfind, (calls[-1].name, *calls[-1].arguments)))
        if ending.strip() and (at := reply.find(ending.strip(), arguments_end)) >= 0:
            reply = reply[:at]
        else:
            reply = reply.removesuffix("".join(common_end(pieces(ending), pieces(reply))))
        # A space before a word belongs to the call, as in ` to=functions.f`.
        return reply.rstrip() if reply[1:2].isalpha() and reply[0] == " " else reply.strip()

    def _choose_effort(self) -> None:
        """An effort that the template refuses becomes the nearest that it takes, or its default."""
        effort = self._variables.get("reasoning_effort")
        if effort in _EFFORTS and not self._try([_USER]):
            del self._variables["reasoning_effort"]
            wanted = _EFFORTS.index(effort)
            order = _EFFORTS if effort == "none" else _EFFORTS[::-1]  # a tie goes to more effort
            for word in sorted(order, key=lambda it: abs(_EFFORTS.index(it) - wanted)):
                if self._try([_USER], reasoning_effort=word):
                    self._variables["reasoning_effort"] = word
                    return

    def _shows(self, messages: list[Message]) -> bool:
        text = self._try(messages)
        return all(it["content"] in text for it in messages)

    def _writes(self, messages: list[Message], **variables: Any) -> str:
        form = self.call_form
        return self._try_calls(form.apply(messages), **variables) if form else ""

    def _try_calls(self, messages: list[Message], **variables: Any) -> str:
        return self._try(messages, _TOOLS if self.tools_place == "variable" else None, **variables)

    def _try(self, messages: list[Message], tools: list[Any] | None = None, **more: Any) -> str:
        """Empty if the template fails."""
        with suppress(TemplateError):
            return self.render(messages, tools, **{"add_generation_prompt": True, **more})
        return ""


def _exchange(calls: Sequence[Call]) -> list[Message]:
    """A question, the calls, and their results."""
    written = [{"id": it.id, "name": it.name, "arguments": it.arguments} for it in calls]
    results = [_said("tool", number) for number in range(len(calls))]
    return history.normalized([_USER, {"role": "assistant", "tool_calls": written}, *results])
