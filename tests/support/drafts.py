"""Drafting that does not depend on the clock, and a proposer whose mistakes a test decides."""

import itertools

import numpy as np

from tests.support.engines import engine_of
from tests.support.zoo import random_ids
from unpad.backends.base import SampleOutput
from unpad.engine.speculative.cost_model import CPU_KNEE, DraftCostModel


class Eager(DraftCostModel):
    """Verifies every draft token, up to a number of rows a step, whatever that costs."""

    def __init__(self, most_rows):
        super().__init__(CPU_KNEE)
        self._most_rows = most_rows

    def may_draft(self, load, *, decode_only):
        return True

    def plain_seconds(self, load):
        return None

    def best(self, load, chances, spent=0):
        return (rows := min(len(chances), self._most_rows)), 1 + rows


class Scripted:
    """Knows the results. `plan()` gives a draft's length, and how much of it is right."""

    cost = 0.0

    def __init__(self, prompts, results, plan, wrong=lambda token: (token + 1) % 200):
        self._outputs = {
            tuple(prompt): [output.token_ids for output in result.outputs]
            for prompt, result in zip(prompts, results, strict=True)
        }
        self._plan, self._wrong, self._plans = plan, wrong, {}

    def backlog(self, proposal):
        return 0

    def propose(self, proposals, params):
        return [self._next(proposal) for proposal in proposals]

    def release_finished(self):
        self._plans.clear()

    def close(self):
        pass

    def _next(self, proposal):
        chunk, depth = proposal.chunk, len(proposal.tokens)
        if not depth:
            self._plans[proposal] = self._plan()
        length, right = self._plans[proposal]
        written = chunk.seq.tokens
        outputs = self._outputs.get(tuple(chunk.request.spec.prompt), [])
        output = next((ids for ids in outputs if ids[: len(written)] == written), [])
        if depth >= length or len(written) + depth >= len(output):
            return None
        token = output[len(written) + depth]
        return SampleOutput(self._wrong(token) if depth == right else token, 0.0)


def check_rollback(model, new_tokens, **arguments):
    """That the torch back end, with drafts that are partly wrong, decodes as the native one."""
    prompts = [random_ids(5), random_ids(30 if new_tokens > 9 else 2)]
    options = dict(max_new_tokens=new_tokens, temperature=0.9, seed=5, logprobs=0)
    with model.llm(draft=None, device="cpu") as plain:
        expected = plain.generate(prompts, **options)
    plan = itertools.cycle([(3, 1), (2, 2), (2, 0), (3, 2), (0, 0)]).__next__
    llm = model.llm(draft="ngram", backend="torch", dtype="float32", context=64, **arguments)
    with scripted(llm, prompts, expected, plan):
        for result, wanted in zip(llm.generate(prompts, **options), expected, strict=True):
            assert result.token_ids == wanted.token_ids
            found, reference = result.outputs[0].logprobs, wanted.outputs[0].logprobs
            np.testing.assert_allclose(found, reference, atol=2e-4)
        assert 0 < llm.stats.accepted < llm.stats.drafted


def eager(llm, most_rows=32):
    engine_of(llm)._speculator.costs = Eager(most_rows)
    return llm


def scripted(llm, *script, **more):
    """Takes an LLM with draft="ngram", and gives it a Scripted proposer in place of n-grams."""
    speculator = eager(llm)._client._engine._speculator
    speculator.proposer, speculator.uses_ngrams = Scripted(*script, **more), False
    return llm
