"""The LM head's cross-entropy as release 0.1.0 rounded it, for the runs that it began."""

from typing import Any

import torch
from torch import Tensor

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
        rows = max(1, CHUNK_LOGITS[x.device.type] // len(weight))
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            hidden, labels = x[chunk].to(dtype), targets[chunk, None]
            logits = hidden @ matrix.T
            if cap:
                logits = logits.float().div_(cap).tanh_().mul_(cap)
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
            if dweight is not None and dweight.dtype == dtype:
                dweight.addmm_(dlogits.T, hidden)
            elif dweight is not None:
                dweight += dlogits.T @ hidden
        ctx.save_for_backward(dx, dweight)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * upstream for saved in ctx.saved_tensors)
        return *gradients, None, None, None, None
