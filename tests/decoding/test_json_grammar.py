"""The grammar of a schema against the `jsonschema` package: both must take the same values."""

import json
import random
import re
from decimal import Decimal
from types import SimpleNamespace

import jsonschema
import llguidance
import numpy as np
import pytest

from unpad.decoding.grammar import answer_rule, compile_grammar, lark_source, warn_of_unenforced
from unpad.decoding.json_grammar import JsonRules
from unpad.errors import OptionError

BYTES = llguidance.LLTokenizer("byte")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required=(), closed=True, **properties):
    more = {"additionalProperties": False} if closed else {}
    return {"type": "object", "properties": properties, "required": [*required], **more}


def compiled(schema=None, regex=None, closed=False):
    values = JsonRules(closed=closed)
    rule = answer_rule(None if regex else json.dumps(schema), regex, values)
    warn_of_unenforced(values)
    matcher = llguidance.LLMatcher(BYTES, lark_source(f"start: {rule}", values), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def takes(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def babble(matcher, rng):
    """Random text that the grammar takes, or None if it grows long. No prefix is a dead end."""
    matcher, text = matcher.deep_copy(), b""
    weights = np.ones(256)
    weights[[*b'"]},:']], weights[[*b"abxy019{[\\"]], weights[128:] = 150, 40, 0.1
    while len(text) < 300:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=255, bitorder="little") * weights[:255]
        assert not matcher.is_error(), text
        if matcher.is_accepting() and (not allowed.any() or rng.random() < 0.4):
            return text.decode()
        assert allowed.any(), text
        [byte] = rng.choices(range(255), allowed.tolist())
        matcher.consume_token(byte)
        text += bytes([byte])
    return None


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.45}

    def bound():
        return rng.choice([-10, -1.5, -1, 0, 0.25, 1, 2, 10.5])

    kind = rng.choice(
        ["number", "string", "enum", "word"]
        + ["object", "object", "object", "array", "array", "anyOf", "allOf", "$ref"] * (depth > 0)
    )
    if kind == "number":
        low, high = rng.choice([("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")])
        bounds = some(**{low: bound(), high: bound()})
        return {"type": rng.choice(["integer", "number"]), **bounds}
    if kind == "string":
        return STRING | some(minLength=rng.randrange(3), maxLength=rng.randrange(4))
    if kind == "enum":
        values = [random_value(rng, 1) for _ in range(3)]
        return {"enum": values, **some(minimum=0), **some(maxLength=1)}
    if kind == "word":
        return rng.choice([True, False, {}, {"type": ["null", "boolean"]}])
    if kind == "array":
        counts = some(minItems=rng.randrange(3), maxItems=rng.randrange(4))
        return {"type": "array", **some(items=inner(), prefixItems=[inner(), inner()]), **counts}
    if kind == "object":
        return {
            "type": "object",
            "properties": {key: inner() for key in rng.sample("abé", rng.randrange(4))},
            **some(required=rng.sample("abx", rng.randrange(3)), additionalProperties=inner()),
            **some(**some(maxProperties=rng.randrange(4), minProperties=rng.randrange(2))),
            **some(**some(patternProperties={"^a": inner(), "y$": inner()})),
        }
    if kind == "$ref":
        return {"$ref": "#/$defs/node", **some(required=["a"])}
    return {kind: [inner(), inner()], **some(**some(type="object"))}


def random_value(rng, depth):
    kind = rng.randrange(7 if depth else 3)
    if kind < 3:
        numbers = [-10, -1.5, -1, 0, 0.1, 0.25, 1, 1.0, 2, 3, 10.5, 11]
        return rng.choice([numbers, ["", "a", "é/", '"\n🐢'], [None, True, False]][kind])
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample("abéxy", rng.randrange(4))}


@pytest.mark.parametrize("seed", range(2))
def test_a_grammar_takes_the_valid_values_and_no_others(seed):
    rng, valid = random.Random(seed), 0
    node = {"type": ["object", "null"], "properties": {"a": {"$ref": "#/$defs/node"}}}
    for _ in range(60):
        schema = {"allOf": [random_schema(rng, 2)], "$defs": {"node": node}}
        validator = jsonschema.Draft202012Validator(schema)
        values = [random_value(rng, 2) for _ in range(40)]
        try:
            matcher = compiled(schema)
        except OptionError as error:
            assert "no value fits" in str(error) and not any(map(validator.is_valid, values))
            continue
        for text in filter(
            None, (babble(it, rng) for it in (matcher, compiled(schema, closed=True)))
        ):
            assert validator.is_valid(json.loads(text)), (schema, text)
        for value in values:
            layout = dict(indent=rng.choice([None, 0, 2, "\t"]), sort_keys=rng.random() < 0.5)
            layout["separators"] = rng.choice([(",", ":"), (", ", ": "), (" ,", " : ")])
            escapes = rng.random() < 0.5 and "patternProperties" not in str(schema)
            text = json.dumps(value, ensure_ascii=escapes, **layout)
            assert takes(matcher, text) == validator.is_valid(value), (schema, text)
            valid += validator.is_valid(value)
    assert valid > 200


def test_the_closed_grammar_takes_undeclared_keys_only_after_the_required_ones():
    schema = record(["age"], age=INTEGER) | {"additionalProperties": True}
    (values := JsonRules()).rule(schema)
    assert values.is_closable and takes(compiled(schema), '{"a": 1, "age": 4}')
    closed = compiled(schema, closed=True)
    assert takes(closed, '{"age": 4, "a": 1}') and not takes(closed, '{"a": 1, "age": 4}')


def test_numbers_are_held_to_their_bounds_in_any_form():
    rng = random.Random(0)

    def draw():
        return Decimal(rng.choice([0, 1, 9, 10, 99, rng.randrange(2000)])).scaleb(-rng.randrange(3))

    for _ in range(60):
        low, high = sorted(draw() * rng.choice([1, 1, -1]) for _ in range(2))
        exclusive = rng.random() < 0.5 and low < high
        names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
        matcher = compiled({"type": "number", names[0]: float(low), names[1]: float(high)})
        near = [it + Decimal(step) for it in (low, high) for step in ("0", ".001", "-.001", "-1")]
        for value in near + [draw() * sign for sign in (1, -1) for _ in range(5)]:
            fits = low < value < high if exclusive else low <= value <= high
            for text in (f"{value + 0:f}", f"{value + 0:.5f}"):
                assert takes(matcher, text) == fits, (low, high, exclusive, text)
            assert fits or not takes(matcher, f"{value + 0:e}")


MANY = [f"k{n}" for n in range(200)]
CASES = [
    (
        record(["name", "age"], name=STRING, age=INTEGER),
        [' {\r\n\t"age" : 40.0 ,\n\n    "name":"B\\u00f6b \\ud83d\\udc22\\/\x7f"\n}\n'],
        ['{"name": "a", "age": 1, "age": 2}', '{"name": "\\ud83d", "age": 1}', '{"age": 1,}'],
    ),
    (
        record(["age"], closed=False, age=INTEGER),
        ['{"a": 1, "b": 2, "c": 3, "age": 4, "d": 5, "e": 6}'],
        ['{"a": 1, "b": 2, "c": 3, "d": 5, "age": 4}', '{"age": 1, "\\u0061ge": "x"}'],
    ),
    ({"type": "array"}, ["[\n" + " " * 32 + "]"], ["[\n" + " " * 33 + "]", "[" + "\n" * 4 + "]"]),
    ({"enum": ["a<é/", 2.5, 3]}, ['"a\\u003C\\u00e9\\/"', "2.50", "3.0"], ['"a<e/"', "2.55"]),
    ({"type": "number", "minimum": 0, "maximum": 1}, ["1e-5", "2.5E-03"], ["1e1", "-1e-5"]),
    ({"type": "number", "exclusiveMinimum": 0, "multipleOf": 0.01}, ["0.10"], ["0.001", "0.00"]),
    ({"type": "integer", "multipleOf": 5, "maximum": 20}, ["15", "-5.0"], ["25", "7", "5.5"]),
    ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63)]),
    ({"type": "number", "maximum": 1.7976931348623157e308}, ["5.5", "1e30"], ["2e308"]),
    ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, ["1.5"], ["1"]),
    (STRING | {"pattern": r"^\d\w$"}, ['"1a"'], ['"٣a"', '"1é"']),
    (STRING | {"format": "date", "pattern": "^20"}, ['"2024-01-31"'], ['"1999-01-31"', '"20"']),
    ({"enum": ["ab", "b", 1], "pattern": "^a"}, ['"ab"', "1"], ['"b"']),
    ({"items": [STRING], "additionalItems": INTEGER, "type": "array"}, ['["a", 1]'], ["[1]"]),
    ({"anyOf": [{"not": {}}, STRING]}, ['"a"'], ["1"]),
    (
        {
            "$id": "https://example.com/root",
            "prefixItems": [{"$ref": "#word"}, {"$ref": "other"}, {"$ref": "#/$defs/a~1b%20c"}],
            "$defs": {
                "a/b c": {"$anchor": "word", **STRING},
                "other": {"$id": "other", "$ref": "#/$defs/own", "$defs": {"own": INTEGER}},
            },
        },
        ['["a", 1, "b"]'],
        ["[1]", '["a", "b"]', '["a", 1, 2]'],
    ),
    (
        record(["k150", "k199"], **dict.fromkeys(MANY, INTEGER)),
        ['{"k199": 1, "k9": 1, "k100": 1, "k3": 1, "k101": 1, "k150": 1, "k198": 1}'],
        ['{"k199": 1}', '{"k199": 1, "k150": 1, "k100": 1, "k100": 1}'],
    ),
    (
        record(MANY, **dict.fromkeys(MANY, INTEGER)),
        [json.dumps(dict.fromkeys(MANY[49::-1] + MANY[50:], 1))],
        [json.dumps(dict.fromkeys(MANY[:100] + MANY[101:], 1))],
    ),
    ({"type": "object"}, [json.dumps(dict.fromkeys(map(str, range(3000)), 1))], ["[]"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_layouts_and_keywords(schema, good, bad, caplog):
    matcher = compiled(schema)
    assert [text for text in good if not takes(matcher, text)] == []
    assert [text for text in bad if takes(matcher, text)] == []
    assert not caplog.messages


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (STRING | {"pattern": r"^(?!\.)[A-Za-z.]+$"}, "pattern"),
        (STRING | {"pattern": r"(a)\1"}, "pattern"),
        (STRING | {"pattern": "("}, "pattern"),
        (STRING | {"format": "path"}, "format 'path'"),
        (STRING | {"not": {"const": "x"}}, "not"),
        ({"oneOf": [STRING, STRING | {"minLength": 1}]}, "oneOf"),
        ({"anyOf": [STRING, {"type": "array", "uniqueItems": True}]}, "uniqueItems"),
        ({"anyOf": [STRING, {"type": "object", "propertyNames": STRING}]}, "propertyNames"),
        ({"anyOf": [STRING, record() | {"patternProperties": {"(?=a)": {}}}]}, "patternProperties"),
    ],
)
def test_what_cannot_be_enforced_is_let_pass_and_the_rest_holds(schema, named, caplog):
    matcher = compiled(record(["uniqueItems"], uniqueItems=schema | {"maxLength": 2}))
    assert re.fullmatch(f"The output may break .* schema: {named}[^,]*", *caplog.messages)
    for value, fits in ((".a", True), ("abc", False), (1, False)):
        assert takes(matcher, json.dumps({"uniqueItems": value})) == fits


def test_a_one_of_whose_options_exclude_each_other_needs_no_warning(caplog):
    pets = [record(["kind"], kind={"const": kind}) for kind in ("cat", "dog")]
    compiled({"oneOf": [*pets, {"type": "null"}]})
    compiled({"oneOf": [{"const": n, "title": str(n)} for n in range(100)]})
    assert not caplog.messages


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"\d{2}", "34", "٣٤"),
        (r"[\d.]+", "3.4", "٣.٤"),
        (r"\D[^\d]", "٣٤", "34"),
        (r"\\d/\w+", r"\d/café", "\\1/a"),
        (r"\p{Nd}", "٣", "a"),
    ],
)
def test_a_digit_in_a_regex_is_0_to_9(regex, good, bad):
    matcher = compiled(regex=regex)
    assert takes(matcher, good) and not takes(matcher, bad)


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


def chain(depth):
    """Objects nested this deep, ten to a definition."""
    definitions = {str(depth): INTEGER}
    for start in range(0, depth, 10):
        schema = {"$ref": f"#/$defs/{start + 10}"}
        for _ in range(10):
            schema = record(["a"], a=schema) | {"type": ["object", "null"]}
        definitions[str(start)] = schema
    return {"$ref": "#/$defs/0", "$defs": definitions}


def optional(count):
    return record(**{f"p{n}": STRING for n in range(count)})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (optional(510), "510 optional properties; the limit is 500"),
        ({"items": optional(8000)}, "8,000 optional properties; the limit is 500"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "10,000"),
        ({"prefixItems": [nested(100)] * 30}, "prefixItems; the limit"),
        ({"prefixItems": [True] * 3000}, "prefixItems; the limit"),
        ({"anyOf": [{"$ref": f"#/{n}"} for n in range(300)]}, "the limit is 256"),
        ({"anyOf": [STRING | {"pattern": f"a{n}"} for n in range(600)]}, "patterns; the limit"),
        ({"pattern": r"(?i)[\x{0}-\x{10ffff}]" * 500}, r"under \(\?i\); the limit"),
        ({"patternProperties": {r"\pL" * 5000: {}}}, "5,000 uses of"),
        ({"pattern": "a?" * 100_000}, "repetitions; the limit"),
        ({"pattern": f"[{'é' * 20_000}]"}, "in classes; the limit"),
        ({"enum": ["é" * 100_000]}, "too large a grammar; the limit"),
        ({"$ref": "#/missing"}, "'#/missing' points to nothing"),
        ({"$ref": "https://example.com/schema"}, "points to nothing"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value fits"),
        (record(["next"], next={"$ref": "#"}), "no value fits"),
        ({"type": "str"}, "'str' is not a type"),
        ({"required": "name"}, "required must be a list"),
        ({"properties": {"a": "string"}}, "a schema must be an object"),
        ({"maxLength": "5"}, "maxLength must be"),
        ({"multipleOf": 0}, "multipleOf must be above 0"),
        ({"maximum": 10**400}, "maximum must be a finite number"),
    ],
)
def test_a_bad_or_oversized_schema_is_refused_with_the_cause(schema, cause):
    with pytest.raises(OptionError, match=cause):
        compiled(schema)


def test_schemas_at_the_limits_compile():
    assert takes(compiled(optional(500)), '{"p9": "", "p3": "", "p499": ""}')
    assert takes(compiled(optional(500) | {"additionalProperties": True}), '{"p99": "", "x": 1}')


def test_deep_nesting_does_not_overflow_the_stack():
    values = JsonRules()
    source = lark_source(f"start: {values.rule(chain(2000))}", values)
    grammar = compile_grammar(source, SimpleNamespace(compiled=BYTES, size=256), [])
    assert ord("{") in grammar.allowed()
