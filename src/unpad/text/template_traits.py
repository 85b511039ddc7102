"""What a chat template takes and writes, found by rendering small conversations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from unpad.errors import TemplateError
from unpad.text import history
from unpad.text.channels import Channels
from unpad.text.history import Message
from unpad.text.picture_marks import needs_parts, with_parts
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
_TOOL_KEYS: tuple[Literal["tools", "functions"], ...] = ("tools", "functions")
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
        self.channels = Channels.find(source, token_id)
        self._system_suffix = ""
        self._needs_parts = needs_parts(lambda it: run({**variables, "messages": it}))
        self._choose_effort()
        self._choose_switch()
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
        if self._system_suffix:
            given = history.with_system_text(given, self._system_suffix)
        context = {"add_generation_prompt": True, **self._variables, **variables}
        if self._reads_functions:
            today = f"{self._now():%b %d %Y}"
            context = {"functions": to_json(tools or []), "datetime": today, **context}

        def run(messages: list[Message]) -> str:
            shown = with_parts(messages, always=self._needs_parts)
            return self._run(context | {"messages": shown, "tools": tools})

        return self.channels.with_preambles(run, given) if self.channels else run(given)

    @cached_property
    def takes_system(self) -> bool:
        return self._shows([_SYSTEM, _USER])

    @cached_property
    def takes_more_system(self) -> bool:
        """Whether system messages may come anywhere, and as `developer`."""
        more = [_said("system", 2), _USER, _ANSWER, _said("system", 3), _said("developer"), _LATER]
        return self._shows([_SYSTEM, *more])

    @cached_property
    def keeps_later_system(self) -> bool:
        """Whether a later system message is written where it is, and a reply can follow it."""
        last = _said("system", 4)
        turns = [_USER, _said("system", 2), _ANSWER, _said("system", 3), _LATER, last]
        prompts = [(it, self._try(it)) for it in (turns, [_SYSTEM, *turns])]
        if self.call_form:
            looping = [*_exchange(CALLS[:1]), last]
            prompts.append(([_USER, looping[-2], last], self._writes(looping)))
        closed = self._try([_USER], add_generation_prompt=False)
        opening = self.default_prompt.removeprefix(closed)
        for messages, text in prompts:
            places = [text.find(it["content"]) for it in messages]
            if -1 in places or places != sorted(places) or not (opening and text.endswith(opening)):
                return False
        # Some templates write a default system prompt only if the chat has none anywhere.
        head = self.default_prompt.partition(_USER["content"])[0]
        return prompts[0][1].startswith(head)

    @cached_property
    def moves_system_to_last_user(self) -> bool:
        text = self._try([_SYSTEM, _USER, _ANSWER, _LATER])
        return text.find(_SYSTEM["content"]) > text.find(_ANSWER["content"]) >= 0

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
        opening = self._before_answer[1]
        if self.reasoning:
            opening = opening.rpartition(self.reasoning.closing)[2]
        # Tags alone are special tokens, which are never in the text.
        return opening if any(piece.isalpha() for piece in pieces(opening)) else ""

    def spaces_answer(self, text: str) -> bool:
        """Whether the answer to this prompt starts with a space, as after `Assistant:`."""
        prompt, opening = self._before_answer
        return opening == " " and text.endswith(prompt)

    @cached_property
    def _before_answer(self) -> tuple[str, str]:
        """What follows the user's words in a prompt, and what comes between that and the answer."""
        prompt = self.default_prompt.rpartition(_USER["content"])[2]
        turn = self._try([_USER, _ANSWER], add_generation_prompt=False)
        head, found, _ = turn.rpartition(_USER["content"])[2].partition(_ANSWER["content"])
        follows = found and prompt and head.startswith(prompt)
        return prompt, head.removeprefix(prompt) if follows else ""

    @cached_property
    def tools_place(self) -> Literal["variable", "tools", "functions"] | None:
        """Where the template reads tools: from `tools`, or from a key of the system message."""
        if CALLS[0].name in self._try([_USER], _TOOLS):
            return "variable"
        for key in _TOOL_KEYS:
            if CALLS[0].name in self._try([_SYSTEM | {key: to_json(_TOOLS)}, _USER]):
                return key
        return None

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
    def result_role(self) -> str | None:
        """The role for results that means something to the template, which may print any role."""
        if self.tools_place == "variable":
            return "tool"
        roles = "tool", "environment", "quux"
        *turns, other = (self._try([_USER, _ANSWER, {**_LATER, "role": it}]) for it in roles)
        pairs = zip(roles, turns, strict=False)
        return next((role for role, turn in pairs if turn != other.replace("quux", role)), None)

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
        if (channels := self.channels) and channels.effort_variable in self._source:
            # These templates print any word, but the models know only a few.
            if effort is None and self._variables.get("enable_thinking") is False:
                effort = "none"
            if effort in _EFFORTS:
                self._variables.pop("reasoning_effort", None)
                word = next(it for it in _nearest_efforts(effort) if it in channels.efforts)
                self._variables.setdefault(channels.effort_variable, word)
        elif effort in _EFFORTS and not self._try([_USER]):
            del self._variables["reasoning_effort"]
            for word in _nearest_efforts(effort):
                if self._try([_USER], reasoning_effort=word):
                    self._variables["reasoning_effort"] = word
                    return

    def _choose_switch(self) -> None:
        """A template that ignores `enable_thinking` may have another switch: the variable
        `thinking` (DeepSeek-V3.1), or `/no_think` in the system message (Nemotron Nano v2)."""
        if not isinstance(wanted := self._variables.get("enable_thinking"), bool):
            return

        def ending(system: str = "", **variables: bool) -> str:
            messages = [{"role": "system", "content": system}] * bool(system) + [_USER]
            return self._try(messages, None, **variables).rpartition(_USER["content"])[2]

        if ending(enable_thinking=True) != ending(enable_thinking=False):
            return
        if ending(thinking=True) != ending(thinking=False):
            self._variables.setdefault("thinking", wanted)
        elif not wanted and "/no_think" in self._source and ending("/no_think") != ending("/think"):
            self._system_suffix = "/no_think"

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


def _nearest_efforts(effort: str) -> list[str]:
    order = _EFFORTS if effort == "none" else _EFFORTS[::-1]  # a tie goes to more effort
    return sorted(order, key=lambda it: abs(_EFFORTS.index(it) - _EFFORTS.index(effort)))


def _exchange(calls: Sequence[Call]) -> list[Message]:
    """A question, the calls, and their results."""
    written = [{"id": it.id, "name": it.name, "arguments": it.arguments} for it in calls]
    results = [_said("tool", number) for number in range(len(calls))]
    return history.normalized([_USER, {"role": "assistant", "tool_calls": written}, *results])
