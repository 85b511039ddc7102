"""The routers' balancing loss."""

import torch
from torch import Tensor

from unpad.training.batches import Batch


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
