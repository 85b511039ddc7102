"""The losses: the LM head's cross-entropy, a few rows at a time, and the routers' balance."""

from typing import Any

import torch
from torch import Tensor

from unpad.training.batches import Batch

# Logits held at once. A GPU needs larger chunks to stay busy.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 26}


def cross_entropy_sum(
    x: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None
) -> Tensor:
    """The logits are x W', or cap * tanh(x W' / cap), for a weight [vocabulary, width]."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    with torch.autocast(device, enabled=False):
        loss: Tensor = _CrossEntropy.apply(  # type: ignore[no-untyped-call]
            x, weight, targets, cap, dtype, torch.is_grad_enabled()
        )
    return loss


def log_probabilities(x: Tensor, weight: Tensor, batch: Batch, cap: float | None = None) -> Tensor:
    """Of each sequence's targets together, in float64. `x` has the batch's output rows."""
    assert batch.counts is not None
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    with torch.autocast(device, enabled=False):
        each: Tensor = _LogProbabilities.apply(  # type: ignore[no-untyped-call]
            x, weight, batch.targets, cap, dtype
        )
    owners = torch.repeat_interleave(batch.counts, output_size=len(each))
    return each.new_zeros(len(batch.counts), dtype=torch.float64).index_add(
        0, owners, each.double()
    )


def load_balancing_loss(scores: Tensor, ids: Tensor, batch: Batch) -> Tensor:
    """The Switch Transformer's loss for each sequence, times the sequence's targets, summed.

    Taken over a whole micro-batch, it would depend on which sequences were packed together.
    """
    lengths = batch.offsets.diff().to(scores.device)
    segment = torch.repeat_interleave(lengths.long(), output_size=len(scores))
    probs = scores.float().softmax(1)
    chosen = torch.zeros_like(probs).scatter_(1, ids, 1.0)
    empty = probs.new_zeros(len(lengths), scores.shape[1])
    totals = [empty.index_add(0, segment, chosen), empty.index_add(0, segment, probs), lengths]
    if batch.paths is None or batch.counts is None:
        targets = segment[batch.output_rows].bincount(minlength=len(lengths))
    else:  # a sequence is the sum of its segments
        (sequences, segments), targets = batch.paths, batch.counts
        totals = [
            x.new_zeros(len(targets), *x.shape[1:]).index_add(
                0, sequences, x.index_select(0, segments)
            )
            for x in totals
        ]
    overlap, lengths = totals[0] * totals[1], totals[2]
    return scores.shape[1] * (overlap.sum(1) * targets / lengths.float().square()).sum()


def _chunks(x: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, CHUNK_LOGITS[x.device.type] // len(weight))
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


def _logits(hidden: Tensor, matrix: Tensor, cap: float | None) -> Tensor:
    logits = hidden @ matrix.T
    return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits


def _add_product(dweight: Tensor, dlogits: Tensor, hidden: Tensor) -> None:
    if dweight.dtype == hidden.dtype:
        dweight.addmm_(dlogits.T, hidden)
    else:
        dweight += dlogits.T @ hidden


class _LogProbabilities(torch.autograd.Function):
    """Each target's. Its weight in the gradient is known only later, so logits are recomputed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, cap: float | None, dtype: torch.dtype
    ) -> Tensor:
        matrix, found = weight.to(dtype), x.new_empty(len(x), dtype=torch.float32)
        for chunk in _chunks(x, weight):
            logits = _logits(x[chunk].to(dtype), matrix, cap)
            scores = torch.log_softmax(logits, 1, dtype=torch.float32)
            found[chunk] = scores.gather(1, targets[chunk, None])[:, 0]
        ctx.save_for_backward(x, weight, targets)
        ctx.cap, ctx.dtype = cap, dtype
        return found

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, targets), cap, dtype = ctx.saved_tensors, ctx.cap, ctx.dtype
        dx, matrix = torch.empty_like(x), weight.to(dtype)
        dweight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in _chunks(x, weight):
            hidden, labels = x[chunk].to(dtype), targets[chunk, None]
            logits = _logits(hidden, matrix, cap)
            dlogits = torch.softmax(logits, 1, dtype=torch.float32)
            dlogits.scatter_(1, labels, dlogits.gather(1, labels) - 1).mul_(-upstream[chunk, None])
            if cap:
                dlogits *= 1 - (logits / cap).square()
            dlogits = dlogits.to(dtype)
            dx[chunk] = dlogits @ matrix
            if dweight is not None:
                _add_product(dweight, dlogits, hidden)
        return dx, dweight, None, None, None


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients during forward, so that logits are neither stored nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        dx = torch.empty_like(x) if grad_enabled and ctx.needs_input_grad[0] else None
        dweight = torch.zeros_like(weight) if grad_enabled and ctx.needs_input_grad[1] else None
        matrix = weight.to(dtype)
        total = x.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(x, weight):
            hidden, labels = x[chunk].to(dtype), targets[chunk, None]
            logits = _logits(hidden, matrix, cap)
            scores = torch.log_softmax(logits, 1, dtype=torch.float32)
            chosen = scores.gather(1, labels)
            total -= chosen.sum()
            if dx is None and dweight is None:
                continue
            dlogits = scores.exp_().scatter_(1, labels, chosen.expm1())
            if cap:
                dlogits *= 1 - (logits / cap).square()
            dlogits = dlogits.to(dtype)
            if dx is not None:
                dx[chunk] = dlogits @ matrix
            if dweight is not None:
                _add_product(dweight, dlogits, hidden)
        ctx.save_for_backward(dx, dweight)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * upstream for saved in ctx.saved_tensors)
        return *gradients, None, None, None, None
