"""Forward and backward through one Mamba or Mamba-2 block in f32, by unpad and by its peers.

Each function takes batches of sequence lengths and returns a sampler of real tokens per second.
Run as a program, it prints the peak memory of one pass in MiB.
"""

import re
import sys
import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workspace import BenchmarkError
from unpad.nn import Mamba, Mamba2

WIDTH = 768
Batches = list[list[int]]
Sample = Callable[[], float]


def packed_block(kind: str, batches: Batches) -> Sample:
    block = _block(kind)
    return _sampler(batches, lambda lengths: _pass(block, 1, sum(lengths), **_positions(lengths)))


def padded_block(kind: str, batches: Batches) -> Sample:
    return _padded(_block(kind), batches)


def projections(kind: str, batches: Batches) -> Sample:
    """The input and output projections, with nothing between them."""
    block = _block(kind)

    def prepare(lengths: list[int]) -> Callable[[], None]:
        passes = [_pass(linear, 1, sum(lengths)) for linear in (block.in_proj, block.out_proj)]

        def both() -> None:
            for one in passes:
                one()

        return both

    return _sampler(batches, prepare)


def mambapy_block(kind: str, batches: Batches) -> Sample:
    try:
        from mambapy.mamba import MambaBlock, MambaConfig
    except ImportError as error:
        raise BenchmarkError("mambapy is not installed") from error
    block = MambaBlock(MambaConfig(WIDTH, n_layers=1))
    block.load_state_dict(_block(kind).state_dict())
    return _padded(block, batches)


def transformers_block(kind: str, batches: Batches, **options: Any) -> Sample:
    if "use_mambapy" in options:
        options["use_mambapy"] = bool(options["use_mambapy"])
    model = _model(kind, num_hidden_layers=1, vocab_size=8, **options)
    block = model.backbone.layers[0].mixer
    block.load_state_dict(_block(kind).state_dict())
    return _padded(block, batches)


def whole_model(kind: str, batches: Batches) -> Sample:
    """Steps of AdamW on the 130M model's shape, through transformers and `enable_packing`."""
    from unpad.hf import enable_packing

    model = enable_packing(_model(kind, num_hidden_layers=24, vocab_size=50280))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def prepare(lengths: list[int]) -> Callable[[], None]:
        tokens = torch.randint(model.config.vocab_size, (1, sum(lengths)))

        def step() -> None:
            model(tokens, labels=tokens, **_positions(lengths)).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    return _sampler(batches, prepare)


def peak_memory(kind: str, lengths: list[int]) -> float:
    """MiB over what the process holds with the weights, the input and the output's gradient."""
    block = _block(kind)
    _pass(block, 1, 64)()
    run = _pass(block, 1, sum(lengths), **_positions(lengths))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status_kib("VmRSS")
    run()
    return (_status_kib("VmHWM") - before) / 1024


def _status_kib(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _block(kind: str) -> Mamba | Mamba2:
    torch.manual_seed(0)
    return Mamba(WIDTH) if kind == "mamba" else Mamba2(WIDTH)


def _model(kind: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    if kind == "mamba2":
        options |= {"num_heads": 24, "n_groups": 1, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(kind, hidden_size=WIDTH, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def _positions(lengths: list[int]) -> dict[str, Tensor]:
    return {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}


def _pass(block: nn.Module, rows: int, length: int, **boundaries: Tensor) -> Callable[[], None]:
    x = torch.randn(rows, length, getattr(block, "in_features", WIDTH), requires_grad=True)
    upstream = torch.randn(rows, length, getattr(block, "out_features", WIDTH))

    def run() -> None:
        torch.autograd.grad(block(x, **boundaries), [x, *block.parameters()], upstream)

    return run


def _padded(block: nn.Module, batches: Batches) -> Sample:
    """Padding on the right needs no mask: no real token sees it."""
    return _sampler(batches, lambda lengths: _pass(block, len(lengths), max(lengths)))


def _sampler(batches: Batches, prepare: Callable[[list[int]], Callable[[], None]]) -> Sample:
    passes = [prepare(lengths) for lengths in batches]
    passes[0]()

    def sample() -> float:
        start = time.perf_counter()
        for run in passes:
            run()
        return sum(map(sum, batches)) / (time.perf_counter() - start)

    return sample


def _main(kind: str, *numbers: str) -> None:
    threads, tokens, *lengths = map(int, numbers)
    torch.set_num_threads(threads)
    edges = sorted({min(edge, tokens) for edge in accumulate(lengths, initial=0)})
    print(peak_memory(kind, [end - start for start, end in pairwise(edges)]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
