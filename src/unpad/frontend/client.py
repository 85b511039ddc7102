"""A job is one request, checked and ready to submit, and the way to read its result."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from unpad.arrays import Floats
from unpad.backends.base import SampleParams
from unpad.decoding.beams import BeamSearch
from unpad.decoding.choice_trie import ChoiceTrie
from unpad.decoding.external import ExternalPolicy
from unpad.decoding.labels import LabelScoring
from unpad.decoding.options import MAX_WIDTH, GenerationOptions, resolve_options
from unpad.decoding.output_processor import OutputProcessor
from unpad.decoding.policy import Constraint
from unpad.decoding.results import Classification, Piece, Result, Usage
from unpad.decoding.sampling import Sampling
from unpad.engine import Request
from unpad.errors import ContextLengthError, MemoryBudgetError, OptionError
from unpad.frontend.constraints import Constraints
from unpad.frontend.prompts import InputProcessor, TokenizedPrompt
from unpad.frontend.replies import has_answer, parsed_output, parsing
from unpad.options import strings
from unpad.sizes import show_bytes
from unpad.state.budget import Budget, CacheSizer

T = TypeVar("T")

_KEPT_CATALOGUES = 8
_KEEP_LOGITS = SampleParams(keep_logits=True, target=0)


@dataclass(frozen=True)
class Job(Generic[T]):
    request: Request
    result: Callable[[], T]  # once the request has ended
    needs_engine: bool = True


@dataclass(frozen=True)
class Task:
    """A call's options, resolved once for all its prompts."""

    options: GenerationOptions
    constraint: Constraint | None = None
    longest: int | None = None  # the most tokens that the constraint can take


class JobMaker:
    def __init__(
        self,
        prompts: InputProcessor,
        defaults: Mapping[str, Any],
        needs: CacheSizer,
        budget: Budget,
    ) -> None:
        self.prompts = prompts
        self._defaults = defaults
        self._needs = needs
        self._budget = budget

        @lru_cache(_KEPT_CATALOGUES)
        def catalogue(choices: tuple[str, ...], end_ids: tuple[int, ...]) -> ChoiceTrie:
            tokenizer = prompts.need_tokenizer("a list of choices")
            return ChoiceTrie(choices, tokenizer, end_ids, prompts.vocab_size)

        self._catalogue = catalogue
        self._constraints = Constraints(prompts)

    def task(self, given: Mapping[str, Any]) -> Task:
        options = resolve_options(given, self._defaults, self.prompts.vocab_size)
        if options.stop:
            self.prompts.need_tokenizer("stop")
        if options.json_schema is not None or options.regex is not None:
            return Task(options, self._constraints.grammar(options))
        if options.choices is None:
            return Task(options)
        catalogue = self._catalogue(options.choices, options.end_ids)
        return Task(options, catalogue.root, catalogue.longest)

    def generate(
        self, prompt: TokenizedPrompt, task: Task, on_piece: Callable[[Piece], None] | None = None
    ) -> Job[Result]:
        options, form = task.options, prompt.reply
        if form:
            constraint = self._constraints.for_reply(form, options, task.constraint)
            task = task if constraint is task.constraint else Task(options, constraint)
            on_piece = on_piece and parsing(on_piece, form)
        limit = self._token_limit(
            len(prompt.ids), options.max_new_tokens, task.longest, options.width
        )
        markers = form.markers if form else ()
        writer = OutputProcessor(
            prompt.ids, options, limit, self.prompts.tokenizer, task.constraint, markers
        )
        answers = partial(has_answer, form) if form and form.reasoning else None
        beams = options.num_beams > 1
        policy = BeamSearch(writer, answers) if beams else Sampling(writer, on_piece)
        request = Request(prompt.ids, policy, width=options.width, streamed=on_piece is not None)
        request.checkpoints = list(prompt.turn_ends)

        def result() -> Result:
            outputs = [parsed_output(out, form) if form else out for out in policy.outputs()]
            return Result(outputs, _usage(request, sum(len(out.token_ids) for out in outputs)))

        return Job(request, result, needs_engine=limit > 0)

    def steered(self, prompt: TokenizedPrompt, new_tokens: int, width: int) -> Job[list[Floats]]:
        """Pauses with each sequence's logits after every round; see calls/steering.py."""
        self._token_limit(len(prompt.ids), new_tokens, None, width)
        policy = ExternalPolicy()
        return Job(Request(prompt.ids, policy, width=width, pauses=True), lambda: policy.logits)

    def labels(self, labels: Any) -> tuple[Sequence[str], ChoiceTrie]:
        listed = strings("labels", labels)
        if not 1 <= len(listed) <= MAX_WIDTH:
            raise OptionError(
                f"classify takes 1 to {MAX_WIDTH} labels, not {len(listed)}; "
                "for a larger catalogue, use choices= with beams"
            )
        if len(set(listed)) < len(listed):
            raise OptionError(f"the label {max(listed, key=listed.count)!r} is listed twice")
        return listed, self._catalogue(listed, self.task({"num_beams": 1}).options.end_ids)

    def classify(
        self, prompt: TokenizedPrompt, labels: Sequence[str], catalogue: ChoiceTrie
    ) -> Job[Classification]:
        length, context = len(prompt.ids), self.prompts.context
        if length + catalogue.longest - 1 > context:
            raise ContextLengthError(
                f"the prompt has {length} tokens and the longest label {catalogue.longest}, "
                f"but the context holds {context}"
            )
        self._require_room(length, catalogue.longest, len(labels))
        policy = LabelScoring(catalogue)
        request = Request(prompt.ids, policy, width=len(labels))
        request.checkpoints = list(prompt.turn_ends)

        def result() -> Classification:
            probabilities = policy.probabilities(labels)
            best = max(labels, key=probabilities.__getitem__)
            return Classification(best, probabilities[best], probabilities, _usage(request, 0))

        return Job(request, result)

    def score(self, prompt: TokenizedPrompt) -> Job[Floats]:
        ids = prompt.ids
        request = Request(ids[:-1], None, lambda at: SampleParams(logprobs=0, target=ids[at + 1]))
        return Job(
            request,
            lambda: np.array([reading.logprob for reading in request.prompt_readings], np.float32),
            needs_engine=len(ids) > 1,
        )

    def logits(self, prompt: TokenizedPrompt) -> Job[Floats]:
        request = Request(prompt.ids, None, lambda at: _KEEP_LOGITS)

        def result() -> Floats:
            rows = np.empty((len(prompt.ids), self.prompts.vocab_size), np.float32)
            while request.prompt_readings:  # row by row, so that the logits are never held twice
                rows[len(request.prompt_readings) - 1] = request.prompt_readings[-1].logits
                request.prompt_readings.pop()
            return rows

        return Job(request, result)

    def _token_limit(self, prompt: int, wanted: int | None, longest: int | None, width: int) -> int:
        context = self.prompts.context
        if prompt >= context and wanted != 0:
            raise ContextLengthError(
                f"the prompt has {prompt} tokens, which leaves no room to generate "
                f"in a context of {context}"
            )
        limit = min(count for count in (context - prompt, wanted, longest) if count is not None)
        if wanted is None and longest is None and not self._fits(prompt, limit, width):
            # "The rest of the context" is, for several sequences, what memory holds of it.
            too_many = bisect_right(
                range(limit), False, key=lambda n: not self._fits(prompt, n, width)
            )
            limit = max(too_many - 1, 2)
        self._require_room(prompt, limit, width)
        return limit

    def _fits(self, prompt: int, new: int, width: int) -> bool:
        wanted = self._needs.of(prompt, max(new - 1, 0), width if new > 1 else 1)
        return all(count <= most for count, most in zip(wanted, self._budget.units, strict=True))

    def _require_room(self, prompt: int, new: int, width: int) -> None:
        if self._fits(prompt, new, width):
            return
        wanted = zip(
            self._needs.of(prompt, new - 1, width),
            self._budget.units,
            self._needs.unit_bytes,
            strict=True,
        )
        count, most, size = next(pool for pool in wanted if pool[0] > pool[1])
        fitting = bisect_right(range(1, width), False, key=lambda n: not self._fits(prompt, new, n))
        raise MemoryBudgetError(
            f"{width} sequences of {prompt} prompt tokens and up to {new} new ones need "
            f"{show_bytes(count * size)} of a cache that holds {show_bytes(most * size)}; "
            f"{fitting} would fit. Use fewer, lower max_new_tokens, or raise memory="
        )


def _usage(request: Request, completion_tokens: int) -> Usage:
    return Usage(len(request.prompt), request.cached_tokens or 0, completion_tokens)
