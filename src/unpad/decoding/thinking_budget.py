"""`max_thinking_tokens`: counts the tokens of reasoning, and then forces its closing marker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from unpad.errors import TemplateError
from unpad.text import Tokenizer
from unpad.text.channels import BODY, ChannelProgress, tags_by_id
from unpad.text.conversation import adapt_chat
from unpad.text.reasoning import THINK, Reasoning, ReasoningProgress
from unpad.text.replies import ReplyFormat


@dataclass(frozen=True)
class _Markers:
    tokenizer: Tokenizer
    closing: list[int]
    shown: Mapping[int, str] = field(default_factory=dict)  # special tokens that the parser sees
    reopening: Sequence[int] = ()  # the header of a further message of reasoning
    ends_line: bool = False  # `closing` begins with a line break

    def text(self, token: int) -> str:
        if token in self.shown or token in self.tokenizer.special:
            return self.shown.get(token, "")
        return self.tokenizer.token_bytes(token).decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Immutable, so that forks can share it."""

    markers: _Markers
    progress: ReasoningProgress | ChannelProgress
    left: int
    written: int = 0  # tokens of the closing marker
    reopened: int | None = None  # once reasoning has ended: tokens of `reopening`

    @property
    def forced(self) -> int | None:
        """The next token, if the budget is spent."""
        is_due = not self.left and (self.written or _is_reasoning(self.progress))
        return self.markers.closing[self.written] if is_due else None

    @property
    def banned(self) -> int | None:
        """The token that would begin more reasoning, which would only be closed again."""
        header = self.markers.reopening
        return header[-1] if not self.left and self.reopened == len(header) - 1 else None

    def after(self, token: int) -> "ThinkingBudget | None":
        """None once there can be no more reasoning."""
        markers, progress, was_reasoning = self.markers, self.progress, _is_reasoning(self.progress)
        text, reopened = markers.text(token), None
        written = 0
        if was_reasoning or token == self.forced:
            written = _matched(markers.closing, self.written, token)
            if not written and markers.closing[1:2] == [token] and markers.ends_line:
                written = 2  # the model began the marker without the line break
            written %= len(markers.closing)
        if isinstance(progress, ChannelProgress):
            progress = progress.after(text) if text else progress
            if progress.kind == "header" and (was_reasoning or self.reopened is not None):
                reopened = _matched(markers.reopening, self.reopened or 0, token)
        elif (following := progress.split(text, False)[2]) and following.stage != "gap":
            progress = following
        else:
            return None
        left = max(self.left - was_reasoning, 0)
        # A marker that the model began by itself is finished only if the budget ends within it.
        written *= not left or _is_reasoning(progress)
        return replace(self, progress=progress, left=left, written=written, reopened=reopened)


def start_budget(
    limit: int,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    reply: ReplyFormat | None,
    *,
    constrained: bool,
) -> ThinkingBudget | None:
    """None if the output can have no reasoning."""
    if reply is None and not constrained:  # without a chat, a constraint holds the whole output
        reply = _format_after(prompt, tokenizer)
    if reply and (start := reply.channels):
        channels = start.channels
        texts = channels.separator, channels.answers[0], channels.reasoning
        separator, answer, reasoning = tokenizer.encode_plain(texts)
        tags = tags_by_id(channels, tokenizer._backend.token_to_id)
        marks = {token: channels.marks[tag] for token, tag in tags.items()}
        # With tools, the model chooses between an answer and a call.
        closing = separator if reply.tools else separator + answer
        header = [token for token in reasoning if marks.get(token) != BODY]
        return ThinkingBudget(_Markers(tokenizer, closing, marks, header), start, limit)
    if reply and (pair := reply.reasoning) and not (pair.off and constrained):
        # Without its usual line break, SmolLM3 takes no notice of the marker and reasons on.
        [closing] = tokenizer.encode_plain(["\n" * pair.ends_line + pair.closing])
        shown = _special_tokens(pair, tokenizer)
        markers = _Markers(tokenizer, closing, shown, ends_line=pair.ends_line)
        return ThinkingBudget(markers, ReasoningProgress.start(pair), limit)
    return None


def _format_after(prompt: Sequence[int], tokenizer: Tokenizer) -> ReplyFormat | None:
    """For a prompt that is no chat, or one that the caller rendered."""
    reasoning: Reasoning | None = THINK
    if tokenizer.chat_template:
        with suppress(TemplateError):
            traits = adapt_chat(tokenizer, [{"role": "user", "content": "Hi"}]).traits
            if traits.channels:
                text = b"".join(map(tokenizer.token_bytes, prompt)).decode(errors="replace")
                return ReplyFormat(None, None, channels=traits.channels.after(text))
            reasoning = traits.reasoning
    if reasoning is None:
        return None
    # Only the last turn counts, which begins after the last special token of another kind.
    others = tokenizer.special.keys() - _special_tokens(reasoning, tokenizer).keys()
    start = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in others), 0)
    turn = b"".join(map(tokenizer.token_bytes, prompt[start:])).decode(errors="replace")
    is_open = turn.rfind(reasoning.opening) > turn.rfind(reasoning.closing)
    return ReplyFormat(replace(reasoning, begun=is_open), None)


def _special_tokens(reasoning: Reasoning, tokenizer: Tokenizer) -> dict[int, str]:
    markers = reasoning.opening + reasoning.closing
    return {token: text for token, text in tokenizer.special.items() if text in markers}


def _is_reasoning(progress: ReasoningProgress | ChannelProgress) -> bool:
    if isinstance(progress, ChannelProgress):
        return progress.kind == "reasoning"
    return progress.stage == "inside"


def _matched(tokens: Sequence[int], count: int, token: int) -> int:
    """How many of `tokens` the output ends with, if it ended with `count` before this token."""
    return count + 1 if count < len(tokens) and tokens[count] == token else int(tokens[0] == token)
