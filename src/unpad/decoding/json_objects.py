"""A JSON object as Lark rules, with its keys in any order and each declared key at most once.

llguidance gives a rule a parameter of 64 bits, which here records the members so far: a bit for
each declared key, and counters. Keys that get no bit share a counter, and keep their order.
"""

from collections.abc import Callable, Iterator
from functools import reduce

from unpad.decoding import json_scalars as scalars
from unpad.decoding.json_forms import Node, Objects

# An object cannot end while a required key is missing, so a model that has misnamed one would
# invent keys for ever. After this many, only declared keys may come until none is missing.
EARLY_UNDECLARED_KEYS = 3
_BITS = 64
_ALWAYS = "ge([0:1], 0)"  # llguidance fails to inline a parametric rule that has no condition


class _Parameter:
    """Hands out ranges of bits, from the highest down."""

    def __init__(self) -> None:
        self.free = _BITS

    def counter(self, most: int) -> str:
        top, self.free = self.free, self.free - most.bit_length()
        return f"[{self.free}:{top}]"


def object_rules(
    name: str, form: Objects, terminal: Callable[[str], str], value: Callable[[Node], str]
) -> Iterator[str]:
    """`terminal` and `value` give names to a terminal's definition and to a node."""
    keys = {key: terminal(scalars.constant(key)) for key in form.properties}
    declared = [key for key, node in form.properties.items() if node.possible]
    required = len(form.required)
    # Bounds on the members that are not required, and so are counted.
    least, most = max(form.least - required, 0), None if form.most is None else form.most - required
    if most == 0:
        declared = [key for key in declared if key in form.required]
    is_open = form.is_open and most != 0

    parameter = _Parameter()
    count = parameter.counter(most or least) if most or least else None
    others_may_lead = is_open and required and not form.required_in_order
    early = parameter.counter(EARLY_UNDECLARED_KEYS) if others_may_lead else None
    turn = parameter.counter(len(declared)) if len(declared) > parameter.free else None
    flagged = sorted(declared, key=lambda key: key not in form.required)[: parameter.free]
    ordered = [key for key in declared if key not in flagged]

    rules: list[str] = []
    room = [f"lt({count}, {most})"] if most else []

    def then(*updates: str) -> str:
        """A use of the rule after a member. One use can change the parameter in only one way."""
        target = f"{name}_after::{updates[-1] if updates else '_'}"
        for update in reversed(updates[:-1]):
            step = f"{name}_{len(rules)}"
            rules.append(f"{step}::_ : {target} %if {_ALWAYS}")
            target = f"{step}::{update}"
        return target

    def member(key: str, conditions: list[str], *updates: str) -> str:
        if key not in form.required:
            conditions, updates = conditions + room, updates + (f"incr({count})",) * bool(count)
        text = f"{keys[key]} JSON_COLON {value(form.properties[key])}"
        return f"{text} {then(*updates)} %if {_all(conditions)}"

    members = []
    for bit, key in enumerate(flagged):
        conditions = [f"bit_clear({bit})"]
        if form.required_in_order and not ordered:  # the required keys have the lowest bits
            earlier = len(form.required.intersection(declared[: declared.index(key)]))
            conditions += [f"is_ones([0:{earlier}])"] * bool(earlier)
        members.append(member(key, conditions, f"set_bit({bit})"))
    passed = 0  # the turn after the last required key so far
    for place, key in enumerate(ordered):
        mask = ((1 << len(declared).bit_length()) - 1) << parameter.free
        updates = f"bit_and({~mask % (1 << _BITS):#x})", f"bit_or({place + 1 << parameter.free:#x})"
        members.append(member(key, [f"ge({turn}, {passed})", f"le({turn}, {place})"], *updates))
        passed = place + 1 if key in form.required else passed

    present = [f"is_ones([0:{min(required, len(flagged))}])"] if required else []
    present += [f"ge({turn}, {passed})"] if passed else []
    complete = _all(present + [f"ge({count}, {least})"] * bool(least))
    may_be_empty = not (required or least)
    starts, tail = ['JSON_OBJECT "}"'] * may_be_empty, ""
    if is_open:
        other, counted = f"{name}_other", (f"incr({count})",) * bool(count)
        rules.append(f"{other}: {' | '.join(_undeclared(form, keys, terminal, value))}")
        if early:
            conditions = [f"not({_all(present)})", f"lt({early}, {EARLY_UNDECLARED_KEYS})", *room]
            members.append(f"{other} {then(f'incr({early})', *counted)} %if {_all(conditions)}")
        if count:
            conditions = present + (room or [f"lt({count}, {least})"])
            members.append(f"{other} {then(*counted)} %if {_all(conditions)}")
        if most is None:  # as a loop: by recursion, each further member would slow the parser
            tail = f"(JSON_COMMA {other})*"
            starts += [f"JSON_OBJECT {other} {name}_after::0x0"] * may_be_empty

    afters = [f"{tail} JSON_OBJECT_END %if {complete}"]
    if members:
        # A comma is allowed only where a member can follow it.
        left = [f"not(is_ones([0:{len(flagged)}]))"] if flagged else []
        left += [f"lt({turn}, {len(ordered)})"] if ordered else []
        more = _all(room + ([] if is_open and most else [_any(left)]))
        afters.append(f"{tail} JSON_COMMA {name}_member::_ %if and({complete}, {more})")
        afters.append(f"JSON_COMMA {name}_member::_ %if not({complete})")
        # First: llguidance fails on a rule that changes the parameter of one still being compiled.
        starts.insert(0, f"JSON_OBJECT {name}_member::0x0")
        yield f"{name}_member::_ : " + "\n | ".join(members)
    yield f"{name}_after::_ : " + "\n | ".join(afters)
    yield f"{name}: {' | '.join(starts)}"
    yield from rules


def _undeclared(
    form: Objects,
    keys: dict[str, str],
    terminal: Callable[[str], str],
    value: Callable[[Node], str],
) -> Iterator[str]:
    """Members with other keys. No key may escape its schema by being spelt with escapes."""
    terms = [scalars.string()]
    if form.patterns:
        terms = [f'/"{scalars.PLAIN}*"/']
    elif keys:
        terms.append(f"~{scalars.NEEDLESS_ESCAPE}")
    terms += [f"~({' | '.join(keys.values())})"] if keys else []
    any_key = terminal(" & ".join(terms))
    quoted = {pattern: terminal(f'"\\"" {pattern} "\\""') for pattern in form.patterns}
    for pattern, node in (*form.patterns.items(), (None, form.other)):
        if node.possible:
            signs = (f"{'~' * (it != pattern)}{name}" for it, name in quoted.items())
            key = terminal(" & ".join([any_key, *signs])) if quoted else any_key
            yield f"{key} JSON_COLON {value(node)}"


def _all(conditions: list[str]) -> str:
    return reduce(lambda a, b: f"and({a}, {b})", conditions) if conditions else _ALWAYS


def _any(conditions: list[str]) -> str:
    return reduce(lambda a, b: f"or({a}, {b})", conditions) if conditions else f"not({_ALWAYS})"
