"""Adds draft tokens to a scheduled step where they are expected to save time.

Each draft token has a chance of acceptance (acceptance.py), and each extra row a measured cost
(cost_model.py). Drafts use only rows and memory that the step leaves over, so they preempt no one.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from time import perf_counter
from weakref import WeakKeyDictionary

from unpad.engine.request import Seq
from unpad.engine.scheduler import ScheduledChunk, Scheduler
from unpad.engine.speculative import ngram
from unpad.engine.speculative.acceptance import AcceptanceRate
from unpad.engine.speculative.cost_model import DraftCostModel
from unpad.engine.speculative.proposer import Proposal, Proposer

MAX_DRAFT_TOKENS = 15  # for one sequence
REPLAY_ROWS = 32  # with recurrent state, the most draft tokens in a step
_MIN_CHANCE = 0.05

# When a search finds nothing worth drafting, the next steps skip it, so that searching costs at
# most this share of what an accepted token saves.
_SEARCH_SHARE = 0.015
_MAX_SKIPPED_STEPS = 16

# A proposer that seems too slow is still tried now and then, since the text may change. Trials
# spend credit, counted in steps: some at the start, some for each step and each accepted token.
_FIRST_CREDIT, _CREDIT_PER_STEP, _CREDIT_PER_HIT = 6.0, 0.005, 0.05
# The first trials measure its cost. More follow only if this acceptance would give this speed-up.
_FIRST_TRIALS, _BEST_RATE, _WORTH_TRYING = 4, 0.9, 1.08
_HORIZON = 48  # further tokens that an output is assumed to have, at least

# A proposer's acceptance buckets: one for a token not yet proposed, then one for each range of its
# own probability. A draft's first token has one such set, and later tokens another. The priors are
# optimistic: too high a rate is corrected by trying, but too low a rate would never be tried.
_LOGPROB_EDGES = tuple(map(math.log, (0.2, 0.4, 0.6, 0.85)))
_PRIOR_RATES = (0.7, 0.3, 0.45, 0.65, 0.8, 0.9)

Proposals = dict[int, Proposal]  # by the chunk's index in the step


@dataclass(frozen=True, slots=True)
class DraftState:
    """What is known about drafting for one sequence."""

    ngrams: ngram.NgramProposer | None
    ngram_acceptance: AcceptanceRate
    proposer_acceptance: AcceptanceRate


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        costs: DraftCostModel,
        *,
        uses_ngrams: bool,
        proposer: Proposer | None,
        replay_rows: int,
    ) -> None:
        self.costs = costs
        self.clock = perf_counter
        self.proposer = proposer
        self.uses_ngrams = uses_ngrams
        self._cache = scheduler.cache
        self._scheduler = scheduler
        self._max_rows = replay_rows if scheduler.store.slots else scheduler.step_tokens
        self._states: WeakKeyDictionary[Seq, DraftState] = WeakKeyDictionary()
        self._ngram_acceptance = AcceptanceRate(ngram.PRIOR_RATES)
        self._proposer_acceptance = AcceptanceRate(_PRIOR_RATES * 2, weight=4)
        self._steps_to_skip = 0
        self._trials, self._credit = _FIRST_TRIALS, _FIRST_CREDIT

        # Of the current step.
        self._proposals: list[Proposal] = []
        self._load = self._drafted = 0  # its rows without drafts, and its draft tokens
        self._decode_only = False
        self._started = 0.0

    def add_drafts(self, chunks: list[ScheduledChunk]) -> None:
        """Replaces some decode chunks by longer ones that end in draft tokens."""
        self._load = load = sum(len(chunk.tokens) for chunk in chunks)
        self._decode_only = load == len(chunks) and all(chunk.seq.tokens for chunk in chunks)
        self._proposals, self._drafted = [], 0
        self._credit += _CREDIT_PER_STEP
        self._started = self.clock()
        spare = min(max(self._scheduler.row_limit - load, 0), self._max_rows)
        if (slots := self._cache.store.slots) and not slots.obtainable:
            spare = 0
        if self._steps_to_skip and self._decode_only:  # a new prompt may be easier to draft for
            self._steps_to_skip -= 1
            return
        self._steps_to_skip = 0
        if spare and self.costs.may_draft(load, decode_only=self._decode_only):
            spent = self._draft(chunks, spare)
            if not (self._drafted or spent) and (plain := self.costs.plain_seconds(load)):
                self._skip_after_search((self.clock() - self._started) / plain)

    def on_step_end(self) -> None:
        """Updates the costs and the acceptance rates, from unverified proposals too."""
        seconds = self.clock() - self._started
        self.costs.record_step(self._load, self._drafted, seconds, decode_only=self._decode_only)
        for proposal in self._proposals:
            actual, rates = proposal.chunk.seq.tokens[proposal.generated :], proposal.acceptance
            for token, drafted, bucket in zip(
                actual, proposal.tokens, proposal.buckets, strict=False
            ):
                rates.record(bucket, token == drafted)
                if proposal.from_proposer:
                    rates.record(bucket - bucket % len(_PRIOR_RATES), token == drafted)
                    if len(proposal.tokens) == 1:  # or a low rate of later tokens would stay
                        rates.record(len(_PRIOR_RATES), token == drafted)
                    self._credit += _CREDIT_PER_HIT * (token == drafted)
                if token != drafted:
                    break
        self._proposals = []

    def on_idle(self) -> None:
        self._proposals = []
        if self.proposer:
            self.proposer.release_finished()

    def _skip_after_search(self, share_of_step: float) -> None:
        allowed = _SEARCH_SHARE * (1 - self._load * self.costs.row_cost(self._load))
        # An n-gram match can begin at any token, but a proposer's prospects change slowly.
        steps = share_of_step / allowed * (1 if self.uses_ngrams else 8)
        self._steps_to_skip = min(int(steps), _MAX_SKIPPED_STEPS)

    def _draft(self, chunks: list[ScheduledChunk], spare: int) -> float:
        """Returns the proposer's cost, in steps."""
        best: Proposals = {}
        for_proposer: Proposals = {}
        for index, chunk in enumerate(chunks):
            policy, seq = chunk.decode_policy, chunk.seq
            if not (policy and chunk.request.may_draft and _has_all_seqs(chunks, index)):
                continue
            if not (room := min(policy.draft_room(chunk.index), MAX_DRAFT_TOKENS, spare)):
                continue
            state = self._states.get(seq) or self._new_state(chunk)
            if state.ngrams and state.ngrams.update(seq.tokens):
                proposal = best[index] = Proposal(chunk, policy, state.ngram_acceptance)
                for token, bucket in state.ngrams.propose(room):
                    proposal.add(token, bucket)
                    if proposal.chances[-1] < _MIN_CHANCE:
                        break
                self._proposals.append(proposal)
                if proposal.chances[0] >= state.proposer_acceptance.rates[0]:
                    continue
            if self.proposer:
                for_proposer[index] = Proposal(chunk, policy, state.proposer_acceptance, True)
        spent = self._run_proposer(for_proposer, best, spare) if for_proposer else 0
        if best:
            ranked = sorted((-it, index) for index in best for it in best[index].chances)[:spare]
            rows, _ = self.costs.best(self._load, [-it for it, _ in ranked], spent)
            for index, count in Counter(index for _, index in ranked[:rows]).items():
                chunks[index] = self._with_draft(best[index], count)
        for index in for_proposer:
            self._cache.store.trim(chunks[index].state, chunks[index].stop)
        return spent

    def _new_state(self, chunk: ScheduledChunk) -> DraftState:
        state = self._states[chunk.seq] = DraftState(
            ngram.NgramProposer(chunk.request.spec.prompt) if self.uses_ngrams else None,
            self._ngram_acceptance.for_sequence(weight=6),
            # This rate adapts more slowly, since it is not measured while the proposer is off.
            self._proposer_acceptance.for_sequence(weight=24),
        )
        return state

    def _run_proposer(self, active: Proposals, best: Proposals, spare: int) -> float:
        """Proposes a token at a time while that raises the expected speed-up. Returns the cost."""
        proposer, costs, load = self.proposer, self.costs, self._load
        assert proposer

        def speed_up(chances: Iterable[float], spent: float) -> float:
            return costs.best(load, sorted(chances, reverse=True)[:spare], spent)[1]

        cost, spent = costs.proposer_cost(load, proposer.cost), 0.0
        backlog = sum(map(proposer.backlog, active.values()))
        prefill_cost = backlog * proposer.cost * costs.row_cost(load)
        horizon = max(map(_expected_tokens_left, active.values()))
        for depth in range(min(MAX_DRAFT_TOKENS, spare)):
            first_bucket = len(_PRIOR_RATES) * bool(depth)
            now = [it for proposal in best.values() for it in proposal.chances]
            # The proposer's first token replaces an n-gram draft.
            kept = [it for index, it in best.items() if depth or index not in active]
            after = [it for proposal in kept for it in proposal.chances]
            after += [proposal.chance_with(first_bucket) for proposal in active.values()]
            price = cost if depth else cost + prefill_cost / horizon
            loss = speed_up(now, spent) - speed_up(after, spent + price)
            if (is_trial := loss >= 0) and (depth or not self._may_try(loss + prefill_cost)):
                break
            started, caught_up = self.clock(), depth or backlog <= MAX_DRAFT_TOKENS * len(active)
            active = self._propose_token(active, best, first_bucket)
            self._started += (seconds := self.clock() - started)  # not part of the step's time
            if active and caught_up and self._decode_only:
                costs.record_proposer(load, seconds, proposer.cost)
            if is_trial and (active or caught_up):  # or else its prefill goes on in the next step
                # The cap stops one request from spending all the saved credit.
                self._credit = min(self._credit - loss - prefill_cost, 1 + self._trials)
            self._trials = max(self._trials - bool(active or caught_up), 0)
            spent += cost
            if not (active := {index: it for index, it in active.items() if it.output.room}):
                break
        return spent

    def _may_try(self, loss: float) -> bool:
        assert self.proposer
        # The lower of the two, since the machine may have been busy during the measurement.
        cost = min(self.proposer.cost, self.costs.proposer_cost(self._load, self.proposer.cost))
        return self._credit >= loss and (
            self._trials > 0
            or self.costs.best(self._load, [_BEST_RATE] * self._load, cost)[1] >= _WORTH_TRYING
        )

    def _propose_token(self, active: Proposals, best: Proposals, first_bucket: int) -> Proposals:
        """Returns the proposals that got another token, and puts them in `best`."""
        assert self.proposer
        allocate = self._cache.allocate
        asked = {
            at: it for at, it in active.items() if allocate(it.chunk.state, len(it.tokens) + 2)
        }
        params = [replace(it.output.params[-1], logprobs=0) for it in asked.values()]
        samples = self.proposer.propose(list(asked.values()), params) if asked else []
        longer = {}
        for (index, proposal), sample in zip(asked.items(), samples, strict=True):
            if sample and proposal.output.push(sample.token):
                if not proposal.tokens:
                    self._proposals.append(proposal)
                confidence = bisect(_LOGPROB_EDGES, sample.logprob or 0)
                proposal.add(sample.token, first_bucket + 1 + confidence)
                best[index] = longer[index] = proposal
            elif sample:  # an impossible token, as a damaged draft model gives
                proposal.acceptance.record(first_bucket, False)
        return longer

    def _with_draft(self, proposal: Proposal, count: int) -> ScheduledChunk:
        """The chunk with up to `count` draft tokens, as the request's rules and memory allow."""
        chunk, output = proposal.chunk, proposal.output
        for token in proposal.tokens[len(output.tokens) : count]:
            if not output.push(token):
                break
        count = min(count, len(output.tokens))
        while count and not self._cache.allocate(chunk.state, 1 + count, keep_slot=True):
            count -= 1
        self._drafted += count
        tokens, params = chunk.tokens + output.tokens[:count], output.params[: 1 + count]
        return replace(chunk, tokens=tokens, params=params, draft=output) if count else chunk


def _expected_tokens_left(proposal: Proposal) -> int:
    """The tokens over which a proposer's prefill must pay for itself."""
    room = proposal.policy.draft_room(proposal.chunk.index)
    return min(room, max(_HORIZON, proposal.generated))


def _has_all_seqs(chunks: list[ScheduledChunk], index: int) -> bool:
    """Whether the step has every sequence of this chunk's request. They are adjacent, in order."""
    request, first = chunks[index].request, index - chunks[index].index
    last = first + len(request.seqs) - 1
    return (
        first >= 0
        and last < len(chunks)
        and chunks[first].request is chunks[last].request is request
    )
