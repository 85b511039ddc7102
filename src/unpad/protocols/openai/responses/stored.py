"""Responses in the server's store. An entry is the response's JSON, and then that of each item of
its conversation, so it outlives the responses that it continued."""

import json
from collections.abc import Iterable

from unpad.protocols.base import Json
from unpad.protocols.errors import RequestError
from unpad.protocols.store import Store

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_CAUSE = "it was not stored, was deleted, or was dropped to make room or at a restart"


def response_id(token: str) -> str:
    return f"resp_{token}"


def item_id(prefix: str, token: str, index: int) -> str:
    """It has its response's token, by which a reference to the item is looked up."""
    return f"{prefix}_{token}_{index}"


def encoded(values: Iterable[object]) -> list[bytes]:
    return [_ENCODER.encode(it).encode() for it in values]


def retrieve(store: Store, name: str) -> bytes:
    if (parts := store.get(name)) is None:
        raise _no_response(name)
    return parts[0]


def delete(store: Store, name: str) -> Json:
    if not store.delete(name):
        raise _no_response(name)
    return {"id": name, "object": "response", "deleted": True}


def conversation(store: Store | None, name: str) -> list[bytes]:
    """The items of a response's input and output."""
    if not store or (parts := store.get(name)) is None:
        raise RequestError(  # clients recognise the code, and send the whole conversation
            f"the previous response {name!r:.80} is not found: {_CAUSE}; send its items in input",
            "previous_response_id",
            code="previous_response_not_found",
        )
    return parts[1:]


class StoredItems:
    """Looks up output items for one request. It gives each once, which bounds the memory."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._items: dict[str, dict[str, Json]] = {}  # by response and id
        self.bytes = 0  # that were read

    def take(self, name: str) -> Json | None:
        response = response_id(name.partition("_")[2].partition("_")[0])
        if response not in self._items and self._store and (parts := self._store.get(response)):
            self._items[response] = {it["id"]: it for it in json.loads(parts[0])["output"]}
            self.bytes += len(parts[0])
        return self._items.get(response, {}).pop(name, None)

    def require(self, name: str, path: str) -> Json:
        if (item := self.take(name)) is None:
            message = f"{path} refers to {name!r:.80}, which is listed twice or not found: {_CAUSE}"
            raise RequestError(message, path, status=404)
        return item


def _no_response(name: str) -> RequestError:
    return RequestError(f"the response {name!r:.80} is not found: {_CAUSE}", status=404)
