"""Reduces rows of logits to what their Readouts ask for, on the device and without waiting.

Every stage runs on all the rows at once, and is left out if none of them needs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpad.backends.base import ALL_BANNED, NOT_FINITE, SampleOutput, SampleParams, TopK
from unpad.backends.torch.device import Device

BYTES_PER_LOGIT = 32  # at worst: the logits, the changed scores, and a sort or a float64 sum
_LOWEST = torch.finfo(torch.float32).min


class Sampler:
    def __init__(self, logits: Tensor, readouts: Sequence[SampleParams], device: Device) -> None:
        self._readouts, self._device = readouts, device
        self._vocabulary = logits.shape[1]
        self._found: dict[str, Tensor] = {}

        top, tokens = logits.max(1)
        finite = top - logits.amin(1) < torch.inf
        log_mass = None
        if any(r.logprobs is not None or r.normalise for r in readouts):
            log_mass = logits.logsumexp(1, keepdim=True)
        if any(r.keep_logits for r in readouts):
            self._found["logits"] = logits

        scores = self._changed(logits, log_mass)
        if scores is not logits:
            top, tokens = scores.max(1)
        tokens = self._choose(scores, top[:, None], tokens)
        if scores is not logits:
            tokens = tokens.where(top < torch.inf, NOT_FINITE).where(top != -torch.inf, ALL_BANNED)
        if any(r.target is not None for r in readouts):
            targets = self._each(lambda r: -1 if r.target is None else r.target, np.int64)[:, 0]
            tokens = targets.where(targets >= 0, tokens)
        self.tokens = self._found["tokens"] = tokens.where(finite, NOT_FINITE)

        if log_mass is not None:
            self._found["logprob"] = logits.gather(1, tokens.clamp(min=0)[:, None]) - log_mass
            if "ids" in self._found:
                self._found["logprobs"] = logits.gather(1, self._found["ids"]) - log_mass
            if wanted := max(r.logprobs or 0 for r in readouts):
                self._found["likeliest"] = ids = _best(logits, wanted)
                self._found["likeliest_scores"] = logits.gather(1, ids) - log_mass
        self._found = {name: device.download(found) for name, found in self._found.items()}

    def readings(self) -> list[SampleOutput]:
        """Once the device has got this far."""
        tokens = self._found["tokens"].tolist()
        if len(self._found) == 1:
            return [SampleOutput(token) for token in tokens]
        found = {name: values.numpy() for name, values in self._found.items()}
        return [
            _reading(readout, tokens[row], {name: values[row] for name, values in found.items()})
            for row, readout in enumerate(self._readouts)
        ]

    def _each(self, field: Callable[[SampleParams], float], dtype: type = np.float32) -> Tensor:
        """A column with a number for each row."""
        return self._device.upload(np.array([[field(r)] for r in self._readouts], dtype))

    def _places(self, ids: Callable[[SampleParams], NDArray[np.int32] | None]) -> Tensor | None:
        """Each row's ids, as places in the flattened scores."""
        places = [
            listed.astype(np.int64) + row * self._vocabulary
            for row, readout in enumerate(self._readouts)
            if (listed := ids(readout)) is not None
        ]
        return self._device.upload(np.concatenate(places)) if places else None

    def _changed(self, logits: Tensor, log_mass: Tensor | None) -> Tensor:
        allowed = self._places(lambda r: r.allowed)
        repeated, biased = self._places(lambda r: r.repeated), self._places(lambda r: r.biased)
        if log_mass is not None and any(r.normalise for r in self._readouts):
            scores = logits - log_mass * self._each(lambda r: r.normalise)
        elif allowed is None and repeated is None and biased is None:
            return logits
        else:
            scores = logits.clone()
        flat = scores.view(-1)
        if allowed is not None:
            kept = flat[allowed]
            scores.masked_fill_(self._each(lambda r: r.allowed is not None, bool), -torch.inf)
            flat[allowed] = kept
        if repeated is not None:
            penalty = self._each(lambda r: r.repetition_penalty)[repeated // self._vocabulary, 0]
            before = flat[repeated]
            flat[repeated] = torch.where(before < 0, before * penalty, before / penalty)
        if biased is not None:
            biases = [r.biases for r in self._readouts if r.biases is not None]
            flat.index_add_(0, biased, self._device.upload(np.concatenate(biases)))
        return scores

    def _choose(self, scores: Tensor, top: Tensor, tokens: Tensor) -> Tensor:
        readouts = self._readouts
        wanted = min(max(r.candidates for r in readouts), self._vocabulary)
        keys = ranked = scores
        if any(r.temperature > 0 for r in readouts):
            temperature = self._each(lambda r: r.temperature or 1)
            dropped = scores < self._floor(scores, top, temperature)
            if any(r.temperature > 0 and not r.candidates for r in readouts):
                weights = (scores - top).div_(temperature).exp_().masked_fill_(dropped, 0)
                tokens = self._draw(weights, scores, tokens)
            if any(r.temperature > 0 and r.candidates for r in readouts):
                ranked = (scores / temperature).masked_fill_(dropped, -torch.inf)
                keys = ranked.clone()
                for row, readout in enumerate(readouts):
                    if readout.temperature > 0 and readout.candidates:
                        keys[row] += _gumbel_noise(readout.draw, self._vocabulary, keys.device)
        if wanted:
            ids = _best(keys, wanted)
            self._add_candidates(ids, ranked.gather(1, ids), keys.gather(1, ids))
            tokens = ids[:, 0].where(self._each(lambda r: r.candidates > 0, bool)[:, 0], tokens)
        return tokens

    def _floor(self, scores: Tensor, top: Tensor, temperature: Tensor) -> Tensor:
        """The three filters, as the lowest score that each row keeps."""
        size = self._vocabulary

        def kept(r: SampleParams) -> int:
            return min(max(r.top_k, r.keep_at_least), size) if r.temperature and r.top_k else size

        sampled = [r for r in self._readouts if r.temperature > 0]
        needed = max(kept(r) if kept(r) < size or r.top_p < 1 else r.keep_at_least for r in sampled)
        best = scores.topk(min(needed, size)).values if needed > 1 else top
        last = best.shape[1] - 1
        floor = torch.full_like(top, _LOWEST)
        if any(kept(r) < size for r in sampled):
            kth = self._each(lambda r: kept(r) - 1 if kept(r) < size else -1, np.int64)
            floor = best.gather(1, kth.clamp(min=0)).where(kth >= 0, floor)
        if any(r.top_p < 1 for r in sampled):
            share = self._each(lambda r: r.top_p if r.temperature else 1, np.float64)
            weights = (scores - top).div_(temperature).exp_().masked_fill_(scores < floor, 0)
            mass = share * weights.sum(1, keepdim=True)
            above = (best - top).div_(temperature).exp_().cumsum(1, dtype=torch.float64)
            edge = best.gather(1, torch.searchsorted(above, mass).clamp(max=last))
            floor = floor.maximum(edge).where(share < 1, floor)
        if any(r.min_p > 0 for r in sampled):
            least = self._each(lambda r: r.min_p if r.temperature else 0)
            floor = floor.maximum(top + temperature * least.log())
        if any(r.keep_at_least > 1 for r in sampled):
            floor = floor.minimum(
                best.gather(1, self._each(lambda r: min(r.keep_at_least - 1, last), np.int64))
            )
        return floor

    def _draw(self, weights: Tensor, scores: Tensor, tokens: Tensor) -> Tensor:
        several = max(0 if r.draws is None else len(r.draws) for r in self._readouts)
        draws = np.zeros((len(self._readouts), max(several, 1)))
        for row, r in zip(draws, self._readouts, strict=True):
            row[: 1 if r.draws is None else len(r.draws)] = r.draw if r.draws is None else r.draws
        sums = weights.cumsum(1, dtype=torch.float64)
        # Just short of the whole mass, so that rounding cannot pass the last id that has any.
        shares = self._device.upload(np.minimum(draws, 1 - 2.0**-40))
        ids = torch.searchsorted(sums, shares * sums[:, -1:], right=True)
        ids = ids.clamp_(max=self._vocabulary - 1)
        if not all(r.temperature > 0 for r in self._readouts):
            ids = ids.where(self._each(lambda r: r.temperature > 0, bool), tokens[:, None])
        if several:
            self._add_candidates(ids, scores.gather(1, ids), scores.gather(1, ids))
        return ids[:, 0]

    def _add_candidates(self, ids: Tensor, scores: Tensor, keys: Tensor) -> None:
        """Independent samples come first in a row, and the best come last."""
        for name, values in (("ids", ids), ("scores", scores), ("keys", keys)):
            earlier = self._found.get(name)
            self._found[name] = values if earlier is None else torch.cat([earlier, values], 1)
        self._found["first"] = torch.full_like(
            ids[:, 0], self._found["ids"].shape[1] - ids.shape[1]
        )


def _reading(readout: SampleParams, token: int, row: dict[str, NDArray[Any]]) -> SampleOutput:
    if token == NOT_FINITE:
        return SampleOutput(token)
    listed = readout.logprobs is not None
    likeliest = candidates = logprobs = None
    if count := readout.logprobs:
        scores = row["likeliest_scores"][:count].copy()
        likeliest = TopK(row["likeliest"][:count].astype(np.int32), scores, scores)
    if readout.candidates or readout.draws is not None:
        first = int(row["first"]) if readout.draws is None else 0
        count = readout.candidates if readout.draws is None else len(readout.draws)
        kept = first + np.flatnonzero(row["keys"][first : first + count] > -np.inf)
        candidates = TopK(row["ids"][kept].astype(np.int32), row["scores"][kept], row["keys"][kept])
        logprobs = row["logprobs"][kept] if listed else None
    logprob = float(row["logprob"][0]) if listed else None
    logits = row["logits"].copy() if readout.keep_logits else None
    return SampleOutput(token, logprob, likeliest, candidates, logprobs, logits)


def _best(scores: Tensor, count: int) -> Tensor:
    """Each row's best ids. Score and id make one integer, so the lowest id of equals is first."""
    bits = (scores + 0.0).view(torch.int32)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().bitwise_left_shift_(32)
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
