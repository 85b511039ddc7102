"""A reply's blocks as Anthropic's content blocks: whole, or as the events of a stream."""

import json
from collections.abc import Iterator
from contextlib import suppress

import pydantic_core

from unpad.protocols.anthropic.signatures import signature
from unpad.protocols.base import Json, ServerSentEvent
from unpad.protocols.blocks import Block, Change
from unpad.text.tool_syntaxes import to_json


def event(kind: str, **fields: object) -> ServerSentEvent:
    return ServerSentEvent({"type": kind, **fields}, kind)


def whole_block(block: Block, *, hides_reasoning: bool) -> Json:
    if block.kind == "call":
        return _empty(block) | {"input": _input(block)}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    shown, hidden = ("", block.text) if hides_reasoning else (block.text, "")
    return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}


def block_events(change: Change, *, hides_reasoning: bool) -> Iterator[ServerSentEvent]:
    step, block, text = change

    def delta(kind: str, **fields: str) -> ServerSentEvent:
        return event("content_block_delta", index=block.index, delta={"type": kind, **fields})

    if step == "open":
        yield event("content_block_start", index=block.index, content_block=_empty(block))
    elif step == "close":
        if block.kind == "reasoning":
            yield delta("signature_delta", signature=signature(block.text * hides_reasoning))
        elif block.kind == "call" and not _is_object(block):
            yield delta("input_json_delta", partial_json=to_json(_input(block)))
        yield event("content_block_stop", index=block.index)
    elif block.kind == "text":
        yield delta("text_delta", text=text)
    elif block.kind == "reasoning" and not hides_reasoning:
        yield delta("thinking_delta", thinking=text)
    elif block.kind == "call" and _is_object(block):
        yield delta("input_json_delta", partial_json=text)


def _empty(block: Block) -> Json:
    if block.kind == "call":
        call_id = "toolu_" + block.call_id.removeprefix("call_")
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _is_object(call: Block) -> bool:
    return bool(call.deltas) and call.deltas[0].startswith("{")


def _input(call: Block) -> Json:
    """Of a call that was cut short, the arguments that are complete, as clients read a stream."""
    with suppress(ValueError):
        if _is_object(call):
            arguments: Json = pydantic_core.from_json(call.text, allow_partial=True)
            json.dumps(arguments, allow_nan=False)  # a number may be too large for a float
            return arguments
    return {"arguments": call.text} if call.deltas else {}
