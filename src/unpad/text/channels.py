"""Replies that are a run of messages, each with a header that names its channel or recipient.

gpt-oss's harmony format and Muse's are such. Their tags count only as tokens, never as text that
spells them. So between the detokenizer and the parser each tag is a mark: a lone surrogate, which
no decoded text can hold.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from unpad.text.tool_syntaxes import Syntax

START, BODY, END, CHANNEL, FORMAT = _MARKS = "\ud800\ud801\ud802\ud803\ud804"

# "other" is a message in another role, with which the model has gone past its own turn.
Kind = Literal["header", "reasoning", "preamble", "answer", "call", "other"]

_START, _BODY = "<|start|>", "<|message|>"
_ASSISTANT = f"{_START}assistant"
_PIECE = re.compile(f"[{_MARKS}]|[^{_MARKS}]+")
_ROLE = re.compile(rf"{START}\s*(system|developer|user|tool|functions)\b")
_CHANNEL = re.compile(rf"{CHANNEL}\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(f"to=([^{_MARKS}]*)")
_FIELDS = re.compile(
    rf"(\s*({START}\s*(assistant)?|to=[\w.-]*|{_CHANNEL.pattern}|({FORMAT}\s*| )json|[{_MARKS}]))*"
)


@dataclass(frozen=True)
class Channels:
    """A format. Its headers are what follows `<|start|>assistant`, up to the message's body."""

    end: str  # the tag that ends a message inside a turn
    turn_ends: tuple[str, ...]
    reasoning: str
    preamble: str  # of text beside calls
    answers: tuple[str, ...]
    calls: tuple[str, ...]  # with $name
    effort_variable: str
    efforts: tuple[str, ...]  # least first
    fields: tuple[tuple[str, str], ...] = ()  # tags inside a header, with their marks

    @classmethod
    def find(cls, source: str, token_id: Callable[[str], int | None]) -> "Channels | None":
        """The format of a chat template, if its tags are tokens."""
        muse = replace(MUSE, preamble=f" to=commentary{_BODY}") if "commentary" in source else MUSE
        for channels in (HARMONY, muse):
            if _START in source and channels.reasoning.removesuffix(_BODY) in source:
                tags = _START, _BODY, channels.end
                return channels if None not in map(token_id, tags) else None
        return None

    @property
    def marks(self) -> dict[str, str]:
        ends = dict.fromkeys((self.end, *self.turn_ends), END)
        return {_START: START, _BODY: BODY, **ends, **dict(self.fields)}

    @property
    def separator(self) -> str:
        return self.end + _ASSISTANT

    def marked(self, text: str) -> str:
        """A template's text as the detokenizer would give it."""
        for tag, mark in self.marks.items():
            text = text.replace(tag, mark)
        return text

    def after(self, prompt: str) -> "ChannelProgress":
        progress = ChannelProgress(self)
        if not prompt.endswith(_ASSISTANT):
            for piece in marks_and_texts(self.marked(prompt[max(prompt.rfind(_START), 0) :])):
                progress = progress.after(piece)
        return progress if progress.kind != "other" else ChannelProgress(self)

    def without_reasoning(self, prompt: str, *, may_call: bool) -> str:
        """These templates have no switch, so the prompt goes on to where the reasoning is over."""
        if not prompt.endswith(_ASSISTANT):
            return prompt
        return prompt + (self.reasoning + self.separator if may_call else self.answers[0])

    def body_syntax(self, written: Syntax) -> Syntax | None:
        """`written` is a template's, headers and all. None if a call is no message of its own."""
        _, found, body = written.call.partition(_BODY)
        if not found:
            return None
        for tag in (self.end, *self.turn_ends):
            body = body.partition(tag)[0]
        parts: dict[str, Any] = {"opening": "", "separator": self.separator, "closing": ""}
        return replace(written, call=body, headers=self.calls, **parts)

    def with_preambles(
        self, render: Callable[[list[dict[str, Any]]], str], messages: Sequence[dict[str, Any]]
    ) -> str:
        """The prompt, with text beside calls as the model writes it: a message before the calls.

        The templates drop that text, or take it for reasoning.
        """
        silent = [it | {"content": ""} if "tool_calls" in it else it for it in messages]
        text, parts, done, at = render(silent), list[str](), 0, 0
        for message in messages:
            for index, call in enumerate(message.get("tool_calls", ())):
                names = (it.partition("$name")[0] + call["function"]["name"] for it in self.calls)
                header = "|".join(re.escape(_ASSISTANT + it) for it in dict.fromkeys(names))
                if not (found := re.compile(header).search(text, at)):
                    break
                if not index and (said := message.get("content")):
                    parts += text[done : found.start()], _ASSISTANT, self.preamble, said, self.end
                    done = found.start()
                at = found.end()
        return "".join([*parts, text[done:]])


_JSON = ("", " json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json")
HARMONY = Channels(
    end="<|end|>",
    turn_ends=("<|return|>", "<|call|>"),
    reasoning=f"<|channel|>analysis{_BODY}",
    preamble=f"<|channel|>commentary{_BODY}",
    answers=tuple(f"<|channel|>final{it}{_BODY}" for it in _JSON),
    calls=(
        *(f" to=functions.$name<|channel|>commentary{it}{_BODY}" for it in _JSON),
        *(f"<|channel|>commentary to=functions.$name{it}{_BODY}" for it in _JSON),
    ),
    effort_variable="reasoning_effort",
    efforts=("low", "medium", "high"),
    fields=(("<|channel|>", CHANNEL), ("<|constrain|>", FORMAT)),
)
MUSE = Channels(
    end="<|eom|>",
    turn_ends=("<|eot|>",),
    reasoning=f" to=self{_BODY}",
    preamble=f" to=user{_BODY}",
    answers=(f" to=user{_BODY}", _BODY),
    calls=(f" to=$name{_BODY}",),
    effort_variable="reasoning_strength",
    efforts=("low", "medium", "high", "xhigh"),
)


@dataclass(frozen=True, slots=True)
class ChannelProgress:
    """Which part of which message a reply is in. Immutable, so that forks can share it."""

    channels: Channels
    kind: Kind = "header"
    header: str = ""

    def after(self, piece: str) -> "ChannelProgress":
        """`piece` is one mark, or text with none."""
        if self.kind == "other":
            return self
        if piece in (START, END) or (piece == CHANNEL and self.kind != "header"):
            return ChannelProgress(self.channels, "header", "" if piece == END else piece)
        if self.kind != "header":
            return self
        if piece == BODY:
            return replace(self, kind=_kind(self.header))
        header = self.header + piece
        start = header.lstrip()[:3]
        if start[:1] in _MARKS or "to=".startswith(start):
            return replace(self, header=header)
        return ChannelProgress(self.channels, "answer")  # the model wrote no header

    def ends_turn(self, tag: str) -> bool:
        """Whether nothing of the reply can follow the tag, though it may be no EOS token."""
        channels = self.channels
        is_last = self.kind == "answer" and channels.preamble not in channels.answers
        return tag in channels.turn_ends or (is_last and tag == channels.end)

    def unopened(self) -> Iterator[str]:
        """The pieces of a message whose header has ended without the tag that opens the body."""
        fields = _FIELDS.match(self.header)
        assert fields
        if body := self.header[fields.end() :].strip():
            yield from marks_and_texts(f"{fields[0]}{BODY}{re.sub(f'[{_MARKS}]', '', body)}")

    def recipient(self, tools: Collection[str]) -> str:
        """The name of the tool that this message calls."""
        prefix = self.channels.calls[0].partition("$name")[0].partition("to=")[2]
        written = _recipient(self.header).removeprefix(prefix)
        names = (written, written.rpartition(" ")[0])  # a name may have spaces, and then a format
        return next((it for it in names if it in tools), written.partition(" ")[0])


def marks_and_texts(text: str) -> list[str]:
    return _PIECE.findall(text)


def is_mark(piece: str) -> bool:
    return len(piece) == 1 and piece in _MARKS


def tags_by_id(channels: Channels, token_id: Callable[[str], int | None]) -> Mapping[int, str]:
    return {token: tag for tag in channels.marks if (token := token_id(tag)) is not None}


def _recipient(header: str) -> str:
    found = _RECIPIENT.search(header)
    return found[1].strip() if found else ""


def _kind(header: str) -> Kind:
    if _ROLE.match(header):
        return "other"
    recipient = _recipient(header).partition(" ")[0]
    if recipient not in ("", "self", "user", "assistant", "commentary"):
        return "call"
    channel = ["", *_CHANNEL.findall(header)][-1]  # gpt-oss sometimes names two
    if recipient == "self" or channel == "analysis":
        return "reasoning"
    return "preamble" if "commentary" in (channel, recipient) else "answer"
