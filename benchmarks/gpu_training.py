"""Packed training on a GPU: Mamba-1.4B's shape, and one block, on Self-Instruct's lengths.

benchmarks/README.md has the method. Rates count real tokens alone.
"""

import statistics
import time
from itertools import accumulate

import torch
from torch import nn

from benchmarks.self_instruct import BATCH, LENGTHS
from unpad.nn import Mamba
from unpad.training.head import cross_entropy_sum

WIDTH, LAYERS, VOCABULARY = 2048, 48, 50280
PASS_TOKENS = 12288  # a padded batch is larger than the device can hold, so it takes several passes
ROUNDS = 3


class Model(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(layers + 1))
        self.mixers = nn.ModuleList(Mamba(width) for _ in range(layers))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens, rows, cu_seqlens):
        """Only real tokens reach the head, with padding too."""
        x = self.embedding(tokens)
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            x = x + mixer(norm(x), cu_seqlens=cu_seqlens)
        x = self.norms[-1](x.flatten(0, 1)[rows])
        return cross_entropy_sum(x, self.embedding.weight, tokens.flatten().roll(-1)[rows])


def packed(lengths, device):
    tokens = torch.randint(VOCABULARY, (1, sum(lengths)), device=device)
    rows = torch.arange(sum(lengths), device=device)
    return [(tokens, rows, torch.tensor([0, *accumulate(lengths)]))]


def padded(lengths, device):
    longest, passes = max(lengths), []
    count = -(-len(lengths) * longest // PASS_TOKENS)
    for part in torch.tensor(lengths, device=device).tensor_split(count):
        real = torch.arange(longest, device=device) < part[:, None]
        tokens = torch.randint_like(real, VOCABULARY, dtype=torch.long) * real
        passes.append((tokens, real.flatten().nonzero()[:, 0], None))
    return passes


def filled(lengths, budget):
    """The rows in order, as many to a batch as fit."""
    batches = [[]]
    for length in lengths:
        if sum(batches[-1]) + length > budget:
            batches.append([])
        batches[-1].append(length)
    return batches


def _setting(rehearse):
    """The device, the type, the width, the layers and the rows' lengths."""
    if rehearse:
        return "cpu", torch.float32, 16, 1, [5, 2, 9]
    return "cuda", torch.bfloat16, WIDTH, LAYERS, LENGTHS


def _by_rows(lengths):
    return [lengths[first : first + BATCH] for first in range(0, len(lengths), BATCH)]


def _figures(seconds, ways, pairs, tokens, count):
    # The first round warms up.
    rounds = [{name: seconds(steps) for name, steps in ways.items()} for _ in range(1 + count)][1:]
    figures = {
        f"{name} tokens/s": tokens / statistics.median(one[name] for one in rounds) for name in ways
    }
    for ours, theirs in pairs:
        ratios = sorted(one[theirs] / one[ours] for one in rounds)
        for name, ratio in ("lowest", min), ("median", statistics.median), ("highest", max):
            figures[f"{ours} over {theirs} ({name})"] = ratio(ratios)
    return figures


def mamba_block(rehearse):
    device, dtype, width, _, lengths = _setting(rehearse)
    block = Mamba(width).to(device, dtype)

    def inputs(rows, length, cu_seqlens=None):
        x = torch.randn(rows, length, width, dtype=dtype, device=device, requires_grad=True)
        return x, torch.randn_like(x), cu_seqlens

    def seconds(passes):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for x, upstream, cu_seqlens in passes:
            y = block(x, cu_seqlens=cu_seqlens)
            gradients = torch.autograd.grad(y, [x, *block.parameters()], upstream)
        assert gradients[0].isfinite().all()
        return time.perf_counter() - start

    batches = _by_rows(lengths)
    ways = {
        "padded": [inputs(len(it), max(it)) for it in batches],
        "packed": [inputs(1, sum(it), torch.tensor([0, *accumulate(it)])) for it in batches],
    }
    return _figures(seconds, ways, [("packed", "padded")], sum(lengths), 5)


def training(rehearse):
    device, dtype, width, layers, lengths = _setting(rehearse)
    with torch.device(device):
        model = Model(width, layers).to(dtype)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def seconds(steps):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for passes in steps:
            for arguments in passes:
                loss = model(*arguments)
                (loss / len(arguments[1])).backward()
            optimiser.step()
            optimiser.zero_grad()
        assert loss.isfinite()
        return time.perf_counter() - start

    by_rows, by_tokens = _by_rows(lengths), filled(lengths, PASS_TOKENS)
    ways = {
        "padded": [padded(it, device) for it in by_rows],
        "packed by rows": [packed(it, device) for it in by_rows],
        "packed": [packed(it, device) for it in by_tokens],
        "unbroken": [packed([sum(it)], device) for it in by_tokens],
    }
    pairs = ("packed", "padded"), ("packed by rows", "padded"), ("packed", "unbroken")
    return _figures(seconds, ways, pairs, sum(lengths), ROUNDS)
