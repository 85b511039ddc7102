"""Rewrites `40.0` as `40` where a schema asks for an integer. To the schema they are the same."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from unpad.decoding.json_forms import Arrays, Compiled, Constants, Form, Node, Numbers, Objects

_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?[0-9]+)([.eE][-+.eE0-9]*)?')


class _Float(NamedTuple):
    place: int  # among the floats of the text


def with_plain_integers(text: str, schemas: Sequence[Node]) -> str:
    """For JSON text that fits one of the schemas. Raises ValueError if it is not JSON."""
    places = count()
    value = json.loads(text, parse_float=lambda _: _Float(next(places)))
    integers, places = set(_integer_places(value, schemas)), count()

    def plain(found: re.Match[str]) -> str:
        is_integer = found[2] and next(places) in integers and not found[2].strip(".0")
        return found[1] if is_integer else found[0]

    return _STRING_OR_NUMBER.sub(plain, text) if integers else text


def _integer_places(value: Any, nodes: Sequence[Node]) -> Iterator[int]:
    forms = [form for node in dict.fromkeys(nodes) for form in node.forms]
    if isinstance(value, _Float):
        if any(map(_has_integers, forms)) and not any(map(_has_fractions, forms)):
            yield value.place
    elif isinstance(value, list):
        arrays = [form for form in forms if isinstance(form, Arrays)]
        for at, item in enumerate(value):
            inner = [it.first[at] if at < len(it.first) else it.rest for it in arrays]
            yield from _integer_places(item, inner)
    elif isinstance(value, dict):
        objects = [form for form in forms if isinstance(form, Objects)]
        for key, item in value.items():
            inner = [it.properties[key] for it in objects if key in it.properties]
            inner = inner or [node for it in objects for node in (it.other, *it.patterns.values())]
            yield from _integer_places(item, inner)


def _has_integers(form: Form) -> bool:
    if isinstance(form, Constants):  # a constant that the schema writes as 1.0 stays a float
        return any(str(it).lstrip("-").isdigit() for it in form.values)
    return isinstance(form, Numbers) or (isinstance(form, Compiled) and form.integer)


def _has_fractions(form: Form) -> bool:
    return isinstance(form, Numbers) and form.places != 0
