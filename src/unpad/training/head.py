"""The LM head and its cross-entropy as one op, so that logits exist for only some rows at a time.

The logits are x W', or cap * tanh(x W' / cap), for a weight [vocabulary, width].
"""

import math
from typing import Any

import torch
from torch import Tensor

from unpad.training import native
from unpad.training.matmul import FrozenMatrix, compute_dtype, multiply, project, project_back

# Logits held at once. Each chunk reads the weight again, and a GPU needs large ones to stay busy.
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 26}
_LINE = 32  # elements added to a row of logits, so that rows fall into different cache sets


def cross_entropy_sum(
    x: Tensor, weight: Tensor | FrozenMatrix, targets: Tensor, cap: float | None = None
) -> Tensor:
    """Summed over the rows. All gradients are computed during forward, from the same logits."""
    return _cross_entropy(x, weight, targets, cap, summed=True)


def cross_entropy_rows(
    x: Tensor, weight: Tensor | FrozenMatrix, targets: Tensor, cap: float | None = None
) -> Tensor:
    """Each row's. A trained weight costs a second computation of the logits, during backward."""
    return _cross_entropy(x, weight, targets, cap, summed=False)


def _cross_entropy(x: Tensor, *arguments: Any, summed: bool) -> Tensor:
    options = compute_dtype(x), summed, torch.is_grad_enabled()
    loss: Tensor = _CrossEntropy.apply(x, *arguments, *options)  # type: ignore[no-untyped-call]
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, targets, ctx.cap, ctx.dtype, summed, grad_enabled = arguments
        needs_x, needs_weight = (grad_enabled and it for it in ctx.needs_input_grad[:2])
        # The weight's gradient is a sum over rows, so it needs each row's upstream gradient.
        ctx.recomputes = needs_weight and not summed
        early = (needs_x or needs_weight) and not ctx.recomputes
        ones = x.new_ones(len(x), dtype=torch.float32) if early else None
        losses, *gradients = _in_chunks(x, weight, targets, ctx.cap, ctx.dtype, ones, needs_weight)
        ctx.save_for_backward(*((x, weight, targets) if ctx.recomputes else gradients))
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recomputes:
            x, weight, targets = ctx.saved_tensors
            options = ctx.cap, ctx.dtype, upstream.contiguous()
            _, dx, dweight = _in_chunks(x, weight, targets, *options, True)
        else:
            # In place, since a second copy of a large vocabulary's gradient would be the peak.
            scale = upstream[..., None]
            dx, dweight = (None if it is None else it.mul_(scale) for it in ctx.saved_tensors)
        return dx, dweight, None, None, None, None, None


def _in_chunks(
    x: Tensor,
    weight: Tensor | FrozenMatrix,
    targets: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    dlosses: Tensor | None,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each row's loss. Given their gradients, also those of x and, if needed, of the weight."""
    vocabulary, hidden = weight.shape[0], x.to(dtype)
    losses = x.new_empty(len(x), dtype=torch.float32)
    dx = None if dlosses is None else native.empty(x)
    dweight = None
    if isinstance(weight, Tensor):
        dweight = native.empty(weight, *weight.shape) if needs_weight and dx is not None else None
        weight = weight.to(dtype)
    chunks = math.ceil(len(x) / max(1, CHUNK_LOGITS[x.device.type] // vocabulary))
    if not chunks:
        return losses, dx, None if dweight is None else dweight.zero_()
    rows = math.ceil(len(x) / chunks)
    buffer = native.empty(hidden, rows, vocabulary + _LINE)[:, :vocabulary]
    for start in range(0, len(x), rows):
        chunk = slice(start, start + rows)
        logits = project(hidden[chunk], weight, buffer[: len(x) - start])
        scales = None if dlosses is None else dlosses[chunk]
        _score(losses[chunk], logits, targets[chunk], cap, scales)
        if dx is not None:
            dx[chunk] = project_back(logits, weight)
        if dweight is not None and dweight.dtype == dtype:
            multiply(logits.T, hidden[chunk], dweight, dweight if start else None)
        elif dweight is not None:
            (dweight.add_ if start else dweight.copy_)(multiply(logits.T, hidden[chunk]))
    return losses, dx, dweight


def _score(
    losses: Tensor, logits: Tensor, targets: Tensor, cap: float | None, dlosses: Tensor | None
) -> None:
    """Writes the losses. Given their gradients, also replaces the logits by theirs."""
    if native.takes(logits):
        native.call("cross_entropy", losses, logits, targets.contiguous(), cap or 0, dlosses)
        return
    capped = (logits.float() / cap).tanh_().mul_(cap) if cap else logits
    scores = torch.log_softmax(capped, 1, dtype=torch.float32)
    chosen = scores.gather(1, targets[:, None])
    losses.copy_(-chosen[:, 0])
    if dlosses is not None:
        scores.exp_().scatter_(1, targets[:, None], chosen.expm1())
        if cap:
            scores *= 1 - (capped / cap).square()
        torch.mul(scores, dlosses[:, None], out=logits)
