"""Reads a conversation's pictures, and puts their tokens in its prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unpad.cancellation import raise_if_cancelled
from unpad.engine import PromptImage
from unpad.errors import ContextLengthError, PromptError, TemplateError
from unpad.media.images import Picture, SizeCheck
from unpad.text import Tokenizer
from unpad.text.conversation import AdaptedChat
from unpad.text.picture_marks import marked_pictures, show_typed

if TYPE_CHECKING:
    from unpad.models.vision import Layout, Vision

MAX_PICTURES = 128  # of a conversation

PictureReader = Callable[[Any, str, SizeCheck], Picture]  # from a source, a name and a check


def picture_tokens(vision: "Vision", tokenizer: Tokenizer) -> tuple[str, ...]:
    """The tokens that stand for a picture. In a user's text they are only text."""
    row = tokenizer.token_bytes(vision.image_token_id).decode(errors="replace")
    return tuple(filter(None, dict.fromkeys((vision.placeholder, row))))


@dataclass(frozen=True)
class ChatPictures:
    """A conversation's pictures, in its prompt's order."""

    vision: "Vision"
    tokens: tuple[str, ...]  # of `picture_tokens`
    pictures: Sequence[tuple[Picture, "Layout"]]

    def expand(self, rendered: str) -> tuple[str, list[int]]:
        """The prompt with each placeholder replaced, and where the `tokens` that users typed start.
        `rendered` may be of the first messages alone."""
        first, *rest = rendered.split(self.vision.placeholder) if self.pictures else [rendered]
        texts = (it[1].text + after for it, after in zip(self.pictures, rest, strict=False))
        return show_typed(first + "".join(texts), self.tokens)

    def require_shown(self, rendered: str, chat: AdaptedChat) -> None:
        shown = rendered.count(self.vision.placeholder)
        if not self.pictures or shown == len(self.pictures):
            return
        roles = {it["role"] for it in chat.messages if marked_pictures([it])} - {"user"}
        advice = (
            f"it may take none in {' or '.join(sorted(roles))} messages; send them as the user"
            if roles
            else "give the model's own template as chat_template"
        )
        raise TemplateError(
            f"the chat template writes {self.vision.placeholder} {shown} times for the "
            f"conversation's {len(self.pictures)} picture(s): {advice}"
        )

    def place(self, ids: list[int]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """The ids as the model takes them, and where each picture is."""
        if not self.pictures:
            return ids, ()
        rows = np.flatnonzero((taken := np.array(ids)) == self.vision.image_token_id).astype(
            np.int32
        )
        ends = np.cumsum([sum(layout.tile_rows) for _, layout in self.pictures])
        if len(rows) != ends[-1]:
            raise PromptError(
                f"the tokenizer gives {len(rows)} image tokens for pictures of {ends[-1]}: "
                "it does not suit the model's vision tower"
            )
        each = zip(self.pictures, np.split(rows, ends[:-1]), strict=True)
        taken[rows] = self.vision.row_id
        return taken.tolist(), tuple(PromptImage(*picture, own) for picture, own in each)


def read_pictures(
    sources: Sequence[tuple[int, Any]], read: PictureReader, vision: "Vision", context: int
) -> list[tuple[Picture, "Layout"]]:
    """`sources` have their messages' numbers. One that cannot fit the context is not decoded."""
    if len(sources) > MAX_PICTURES:
        raise PromptError(
            f"the conversation has {len(sources):,} pictures; the limit is {MAX_PICTURES}"
        )
    pictures, used = [], 0

    def require_room(width: int, height: int) -> None:
        if used + (rows := sum(vision.layout(width, height).tile_rows)) > context:
            earlier = f", after {used:,} of earlier pictures" if used else ""
            raise ContextLengthError(
                f"a picture of {width:,} x {height:,} pixels takes {rows:,} tokens{earlier}, "
                f"but the context holds {context}"
            )

    for number, (message, source) in enumerate(sources, 1):
        raise_if_cancelled()
        name = f"picture {number}" if len(sources) > 1 else "the picture"
        if source is None:
            raise PromptError(
                f"message {message} has an image part with no picture under 'image' or 'image_url'"
            )
        picture = read(source, f"{name} (in message {message})", require_room)
        pictures.append((picture, layout := vision.layout(*picture.size)))
        used += sum(layout.tile_rows)
    return pictures
