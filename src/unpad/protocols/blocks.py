"""A reply as blocks of reasoning, text and calls, for APIs that stream one block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unpad.decoding.results import Piece

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int  # among the reply's blocks
    call_id: str = ""
    name: str = ""  # of the tool
    deltas: list[str] = field(default_factory=list)
    cut_short: bool = False  # by the token limit

    @property
    def text(self) -> str:
        """So far. A call's is its arguments, as JSON."""
        return "".join(self.deltas)


class Change(NamedTuple):
    step: Literal["open", "delta", "close"]
    block: Block
    delta: str = ""


class Blocks:
    """Takes an output's pieces, or `Output.as_piece`. A block closes before the next one opens."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def push(self, piece: Piece) -> list[Change]:
        """The piece that has a finish reason closes the last block."""
        return list(self._changes(piece))

    def _changes(self, piece: Piece) -> Iterator[Change]:
        for call in piece.tool_calls:
            if "id" not in call:  # it began in an earlier piece, and so before this one's text
                yield from self._add(call["function"]["arguments"])
        texts: tuple[tuple[Kind, str], ...] = ("reasoning", piece.reasoning), ("text", piece.text)
        for kind, text in texts:
            if text and not (self._open and self._open.kind == kind):
                yield from self._begin(kind)
            yield from self._add(text)
        for call in piece.tool_calls:
            if "id" in call:
                yield from self._begin("call", call["id"], call["function"]["name"])
                yield from self._add(call["function"]["arguments"])
        if piece.finish_reason and self._open:
            self._open.cut_short = piece.finish_reason == "length"
            yield Change("close", self._open)
            self._open = None

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self._open:
            yield Change("close", self._open)
        self._open = Block(kind, len(self.blocks), call_id, name)
        self.blocks.append(self._open)
        yield Change("open", self._open)

    def _add(self, text: str) -> Iterator[Change]:
        if text and self._open:
            self._open.deltas.append(text)
            yield Change("delta", self._open, text)
