"""JSON schemas as Lark rules."""

import json
from collections.abc import Mapping
from typing import Any

from unpad.errors import OptionError

# Given free white space, a weak model can spend all its tokens on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REFERENCES = 256  # the compiler follows them by recursion, on a stack that it does not check


class JsonRules:
    """The rules for all the JSON values of one grammar."""

    def rule(self, schema: Mapping[str, Any], root: Mapping[str, Any] | None = None) -> str:
        """A Lark expression for a value. `$ref` is resolved in `root`, or else in `schema`."""
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        lenient = with_layout({**shared, **schema}, lenient=True, coerce_one_of=True)
        return "%json " + json.dumps(lenient)


def with_layout(schema: Mapping[str, Any], **more: bool) -> dict[str, Any]:
    if len(references := set(_references(schema))) > _MAX_REFERENCES:
        raise OptionError(
            f"the schema refers to {len(references)} definitions; the limit is {_MAX_REFERENCES}"
        )
    own = schema.get("x-guidance")
    if isinstance(own, dict) and own.get("whitespace_flexible"):
        return {**schema, "x-guidance": {**more, **own}}
    return {**schema, "x-guidance": {**_LAYOUT, **more, **(own if isinstance(own, dict) else {})}}


def _references(schema: Any) -> list[str]:
    found, unread = [], [schema]
    while unread:
        if isinstance(part := unread.pop(), Mapping):
            found += [part["$ref"]] if isinstance(part.get("$ref"), str) else []
            unread += part.values()
        elif isinstance(part, list):
            unread += part
    return found


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
