"""The JSON values that a schema allows, with `$ref`, `allOf` and `anyOf` resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

Scalar = str | Decimal | bool | None


@dataclass(eq=False)
class Node:
    """A value in any of these forms. Nodes may form cycles."""

    forms: list["Form"] = field(default_factory=list)
    possible: bool = False  # some finite value fits


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool


@dataclass(frozen=True, eq=False)
class Constants:
    values: list[Scalar]


@dataclass(frozen=True)
class Numbers:
    low: Bound | None
    high: Bound | None
    places: int | None  # the most decimal places that are not zero: 0 for an integer


@dataclass(frozen=True)
class Strings:
    least: int
    most: int | None


@dataclass(frozen=True)
class Compiled:
    """A string with a pattern or format, or a number with `multipleOf`."""

    expression: str  # in Lark
    integer: bool = False


@dataclass(frozen=True, eq=False)
class Arrays:
    first: list[Node]
    rest: Node
    least: int
    most: int | None

    @property
    def possible(self) -> bool:
        needed = [*self.first, self.rest][: self.least]
        return all(node.possible for node in needed) and _is_range(self.least, self.most)


@dataclass(frozen=True, eq=False)
class Objects:
    properties: dict[str, Node]  # with every required key
    required: frozenset[str]
    patterns: dict[str, Node]  # by a Lark expression for the key's text
    other: Node
    least: int
    most: int | None
    required_in_order: bool  # a required key precedes undeclared keys, and those declared after it

    @property
    def is_open(self) -> bool:
        return any(node.possible for node in (self.other, *self.patterns.values()))

    @property
    def possible(self) -> bool:
        declared = sum(node.possible for node in self.properties.values())
        return (
            all(self.properties[key].possible for key in self.required)
            and _is_range(max(self.least, len(self.required)), self.most)
            and (declared >= self.least or self.is_open)
        )


Form = Constants | Numbers | Strings | Compiled | Arrays | Objects


def is_possible(form: Form) -> bool:
    """A scalar form is made only if some value fits it."""
    return form.possible if isinstance(form, Arrays | Objects) else True


def are_disjoint(one: Node, other: Node, *, look_inside: bool = True) -> bool:
    """Whether types, constants or a required key show that no value fits both."""
    return all(_apart(a, b, look_inside) for a in one.forms for b in other.forms)


def declared_keys(nodes: Sequence[Node]) -> list[str]:
    """Of the objects that the nodes allow, in order."""
    objects = [it for node in nodes for it in node.forms if isinstance(it, Objects) and it.possible]
    keys = (key for form in objects for key, node in form.properties.items() if node.possible)
    return list(dict.fromkeys(keys))


def typed(value: Scalar) -> tuple[type, Scalar]:
    """A key under which true is not 1."""
    return type(value), value


def _apart(one: Form, other: Form, look_inside: bool) -> bool:
    if isinstance(one, Constants) and isinstance(other, Constants):
        return set(map(typed, one.values)).isdisjoint(map(typed, other.values))
    if isinstance(one, Objects) and isinstance(other, Objects):
        return look_inside and any(
            are_disjoint(one.properties[key], other.properties[key], look_inside=False)
            for key in one.required | other.required
            if key in one.properties and key in other.properties
        )
    return _types(one).isdisjoint(_types(other))


def _types(form: Form) -> set[type]:
    if isinstance(form, Constants):
        return set(map(type, form.values))
    if isinstance(form, Compiled):
        return {str, Decimal}
    return {{Strings: str, Numbers: Decimal, Arrays: list, Objects: dict}[type(form)]}


def _is_range(least: int, most: int | None) -> bool:
    return most is None or least <= most
