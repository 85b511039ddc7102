"""Finds what a `$ref` points to inside a JSON schema. Nothing is fetched."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from unpad.errors import OptionError

MAX_REFERENCES = 256
MAX_NESTING = 128
_BASE = "file:///schema"  # of a schema that has no `$id`
_NESTED = (Mapping, list, tuple)
_MAX_ADDRESS = 2048  # an `$id` extends that of the schema around it, so lengths could add up


def unusable(cause: str) -> OptionError:
    return OptionError(f"the schema is not usable: {cause}")


class References:
    def __init__(self, root: Any) -> None:
        self._bases: dict[int, str] = {}  # by the identity of a schema that has a `$ref`
        self._named: dict[str, Any] = {_BASE: root}  # by `$id` and `$anchor`
        references = set()
        unread = [(root, _BASE, 1)] if isinstance(root, _NESTED) else []
        while unread:
            part, base, depth = unread.pop()
            if depth > MAX_NESTING:
                raise OptionError(f"the schema nests too deeply; the limit is {MAX_NESTING}")
            if isinstance(part, Mapping):
                base = self._register(part, base)
                if isinstance(reference := part.get("$ref"), str):
                    self._bases[id(part)] = base
                    references.add(reference)
            inner = part.values() if isinstance(part, Mapping) else part
            unread += [(it, base, depth + 1) for it in inner if isinstance(it, _NESTED)]
        if len(references) > MAX_REFERENCES:
            raise OptionError(
                f"the schema refers to {len(references)} definitions; the limit is {MAX_REFERENCES}"
            )

    def target(self, schema: Mapping[str, Any]) -> Any:
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise unusable("$ref must be a string")
        address = _joined(self._bases.get(id(schema), _BASE), reference)
        document, _, fragment = address.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[address]
            target = self._named[document]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list | tuple) else key]
        except (LookupError, TypeError, ValueError):
            raise unusable(f"the $ref {reference!r:.100} points to nothing in it") from None
        return target

    def _register(self, schema: Mapping[str, Any], base: str) -> str:
        """Returns the address that references inside the schema are relative to."""
        if isinstance(name := schema.get("$id"), str):
            address = _joined(base, name).removesuffix("#")
            self._named.setdefault(address, schema)
            base = urldefrag(address).url
        if isinstance(anchor := schema.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = schema
        return base


def _joined(base: str, reference: str) -> str:
    try:  # urljoin drops the base of a scheme that it does not know, such as urn:
        address = base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        raise unusable(f"{reference!r:.100} is not a URI") from None
    if len(address) > _MAX_ADDRESS:
        raise unusable(f"an $id or $ref is too long; the limit is {_MAX_ADDRESS:,} characters")
    return address
