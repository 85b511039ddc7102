"""The markers around a model's reasoning, and where in a reply the reasoning ends."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from unpad.text.scanning import partial_match

GAP = 2  # at most this many newlines after the reasoning are dropped


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    begun: bool = False  # the prompt has opened the reasoning; otherwise the model may open it
    off: bool = False  # the prompt has closed it, but some models still write an empty one
    ends_line: bool = field(default=False, compare=False)  # a line break comes before `closing`

    @classmethod
    def find(cls, rendered: str, thought: str, source: str) -> "Reasoning | None":
        """The markers in a template's output, which may hold the reasoning `thought`."""
        markers = cls._markers(rendered, thought, source)
        if markers and (end := re.search(f"{thought}(\n?){re.escape(markers.closing)}", rendered)):
            return replace(markers, ends_line=bool(end[1]))
        return markers

    @classmethod
    def _markers(cls, rendered: str, thought: str, source: str) -> "Reasoning | None":
        for markers in _CHANNELS:
            if markers.opening in rendered:
                return markers
        if pair := re.search(rf"<([^<>\s]+)>\s*{thought}\s*</\1>", rendered):
            return cls(f"<{pair[1]}>", f"</{pair[1]}>")
        # A template may only strip reasoning from past turns, or describe it in a system prompt.
        text = rendered + source
        return next((it for it in _TAGS if it.opening in text or it.closing in text), None)

    def after(self, prompt: str) -> "Reasoning":
        end = prompt[-256:].rstrip()
        begun = end.endswith(self.opening)
        return replace(self, begun=begun, off=end.endswith(self.closing))

    def within(self, reply: str) -> "Reasoning | None":
        """For the rest of a reply that begins so."""
        is_open = reply.lstrip().startswith(self.opening) and self.closing not in reply
        return replace(self, begun=True) if is_open else None


THINK = Reasoning("<think>", "</think>", ends_line=True)
_TAGS = (
    THINK,
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
)
_CHANNELS = (
    Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    Reasoning("to=self<|message|>", "<|eom|><|start|>assistant"),
    Reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    Reasoning("<|content_thinking|>", "<|end_message|><|message_model|>"),
    Reasoning("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)


@dataclass(frozen=True, slots=True)
class ReasoningProgress:
    """How far a streamed reply is through its reasoning. Immutable, so that forks can share it."""

    reasoning: Reasoning
    stage: Literal["undecided", "inside", "gap"]
    held: str = ""  # what may be the start of a marker
    newlines: int = GAP  # that the gap may still have

    @classmethod
    def start(cls, reasoning: Reasoning) -> "ReasoningProgress":
        return cls(reasoning, "inside" if reasoning.begun else "undecided")

    def split(self, text: str, final: bool) -> "tuple[str, str, ReasoningProgress | None]":
        """What `text` adds to the reasoning and to the answer. The state is None in the answer."""
        text, stage, thought = self.held + text, self.stage, ""
        opening, closing = self.reasoning.opening, self.reasoning.closing
        if stage == "undecided":
            start = text.lstrip()
            if not start.startswith((opening, closing)):
                if final or not (opening.startswith(start) or closing.startswith(start)):
                    return "", text, None
                return "", "", replace(self, held=text)
            stage = "inside"
        if stage == "inside":
            thought, closed, text = text.partition(closing)
            if not closed:
                safe = len(thought) if final else partial_match(thought, (closing,))
                return thought[:safe], "", replace(self, stage=stage, held=thought[safe:])
            thought += closing
        gap = min(len(text) - len(text.lstrip("\n")), self.newlines)
        waiting = replace(self, stage="gap", held="", newlines=self.newlines - gap)
        return thought + text[:gap], text[gap:], None if text[gap:] else waiting
