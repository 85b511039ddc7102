"""Samples rows of logits as their SampleParams ask, on the device and without blocking the host.

Every stage runs on all the rows at once, and is skipped if none of them needs it. On a GPU,
`kernels/sampler.py` takes the usual options instead, inside a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpad.backends.base import ALL_BANNED, NOT_FINITE, SampleOutput, SampleParams, TopK
from unpad.backends.torch.device import Device
from unpad.ragged import Indices

_LOWEST = torch.finfo(torch.float32).min


def top_p_threshold(
    scores: Tensor, top: Tensor, temperature: Tensor, floor: Tensor, top_p: Tensor
) -> Tensor:
    """The highest score that has `top_p` of the mass at or above it. Scores below `floor` have
    none. All but `scores` are columns. A radix selection, a byte at a time, in place of a sort."""
    weights = (scores - top).div_(temperature).exp_().nan_to_num_(0)
    weights = weights.masked_fill_(scores < floor, 0).double()
    needed, keys = top_p * weights.sum(1, keepdim=True), _ordered(scores) ^ 0x7FFFFFFF
    for shift in (24, 16, 8, 0):
        digits = (keys >> shift).bitwise_and_(255).long()  # the lowest is of the highest scores
        masses = weights.new_zeros(len(scores), 256).scatter_add_(1, digits, weights)
        sums = masses.cumsum(1)
        needed = needed.clamp(min=1e-300).minimum(sums[:, -1:])
        chosen = torch.searchsorted(sums, needed).clamp_(max=255)
        needed = needed - (sums - masses).gather(1, chosen)
        weights.masked_fill_(digits != chosen, 0)
    found = scores.masked_fill(weights == 0, -torch.inf).amax(1, keepdim=True)
    return found.maximum(floor).where(top_p < 1, floor)


class Sampler:
    def __init__(
        self,
        logits: Tensor,
        params: Sequence[SampleParams],
        device: Device,
        top_p: Callable[..., Tensor] = top_p_threshold,
    ) -> None:
        self._params, self._device, self._top_p_threshold = params, device, top_p
        self._vocab_size = logits.shape[1]
        self._results: dict[str, Tensor] = {}
        self._first_top_candidate = 0  # a column of the candidates

        top, tokens = logits.max(1)
        finite = top - logits.amin(1) < torch.inf
        logsumexp = None
        if any(r.logprobs is not None or r.normalise for r in params):
            logsumexp = logits.logsumexp(1, keepdim=True)
        if any(r.keep_logits for r in params):
            self._results["logits"] = logits.clone()  # the next tile overwrites them

        scores = self._renormalise(self._prefer_timestamps(self._process(logits, logsumexp)))
        if scores is not logits:
            top, tokens = scores.max(1)
        tokens = self._choose(scores, top[:, None], tokens)
        if scores is not logits:
            tokens = tokens.where(top < torch.inf, NOT_FINITE).where(top != -torch.inf, ALL_BANNED)
        if any(r.target is not None for r in params):
            targets = self._column(lambda r: -1 if r.target is None else r.target, np.int64)[:, 0]
            tokens = targets.where(targets >= 0, tokens)
        self.tokens = self._results["tokens"] = tokens.where(finite, NOT_FINITE)

        if logsumexp is not None:
            self._results["logprob"] = logits.gather(1, tokens.clamp(min=0)[:, None]) - logsumexp
            if "ids" in self._results:
                self._results["logprobs"] = logits.gather(1, self._results["ids"]) - logsumexp
            if wanted := max(r.logprobs or 0 for r in params):
                self._results["top_ids"] = ids = _top_ids(logits, wanted)
                self._results["top_scores"] = logits.gather(1, ids) - logsumexp
        self._results = {name: device.download(x) for name, x in self._results.items()}

    def outputs(self) -> list[SampleOutput]:
        """Call it once the device has finished the step."""
        tokens = self._results["tokens"].tolist()
        if len(self._results) == 1:
            return [SampleOutput(token) for token in tokens]
        results = {name: values.numpy() for name, values in self._results.items()}
        return [
            self._output(params, tokens[row], {name: x[row] for name, x in results.items()})
            for row, params in enumerate(self._params)
        ]

    def _column(self, field: Callable[[SampleParams], float], dtype: type = np.float32) -> Tensor:
        """One parameter of every row, as a column on the device."""
        return self._device.upload(np.array([[field(r)] for r in self._params], dtype))

    def _flat_indices(self, ids: Callable[[SampleParams], Indices | None]) -> Tensor | None:
        """Each row's ids, as indices into the flattened scores."""
        flat = [
            listed.astype(np.int64) + row * self._vocab_size
            for row, row_params in enumerate(self._params)
            if (listed := ids(row_params)) is not None
        ]
        return self._device.upload(np.concatenate(flat)) if flat else None

    def _process(self, logits: Tensor, logsumexp: Tensor | None) -> Tensor:
        """Applies log-softmax, the allowed ids, the repetition penalty and biases."""
        allowed = self._flat_indices(lambda r: r.allowed)
        repeated = self._flat_indices(lambda r: r.repeated)
        biased = self._flat_indices(lambda r: r.biased)
        if logsumexp is not None and any(r.normalise for r in self._params):
            scores = logits - logsumexp * self._column(lambda r: r.normalise)
        elif allowed is None and repeated is None and biased is None:
            return logits
        else:
            scores = logits.clone()
        flat = scores.view(-1)
        if allowed is not None:
            kept = flat[allowed]
            scores.masked_fill_(self._column(lambda r: r.allowed is not None, bool), -torch.inf)
            flat[allowed] = kept
        if repeated is not None:
            penalty = self._column(lambda r: r.repetition_penalty)[repeated // self._vocab_size, 0]
            before = flat[repeated]
            flat[repeated] = torch.where(before < 0, before * penalty, before / penalty)
        if biased is not None:
            biases = [r.biases for r in self._params if r.biases is not None]
            flat.index_add_(0, biased, self._device.upload(np.concatenate(biases)))
        return scores

    def _prefer_timestamps(self, scores: Tensor) -> Tensor:
        if not any(r.timestamps_from for r in self._params):
            return scores
        first = self._column(lambda r: r.timestamps_from or 0, np.int64)
        is_text = torch.arange(self._vocab_size, device=scores.device) < first
        best_text = scores.masked_fill(~is_text, -torch.inf).amax(1, keepdim=True)
        timestamps = scores.masked_fill(is_text, -torch.inf).logsumexp(1, keepdim=True)
        return scores.masked_fill(is_text & (timestamps > best_text), -torch.inf)

    def _renormalise(self, scores: Tensor) -> Tensor:
        if not any(r.renormalise for r in self._params):
            return scores
        total = scores.logsumexp(1, keepdim=True)
        return scores - total.where(
            self._column(lambda r: r.renormalise, bool) & total.isfinite(), 0
        )

    def _choose(self, scores: Tensor, top: Tensor, tokens: Tensor) -> Tensor:
        params = self._params
        wanted = min(max(r.candidates for r in params), self._vocab_size)
        keys = ranked = scores
        if any(r.temperature > 0 for r in params):
            temperature = self._column(lambda r: r.temperature or 1)
            dropped = scores < self._threshold(scores, top, temperature)
            if any(r.temperature > 0 and not r.candidates for r in params):
                weights = (scores - top).div_(temperature).exp_().masked_fill_(dropped, 0)
                tokens = self._draw(weights, scores, tokens)
            if any(r.temperature > 0 and r.candidates for r in params):
                ranked = (scores / temperature).masked_fill_(dropped, -torch.inf)
                keys = ranked.clone()
                for row, row_params in enumerate(params):
                    if row_params.temperature > 0 and row_params.candidates:
                        keys[row] += _gumbel_noise(row_params.draw, self._vocab_size, keys.device)
        if wanted:
            ids = _top_ids(keys, wanted)
            self._add_candidates(ids, ranked.gather(1, ids), keys.gather(1, ids))
            tokens = ids[:, 0].where(self._column(lambda r: r.candidates > 0, bool)[:, 0], tokens)
        return tokens

    def _threshold(self, scores: Tensor, top: Tensor, temperature: Tensor) -> Tensor:
        """Top-k, top-p and min-p, as the lowest score that each row keeps."""
        size = self._vocab_size

        def kept(r: SampleParams) -> int:
            return min(max(r.top_k, r.keep_at_least), size) if r.temperature and r.top_k else size

        sampled = [r for r in self._params if r.temperature > 0]
        needed = max(kept(r) if kept(r) < size else r.keep_at_least for r in sampled)
        best = scores.topk(min(needed, size)).values if needed > 1 else top
        last = best.shape[1] - 1
        threshold = torch.full_like(top, _LOWEST)
        if any(kept(r) < size for r in sampled):
            kth = self._column(lambda r: kept(r) - 1 if kept(r) < size else -1, np.int64)
            threshold = best.gather(1, kth.clamp(min=0)).where(kth >= 0, threshold)
        if any(r.top_p < 1 for r in sampled):
            top_p = self._column(lambda r: r.top_p if r.temperature else 1, np.float64)
            threshold = self._top_p_threshold(scores, top, temperature, threshold, top_p)
        if any(r.min_p > 0 for r in sampled):
            min_p = self._column(lambda r: r.min_p if r.temperature else 0)
            threshold = threshold.maximum(top + temperature * min_p.log())
        if any(r.keep_at_least > 1 for r in sampled):
            threshold = threshold.minimum(
                best.gather(1, self._column(lambda r: min(r.keep_at_least - 1, last), np.int64))
            )
        return threshold

    def _draw(self, weights: Tensor, scores: Tensor, tokens: Tensor) -> Tensor:
        max_draws = max(0 if r.draws is None else len(r.draws) for r in self._params)
        draws = np.zeros((len(self._params), max(max_draws, 1)))
        for row, r in zip(draws, self._params, strict=True):
            row[: 1 if r.draws is None else len(r.draws)] = r.draw if r.draws is None else r.draws
        sums = weights.cumsum(1, dtype=torch.float64)
        # Stay just under the total, so that rounding cannot pick an id of zero probability.
        uniform = self._device.upload(np.minimum(draws, 1 - 2.0**-40))
        ids = torch.searchsorted(sums, uniform * sums[:, -1:], right=True)
        ids = ids.clamp_(max=self._vocab_size - 1)
        if not all(r.temperature > 0 for r in self._params):
            ids = ids.where(self._column(lambda r: r.temperature > 0, bool), tokens[:, None])
        if max_draws:
            self._add_candidates(ids, scores.gather(1, ids), scores.gather(1, ids))
        return ids[:, 0]

    def _add_candidates(self, ids: Tensor, scores: Tensor, keys: Tensor) -> None:
        """Appends columns: independent samples, then the top candidates."""
        for name, values in (("ids", ids), ("scores", scores), ("keys", keys)):
            earlier = self._results.get(name)
            self._results[name] = values if earlier is None else torch.cat([earlier, values], 1)
        self._first_top_candidate = self._results["ids"].shape[1] - ids.shape[1]

    def _output(
        self, params: SampleParams, token: int, row: dict[str, NDArray[Any]]
    ) -> SampleOutput:
        if token == NOT_FINITE:
            return SampleOutput(token)
        wants_logprobs = params.logprobs is not None
        top_logprobs = candidates = logprobs = None
        if count := params.logprobs:
            scores = row["top_scores"][:count].copy()
            top_logprobs = TopK(row["top_ids"][:count].astype(np.int32), scores, scores)
        if params.candidates or params.draws is not None:
            first = self._first_top_candidate if params.draws is None else 0
            count = params.candidates if params.draws is None else len(params.draws)
            kept = first + np.flatnonzero(row["keys"][first : first + count] > -np.inf)
            ids = row["ids"][kept].astype(np.int32)
            candidates = TopK(ids, row["scores"][kept], row["keys"][kept])
            logprobs = row["logprobs"][kept] if wants_logprobs else None
        logprob = float(row["logprob"][0]) if wants_logprobs else None
        logits = row["logits"].copy() if params.keep_logits else None
        return SampleOutput(token, logprob, top_logprobs, candidates, logprobs, logits)


def _ordered(scores: Tensor) -> Tensor:
    """Integers in the same order as the scores."""
    bits = (scores + 0.0).view(torch.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _top_ids(scores: Tensor, count: int) -> Tensor:
    """Each row's top ids. Score and id are packed in one integer, so ties go to the lowest id."""
    ordered = _ordered(scores).long().bitwise_left_shift_(32)
    ordered -= torch.arange(scores.shape[1], device=scores.device)
    return ordered.topk(min(count, scores.shape[1])).indices


def _gumbel_noise(seed: float, count: int, device: torch.device) -> Tensor:
    """SplitMix64's finaliser, as in the native back end: it depends on the seed and id alone."""

    def shifted(bits: Tensor, by: int) -> Tensor:
        return bits >> by & (1 << 64 - by) - 1

    wrap = 1 << 64
    ids = torch.arange(1, count + 1, device=device)
    bits = ids * (0x9E3779B97F4A7C15 - wrap) + int(seed * 2.0**53)
    bits = (bits ^ shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - wrap)
    bits = (bits ^ shifted(bits, 27)) * (0x94D049BB133111EB - wrap)
    uniform = (shifted(bits ^ shifted(bits, 31), 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log().float()
