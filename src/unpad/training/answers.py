"""An answer as it would be generated: the prompt that chat gives, and the text that follows it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unpad.errors import PromptError, TemplateError
from unpad.text import Tokenizer, history
from unpad.text.conversation import AdaptedChat, adapt_chat
from unpad.text.reasoning import Reasoning
from unpad.training.conversations import Conversation, Message, is_trained

PROBE = "Zq7"
QUESTION, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class Answers:
    """What the template cannot express goes into `warnings`, where each continues "3 rows ..."."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        conversation: Conversation,
        end: str | None,
        warnings: set[str],
        merges_system: bool,
    ) -> None:
        """`end` is the token with which the template ends a turn, if it has one."""
        self._tokenizer, self._conversation = tokenizer, conversation
        self._end, self._warnings, self._merges_system = end, warnings, merges_system
        self.chat = self._adapt(conversation.messages)
        self._messages = history.normalized(conversation.messages)
        if self._needs_thinking():
            variables = conversation.variables | {"enable_thinking": True}
            self._conversation = replace(conversation, variables=variables)
            self.chat = self._adapt(conversation.messages)
        traits = self.chat.traits
        if any("tool_calls" in message for message in self._messages) and traits.call_form:
            if not traits.written_syntax:
                warnings.add("with calls in the template's syntax, which unpad's chat cannot parse")
            if not traits.takes_several_calls:
                self._messages = history.with_one_call_per_turn(self._messages)

    def __iter__(self) -> Iterator[tuple[str, str, bool]]:
        """Each prompt, its reply, and whether that has calls."""
        for index, message in enumerate(self._messages):
            if is_trained(message):
                before = self._adapt(self._messages[:index])
                prompt = before.render()
                yield prompt, self._reply(before, prompt, message), "tool_calls" in message

    def _adapt(self, messages: list[Message]) -> AdaptedChat:
        tools, variables = self._conversation.tools, self._conversation.variables
        merges = self._merges_system
        return adapt_chat(self._tokenizer, messages, tools, variables, merges_system=merges)

    def _needs_thinking(self) -> bool:
        """Whether an answer has reasoning, and only the template's default turns thinking off."""
        markers = self.chat.traits.reasoning
        if not markers or "enable_thinking" in self._conversation.variables:
            return False
        has_thought = any(_split(it, markers)[0] for it in self._messages if is_trained(it))
        return has_thought and markers.after(self.chat.traits.default_prompt).off

    def _reply(self, before: AdaptedChat, prompt: str, answer: Message) -> str:
        traits, calls = before.traits, answer.get("tool_calls", [])
        thought, plain = _split(answer, traits.reasoning)
        said = plain.get("content") or ""
        if calls and traits.call_form and not traits.takes_text_with_calls:
            plain = {**plain, "content": ""}  # as a turn of its own, it would teach not to call
            answer = plain | {"reasoning_content": thought} if thought else plain
        if traits.channels:  # an answer makes these templates rewrite the turn's earlier messages
            before = self._adapt([QUESTION])
            prompt = before.render()
        try:
            turn = self._turn(before, answer)
        except TemplateError:
            if not any("tool_calls" in message for message in before.messages):
                raise
            # The history was reshaped to fit the template, which now allows no further answer.
            before = self._adapt([QUESTION])
            prompt, turn = before.render(), self._turn(before, answer)
        markers = traits.reasoning and traits.reasoning.after(prompt)
        reply = turn.removeprefix(prompt)
        misses_opening = (
            markers and markers.begun and (markers.closing not in reply or markers.opening in reply)
        )
        if not turn.startswith(prompt) or misses_opening:
            reply = self._rebuilt(before, prompt, plain, thought, markers)
        if markers and not markers.off and thought and markers.closing not in reply:
            reply = _written_thought(thought, markers) + reply  # the template only strips reasoning
        if markers and markers.begun and reply.startswith(markers.closing):
            reply = thought + reply  # the template writes every turn's reasoning as empty
        reply = self._ended(before, reply, [call["function"]["name"] for call in calls])
        if said.strip() and not reply.removesuffix(self._end or "").strip():
            raise PromptError("the chat template leaves out an answer")

        if not _has_words(reply, thought):
            self._warnings.add(
                "with reasoning that the chat template leaves out: it is not trained"
            )
        if not _has_words(reply, said):
            what = "text beside a call" if calls else "a part of an answer"
            self._warnings.add(f"with {what} that the chat template leaves out: it is not trained")
        return reply

    def _ended(self, before: AdaptedChat, reply: str, names: list[str]) -> str:
        """The reply up to and with the token that stops it. `names` are those of its calls."""
        end, cuts = self._end or "", [reply]
        if end and (names or reply.count(end) > 1):  # a template may write more after any last turn
            after_probe = self._turn(before, ANSWER).rpartition(PROBE)[2]
            reply = reply.removesuffix(after_probe.partition(end)[2])
        if end and end in reply:
            cuts = [reply[: found.end()] for found in re.finditer(re.escape(end), reply)]
        elif end:  # a call may end with a token of its own
            is_ended = reply.rstrip().endswith(tuple(self._tokenizer.special.values()))
            cuts = [reply.rstrip() if is_ended else reply + end]
        for text in cuts if names else cuts[-1:]:  # some templates add an empty turn to a call
            if all(text.count(name) >= names.count(name) for name in names):
                return text
        raise PromptError("the chat template leaves out a call")

    def _turn(self, before: AdaptedChat, answer: Message) -> str:
        adapted = self._adapt([QUESTION, answer]).messages[-1] if "tool_calls" in answer else answer
        return before.render([*before.messages, adapted], add_generation_prompt=False)

    def _rebuilt(
        self,
        before: AdaptedChat,
        prompt: str,
        answer: Message,
        thought: str,
        markers: Reasoning | None,
    ) -> str:
        """For a template that writes a past turn otherwise than it prompts for one.

        The prompt may open the reasoning or close an empty one, and Mistral's moves the system
        message. A probe shows where the answer starts in the turn.
        """
        opening, turn = self._turn(before, ANSWER).rpartition(PROBE)[0], self._turn(before, answer)
        start = _shared(prompt, opening)
        if _TAG.sub("", opening[start:]).strip():  # the history itself is written otherwise
            start = len(opening.rstrip() if prompt[-1:].strip() else opening)
        text = turn[min(start, _shared(opening, turn)) :]
        if not markers or not (markers.begun or markers.off):
            return text
        empty, closed, rest = text.partition(markers.closing)
        was_closed = closed and not _TAG.sub("", empty).strip()
        text, line = rest if was_closed else text, "\n" * prompt.endswith("\n")
        gap = "" if was_closed else line * 2
        return f"{thought}{line}{markers.closing}{gap}{text}" if markers.begun else text


def _shared(one: str, other: str) -> int:
    """The length of the common start, which does not end inside a tag."""
    length = common_prefix(one, other)
    return min(
        (tag.start() for tag in _TAG.finditer(other) if length in range(*tag.span())),
        default=length,
    )


def _split(answer: Message, markers: Reasoning | None) -> tuple[str, Message]:
    """The reasoning, from a key or from the start of the text, and the answer without it."""
    thought = answer.get("reasoning_content")
    plain = {key: value for key, value in answer.items() if key not in _REASONING_KEYS}
    if markers and not thought and markers.closing in (content := answer.get("content") or ""):
        thought, _, rest = content.partition(markers.closing)
        thought, plain["content"] = (
            thought.lstrip().removeprefix(markers.opening),
            rest.lstrip("\n"),
        )
    return str(thought or "").strip(), plain


def _written_thought(thought: str, markers: Reasoning) -> str:
    gap = "\n\n" * (markers.closing == "</think>")
    return f"{markers.opening}\n{thought}\n{markers.closing}{gap}"


def _has_words(reply: str, text: str) -> bool:
    """Templates trim, escape and retag text, but leave its plain words."""
    return text.strip() in reply or all(
        word in reply for word in set(re.findall(r"[A-Za-z0-9]+", _TAG.sub(" ", text)))
    )


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix."""
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
