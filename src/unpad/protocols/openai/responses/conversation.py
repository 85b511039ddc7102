"""Input items as a chat's messages."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from unpad.cancellation import raise_if_cancelled
from unpad.options import show
from unpad.protocols.base import Json
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.responses import bodies
from unpad.protocols.openai.responses.stored import StoredItems
from unpad.protocols.openai.responses.tools import SEARCH, ToolList, chat_name
from unpad.text.custom_tools import KEY

_PACKED = "unpad1."  # the format's version
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "encrypted_content")
# The types of the items that tools on another server left in a conversation.
_HOSTED_ENDINGS = (
    "_call",
    "_call_output",
    "_list_tools",
    "_approval_request",
    "_approval_response",
)


def packed(reasoning: str) -> str:
    """For `encrypted_content`, the only reasoning that some clients send back. It is no secret."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


class Conversation:
    def __init__(self, tools: ToolList, stored: StoredItems) -> None:
        """Tools that come as items are added to `tools`."""
        self._tools, self._stored = tools, stored
        self.items: list[Json] = []  # as they were added, but with nothing left to look up
        self.left_out: dict[str, None] = {}  # types of items
        # With lists of texts, since joining them one at a time would be quadratic.
        self._messages: list[Json] = []

    def add(self, items: Sequence[Any], path: str) -> None:
        for index, item in enumerate(items):
            raise_if_cancelled()
            self.items.append(self._add(item, f"{path}.{index}"))

    def messages(self) -> Iterator[Json]:
        for message in self._messages:
            if message["role"] != "assistant":
                yield message
                continue
            calls = message["tool_calls"] or None
            yield {
                "role": "assistant",
                "content": message["content"] or (None if calls else ""),
                "reasoning_content": "\n\n".join(message["reasoning"]) or None,
                "tool_calls": calls,
            }

    def _add(self, item: Any, path: str) -> Json:
        match _type_of(item, path):
            case "item_reference":
                name = bodies.ItemReference.parse(item, path).id
                return self._add(self._stored.require(name, path), path)
            case "message":
                self._add_message(bodies.MessageItem.parse(item, path), path)
            case "agent_message":  # from another of Codex's agents
                self._add_message(bodies.MessageItem.parse(item | {"role": "user"}, path), path)
            case "reasoning":
                if text := self._reasoning(bodies.ReasoningItem.parse(item, path)):
                    self._turn(speaks=True)["reasoning"].append(text)
                return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}
            case "function_call":
                call = bodies.FunctionCallItem.parse(item, path)
                self._add_call(call.call_id, chat_name(call.name, call.namespace), call.arguments)
            case "custom_tool_call":
                custom = bodies.CustomCallItem.parse(item, path)
                name = chat_name(custom.name, custom.namespace)
                self._add_call(custom.call_id, name, {KEY: custom.input})
            case "tool_search_call" if item.get("call_id"):
                search = bodies.SearchCallItem.parse(item, path)
                self._add_call(search.call_id, SEARCH, search.arguments)
            case "function_call_output" | "custom_tool_call_output":
                result = bodies.CallOutputItem.parse(item, path)
                self._add_result(result.call_id, _content(result.output, f"{path}.output"))
            case "additional_tools" | "tool_search_output":
                found = bodies.ToolsItem.parse(item, path)
                names = self._tools.add(found.tools, f"{path}.tools")
                if found.call_id:
                    self._add_result(found.call_id, f"Tools found: {', '.join(names) or 'none'}")
            case kind if kind.endswith(_HOSTED_ENDINGS):
                self.left_out[kind] = None
                return {"type": kind}
            case kind:
                message = f"{path} has the type {kind!r:.60}, which unpad cannot read"
                raise RequestError(message, f"{path}.type")
        return dict(item)

    def _add_message(self, message: bodies.MessageItem, path: str) -> None:
        content = _content(message.content, f"{path}.content")
        if message.role != "assistant":
            self._messages.append({"role": message.role, "content": content})
        elif isinstance(content, list):
            self._turn(speaks=True)["content"] += content
        else:
            self._turn(speaks=True)["content"] += [{"type": "text", "text": content}] * bool(
                content
            )

    def _add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._turn(speaks=False)["tool_calls"].append(call)

    def _add_result(self, call_id: str | None, content: str | list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _turn(self, *, speaks: bool) -> Json:
        """The message that one of the assistant's items belongs to. A chat has a reply's reasoning,
        text and calls in one, and only an answer without calls is sure to have ended its reply."""
        last = self._messages[-1] if self._messages else {}
        if last.get("role") != "assistant" or (
            speaks and last["content"] and not last["tool_calls"]
        ):
            last = {"role": "assistant", "content": [], "reasoning": [], "tool_calls": []}
            self._messages.append(last)
        return last

    def _reasoning(self, item: bodies.ReasoningItem) -> str:
        """Clients send back different parts of it. Another server's encrypted text is lost."""
        if text := "".join(part.text or "" for part in item.content):
            return text
        if item.encrypted_content.startswith(_PACKED):
            with suppress(ValueError):
                return base64.b64decode(item.encrypted_content.removeprefix(_PACKED)).decode()
        if (whole := self._stored.take(item.id)) and whole["type"] == "reasoning":
            return "".join(part["text"] for part in whole["content"])
        return "\n\n".join(part.text or "" for part in item.summary)


def _type_of(item: Any, path: str) -> str:
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and item.keys() <= {"id", "type"}
        return "item_reference" if is_reference else "message"
    return bodies.Typed.parse(item, path).type


def _content(given: Any, path: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise RequestError(f"{path} must be a string or a list of parts, not {show(given)}", path)
    return [_part(part, f"{path}.{index}") for index, part in enumerate(given)]


def _part(given: Any, path: str) -> Json:
    part = bodies.Part.parse(given, path)
    if part.type == "input_image":
        if part.image_url is None:
            message = f"{path}.image_url is required, as a data URL: the server holds no files"
            raise RequestError(message, f"{path}.image_url")
        return {"type": "image_url", "image_url": part.image_url}
    if part.type not in _TEXT_PARTS:
        message = f"{path} has the type {part.type!r:.60}; only text and images are read"
        raise RequestError(message, f"{path}.type")
    # Between Codex's agents, `encrypted_content` is what one of them wrote, as it is.
    key = "text" if part.type.endswith("text") else part.type
    if (text := getattr(part, key)) is None:
        raise RequestError(f"{path}.{key} is required", f"{path}.{key}")
    return {"type": "text", "text": text}
