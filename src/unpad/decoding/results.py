"""What requests return."""

import json
import pickle
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

from unpad.decoding.options import schema_text
from unpad.errors import UnpadError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt, taken from the prefix cache
    completion_tokens: int  # over all outputs


@dataclass(frozen=True)
class Output:
    """One of a request's samples or beams."""

    text: str  # without the EOS token or the stop string
    token_ids: list[int]  # with the EOS token, if one was produced
    finish_reason: FinishReason
    score: float | None = None  # for beams, transformers' sequences_scores
    # With logprobs=: each token's log-probability under the model, before penalties, temperature
    # and filters, and at each position the likeliest ids with theirs.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    # From a chat, and left out of `text`. Calls have OpenAI's shape, with JSON `arguments`.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    stop_string: str | None = None  # the one of `stop` that ended it

    def as_piece(self, index: int) -> "Piece":
        """The whole output as one piece of a stream."""
        return Piece(
            self.text,
            self.token_ids,
            index,
            self.finish_reason,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            reasoning=self.reasoning or "",
            tool_calls=[{"index": number, **call} for number, call in enumerate(self.tool_calls)],
        )


@dataclass(frozen=True)
class Result:
    """The answer to one prompt. The properties describe the best output.

    >>> result = llm.chat("Bob is 40.", json_schema=Person)
    >>> result.text, result.parsed.age
    ('{"name": "Bob", "age": 40}', 40)
    """

    outputs: list[Output]  # best first
    usage: Usage
    # Not a field, so that `asdict` and `==` see data only.
    json_schema: InitVar[object] = None

    def __post_init__(self, json_schema: object) -> None:
        object.__setattr__(self, "json_schema", json_schema)

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(vars(self).get("json_schema"))
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a local class
            return vars(self) | {"json_schema": {}}  # the copy's `parsed` is the JSON value
        return vars(self)

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.outputs[0].finish_reason

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """In OpenAI's shape: `call["function"]` has `name`, and `arguments` as JSON text."""
        return self.outputs[0].tool_calls

    @property
    def parsed(self) -> Any:
        """The answer to `json_schema=`: an instance if that was a pydantic class, or else the JSON
        value. None without a schema, or if the model called a tool instead."""
        schema = vars(self).get("json_schema")
        if schema is None or (self.tool_calls and not self.text):
            return None
        try:
            text = _with_plain_integers(self.text, schema) if ".0" in self.text else self.text
            return getattr(schema, "model_validate_json", json.loads)(text)
        except ValueError as error:
            cut = "was cut short; raise max_new_tokens" * (self.finish_reason == "length")
            raise UnpadError(f"the answer {cut or f'does not fit the schema: {error}'}") from error


def _with_plain_integers(text: str, schema: object) -> str:
    from unpad.decoding.json_integers import with_plain_integers
    from unpad.decoding.json_schema import read_schema  # which imports llguidance

    return with_plain_integers(text, [read_schema(schema_text("json_schema", schema))])


@dataclass(frozen=True, slots=True)
class Piece:
    """A streamed part of an output. Its text can lag behind its tokens, and so be empty."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    index: int = 0  # which output
    finish_reason: FinishReason | None = None  # on an output's last piece
    usage: Usage | None = None  # on the request's last piece
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    # As OpenAI streams them: the first entry of an `index` names the call, the rest add arguments.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Segment:
    """A stretch of speech. Times are in seconds."""

    start: float
    end: float
    text: str
    token_ids: list[int]  # with its timestamps
    # These two are of the segment's whole window.
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


@dataclass(frozen=True)
class Transcription:
    """What was said in one recording."""

    text: str
    language: str | None  # its code, such as "en"; None if there was no speech to tell it from
    segments: list[Segment]
    duration: float  # of the recording, in seconds


@dataclass(frozen=True)
class Classification:
    """The likeliest label, and every label's probability."""

    label: str
    confidence: float
    probabilities: dict[str, float]  # in the labels' order; they sum to 1
    usage: Usage
