"""Fits a conversation and its tools to a chat template, for inference and for training alike."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unpad.cancellation import raise_if_cancelled
from unpad.errors import PromptError, TemplateError
from unpad.text import history, system_messages, tool_prompts
from unpad.text.history import RESULT_ROLES, SYSTEM_ROLES, Message
from unpad.text.messages import checked_tools, has_pictures
from unpad.text.picture_marks import marked_pictures, picture_mark
from unpad.text.tokenizer import Tokenizer
from unpad.text.tool_choice import Tool, names_all
from unpad.text.tool_probes import CALLS
from unpad.text.tool_syntaxes import DEFAULT_SYNTAX, SYNTAXES, Syntax, to_json

if TYPE_CHECKING:
    from unpad.text.template_traits import TemplateTraits

logger = logging.getLogger("unpad")

# Merges or moves the system messages, for a template that does not take them as they are.
_Merge = Callable[[list[Message]], list[Message]]

_END = "Probe7End"
_LABEL = re.compile(r"Probe\d+[a-z]")


@dataclass(frozen=True)
class AdaptedChat:
    messages: list[Message]  # as the template takes them
    tools: list[Tool] | None  # for the template's variable; None if they are in the messages
    traits: "TemplateTraits"

    def render(
        self,
        messages: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt for the conversation, or for other messages that are already adapted."""
        given = self.messages if messages is None else list(map(dict, messages))
        return self.traits.render(given, self.tools, add_generation_prompt=add_generation_prompt)

    def render_continued(self) -> str:
        """The prompt that ends with the last message's text, for the model to go on from."""
        *earlier, last = self.messages
        if "tool_calls" in last or not isinstance(last["content"], str):
            raise PromptError("continue_final_message needs a last message of text, with no calls")
        # The mark also keeps templates from trimming white space off the text's end.
        marked = [*earlier, {**last, "content": last["content"] + _END}]
        text, found, _ = self.render(marked, add_generation_prompt=False).rpartition(_END)
        if not found:
            raise TemplateError("the chat template leaves out the message that is to be continued")
        return text

    def syntax(self) -> Syntax:
        """How the model calls tools. TemplateError if its calls could not be parsed."""
        if self.traits.call_form and not self.traits.written_syntax:
            raise TemplateError(
                "the chat template writes tool calls in a syntax that unpad cannot parse, "
                f"{self.traits.reply_with(CALLS[:1])!r:.200}; leave the tools out, "
                "or give another chat_template"
            )
        return _syntax(self.traits)


def adapt_chat(
    tokenizer: Tokenizer,
    messages: object,
    tools: object = None,
    variables: Mapping[str, Any] | None = None,
    placeholder: str | None = None,
    *,
    merges_system: bool = False,
) -> AdaptedChat:
    """Changes the conversation as little as is needed for all of it to reach the prompt.
    `placeholder` is what the template writes for a picture, if the messages have marks of any.

    With `merges_system`, later system messages move to the front unless the template takes them
    all, and one that it drops goes to the user's first message. Training runs that began so resume
    so.
    """
    given, listed = history.normalized(messages), checked_tools(tools) or None
    if any(map(has_pictures, given)):
        raise PromptError("the conversation has a part of type 'image'; here only text is read")
    variables = {**tokenizer._spec.special_tokens_map, **(variables or {})}
    token_id = tokenizer._backend.token_to_id
    traits = tokenizer._chat.traits(listed is not None, variables, token_id, bool(placeholder))
    merge = (
        history.with_one_system_message if merges_system else system_messages.with_leading_merged
    )
    if not merges_system and system_messages.has_later(given):
        given = history.normalized(system_messages.after_results(given))  # pairs them again
        if traits.is_chat and not traits.keeps_later_system:
            given = system_messages.inside_user_turns(given)
    if not listed and not any("tool_calls" in it or it["role"] in RESULT_ROLES for it in given):
        return AdaptedChat(_with_known_roles(given, traits, merge), None, traits)

    # Each way is tried on labels, since templates trim, escape and cut real text.
    labelled = _labelled(given)
    labels, first = set(_LABEL.findall(to_json(labelled))), None
    to_user = history.with_system_from_user
    if not merges_system and traits.moves_system_to_last_user:
        to_user = system_messages.inside_last_user_turn
    trials, chats = (_ways(it, listed, traits, merge, to_user) for it in (labelled, given))
    for trial, chat in zip(trials, chats, strict=True):
        raise_if_cancelled()
        try:
            text = trial.render()
        except TemplateError:
            continue
        first = first or chat
        if placeholder and text.count(placeholder) < len(marked_pictures(given)):
            continue
        if labels <= set(_LABEL.findall(text)) and names_all(text, listed or []):
            return chat
    if first:
        logger.warning("The chat template leaves some of the tools or messages out of the prompt.")
    return first or AdaptedChat(given, listed, traits)  # rendering that raises the template's error


def _ways(
    messages: list[Message],
    tools: list[Tool] | None,
    traits: "TemplateTraits",
    merge: _Merge,
    to_user: _Merge,
) -> Iterator[AdaptedChat]:
    """From the least changed to the most. `to_user` puts the system message inside a user's."""
    if tools is None and not any("tool_calls" in it for it in messages):
        yield AdaptedChat(_with_known_roles(messages, traits, merge), None, traits)
    for told, variable in _placements(messages, tools, traits, merge):
        for reshaped in _histories(told, traits):
            fitted = _with_known_roles(reshaped, traits, merge)
            yield AdaptedChat(fitted, variable, traits)
            # Mistral Nemo's template drops the system message unless the user spoke last.
            if any(it["role"] in SYSTEM_ROLES for it in fitted):
                moved = to_user(merge(fitted))
                yield AdaptedChat(_with_known_roles(moved, traits, merge), variable, traits)


def _placements(
    messages: list[Message], tools: list[Tool] | None, traits: "TemplateTraits", merge: _Merge
) -> Iterator[tuple[list[Message], list[Tool] | None]]:
    """The messages, with what the template does not say of the tools, and its `tools`."""
    if tools is None:
        yield messages, None
        return
    syntax = _syntax(traits)
    if not traits.takes_more_system:
        messages = merge(messages)
    told = messages
    if not traits.call_form and not traits.known_syntax:
        told = history.with_system_text(messages, tool_prompts.how_to_call(tools, syntax))
    if traits.tools_place == "variable":
        for shaped in tool_prompts.shapes(tools):
            if traits.shows_tools(shaped):
                yield told, shaped
                break
    elif traits.tools_place == "tools":
        functions = [tool["function"] for tool in tool_prompts.completed(tools)]
        yield history.with_system_text(told, tools=to_json(functions)), None
    elif traits.tools_place == "functions":
        yield history.with_system_text(told, functions=to_json(tool_prompts.completed(tools))), None
    if syntax is SYNTAXES["smollm2"] and tool_prompts.is_smollm2(traits.default_prompt):
        text = tool_prompts.smollm2_prompt(tools)
    else:
        text = f"{tool_prompts.tool_list(tools)}\n\n{tool_prompts.how_to_call(tools, syntax)}"
    yield history.with_system_text(messages, text), None


def _histories(messages: list[Message], traits: "TemplateTraits") -> Iterator[list[Message]]:
    if not any("tool_calls" in it or it["role"] in RESULT_ROLES for it in messages):
        yield messages
        return
    if form := traits.call_form:
        native = (
            messages if traits.takes_several_calls else history.with_one_call_per_turn(messages)
        )
        if traits.takes_text_with_calls:
            yield form.apply(native)
        native = history.with_text_results(native)
        for separate in (history.with_text_before_calls, history.with_text_in_answers):
            apart = separate(native)
            if not traits.takes_user_after_result:
                apart = history.with_answers_after_results(apart)
            yield form.apply(apart)
        if form.short_ids:
            messages = history.with_short_ids(messages)
    as_text = history.with_calls_as_text(history.with_text_results(messages), _syntax(traits))
    if role := traits.result_role:
        yield as_text if role == "tool" else history.with_results_from(role, as_text)
    yield history.with_results_from_user(as_text, tool_prompts.after_results(traits.default_prompt))


def _with_known_roles(
    messages: list[Message], traits: "TemplateTraits", merge: _Merge
) -> list[Message]:
    if not traits.is_chat:
        return messages
    roles = [it["role"] for it in messages]
    has_more = roles[0] == "developer" or not set(roles[1:]).isdisjoint(SYSTEM_ROLES)
    if has_more and not traits.takes_more_system:
        messages = merge(messages)
    if messages[0]["role"] == "system" and not traits.takes_system:
        messages = history.with_system_from_user(messages)
    merged = history.with_roles_alternating(messages)
    return messages if len(merged) == len(messages) or traits.takes_repeated_roles else merged


def _syntax(traits: "TemplateTraits") -> Syntax:
    if not traits.call_form and tool_prompts.is_smollm2(traits.default_prompt):
        return SYNTAXES["smollm2"]
    if not traits.call_form and traits.tools_place == "functions":
        return SYNTAXES["olmo3"]
    return (traits.written_syntax if traits.call_form else traits.known_syntax) or DEFAULT_SYNTAX


def _labelled(messages: list[Message]) -> list[Message]:
    """The same turns, with a label for each text, call and result."""
    labelled, numbers = [], itertools.count()

    def labelled_call(call: Message) -> Message:
        arguments = {"key_a": f"Probe{next(numbers)}c"}
        return {**call, "function": {"name": CALLS[0].name, "arguments": arguments}}

    for index, message in enumerate(messages):
        copy = {key: "Hm" if isinstance(it, str) and it else it for key, it in message.items()}
        copy |= {key: message[key] for key in ("role", "tool_call_id") if key in message}
        if content := message.get("content"):
            label = f"Probe{index}m" + "".join(map(picture_mark, marked_pictures([message])))
            copy["content"] = label if isinstance(content, str) else {"value": label}
        if "tool_calls" in message:
            copy["tool_calls"] = list(map(labelled_call, message["tool_calls"]))
        labelled.append(copy)
    return labelled
