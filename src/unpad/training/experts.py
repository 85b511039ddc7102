"""Routed experts under autograd, and the loss that keeps them evenly used."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unpad.training.batches import Batch


def mix(
    x: Tensor, routes: Tensor, gate_up: Tensor, down: Tensor, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """ops.Experts, with the rows grouped by expert and none dropped or padded."""
    ids, shares = routes.chunk(2, 1)
    chosen = ids.flatten().long()
    order = chosen.argsort(stable=True)
    groups = x[order // ids.shape[1]].split(chosen.bincount(minlength=len(down)).tolist())
    outputs = []
    # Indexing in place of unbind would fill a gradient the size of all experts for each one.
    for rows, into, out_of in zip(groups, gate_up.unbind(), down.unbind(), strict=True):
        if len(rows):
            gate, up = functional.linear(rows, into).chunk(2, 1)
            outputs.append(functional.linear(function(gate) * up, out_of))
    by_row = torch.cat(outputs)[order.argsort()].view(*ids.shape, -1)
    return (by_row * shares[..., None]).sum(1)


def imbalance(scores: Tensor, ids: Tensor, batch: Batch) -> Tensor:
    """The Switch Transformer's loss for each sequence, times the sequence's targets, summed.

    Taken over a whole pass it would depend on what was packed together.
    """
    sequence = (batch.positions == 0).cumsum(0) - 1
    lengths = batch.offsets.diff().to(scores.device)
    likelihoods = scores.float().softmax(1)
    chosen = torch.zeros_like(likelihoods).scatter_(1, ids, 1.0)
    empty = likelihoods.new_zeros(len(lengths), scores.shape[1])
    overlap = empty.index_add(0, sequence, chosen) * empty.index_add(0, sequence, likelihoods)
    targets = sequence[batch.output_rows].bincount(minlength=len(lengths))
    return scores.shape[1] * (overlap.sum(1) * targets / lengths.float().square()).sum()
