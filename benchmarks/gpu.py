"""All GPU tests, then the GPU benchmarks: python -m benchmarks.gpu [PART...] [--json FILE].

It needs no network and no checkpoint. benchmarks/README.md has the method.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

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
BATCH, PROMPT, NEW = 60, 128, 2048
TESTS = ("tests/backends/torch", "tests/nn/test_kernels.py", "tests/nn/test_models_on_a_gpu.py")
ROOT = Path(__file__).parents[1]


def load(config, batch, context, unbucketed=False, **arguments):
    """Loads the model with a KV cache for just this many sequences."""
    import unpad
    from unpad.checkpoint import open_checkpoint
    from unpad.config import EngineConfig
    from unpad.frontend.client import Client
    from unpad.frontend.planning import plan_engine
    from unpad.models import load_model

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


def tokens_per_second(llm, batch, new, clock=time.perf_counter, **options):
    """Generated tokens over the whole call, prompts included."""
    prompts = [random.choices(range(llm.vocab_size), k=PROMPT) for _ in range(batch)]
    start = clock()
    results = llm.generate(prompts, max_new_tokens=new, ignore_eos=True, **options)
    seconds = clock() - start
    assert sum(len(result.token_ids) for result in results) == batch * new
    assert not llm.stats.preemptions
    return batch * new / seconds


def batch():
    import torch

    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.05):
            free, total = torch.cuda.mem_get_info()
            peak = max(peak, total - free)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with load(LLAMA_7B, BATCH, PROMPT + NEW, device="cuda", dtype="bfloat16") as llm:
        tokens_per_second(llm, BATCH, 16)
        rate = tokens_per_second(llm, BATCH, NEW)
        done.set()
        watcher.join()
        return {"tokens/s": rate, "planned GiB": llm.plan.total / 2**30, "peak GiB": peak / 2**30}


def unbucketed():
    arguments = {"device": "cuda", "dtype": "bfloat16", "unbucketed": True}
    with load(LLAMA_7B, BATCH, PROMPT + NEW, **arguments) as llm:
        tokens_per_second(llm, BATCH, 4)
        return {"tokens/s": tokens_per_second(llm, BATCH, NEW)}


def single():
    with load(LLAMA_7B, 1, PROMPT + NEW, device="cuda", dtype="bfloat16") as llm:
        tokens_per_second(llm, 1, 8)
        return {"tokens/s": tokens_per_second(llm, 1, NEW)}


def transformers():
    from benchmarks import gpu_peer

    return gpu_peer.measure(LLAMA_7B, BATCH, PROMPT, NEW)


def training():
    from benchmarks import gpu_training

    return gpu_training.measure()


def cpu_buckets():
    """The gain from buckets with the torch back end on a CPU, in alternating pairs."""
    rows, new, ratios = 2, 512, []
    small = partial(load, SMALL, rows, PROMPT + new, device="cpu", backend="torch", threads=1)
    with small(bucket_size=128) as llm, small(unbucketed=True) as baseline:
        for each in (llm, baseline):
            tokens_per_second(each, rows, 4)
        for _ in range(3):
            ours = tokens_per_second(llm, rows, new, time.process_time)
            ratios.append(ours / tokens_per_second(baseline, rows, new, time.process_time))
    return dict(zip(("lowest gain", "median gain", "highest gain"), sorted(ratios), strict=True))


def run_tests():
    workers = min(os.cpu_count(), 12) if importlib.util.find_spec("xdist") else 0
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *TESTS]
    command += ["-n", str(workers)] if workers else []
    return {"failed": subprocess.run(command, cwd=ROOT, check=False).returncode}


def run_apart(name):
    """In a process of its own, so that each starts with an empty GPU."""
    command = [sys.executable, "-m", "benchmarks.gpu", name, "--here"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
    return {"failed": done.returncode} if done.returncode else json.loads(done.stdout)


PARTS = {
    part.__name__: part for part in (batch, single, unbucketed, transformers, training, cpu_buckets)
}


def main():
    everything = ["tests", *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(everything))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts = arguments.parts or everything[:-1]
    if unknown := set(parts) - set(everything):
        parser.error(f"there is no part {min(unknown)}")
    if arguments.here:
        return print(json.dumps(PARTS[parts[0]]()))

    results = {}
    if parts != ["cpu_buckets"]:
        try:
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            results["gpu"] = subprocess.check_output(query, text=True).splitlines()[0]
        except (OSError, subprocess.CalledProcessError):
            parser.error("nvidia-smi finds no GPU; only cpu_buckets runs without one")
        print(results["gpu"], flush=True)
    for name in parts:
        start = time.perf_counter()
        results[name] = figures = run_tests() if name == "tests" else run_apart(name)
        shown = (f"{k} {v:.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
        print(f"{name} ({time.perf_counter() - start:.0f} s): {', '.join(shown)}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"version": 1, **results}, indent=2))
    for other in ("unbucketed", "transformers"):
        ours, theirs = (results.get(name, {}).get("tokens/s") for name in ("batch", other))
        if ours and theirs:
            print(f"batch over {other}: {ours / theirs:.2f}x")
    sys.exit(any(results[name].get("failed") for name in parts))


if __name__ == "__main__":
    main()
