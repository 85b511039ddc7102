"""A reply's blocks as output items, and the events that stream them."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from unpad.decoding.results import Piece
from unpad.protocols.base import Json
from unpad.protocols.blocks import Block, Blocks, Change
from unpad.protocols.openai.choices import ChatChoice
from unpad.protocols.openai.responses.conversation import packed
from unpad.protocols.openai.responses.stored import item_id
from unpad.protocols.openai.responses.tools import Callee, ToolList
from unpad.text.custom_tools import InputReader


class _Item(ABC):
    """Its methods return events, without their sequence numbers."""

    prefix: ClassVar[str]  # of its id
    type: ClassVar[str]

    def __init__(self, block: Block, token: str) -> None:
        self.block, self.id = block, item_id(self.prefix, token, block.index)
        self._status = "in_progress"
        self._deltas: list[str] = []  # those sent: the block has all of a piece at once

    def json(self) -> Json:
        return {"id": self.id, "type": self.type, "status": self._status, **self._fields()}

    def open(self) -> list[Json]:
        return [self._item_event("added")]

    def add(self, delta: str) -> list[Json]:
        self._deltas.append(delta)
        return self._delta_events(delta) if delta else []

    def close(self) -> list[Json]:
        self._status = "incomplete" if self.block.cut_short else "completed"
        return [*self._done_events(), self._item_event("done")]

    def abandon(self) -> None:
        if self._status == "in_progress":
            self._status = "incomplete"

    @property
    def _text(self) -> str:
        return "".join(self._deltas)

    @abstractmethod
    def _fields(self) -> Json: ...

    def _delta_events(self, delta: str) -> list[Json]:
        return []

    def _done_events(self) -> list[Json]:
        return []

    def _event(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self.id, "output_index": self.block.index}
        return {"type": f"response.{name}", **place, **fields}

    def _item_event(self, step: str) -> Json:
        kind = f"response.output_item.{step}"
        return {"type": kind, "output_index": self.block.index, "item": self.json()}


class _Words(_Item):
    """An item with one part, which is added after the item itself."""

    part_type: ClassVar[str]
    _has_part = False

    def open(self) -> list[Json]:
        events, self._has_part = super().open(), True
        return [*events, self._event("content_part.added", content_index=0, part=self._part())]

    def _fields(self) -> Json:
        return {"content": [self._part()] if self._has_part else []}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _delta_events(self, delta: str) -> list[Json]:
        return [self._event(f"{self.part_type}.delta", content_index=0, delta=delta)]

    def _done_events(self) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=self._text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]


class _Message(_Words):
    prefix, type, part_type = "msg", "message", "output_text"

    def __init__(self, block: Block, token: str, unsent_logprobs: list[Json]) -> None:
        super().__init__(block, token)
        self._unsent, self._logprobs = unsent_logprobs, list[Json]()

    def _fields(self) -> Json:
        return {"role": "assistant", **super()._fields()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs.copy()}

    def _delta_events(self, delta: str) -> list[Json]:
        [event] = super()._delta_events(delta)
        event["logprobs"] = self._unsent.copy()
        self._logprobs += self._unsent
        self._unsent.clear()
        return [event]

    def _done_events(self) -> list[Json]:
        text, part = super()._done_events()
        return [text | {"logprobs": self._logprobs}, part]


class _Reasoning(_Words):
    prefix, type, part_type = "rs", "reasoning", "reasoning_text"

    def __init__(self, block: Block, token: str, packs: bool) -> None:
        super().__init__(block, token)
        self._packs = packs

    def _fields(self) -> Json:
        packs = self._packs and self._status != "in_progress"
        more = {"encrypted_content": packed(self._text)} if packs else {}
        return {"summary": [], **super()._fields(), **more}


class _FunctionCall(_Item):
    prefix, type = "fc", "function_call"
    key, events = "arguments", "function_call_arguments"

    def __init__(self, block: Block, token: str, callee: Callee) -> None:
        super().__init__(block, token)
        self._callee = callee

    def _fields(self) -> Json:
        _, name, namespace = self._callee
        within = {"namespace": namespace} if namespace else {}
        return {"call_id": self.block.call_id, "name": name, **within, self.key: self._text}

    def _delta_events(self, delta: str) -> list[Json]:
        return [self._event(f"{self.events}.delta", delta=delta)]

    def _done_events(self) -> list[Json]:
        fields = {"name": self._callee.name, self.key: self._text}  # older clients need the name
        return [self._event(f"{self.events}.done", **fields)]


class _CustomCall(_FunctionCall):
    prefix, type = "ctc", "custom_tool_call"
    key, events = "input", "custom_tool_call_input"

    def __init__(self, block: Block, token: str, callee: Callee) -> None:
        super().__init__(block, token, callee)
        self._reader = InputReader()

    def add(self, delta: str) -> list[Json]:
        return super().add(self._reader.push(delta))


class _SearchCall(_Item):
    prefix, type = "tsc", "tool_search_call"

    def _fields(self) -> Json:
        try:
            arguments = json.loads(self._text or "{}")
            json.dumps(arguments, allow_nan=False)
        except (ValueError, RecursionError):
            arguments = self._text
        return {"call_id": self.block.call_id, "execution": "client", "arguments": arguments}


class OutputItems:
    def __init__(
        self, token: str, tools: ToolList, logprobs: ChatChoice | None, *, packs_reasoning: bool
    ) -> None:
        self._token, self._tools, self._choice = token, tools, logprobs
        self._packs = packs_reasoning
        self._blocks, self._items = Blocks(), list[_Item]()
        self._unsent_logprobs: list[Json] = []

    def json(self) -> list[Json]:
        return [item.json() for item in self._items]

    def push(self, piece: Piece) -> list[Json]:
        """The events for a piece, without their sequence numbers."""
        if self._choice:
            self._unsent_logprobs += self._choice.logprobs(piece)
        changes, blocks = self._blocks.push(piece), self._blocks.blocks
        if piece.finish_reason == "stop" and all(it.kind == "reasoning" for it in blocks):
            empty = Block("text", len(blocks))  # an agent that gets no answer asks again
            changes += Change("open", empty), Change("close", empty)
        events: list[Json] = []
        for step, block, delta in changes:
            if step == "open":
                self._items.append(self._new_item(block))
            item = self._items[-1]
            events += item.add(delta) if delta else item.open() if step == "open" else item.close()
        return events

    def abandon(self) -> None:
        """The request has failed."""
        for item in self._items:
            item.abandon()

    def _new_item(self, block: Block) -> _Item:
        if block.kind == "text":
            return _Message(block, self._token, self._unsent_logprobs)
        if block.kind == "reasoning":
            return _Reasoning(block, self._token, self._packs)
        callee = self._tools.callee(block.name)
        if callee.kind == "tool_search":
            return _SearchCall(block, self._token)
        return (_CustomCall if callee.kind == "custom" else _FunctionCall)(
            block, self._token, callee
        )
