"""A request's body as that of the equivalent chat, and the settings that its response repeats."""

import json
from typing import Any, cast

from unpad.decoding.options import OPTIONS
from unpad.options import show
from unpad.protocols import limits
from unpad.protocols.base import Json
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.bodies import ChatBody
from unpad.protocols.openai.other_servers import INERT, with_own_fields
from unpad.protocols.openai.responses import stored
from unpad.protocols.openai.responses.bodies import ResponsesBody
from unpad.protocols.openai.responses.conversation import Conversation
from unpad.protocols.openai.responses.tools import ToolList, is_client_tool
from unpad.protocols.store import Store
from unpad.text.messages import to_json_data

_INERT = (
    *("reasoning.summary", "reasoning.generate_summary", "client_metadata", "max_tool_calls"),
    *("prompt_cache_retention", "prompt_cache_options"),
)
_REFUSED = {
    "background": "use stream",
    "conversation": "use previous_response_id",
    "prompt": "use instructions and input",
    "messages": "use input, or /v1/chat/completions",
}
_TAKEN = {*ResponsesBody.model_fields, *_REFUSED} - {"model", "stream", "max_output_tokens"}


class ResponsesRequest:
    def __init__(self, given: object, store: Store | None, max_items: int | None) -> None:
        self.body = body = ResponsesBody.parse(given)
        self._given = cast(Json, given)
        for name, advice in _REFUSED.items():
            if self._given.get(name):
                raise RequestError(f"{name} is not supported: {advice}", name)
        self.tools, references = ToolList(), stored.StoredItems(store)
        self.tools.add(body.tools, "tools")

        previous, new = body.previous_response_id, _listed(body.input)
        self._earlier = stored.conversation(store, previous) if previous else []
        if max_items is not None and (count := len(self._earlier) + len(new)) > max_items:
            raise limits.too_long(f"there are {count:,} items", max_items, "input")
        self._conversation = Conversation(self.tools, references)
        self._conversation.add(list(map(json.loads, self._earlier)), "previous_response_id")
        self._conversation.add(new, "input")

        self.fields = self._chat_fields()
        self.chat = ChatBody.parse(self.fields)
        self.settings = self._settings()
        size = _size(to_json_data(self.settings, "the body"))
        what = "bytes of instructions, tools and other settings"
        limits.require(size, limits.MAX_SETTINGS_BYTES, what, "tools")
        # Of JSON that the request holds besides its body.
        self.more_bytes = size + references.bytes + sum(map(len, self._earlier))

    @property
    def left_out(self) -> list[str]:
        """The types of the tools and items that only another server could run or read."""
        return [*self.tools.left_out, *self._conversation.left_out]

    def ignored(self) -> list[str]:
        neutral = ["truncation"] * (self._given.get("truncation") == "disabled")
        return self.chat.unknown_fields(self.fields, *OPTIONS, *INERT, *_INERT, *neutral)

    def encoded_items(self) -> list[bytes]:
        """The whole conversation, for the store. Instructions are not part of it."""
        return self._earlier + stored.encoded(self._conversation.items[len(self._earlier) :])

    def _settings(self) -> Json:
        body, given = self.body, self._given
        text = _present(given.get("text") or {})
        text["format"] = _present(text.get("format") or {"type": "text"})
        if text["format"]["type"] == "json_schema":
            text["format"].setdefault("name", "response")
        tools = cast(list[Json], body.tools)
        return {
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "tools": [
                {"description": "", "tools": []} | _present(it) if it["type"] == "namespace" else it
                for it in tools
                if is_client_tool(it)
            ],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": text,
            "reasoning": given.get("reasoning"),
            "top_logprobs": body.top_logprobs,
            "truncation": "disabled",
            "metadata": body.metadata,
        }

    def _chat_fields(self) -> Json:
        body = self.body
        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        messages += self._conversation.messages()
        if not messages:
            raise RequestError(
                "input is required" if body.input is None else "input is empty", "input"
            )
        own = with_own_fields(self._given)
        fields = {name: it for name, it in own.items() if name not in _TAKEN} | {
            "messages": messages,
            "tools": list(self.tools.chat.values()),
            "tool_choice": self.tools.choice(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
            "top_logprobs": body.top_logprobs,
        }
        if (shape := body.text and body.text.format) and shape.type != "text":
            if shape.type == "json_schema" and shape.definition is None:
                raise RequestError("text.format.schema is required", "text.format.schema")
            fields["response_format"] = {
                "type": shape.type,
                "json_schema": {"schema": shape.definition},
            }
        return fields


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list | None):
        raise RequestError(f"input must be a string or a list of items, not {show(given)}", "input")
    return given or []


def _present(fields: Json) -> Json:
    return {name: it for name, it in fields.items() if it is not None}


def _size(value: Json) -> int:
    try:
        return len(json.dumps(value, allow_nan=False))
    except ValueError:
        raise RequestError("the body has a number that is too large") from None
