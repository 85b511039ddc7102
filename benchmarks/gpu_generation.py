"""Generation on a GPU, with random weights. benchmarks.gpu runs each part in its own process."""

import json
import random
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import unpad
from benchmarks import gpu_peer
from unpad.backends.torch import rank
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.frontend.client import Client
from unpad.frontend.planning import plan_engine
from unpad.models import load_model

LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
# One layer of that model's attention. With narrow matrices, two rows stand for a large batch.
SMALL = LLAMA_7B | {
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 1,
    "head_dim": 128,
    "vocab_size": 1000,
}
TINY = SMALL | {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32}
TINY |= {"num_attention_heads": 1, "head_dim": 32}
Figures = dict[str, Any]


class Workload(NamedTuple):
    config: dict[str, Any]
    batch: int
    prompt: int
    new: int
    device: str
    dtype: str


def workload(rehearse: bool) -> Workload:
    if not rehearse:
        return Workload(LLAMA_7B, 60, 128, 2048, "cuda", "bfloat16")
    from benchmarks import interpreter  # noqa: F401
    from unpad.backends.torch.kernels import TritonKernels

    rank.choose_kernels = lambda device: TritonKernels(processors=4)
    return Workload(TINY, 2, 4, 3, "cpu", "bfloat16")


def load(config, batch, context, unbucketed=False, **arguments):
    """Loads the model with a KV cache for just this many sequences."""

    def client(source, config):
        return Client(source, replace(config, unbucketed=unbucketed))

    arguments |= {"context": context, "random_weights": True, "prefix_cache": False, "draft": None}
    with tempfile.TemporaryDirectory() as folder, mock.patch("unpad.llm.Client", client):
        Path(folder, "config.json").write_text(json.dumps(config))
        model = load_model(open_checkpoint(folder, weights=False), random_weights=True)
        planned = plan_engine(model, EngineConfig(**arguments, memory=1 << 40))
        plan, sizer = planned.budget.plan, planned.sizer
        memory = plan.total - plan.cache + batch * sizer.bytes(sizer.of(context))
        return unpad.LLM(folder, memory=memory, **arguments)


def tokens_per_second(llm, batch, prompt, new, clock=time.perf_counter):
    """Generated tokens over the whole call, prompts included."""
    prompts = [random.choices(range(llm.vocab_size), k=prompt) for _ in range(batch)]
    start = clock()
    results = llm.generate(prompts, max_new_tokens=new, ignore_eos=True)
    seconds = clock() - start
    assert sum(len(result.token_ids) for result in results) == batch * new
    assert not llm.stats.preemptions
    return batch * new / seconds


def _generate(work: Workload, **arguments: Any) -> Figures:
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while work.device == "cuda" and not done.wait(0.05):
            free, total = torch.cuda.mem_get_info()
            peak = max(peak, total - free)

    arguments |= {"device": work.device, "backend": "torch", "dtype": work.dtype}
    with load(work.config, work.batch, work.prompt + work.new, **arguments) as llm:
        tokens_per_second(llm, work.batch, work.prompt, min(work.new, 16))  # compiles the kernels
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        rate = tokens_per_second(llm, work.batch, work.prompt, work.new)
        done.set()
        watcher.join()
        sizes = {"weights": llm.plan.weights, "planned": llm.plan.total, "peak": peak}
    return {"tokens/s": rate} | {f"{name} GiB": size / 2**30 for name, size in sizes.items()}


def _copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second."""
    source = torch.zeros(1 << (32 if device == "cuda" else 16), dtype=torch.uint8, device=device)
    target, seconds = torch.empty_like(source), []
    for _ in range(10):
        start = time.perf_counter()
        target.copy_(source)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(seconds)


def batch(rehearse: bool) -> Figures:
    return _generate(workload(rehearse))


def batch_8_bit_cache(rehearse: bool) -> Figures:
    return _generate(workload(rehearse), kv_dtype="q8_0")


def unbucketed(rehearse: bool) -> Figures:
    return _generate(workload(rehearse), unbucketed=True)


def single(rehearse: bool) -> Figures:
    work = workload(rehearse)._replace(batch=1)
    figures, config = _generate(work), work.config
    # A step reads one row of the embedding, all other weights, and on average half the new tokens.
    embedding = 2 * config["vocab_size"] * config["hidden_size"]
    cache = 4 * config["num_hidden_layers"] * config["hidden_size"] * (work.prompt + work.new / 2)
    read = (figures["weights GiB"] * 2**30 - embedding + cache) * figures["tokens/s"]
    copied = _copy_bandwidth(work.device)
    return figures | {"GB/s": read / 1e9, "copy GB/s": copied / 1e9, "share": read / copied}


def single_4_bits(rehearse: bool) -> Figures:
    return _generate(workload(rehearse)._replace(batch=1), quant="q4_0")


def transformers(rehearse: bool) -> Figures:
    work = workload(rehearse)
    return gpu_peer.measure(work.config, work.batch, work.prompt, max(work.new, 8), work.device)


def cpu_buckets(rehearse: bool) -> Figures:
    """The gain from buckets with the torch back end on a CPU, in alternating pairs."""
    rows, prompt, new, ratios = 2, 128, 4 if rehearse else 512, []
    small = partial(load, SMALL, rows, prompt + new, device="cpu", backend="torch", threads=1)
    with small(bucket_size=128) as llm, small(unbucketed=True) as baseline:
        for each in (llm, baseline):
            tokens_per_second(each, rows, prompt, 4)
        for _ in range(3):
            ours = tokens_per_second(llm, rows, prompt, new, time.process_time)
            ratios.append(ours / tokens_per_second(baseline, rows, prompt, new, time.process_time))
    return dict(zip(("lowest gain", "median gain", "highest gain"), sorted(ratios), strict=True))
