"""Adds to a scheduled step the guesses that are expected to pay, and learns from how they fare.

Drafts take only rows and memory that the step has left over, so they preempt nobody.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import perf_counter

from unpad.decoding.sampling import Sampling
from unpad.engine.request import DraftState
from unpad.engine.scheduler import Chunk, Scheduler
from unpad.engine.speculative import ngram
from unpad.engine.speculative.acceptance import AcceptanceRate
from unpad.engine.speculative.cost_model import DraftCostModel
from unpad.engine.speculative.proposer import Proposal, Proposer
from unpad.state.pool import Pool

MOST_TOKENS = 15  # of one sequence's draft
REPLAY_ROWS = 32  # and of all the drafts in a step, with recurrent state

_LEAST_CHANCE = 0.05
# While nothing is drafted, looking for a chance may take this share of what a right guess saves.
_LOOKING_SHARE = 0.015
_LONGEST_REST = 16
# A guesser that seems not to pay may lose this much on trials, in plain steps: at first, for
# each step, and for each guess that it got right.
_FIRST_CREDIT, _CREDIT_PER_STEP, _CREDIT_PER_HIT = 6.0, 0.005, 0.05
# A few trials measure its cost. There are no more, unless such a rate would give such a speed-up.
_FIRST_TRIALS, _BEST_RATE, _WORTH_TRYING = 4, 0.9, 1.08
_HORIZON = 48  # tokens that a young output is expected to go on for

# A guesser's kinds: a guess not yet made, then one for each level of its own confidence. A step's
# first guess has one such set, and the later ones another. Hope is corrected sooner than doubt.
_CONFIDENCES = tuple(map(math.log, (0.2, 0.4, 0.6, 0.85)))
_FIRST_RATES = (0.7, 0.3, 0.45, 0.65, 0.8, 0.9)


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        pacer: DraftCostModel,
        *,
        looks_up: bool,
        guesser: Proposer | None,
        replay_rows: int,
    ) -> None:
        self.pacer = pacer
        self.guesser = guesser
        self._scheduler = scheduler
        self._store = scheduler.store
        self._looks_up = looks_up
        self._most_rows = replay_rows if scheduler.store.slots else scheduler.step_tokens
        self._lookup_odds = AcceptanceRate(ngram.FIRST_RATES)
        self._guess_odds = AcceptanceRate(_FIRST_RATES * 2, weight=4)
        self._rest = 0  # steps to go without looking
        self._trials, self._credit = _FIRST_TRIALS, _FIRST_CREDIT

        # Of the step under way.
        self._proposals: list[Proposal] = []
        self._load = self._drafted = 0
        self._decoding = False
        self._began = 0.0

    def extend(self, chunks: list[Chunk]) -> int:
        """Puts drafted chunks in the place of plain ones. Returns the rows that it has added."""
        self._load = load = sum(chunk.rows for chunk in chunks)
        self._decoding = load == len(chunks) and all(chunk.branch.tokens for chunk in chunks)
        self._proposals, self._drafted = [], 0
        self._credit += _CREDIT_PER_STEP
        self._began = perf_counter()
        spare = min(self._scheduler.step_tokens - load, self._most_rows)
        if (slots := self._store.slots) and not slots.obtainable:
            spare = 0
        self._rest *= self._decoding  # a new prompt is a new chance
        if self._rest:
            self._rest -= 1
        elif spare and self.pacer.may_draft(load, decoding=self._decoding):
            spent = self._add_drafts(chunks, spare)
            if not (self._drafted or spent) and (plain := self.pacer.plain_seconds(load)):
                self._rest = self._steps_to_rest((perf_counter() - self._began) / plain)
        return self._drafted

    def learn(self) -> None:
        """Once the step's tokens are known. Guesses that were not run are judged too."""
        seconds = perf_counter() - self._began
        self.pacer.record_step(self._load, self._drafted, seconds, decoding=self._decoding)
        for proposal in self._proposals:
            made, odds = proposal.chunk.branch.tokens[proposal.written :], proposal.odds
            for token, guess, kind in zip(made, proposal.guessed, proposal.kinds, strict=False):
                odds.record(kind, token == guess)
                if proposal.computed:
                    odds.record(kind - kind % len(_FIRST_RATES), token == guess)
                    self._credit += _CREDIT_PER_HIT * (token == guess)
                if token != guess:
                    break
        self._proposals = []

    def sweep(self) -> None:
        """When the engine falls idle."""
        self._proposals = []
        if self.guesser:
            self.guesser.sweep()

    def _steps_to_rest(self, looking: float) -> int:
        """After looking in vain took this share of a step."""
        allowed = _LOOKING_SHARE * (1 - self._load * self.pacer.row_cost(self._load))
        # A quotation can begin at any token, but a guesser's prospects change slowly.
        return min(int(looking / allowed * (1 if self._looks_up else 8)), _LONGEST_REST)

    def _add_drafts(self, chunks: list[Chunk], spare: int) -> float:
        """Returns what was spent on guessing."""
        best: dict[int, Proposal] = {}  # by place in the step
        unguessed: dict[int, Proposal] = {}
        for place, chunk in enumerate(chunks):
            request, branch = chunk.request, chunk.branch
            policy, written = request.policy, len(branch.tokens)
            if not (
                isinstance(policy, Sampling)
                and written
                and request.drafts
                and chunk.state.length + 1 == len(request.prompt) + written
                and _is_whole_round(chunks, place)
                and (room := min(policy.room(chunk.index), MOST_TOKENS, spare))
            ):
                continue
            track = branch.track = branch.track or self._new_track(request.prompt)
            if track.lookup and track.lookup.follow(branch.tokens):
                proposal = best[place] = Proposal(chunk, policy, written, track.lookup_odds)
                for token, kind in track.lookup.guesses(room):
                    proposal.add(token, kind)
                    if proposal.chances[-1] < _LEAST_CHANCE:
                        break
                self._proposals.append(proposal)
                if proposal.chances[0] >= track.guess_odds.rates[0]:
                    continue
            if self.guesser:
                unguessed[place] = Proposal(chunk, policy, written, track.guess_odds, computed=True)

        spent = self._guess(unguessed, best, spare) if unguessed else 0
        if best:
            ranked = [(-it, place) for place in best for it in best[place].chances]
            ranked = sorted(ranked)[:spare]
            rows, _ = self.pacer.best(self._load, [-it for it, _ in ranked], spent)
            for place, count in Counter(place for _, place in ranked[:rows]).items():
                chunks[place] = self._drafted_chunk(best[place], count)
        for place in unguessed:
            self._store.trim(chunks[place].state, chunks[place].state.length + chunks[place].rows)
        return spent

    def _new_track(self, prompt: list[int]) -> DraftState:
        return DraftState(
            ngram.NgramProposer(prompt) if self._looks_up else None,
            self._lookup_odds.for_a_sequence(weight=6),
            # Lookups are judged for free, but a guesser that has stopped cannot redeem itself.
            self._guess_odds.for_a_sequence(weight=24),
        )

    def _guess(self, going: dict[int, Proposal], best: dict[int, Proposal], spare: int) -> float:
        """Runs the guesser for as many rounds as pay. Returns what they cost."""
        guesser, pacer, load = self.guesser, self.pacer, self._load
        assert guesser

        def merit(chances: Iterable[float], spent: float) -> float:
            return pacer.best(load, sorted(chances, reverse=True)[:spare], spent)[1]

        cost, spent = pacer.guess_cost(load, guesser.cost), 0.0
        backlog = sum(map(guesser.backlog, going.values()))
        catching_up = backlog * guesser.cost * pacer.row_cost(load)
        horizon = max(map(_tokens_to_come, going.values()))
        for depth in range(min(MOST_TOKENS, spare)):
            unmade = len(_FIRST_RATES) * bool(depth)
            so_far = [it for proposal in best.values() for it in proposal.chances]
            # A first guess takes the place of what was looked up.
            kept = [it for place, it in best.items() if depth or place not in going]
            hoped = [it for proposal in kept for it in proposal.chances]
            hoped += [proposal.chance_with(unmade) for proposal in going.values()]
            price = cost if depth else cost + catching_up / horizon
            loss = merit(so_far, spent) - merit(hoped, spent + price)
            if (on_trial := loss >= 0) and (depth or not self._may_try(loss + catching_up)):
                break
            began, caught_up = perf_counter(), depth or backlog <= MOST_TOKENS * len(going)
            going = self._guess_once(going, best, unmade)
            self._began += (seconds := perf_counter() - began)  # it is not the step's time
            if going and caught_up and self._decoding:
                pacer.record_guess(load, seconds, guesser.cost)
            if on_trial and (going or caught_up):  # or else it goes on in the next step
                # What was saved up must not all go on one request.
                self._credit = min(self._credit - loss - catching_up, 1 + self._trials)
            self._trials = max(self._trials - bool(going or caught_up), 0)
            spent += cost
            going = {place: it for place, it in going.items() if it.look_ahead().room}
            if not going:
                break
        return spent

    def _may_try(self, loss: float) -> bool:
        """A guesser that does not pay is tried now and then, since the text may have changed."""
        assert self.guesser
        # It may have been timed in a slow spell.
        cost = min(self.guesser.cost, self.pacer.guess_cost(self._load, self.guesser.cost))
        return self._credit >= loss and (
            self._trials > 0
            or self.pacer.best(self._load, [_BEST_RATE] * self._load, cost)[1] >= _WORTH_TRYING
        )

    def _guess_once(
        self, going: dict[int, Proposal], best: dict[int, Proposal], unmade: int
    ) -> dict[int, Proposal]:
        """Returns those that got another token."""
        assert self.guesser
        asked = {
            place: it
            for place, it in going.items()
            if self._obtain(partial(self._store.lengthen, it.chunk.state, len(it.guessed) + 2))
        }
        if not asked:
            return {}
        readouts = [replace(it.look_ahead().readouts[-1], logprobs=0) for it in asked.values()]
        readings = self.guesser.guess(list(asked.values()), readouts)
        longer = {}
        for (place, proposal), reading in zip(asked.items(), readings, strict=True):
            if reading and proposal.look_ahead().push(reading.token):
                if not proposal.guessed:
                    self._proposals.append(proposal)
                proposal.add(reading.token, unmade + 1 + bisect(_CONFIDENCES, reading.logprob or 0))
                best[place] = longer[place] = proposal
            elif reading:  # such as a damaged draft model's
                proposal.odds.record(unmade, False)
        return longer

    def _drafted_chunk(self, proposal: Proposal, count: int) -> Chunk:
        """With as many of `count` guesses as the request's rules allow, and memory holds."""
        chunk, store, foresight = proposal.chunk, self._store, proposal.look_ahead()
        for token in proposal.guessed[len(foresight.tokens) : count]:
            if not foresight.push(token):
                break
        count = min(count, len(foresight.tokens))
        if not count or not self._obtain(partial(store.keep_slot, chunk.state)):
            return chunk
        while count and not self._obtain(partial(store.lengthen, chunk.state, 1 + count)):
            count -= 1
        self._drafted += count
        return replace(chunk, rows=1 + count, foresight=foresight) if count else chunk

    def _obtain(self, attempt: Callable[[], Pool | None]) -> bool:
        while pool := attempt():
            if pool.obtainable == pool.free or not self._scheduler.reuse.evict():
                return False
        return True


def _tokens_to_come(proposal: Proposal) -> int:
    """Within which a guesser's backlog must pay for itself."""
    return min(proposal.policy.room(proposal.chunk.index), max(_HORIZON, proposal.written))


def _is_whole_round(chunks: list[Chunk], place: int) -> bool:
    """Whether all the request's sequences run in this step. They lie side by side, in order."""
    request, first = chunks[place].request, place - chunks[place].index
    last = first + len(request.branches) - 1
    return (
        first >= 0
        and last < len(chunks)
        and chunks[first].request is chunks[last].request is request
    )
