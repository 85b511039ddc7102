"""Generation options: their defaults and checks, and their types as keyword arguments."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any, Literal, TypedDict

from unpad.errors import OptionError
from unpad.options import (
    BOOLEAN,
    Kind,
    boolean,
    integer,
    is_collection,
    number,
    option,
    options_of,
    real_number,
    show,
    strings,
    whole_number,
)

MAX_WIDTH = 4096  # beams or samples of one request
MAX_STOP_STRINGS = 256
MAX_GRAMMAR_CHARACTERS = 1 << 18
# Each beam is asked for enough candidates to refill all beams after every EOS token.
MAX_BEAM_END_IDS, MAX_END_IDS_TIMES_BEAMS = 16, 8192

_MAX_IDS = 1 << 19
_FILTERS = ("top_k", "top_p", "min_p")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")

logger = logging.getLogger("unpad")


def _early_stopping(name: str, value: Any) -> Any:
    never = isinstance(value, str) and value == "never"
    return value if never else boolean(name, value, ' or "never"')


def _logprobs(name: str, value: Any) -> int | None:
    return (0 if value else None) if isinstance(value, bool) else whole_number(name, value, 0)


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = list(islice(value, _MAX_IDS + 1)) if is_collection(value) else [value]
    if len(ids) > _MAX_IDS:
        raise OptionError(f"{name} has too many ids; the limit is {_MAX_IDS:,}")
    return tuple(dict.fromkeys(whole_number(name, token, 0) for token in ids))


def _stop(name: str, value: Any) -> tuple[str, ...]:
    stops = strings(name, [value] if isinstance(value, str) else value)
    if len(stops) > MAX_STOP_STRINGS:
        raise OptionError(f"{name} has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}")
    return stops


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if choices := strings(name, value):
        return choices
    raise OptionError(f"{name} is empty, so nothing could be generated")


def schema_text(name: str, value: Any) -> str:
    """From a dict, its JSON, or a pydantic class."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        is_object = isinstance(schema, Mapping)
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False) if is_object else None
    except (TypeError, ValueError, RuntimeError) as error:  # pydantic's errors, and recursion
        raise OptionError(f"{name} is not valid JSON: {error}") from None
    if text is None:
        raise OptionError(f"{name} must be a JSON object, not {show(value)}")
    return _grammar_text(name, text)


def _grammar_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{name} must be a string, not {show(value)}")
    if len(value) > MAX_GRAMMAR_CHARACTERS:
        raise OptionError(
            f"{name} has {len(value):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        )
    if value.encode(errors="replace").decode() != value:
        raise OptionError(f"{name} holds a lone surrogate")
    return value


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must map token ids to numbers, not {show(value)}")
    biases = {}
    for key, bias in value.items():
        # JSON has only string keys.
        given = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = whole_number(f"a token id in {name}", given, 0)
        banned = isinstance(bias, float) and bias == -math.inf
        biases[token] = bias if banned else real_number(f"a bias in {name}", bias, -1e30, 1e30)
    return biases


def _one_or_list(item: Mapping[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


_STRING = {"type": "string"}
# Larger counts mean the same as the largest that the kernels take.
_COUNT = integer(0)._replace(check=lambda name, value: min(whole_number(name, value, 0), 2**31 - 1))
_TOKEN_IDS = Kind(_token_ids, _one_or_list(_COUNT.schema), list[int], "ID")


@dataclass(frozen=True)
class GenerationOptions:
    """Checked values, from `resolve_options`."""

    max_new_tokens: int | None = option(
        None, _COUNT, "Most tokens to generate. Default: the rest of the context."
    )
    min_new_tokens: int = option(0, _COUNT, "Ban EOS tokens until this many are generated.")
    do_sample: bool = option(False, BOOLEAN, "Sample, instead of taking the likeliest token.")
    temperature: float = option(1.0, number(0, 1e6), "0 is greedy; above 0 turns sampling on.")
    top_k: int = option(0, _COUNT, "Sample from this many of the likeliest tokens.")
    top_p: float = option(1.0, number(0, 1), "Sample from the likeliest tokens that sum to this.")
    min_p: float = option(
        0.0, number(0, 1), "Drop tokens under this share of the top token's probability."
    )
    repetition_penalty: float = option(
        1.0, number(1e-6, 1e6), "Above 1 discourages the tokens of the prompt and output."
    )
    no_repeat_ngram_size: int = option(0, _COUNT, "Never repeat a run of this many tokens.")
    num_beams: int = option(1, integer(1, MAX_WIDTH), "Width of beam search.")
    num_return_sequences: int = option(1, integer(1, MAX_WIDTH), "How many outputs to return.")
    length_penalty: float = option(
        1.0, number(-10, 10), "Divide a beam's score by its length to this power."
    )
    early_stopping: bool | Literal["never"] = option(
        False,
        Kind(_early_stopping, {"enum": [True, False, "never"]}, str, "MODE"),
        "Whether beam search ends once enough beams have: true, false or never.",
    )
    eos_token_id: tuple[int, ...] = option((), _TOKEN_IDS, "End at this token.")
    stop: tuple[str, ...] = option(
        (), Kind(_stop, _one_or_list(_STRING), list[str]), "End before this text."
    )
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1), "Make sampling repeatable.")
    ignore_eos: bool = option(False, BOOLEAN, "Carry on past EOS tokens.")
    logprobs: int | None = option(
        None,
        _COUNT._replace(check=_logprobs),
        "Return each token's log-probability, with this many of the likeliest alternatives.",
    )
    presence_penalty: float = option(
        0.0, number(-100, 100), "Subtract this from the logit of each token in the output."
    )
    frequency_penalty: float = option(
        0.0, number(-100, 100), "Subtract this from a token's logit for each use in the output."
    )
    logit_bias: Mapping[int, float] | None = option(
        None,
        Kind(
            _logit_bias,
            {"type": "object", "additionalProperties": {"type": "number"}},
            list[str],
            "ID=BIAS",
        ),
        "Add a bias to a token's logit; -inf bans the token.",
    )
    choices: tuple[str, ...] | None = option(
        None,
        Kind(_choices, {"type": "array", "items": _STRING, "minItems": 1}, list[str]),
        "Limit the output to one of these strings.",
    )
    json_schema: str | None = option(
        None,
        Kind(schema_text, {"type": "object"}, str, "JSON|FILE"),
        "Limit the output to JSON that fits this schema.",
    )
    regex: str | None = option(
        None,
        Kind(_grammar_text, _STRING, str, "PATTERN"),
        "Limit the output to text that matches this regular expression.",
    )
    suppress_tokens: tuple[int, ...] = option((), _TOKEN_IDS, "Never generate this token.")
    begin_suppress_tokens: tuple[int, ...] = option(
        (), _TOKEN_IDS, "Never begin the output with this token."
    )
    max_thinking_tokens: int | None = option(
        None, _COUNT, "End a model's reasoning after this many tokens, so that it answers."
    )

    @property
    def width(self) -> int:
        """The most sequences that a request has at once."""
        return self.num_beams if self.num_beams > 1 else self.num_return_sequences

    @property
    def end_ids(self) -> tuple[int, ...]:
        return () if self.ignore_eos else self.eos_token_id


class GenerationKwargs(TypedDict, total=False):
    """GenerationOptions as callers may give them. None means the default."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    num_beams: int | None
    num_return_sequences: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    eos_token_id: int | Iterable[int] | None
    stop: str | Iterable[str] | None
    seed: int | None
    ignore_eos: bool | None
    logprobs: int | bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    choices: Iterable[str] | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    suppress_tokens: int | Iterable[int] | None
    begin_suppress_tokens: int | Iterable[int] | None
    max_thinking_tokens: int | None


OPTIONS = options_of(GenerationOptions)


def resolve_options(
    given: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int
) -> GenerationOptions:
    """Checks the caller's options, and lays them over the checkpoint's. None means absent."""
    for name in given:
        if name not in OPTIONS:
            aliases = {"max_tokens": ["max_new_tokens"], "n": ["num_return_sequences"]}
            close = aliases.get(name) or get_close_matches(name, OPTIONS, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise OptionError(f"{name} is not a generation option{hint}")
    own = {
        name: _checked(name, value, vocab_size)
        for name, value in given.items()
        if value is not None
    }
    values, defaults = dict(own), _as_options(defaults, vocab_size)
    for name in defaults.keys() & OPTIONS.keys() - own.keys():
        try:
            values[name] = _checked(name, defaults[name], vocab_size)
        except OptionError as error:
            raise OptionError(f"in the checkpoint's defaults, {error}; pass {name}=") from None
    if "temperature" in own and "do_sample" not in own:
        values["do_sample"] = True
    if values.get("temperature") == 0:
        values["do_sample"] = False
    options = GenerationOptions(**values)
    _check_combination(options, own)
    _warn_of_unused(options, own)
    return options


def _as_options(defaults: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """A checkpoint's defaults, as transformers reads them."""
    options = {name: value for name, value in defaults.items() if name != "num_return_sequences"}
    for name in options.keys() & _SUPPRESSED:
        options[name] = [token for token in options[name] if token < vocab_size]
    return options | ({"stop": defaults["stop_strings"]} if "stop_strings" in defaults else {})


def _checked(name: str, given: Any, vocab_size: int) -> Any:
    value = OPTIONS[name].kind.check(name, given)
    if value and name == "logprobs":
        whole_number(name, value, 0, vocab_size)
    if value and name in ("eos_token_id", "logit_bias", *_SUPPRESSED):
        whole_number(f"a token id in {name}", max(value), 0, vocab_size - 1)
    return value


def _check_combination(options: GenerationOptions, own: Mapping[str, Any]) -> None:
    wanted, beams = options.num_return_sequences, options.num_beams
    if wanted > beams and (beams > 1 or not options.do_sample):
        raise OptionError(
            f"num_return_sequences is {wanted} but num_beams is {beams}: "
            f"raise num_beams{'' if beams > 1 else ', or sample with a temperature'}"
        )
    ends = len(options.end_ids)
    if beams > 1 and ends > (most := max(MAX_BEAM_END_IDS, MAX_END_IDS_TIMES_BEAMS // beams)):
        raise OptionError(
            f"eos_token_id has {ends:,} ids; with {beams:,} beams the limit is {most:,}"
        )
    if "max_new_tokens" in own and own.get("min_new_tokens", 0) > own["max_new_tokens"]:
        raise OptionError(
            f"min_new_tokens is {options.min_new_tokens}, "
            f"above max_new_tokens, which is {options.max_new_tokens}"
        )
    constraints = [name for name in ("choices", "json_schema", "regex") if name in own]
    if len(constraints) > 1:
        raise OptionError(f"{constraints[0]} and {constraints[1]} cannot go together")
    if constraints and options.ignore_eos:
        raise OptionError(
            f"{constraints[0]} cannot go with ignore_eos: an EOS token ends the output"
        )


def _warn_of_unused(options: GenerationOptions, own: Mapping[str, Any]) -> None:
    unused: dict[str, tuple[str, ...]] = {}
    # At a temperature of 0, or a top_k of 1, the likeliest token is what the options ask for.
    if not options.do_sample and own.get("temperature") != 0 and own.get("top_k") != 1:
        remedy = "do_sample=True" if "do_sample" in own else "a temperature"
        unused[f"without sampling; pass {remedy}"] = ("temperature", *_FILTERS)
    if options.num_beams == 1:
        unused["without beams; pass num_beams"] = ("length_penalty", "early_stopping")
    if options.ignore_eos:
        unused["with ignore_eos"] = ("eos_token_id",)
    for reason, names in unused.items():
        if given := [it for it in names if it in own and own[it] != getattr(GenerationOptions, it)]:
            verb = "have" if given[1:] else "has"
            logger.warning(f"{' and '.join(given)} {verb} no effect {reason}.")
