"""Packed training on a GPU: Mamba-1.4B's shape in bf16, on Self-Instruct's lengths.

benchmarks/README.md has the method. Rates count real tokens alone.
"""

import statistics
import time
from itertools import accumulate

import torch
from torch import nn

from benchmarks.workloads.training import BATCH, LENGTHS
from unpad.nn import Mamba
from unpad.training.head import cross_entropy_sum

WIDTH, LAYERS, VOCABULARY = 2048, 48, 50280
PASS_TOKENS = 12288  # a padded batch is larger than the device can hold, so it takes several passes
ROUNDS = 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(LAYERS + 1))
        self.mixers = nn.ModuleList(Mamba(WIDTH) for _ in range(LAYERS))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens, rows, cu_seqlens):
        """Only real tokens reach the head, with padding too."""
        x = self.embedding(tokens)
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            x = x + mixer(norm(x), cu_seqlens=cu_seqlens)
        x = self.norms[-1](x.flatten(0, 1)[rows])
        return cross_entropy_sum(x, self.embedding.weight, tokens.flatten().roll(-1)[rows])


def packed(lengths):
    tokens = torch.randint(VOCABULARY, (1, sum(lengths)), device="cuda")
    rows = torch.arange(sum(lengths), device="cuda")
    return [(tokens, rows, torch.tensor([0, *accumulate(lengths)]))]


def padded(lengths):
    longest, passes = max(lengths), []
    count = -(-len(lengths) * longest // PASS_TOKENS)
    for part in torch.tensor(lengths, device="cuda").tensor_split(count):
        real = torch.arange(longest, device="cuda") < part[:, None]
        tokens = torch.randint_like(real, VOCABULARY, dtype=torch.long) * real
        passes.append((tokens, real.flatten().nonzero()[:, 0], None))
    return passes


def filled(budget):
    """The rows in order, as many to a batch as fit."""
    batches = [[]]
    for length in LENGTHS:
        if sum(batches[-1]) + length > budget:
            batches.append([])
        batches[-1].append(length)
    return batches


def measure():
    with torch.device("cuda"):
        model = Model().bfloat16()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def seconds(steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for passes in steps:
            for arguments in passes:
                loss = model(*arguments)
                (loss / len(arguments[1])).backward()
            optimiser.step()
            optimiser.zero_grad()
        assert loss.isfinite()
        return time.perf_counter() - start

    by_rows = [LENGTHS[first : first + BATCH] for first in range(0, len(LENGTHS), BATCH)]
    ways = {
        "padded": [padded(lengths) for lengths in by_rows],
        "packed by rows": [packed(lengths) for lengths in by_rows],
        "packed": [packed(lengths) for lengths in filled(PASS_TOKENS)],
        "unbroken": [packed([sum(lengths)]) for lengths in filled(PASS_TOKENS)],
    }
    # The first round warms up.
    rounds = [{name: seconds(steps) for name, steps in ways.items()} for _ in range(1 + ROUNDS)][1:]
    figures = {
        f"{name} tokens/s": sum(LENGTHS) / statistics.median(one[name] for one in rounds)
        for name in ways
    }
    for ours, theirs in ("packed", "padded"), ("packed by rows", "padded"), ("packed", "unbroken"):
        ratios = sorted(one[theirs] / one[ours] for one in rounds)
        for name, ratio in ("lowest", min), ("median", statistics.median), ("highest", max):
            figures[f"{ours} over {theirs} ({name})"] = ratio(ratios)
    return figures
