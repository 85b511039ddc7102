"""Generation options: their defaults, and what makes sense."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal

from unpad.errors import OptionError

MAX_WIDTH = 4096  # beams or samples of one request
MAX_STOP_STRINGS = 256
MAX_GRAMMAR_CHARACTERS = 1 << 18
_LARGE = 2**31 - 1


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int | None = None  # None: the rest of the context
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    eos_token_id: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    seed: int | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest to list beside each token's own
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    choices: tuple[str, ...] | None = None
    json_schema: str | None = None  # as JSON
    regex: str | None = None

    @property
    def width(self) -> int:
        return self.num_beams if self.num_beams > 1 else self.num_return_sequences

    @property
    def end_ids(self) -> tuple[int, ...]:
        return () if self.ignore_eos else self.eos_token_id


NAMES = tuple(option.name for option in fields(GenerationOptions))


def resolve_options(
    given: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int
) -> GenerationOptions:
    """The caller's options over the checkpoint's. None means absent."""
    for name in given:
        if name not in NAMES:
            aliases = {"max_tokens": ["max_new_tokens"], "n": ["num_return_sequences"]}
            close = aliases.get(name) or get_close_matches(name, NAMES, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise OptionError(f"{name} is not a generation option{hint}")
    own = {
        name: _checked(name, value, vocab_size)
        for name, value in given.items()
        if value is not None
    }
    values = dict(own)
    for name in defaults.keys() & NAMES - own.keys():
        try:
            values[name] = _checked(name, defaults[name], vocab_size)
        except OptionError as error:
            raise OptionError(f"in the checkpoint's defaults, {error}; pass {name}=") from None

    if "temperature" in own and "do_sample" not in own:
        values["do_sample"] = True
    if values.get("temperature") == 0:
        values["do_sample"] = False
    options = GenerationOptions(**values)
    _check_together(options, own)
    return options


def _check_together(options: GenerationOptions, own: Mapping[str, Any]) -> None:
    wanted, beams = options.num_return_sequences, options.num_beams
    if wanted > beams and (beams > 1 or not options.do_sample):
        raise OptionError(
            f"num_return_sequences is {wanted} but num_beams is {beams}: "
            f"raise num_beams{'' if beams > 1 else ', or sample with a temperature'}"
        )
    if "max_new_tokens" in own and own.get("min_new_tokens", 0) > own["max_new_tokens"]:
        raise OptionError(
            f"min_new_tokens is {options.min_new_tokens}, "
            f"above max_new_tokens, which is {options.max_new_tokens}"
        )
    forms = [name for name in ("choices", "json_schema", "regex") if name in own]
    if len(forms) > 1:
        raise OptionError(f"{forms[0]} and {forms[1]} cannot go together")
    if forms and options.ignore_eos:
        raise OptionError(f"{forms[0]} cannot go with ignore_eos: an EOS token ends the output")


def _checked(name: str, value: Any, vocab_size: int) -> Any:
    match name:
        case "max_new_tokens" | "min_new_tokens" | "no_repeat_ngram_size" | "top_k":
            return min(whole_number(name, value, 0), _LARGE)
        case "num_beams" | "num_return_sequences":
            return whole_number(name, value, 1, MAX_WIDTH)
        case "seed":
            return whole_number(name, value, -(2**63), 2**64 - 1)
        case "logprobs":
            if isinstance(value, bool):
                return 0 if value else None
            return whole_number(name, value, 0, vocab_size)
        case "temperature":
            return _number(name, value, 0, 1e6)
        case "top_p" | "min_p":
            return _number(name, value, 0, 1)
        case "repetition_penalty":
            return _number(name, value, 1e-6, 1e6)
        case "length_penalty":
            return _number(name, value, -10, 10)
        case "presence_penalty" | "frequency_penalty":
            return _number(name, value, -100, 100)
        case "early_stopping" if value == "never":
            return value
        case "do_sample" | "ignore_eos" | "early_stopping":
            if not isinstance(value, bool):
                never = ' or "never"' if name == "early_stopping" else ""
                raise OptionError(f"{name} must be True or False{never}, not {_show(value)}")
            return value
        case "eos_token_id":
            ids = value if isinstance(value, list | tuple | set) else [value]
            return tuple(dict.fromkeys(whole_number(name, id_, 0, vocab_size - 1) for id_ in ids))
        case "stop":
            stops = strings(name, [value] if isinstance(value, str) else value)
            if len(stops) > MAX_STOP_STRINGS:
                raise OptionError(f"stop has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}")
            return stops
        case "choices":
            if choices := strings(name, value):
                return choices
            raise OptionError("choices is empty, so nothing could be generated")
        case "json_schema":
            return _grammar_text(name, _schema(value))
        case "regex":
            return _grammar_text(name, value)
        case "logit_bias":
            return _biases(value, vocab_size)
    raise AssertionError(f"{name} has no check")


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise OptionError(f"{name} must be a whole number {bounds}, not {_show(value)}")


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if not any(type(value) is type(item) and value == item for item in allowed):
        raise OptionError(
            f"{name} must be one of {', '.join(map(repr, allowed))}, not {_show(value)}"
        )
    return value


def strings(name: str, values: Any) -> tuple[str, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise OptionError(f"{name} must be a list of strings, not {_show(values)}")
    listed = tuple(values)
    for value in listed:
        if not isinstance(value, str) or not value:
            raise OptionError(f"{name} must hold strings that are not empty, not {_show(value)}")
    return listed


def _number(name: str, value: Any, low: float, high: float) -> float:
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and not value < low
        and value <= high
    ):
        return float(value)
    raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {_show(value)}")


def _schema(value: Any) -> str:
    """From a dict, its JSON, or a pydantic class."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        if isinstance(schema, Mapping):
            return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"json_schema is not valid JSON: {error}") from None
    raise OptionError(f"json_schema must be a JSON object, not {_show(value)}")


def _grammar_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{name} must be a string, not {_show(value)}")
    if len(value) > MAX_GRAMMAR_CHARACTERS:
        raise OptionError(
            f"{name} has {len(value):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        )
    if value.encode(errors="replace").decode() != value:
        raise OptionError(f"{name} holds a lone surrogate")
    return value


def _biases(value: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"logit_bias must map token ids to numbers, not {_show(value)}")
    biases = {}
    for key, bias in value.items():
        # JSON has only string keys.
        number = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = whole_number("a token id in logit_bias", number, 0, vocab_size - 1)
        banned = isinstance(bias, float) and bias == -math.inf
        biases[token] = bias if banned else _number("a bias in logit_bias", bias, -1e30, 1e30)
    return biases


def _show(value: Any) -> str:
    return (
        "a huge number" if isinstance(value, int) and value.bit_length() > 256 else repr(value)[:80]
    )
