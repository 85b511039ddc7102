"""Divides a step's tokens between callers, so that none starves another.

A caller is one call of an LLM, one HTTP request or one batch job, with all its prompts. Shares are
counted in cost: a token near the start of a sequence costs 1, and later ones more, for attention.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unpad.backends.base import Footprint
from unpad.engine.feature_cache import FeatureCache
from unpad.engine.request import Caller, RequestState
from unpad.engine.step import Chunk
from unpad.ragged import PAGE_TOKENS

# A reply's first steps are kept short, so that a brief one ends soon beside any other work.
FIRST_STEPS = 128
# A step that costs more is interrupted for another caller. On two cores, this is a third of a
# second of a 135M model.
LONG_STEP = 256
_MIN_SHARE = 16  # a step of fewer tokens waits for memory, and is hardly faster
_SHORT_STEP_BYTES = 2 << 30  # a short step's tokens, times the bytes of the weights
_MIN_DOUBLING_DEPTH = 2048
_MAX_TOKEN_COST = 8
_HOST_SECONDS_PER_TOKEN = 0.001


@dataclass(slots=True)
class Share:
    """What a caller wants of a step, or may still use of it."""

    decode: int
    prefill: int

    @property
    def total(self) -> int:
        return self.decode + self.prefill

    def spend(self, cost: int, *, prefill: bool) -> None:
        if prefill:
            self.prefill -= cost
        else:
            self.decode -= cost


class Queues(NamedTuple):
    """A caller's requests, oldest first."""

    running: list[RequestState]
    waiting: list[RequestState]


def by_caller(
    running: Iterable[RequestState], waiting: Iterable[RequestState]
) -> dict[Caller, Queues]:
    callers: dict[Caller, Queues] = {}
    for side, requests in enumerate((running, waiting)):
        for request in requests:
            if (queues := callers.get(request.caller)) is None:
                queues = callers[request.caller] = Queues([], [])
            queues[side].append(request)
    return callers


class FairShare:
    def __init__(
        self, footprint: Footprint, step_tokens: int, features: FeatureCache | None = None
    ) -> None:
        self._step_tokens = step_tokens
        self._features = features
        self._turn = 0
        # A GPU runs a full step in little more time than a short one.
        self.short_step = step_tokens
        self._doubling_depth: int | None = None  # where attention costs as much as the weights
        if not footprint.on_device:
            self.short_step = max(_SHORT_STEP_BYTES // max(footprint.weights, 1), _MIN_SHARE)
            groups = zip(footprint.page_bytes, footprint.windows, strict=True)
            if page_bytes := sum(size for size, window in groups if not window):
                # Measured on SmolLM2: a byte of the KV cache takes as long as three of weights.
                depth = footprint.weights * PAGE_TOKENS // (3 * page_bytes)
                self._doubling_depth = max(depth, _MIN_DOUBLING_DEPTH)

    def token_cost(self, position: int) -> int:
        depth = self._doubling_depth
        return min(1 + position // depth, _MAX_TOKEN_COST) if depth else 1

    def is_long(self, chunks: Sequence[Chunk]) -> bool:
        if sum(len(it.tokens) for it in chunks) * _MAX_TOKEN_COST <= LONG_STEP:
            return False
        return sum(len(it.tokens) * self.token_cost(it.start) for it in chunks) > LONG_STEP

    def host_cost(self, seconds: float) -> int:
        """Of making a row's sampler parameters, which a grammar's mask can make slow."""
        return int(seconds / _HOST_SECONDS_PER_TOKEN)

    def divide(self, callers: Mapping[Caller, Queues], prefill_limit: int) -> dict[Caller, Share]:
        """No caller gets much more than the one that wants least, which would wait for it."""
        step = self._step_tokens
        wanted = {caller: self.wanted(queues, step) for caller, queues in callers.items()}
        level = self._level(callers, wanted)
        wanted |= {it: self.wanted(callers[it], level) for it in wanted if wanted[it].total > level}
        prefill = min(sum(it.prefill for it in wanted.values()), prefill_limit)
        decodes = {caller: it.decode for caller, it in wanted.items()}
        if not prefill and sum(decodes.values()) <= step:
            return wanted
        decodes = self._take_turns(decodes, step - min(prefill, -(-step // 8)), "decoded_at")
        prefills = {caller: it.prefill for caller, it in wanted.items()}
        prefill = min(prefill, step - sum(decodes.values()))
        prefills = self._take_turns(prefills, prefill, "prefilled_at")
        return {it: Share(decodes.get(it, 0), prefills.get(it, 0)) for it in callers}

    def wanted(self, queues: Queues, most: int) -> Share:
        """The first `most` of the caller's work, in the order that the scheduler takes it."""
        wanted = Share(0, 0)
        for is_prefill, cost in self._work(*queues):
            cost = min(cost, most)
            wanted.prefill += cost * is_prefill
            wanted.decode += cost * (not is_prefill)
            if not (most := most - cost):
                break
        return wanted

    def _level(self, callers: Mapping[Caller, Queues], wanted: Mapping[Caller, Share]) -> int:
        """The most that one caller gets of this step."""
        level = step = self._step_tokens
        light = 0
        for caller, queues in callers.items():
            if queues.running:
                if not (cost := wanted[caller].total):
                    continue  # it waits for the vision tower
                light += cost < self.short_step
                tolerated = 0 if caller.steps < FIRST_STEPS else max(step // 4, 64)
                level = min(level, max(cost, tolerated))
            elif (first := queues.waiting[0]).leader:  # it starts once a shared prefix is cached
                level = min(level, first.prompt_length)
        # With many light callers no step is short, and a prompt need not be spread so thin.
        return min(max(level, self.short_step, 4 * light), step)

    def _take_turns(self, wanted: dict[Caller, int], budget: int, clock: str) -> dict[Caller, int]:
        """Equal parts, with what one leaves going to the rest. If parts would be too small to be
        efficient, those served longest ago go first."""
        turns = sorted((it for it in wanted if wanted[it]), key=lambda it: getattr(it, clock))
        served, needed = [], 0
        for caller in turns:
            if needed < budget:
                served.append(caller)
                needed += min(wanted[caller], _MIN_SHARE)
                self._turn += 1
                setattr(caller, clock, self._turn)
        parts = {}
        for index, caller in enumerate(sorted(served, key=wanted.__getitem__)):
            parts[caller] = min(wanted[caller], -(-budget // (len(served) - index)))
            budget -= parts[caller]
        return parts

    def _work(
        self, running: Sequence[RequestState], waiting: Sequence[RequestState]
    ) -> Iterator[tuple[bool, int]]:
        features, backlog = self._features, 0
        for request in running:
            if features and request.images and (blocked := features.backlog([request])):
                backlog += blocked
                done = request.computed
                yield True, (request.prompt_length - blocked - done) * self.token_cost(done)
                continue
            for seq in request.seqs:
                if seq.state and seq.sample is None:
                    done = seq.state.length
                    cost = (request.length(seq) - done) * self.token_cost(done)
                    yield done < request.prompt_length, cost
        if running and backlog < self._step_tokens:  # with none running, the first did not fit
            for request in waiting:
                yield True, request.prompt_length
