"""What a tool's JSON schema says about its arguments, through `$ref`, `anyOf` and `allOf`."""

from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    dict: "object",
    type(None): "null",
}
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "then", "else")
# References may loop, and each `anyOf` in an `allOf` multiplies the alternatives.
_MAX_DEPTH, _MAX_ALTERNATIVES = 16, 256
_MAX_WORK = 4096  # keywords and properties copied, after which the rest allows any value


def json_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "array")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas with no combining keyword at their top, of which a valid value fits one."""
    work = 0

    def expand(part: Any, depth: int) -> list[Schema]:
        nonlocal work
        if not isinstance(part, Mapping) or depth > _MAX_DEPTH or work > _MAX_WORK:
            return [{}]
        work += 1 + len(part)
        found: list[Schema] = [{k: v for k, v in part.items() if k not in _COMBINING}]
        for choices in islice(_choices(part, root), _MAX_ALTERNATIVES):
            others = [it for one in choices[:_MAX_ALTERNATIVES] for it in expand(one, depth + 1)]
            pairs, found = islice(product(found, others), _MAX_ALTERNATIVES), []
            for a, b in pairs:
                found.append(both := _both(a, b))
                work += 1 + len(both) + len(properties_of(both)) + len(required_of(both))
                if work > _MAX_WORK:
                    return found
        return found

    return expand(schema, 0)


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names or implies; empty if it does not restrict them."""
    types: set[str] = set()
    for part in alternatives(schema, root):
        if (values := constants_of(part)) is not None:
            types.update(map(json_type, values))
        else:
            types |= _named_types(part) or ({"string"} if part.keys() & _STRING_KEYWORDS else set())
    return types


class Arguments:
    """A tool's arguments, in any alternative of its schema."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._parts = schema, alternatives(schema, schema)
        self.names = dict.fromkeys(key for it in self._parts for key in properties_of(it)).keys()

    def types(self, name: str) -> set[str]:
        described = []
        for part in self._parts:
            if name in self.names:
                described.append(properties_of(part).get(name))
            else:
                patterns = part.get("patternProperties")
                described.append(part.get("additionalProperties"))
                described += patterns.values() if isinstance(patterns, Mapping) else ()
        return types_of({"anyOf": described}, self._root)


def constants_of(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(schema: Schema) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def referred_to(reference: str, root: Schema) -> Any:
    target: Any = root
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _choices(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """Lists of schemas. A valid value fits one schema of every list."""
    if isinstance(reference := schema.get("$ref"), str):
        yield [referred_to(reference, root)]
    if isinstance(parts := schema.get("allOf"), list):
        yield from ([part] for part in parts)
    for key in ("anyOf", "oneOf"):
        if isinstance(parts := schema.get(key), list) and parts:
            yield parts
    if "then" in schema or "else" in schema:
        yield [schema.get("then"), schema.get("else")]


def _named_types(schema: Schema) -> set[str]:
    names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return {name for name in names if isinstance(name, str)}


def _both(a: Schema, b: Schema) -> Schema:
    merged = {**a, **b}
    if shared := _named_types(a) & _named_types(b):
        merged["type"] = sorted(shared)
    if (first := properties_of(a)) and (second := properties_of(b)):
        in_both = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        merged["properties"] = {**first, **second, **in_both}
    if required := required_of(a) + required_of(b):
        merged["required"] = required
    return merged
