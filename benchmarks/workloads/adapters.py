"""Requests over several LoRA adapters, against the same requests on their base model."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import unpad
from benchmarks.engines.ours import GREEDY, random_prompts
from benchmarks.models import MODELS
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError, Workspace

REQUESTS, ADAPTERS, RANK = 16, 4, 16


def random_adapter(workspace: Workspace, model: str, seed: int) -> Path:
    """On every projection, and in float32, as PEFT saves one."""
    from safetensors.numpy import save_file

    folder, shape = workspace.folder / f"lora-{model}-{seed}", MODELS[model].shape
    if folder.exists():
        return folder
    assert shape
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(shape.num_hidden_layers):
        for name, (outputs, inputs) in shape.block_matrices.items():
            for part, size in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{part}.weight"
                tensors[key] = 0.02 * rng.standard_normal(size, np.float32)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    with workspace.creating(folder) as partial_folder:
        partial_folder.mkdir()
        (partial_folder / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, partial_folder / "adapter_model.safetensors")
    return folder


@dataclass(frozen=True)
class Mixed:
    model: str
    prompt_tokens: int
    new_tokens: int

    @contextmanager
    def contender(self, count: int, setup: Setup) -> Iterator[Sampler]:
        adapters = {str(n): random_adapter(setup.workspace, self.model, n) for n in range(count)}
        names = [str(n % count) if count else None for n in range(REQUESTS)]
        with unpad.LLM(
            MODELS[self.model].hub_id,
            quant="q8_0",
            adapters=adapters,
            threads=setup.threads,
            prefix_cache=False,
            draft=None,
        ) as llm:
            prompts = random_prompts(llm, REQUESTS, self.prompt_tokens)

            async def rate(length: int, new_tokens: int) -> float:
                start = time.perf_counter()
                results = await asyncio.gather(
                    *(
                        llm.agenerate(
                            it[:length], adapter=name, max_new_tokens=new_tokens, **GREEDY
                        )
                        for it, name in zip(prompts, names, strict=True)
                    )
                )
                if any(len(result.token_ids) != new_tokens for result in results):
                    raise BenchmarkError("unpad did less work than the workload asks for")
                return REQUESTS * new_tokens / (time.perf_counter() - start)

            asyncio.run(rate(1, 2))
            sizes = self.prompt_tokens, self.new_tokens
            yield Sampler(lambda: asyncio.run(rate(*sizes)), llm.description)

    def workload(self, name: str) -> Workload:
        ours, base = (partial(self.contender, count) for count in (ADAPTERS, 0))
        return Workload(name, "tokens/s", ours, {"base model": base}, (Target("ratio", 0.85),))


WORKLOADS = [
    Mixed("135m", 128, 128).workload("adapters-135m"),
    Mixed("135m", 1, 128).workload("adapters-decode-135m"),
    Mixed("1.7b", 32, 32).workload("adapters-1.7b"),
]
