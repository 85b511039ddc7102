"""What can be asked of a model: Generate, Classify, Score and Logits."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.decoding.beams import BeamSearch
from unpad.decoding.choice_trie import ChoiceTrie
from unpad.decoding.labels import LabelScoring
from unpad.decoding.options import MAX_WIDTH, GenerationOptions, resolve_options
from unpad.decoding.output_processor import OutputProcessor
from unpad.decoding.policy import Constraint
from unpad.decoding.prompt_scorer import KEEP_LOGITS, PromptScorer
from unpad.decoding.results import Classification, Piece, Result, Usage
from unpad.decoding.sampling import Sampling
from unpad.engine import EngineRequest, Outcome, Source
from unpad.errors import ContextLengthError, OptionError
from unpad.frontend.client import Client
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.replies import has_answer, parsed_output, parsing
from unpad.frontend.request import Request
from unpad.options import strings


@dataclass(frozen=True)
class Generate:
    client: Client
    options: GenerationOptions
    constraint: Constraint | None = None
    constraint_length: int | None = None  # the most tokens that the constraint allows
    json_schema: object = None  # as the caller gave it, for Result.parsed
    stream: bool = False  # beams are known only at the end, and never stream
    prompt_logprobs: bool = False  # with `logprobs`, score the prompt too
    output_limit: int | None = None  # the most tokens for each output, whatever the options allow

    @classmethod
    def of(cls, client: Client, given: Mapping[str, Any], **flags: Any) -> "Generate":
        client.require("generate")
        if (
            flags.get("prompt_logprobs")
            and client.decoder_rules
            and given.get("logprobs") is not None
        ):
            raise OptionError("an encoder-decoder gives no log-probabilities for its prompt")
        options = resolve_options(given, client.generation_defaults, client.inputs.vocab_size)
        if options.stop:
            client.inputs.need_tokenizer("stop")
        if options.choices is not None:
            trie = client.constraints.choice_trie(options.choices, options.end_ids)
            return cls(client, options, trie.root, trie.longest, **flags)
        if options.json_schema is None and options.regex is None:
            return cls(client, options, **flags)
        grammar = client.constraints.grammar(options)
        return cls(client, options, grammar, json_schema=given.get("json_schema"), **flags)

    def request(self, prompt: TokenizedPrompt) -> Request[Result]:
        client, options, ids, reply = self.client, self.options, prompt.ids, prompt.reply
        constraint, rules = self.constraint, client.decoder_rules
        if rules:
            ids = [rules.start]
        if reply:
            constraint = client.constraints.for_reply(reply, options, constraint)
        length = self.constraint_length if constraint is self.constraint else None
        if length and rules and rules.first is not None:
            length += 1
        limit = client.capacity.token_limit(len(ids), options.width, options.max_new_tokens, length)
        limit = min(limit, self.output_limit or limit)
        tokenizer = client.inputs.tokenizer
        processor = OutputProcessor(ids, options, limit, tokenizer, constraint, reply, rules)

        pieces: deque[Piece] | None = None
        policy: BeamSearch | Sampling
        if options.num_beams > 1:
            reasons = reply and (reply.reasoning or reply.channels)
            policy = BeamSearch(
                processor, partial(has_answer, reply) if reply and reasons else None
            )
        elif self.stream and limit:
            pieces = deque()
            policy = Sampling(processor, parsing(pieces.append, reply) if reply else pieces.append)
        else:
            policy = Sampling(processor)

        scorer = None
        if self.prompt_logprobs and options.logprobs is not None and len(ids) > 1:
            scorer = PromptScorer.of_next_tokens(ids, options.logprobs)
        spec = EngineRequest(ids[:-1], None, scorer) if scorer else None
        if limit:
            streamed = pieces is not None
            spec = EngineRequest(ids, policy, scorer, options.width, streamed, prompt.turn_ends)
            spec = replace(spec, source=Source(prompt.ids)) if rules else spec
        if spec and prompt.images:
            spec = _with_images(client, spec, prompt)

        def result(outcome: Outcome) -> Result:
            outputs = [parsed_output(out, reply) if reply else out for out in policy.outputs()]
            generated = sum(len(out.token_ids) for out in outputs)
            usage = Usage(len(prompt.ids), outcome.cached_tokens, generated)
            return Result(outputs, usage, self.json_schema)

        return Request(prompt, spec, result, pieces)


class Classify:
    def __init__(self, client: Client, labels: Any) -> None:
        client.require("classify")
        self._client = client
        self._labels = listed = strings("labels", labels)
        if not 1 <= len(listed) <= MAX_WIDTH:
            raise OptionError(
                f"classify takes 1 to {MAX_WIDTH} labels, not {len(listed)}; "
                "for more, use choices= with beams"
            )
        if len(set(listed)) < len(listed):
            raise OptionError(f"the label {max(listed, key=listed.count)!r} is listed twice")
        self._end_ids = Generate.of(client, {"num_beams": 1}).options.end_ids
        self._plain = listed, client.constraints.choice_trie(listed, self._end_ids)

    @cached_property
    def _spaced(self) -> tuple[tuple[str, ...], ChoiceTrie]:
        """The labels as they are spelled after a space, and their trie."""
        tokenizer = self._client.inputs.need_tokenizer("classify")
        adds_space = tokenizer.token_bytes(tokenizer.encode_plain(["a"])[0][0]).startswith(b" ")
        if adds_space or any(label[0].isspace() for label in self._labels):
            return self._plain
        spelled = tuple(f" {label}" for label in self._labels)
        return spelled, self._client.constraints.choice_trie(spelled, self._end_ids)

    def request(self, prompt: TokenizedPrompt) -> Request[Classification]:
        spelled, trie = self._spaced if prompt.spaces_labels else self._plain
        labels, longest = self._labels, trie.longest
        ids, source = prompt.ids, None
        if rules := self._client.decoder_rules:
            ids, source = [it for it in (rules.start, rules.first) if it is not None], Source(ids)
        length, context = len(ids), self._client.plan.context
        if length + longest - 1 > context:
            raise ContextLengthError(
                f"the prompt has {length} tokens and the longest label {longest}, "
                f"but the context holds {context}"
            )
        self._client.capacity.require(length, longest, len(labels))
        policy = LabelScoring(trie)

        def result(outcome: Outcome) -> Classification:
            probabilities = dict(zip(labels, policy.probabilities(spelled).values(), strict=True))
            best = max(labels, key=probabilities.__getitem__)
            usage = Usage(len(prompt.ids), outcome.cached_tokens, 0)
            return Classification(best, probabilities[best], probabilities, usage)

        spec = EngineRequest(
            ids, policy, width=len(labels), snapshot_hints=prompt.turn_ends, source=source
        )
        if prompt.images:
            spec = _with_images(self._client, spec, prompt)
        return Request(prompt, spec, result)


class Score:
    def request(self, prompt: TokenizedPrompt) -> Request[Floats]:
        scorer = PromptScorer.of_next_tokens(prompt.ids, top=0)
        return Request(
            prompt,
            EngineRequest(prompt.ids[:-1], None, scorer) if scorer.positions else None,
            lambda _: np.array([sample.logprob for sample in scorer.samples], np.float32),
        )


@dataclass(frozen=True)
class Logits:
    vocab_size: int

    def request(self, prompt: TokenizedPrompt) -> Request[Floats]:
        scorer = PromptScorer(len(prompt.ids), lambda at: KEEP_LOGITS)

        def result(_: Outcome) -> Floats:
            rows = np.empty((len(prompt.ids), self.vocab_size), np.float32)
            for row in reversed(rows):  # freeing as it goes, so the logits are never held twice
                row[:] = scorer.samples.pop().logits
            return rows

        return Request(prompt, EngineRequest(prompt.ids, None, scorer), result)


def _with_images(client: Client, spec: EngineRequest, prompt: TokenizedPrompt) -> EngineRequest:
    client.capacity.require_images(prompt.images)
    return replace(spec, images=prompt.images)
