"""Decodes one window of audio: Whisper's special tokens, and the rules for its timestamps."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.beams import BeamSearch
from unpad.decoding.options import GenerationOptions
from unpad.decoding.output_processor import OutputProcessor, OutputState
from unpad.decoding.policy import Extension
from unpad.decoding.prompt_scorer import KEEP_LOGITS, NO_SAMPLE
from unpad.decoding.results import Output
from unpad.decoding.sampling import Sampling
from unpad.errors import CheckpointError
from unpad.ragged import Indices
from unpad.text import Tokenizer

# A window holds no speech if the model says so, and also its sound is steady, or its text is
# unlikely or repeats itself. The values are OpenAI's.
_NO_SPEECH_CHANCE, _LEAST_MEAN_LOGPROB, _MOST_COMPRESSION = 0.6, -1.0, 2.4


@dataclass(frozen=True)
class WhisperTokens:
    end: int  # every text token is below it
    start: int
    previous: int  # opens a prompt of earlier text
    no_timestamps: int  # the timestamps follow it, and "no speech" comes just before
    tasks: Mapping[str, int]
    languages: Mapping[str, int]  # by code; none if the model knows English alone
    latest_start: int  # the highest timestamp that may open a window, counted from the first
    vocab_size: int

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, defaults: Mapping[str, Any], vocab_size: int
    ) -> "WhisperTokens":
        ids = {text[2:-2]: id_ for id_, text in tokenizer.special.items() if id_ < vocab_size}
        names = (
            "endoftext",
            "startoftranscript",
            "startofprev",
            "notimestamps",
            "transcribe",
            "translate",
        )
        if missing := [name for name in names if name not in ids]:
            raise CheckpointError(f"the tokenizer lacks Whisper's token <|{missing[0]}|>")
        end, start, previous, no_timestamps, transcribe, translate = (ids[it] for it in names)
        languages = {code: id_ for code, id_ in ids.items() if start < id_ < translate}
        # The English models' vocabulary has one token fewer.
        if not defaults.get("is_multilingual", vocab_size >= 51865):
            languages = {}
        latest = defaults.get("max_initial_timestamp_index")
        latest = latest if type(latest) is int and latest >= 0 else vocab_size
        tasks = {"transcribe": transcribe, "translate": translate}
        return cls(end, start, previous, no_timestamps, tasks, languages, latest, vocab_size)

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1


class TimestampProcessor(OutputProcessor):
    """Timestamps open and close each segment, and never go back."""

    def __init__(
        self, tokens: WhisperTokens, prompt: list[int], options: GenerationOptions, limit: int
    ) -> None:
        super().__init__(prompt, options, limit, None, None)
        self._tokens = tokens

    def params(self, output: OutputState, sequence: int, **extra: Any) -> SampleParams:
        tokens, generated = self._tokens, output.token_ids
        first, size = tokens.first_timestamp, tokens.vocab_size
        latest = next((it for it in reversed(generated) if it >= first), first - 1)
        text = range(tokens.no_timestamps)
        if not generated:
            text, stamps = range(0), range(first, min(first + tokens.latest_start + 1, size))
        elif generated[-1] < first:
            stamps = range(latest + 1, size)
        elif len(generated) == 1 or generated[-2] >= first:  # a segment has opened
            stamps = range(0)
        else:  # one has closed
            text, stamps = text[tokens.end :], range(latest, size)
        allowed = _joined(text, stamps)
        return super().params(output, sequence, allowed=allowed, timestamps_from=first, **extra)


@lru_cache(16)
def _joined(*ranges: range) -> Indices:
    return np.concatenate([np.arange(it.start, it.stop, dtype=np.int32) for it in ranges])


class WindowPolicy:
    """Reads the language and the chance of no speech at the start token, forces the tokens that
    follow it, and then searches. So detecting the language takes no second pass."""

    def __init__(
        self,
        tokens: WhisperTokens,
        language: str | None,
        task_tokens: list[int],
        search: Callable[[list[int]], BeamSearch | Sampling],
    ) -> None:
        """`search` takes the forced tokens."""
        self.language, self.no_speech_prob = language, 0.0
        self._tokens, self._task_tokens, self._make_search = tokens, task_tokens, search
        self._to_force: list[int] = []
        self._search: BeamSearch | Sampling | None = None

    def params(self, sequence: int) -> SampleParams:
        if self._search is None:
            if self._task_tokens:
                return KEEP_LOGITS
            # An English model with timestamps has nothing to force, so it samples at once.
            return replace(self._make_search([]).params(0), keep_logits=True)
        return NO_SAMPLE if self._to_force else self._search.params(sequence)

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        if self._search is None:
            self._search = self._begin(samples[0])
        if self._to_force:
            return [Extension(0, self._to_force.pop(0))]
        return self._search.advance(samples)

    def spoken_tokens(self, text_of: Callable[[list[int]], str], steady: bool) -> list[int]:
        """Without the end token. None at all if the window holds no speech."""
        ids = self._output.token_ids
        if self.no_speech_prob > _NO_SPEECH_CHANCE:
            text = text_of(ids).encode()
            repeats = len(text) > _MOST_COMPRESSION * len(zlib.compress(text))
            if steady or repeats or self.avg_logprob < _LEAST_MEAN_LOGPROB:
                return []
        return [token for token in ids if token != self._tokens.end]

    @property
    def avg_logprob(self) -> float:
        return fmean(self._output.logprobs or [0.0])

    @property
    def _output(self) -> Output:
        assert self._search
        return self._search.outputs()[0]

    def _begin(self, sample: SampleOutput) -> BeamSearch | Sampling:
        tokens, logits = self._tokens, sample.logits
        assert logits is not None
        if tokens.languages:
            self.language = self.language or max(
                tokens.languages, key=lambda it: logits[tokens.languages[it]]
            )
            self._to_force.append(tokens.languages[self.language])
        self._to_force += self._task_tokens
        weights = np.exp(logits - logits.max())
        self.no_speech_prob = float(weights[tokens.no_timestamps - 1] / weights.sum())
        return self._make_search(self._to_force.copy())


class Span(NamedTuple):
    """Times are in timestamps from the window's start."""

    start: int
    end: int | None  # None for the window's end
    tokens: list[int]


def split_at_timestamps(ids: list[int], first: int) -> tuple[list[Span], int | None]:
    """The complete segments, and where the next window starts: None for this one's end."""
    is_stamp = [token >= first for token in ids]
    edges = [at + 1 for at, pair in enumerate(pairwise(is_stamp)) if all(pair)]
    if not edges:
        stamps = [token - first for token in ids if token >= first]
        return [Span(0, stamps[-1] or None if stamps else None, ids)], None
    # After a lone closing timestamp nothing more is said. Otherwise a segment was cut off.
    complete = is_stamp[-2:] == [False, True]
    parts = [ids[start:stop] for start, stop in pairwise([0, *edges, *[len(ids)] * complete])]
    spans = [Span(part[0] - first, part[-1] - first, part) for part in parts]
    return spans, None if complete else spans[-1].end
