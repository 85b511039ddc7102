"""Hybrids and experts against llama.cpp, and what a sliding window saves."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import unpad
from benchmarks.engines import race
from benchmarks.engines.ours import GREEDY, random_prompts
from benchmarks.tasks import Decode, Prompt
from benchmarks.workload import Sampler, Setup, Target, Workload

WINDOW, LAYERS, STEPS = 512, 6, 200
NEAR, FAR = 2 * WINDOW, 10 * WINDOW
# A model that is mostly attention, so that its growth stands out from the noise.
GEMMA = {
    "model_type": "gemma3_text",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "sliding_window": WINDOW,
}


@contextmanager
def _gemma(setup: Setup, global_every: int, **arguments: bool) -> Iterator["unpad.LLM"]:
    with tempfile.TemporaryDirectory() as folder:
        config = GEMMA | {"sliding_window_pattern": global_every}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with unpad.LLM(
            folder,
            random_weights=True,
            draft=None,
            threads=setup.threads,
            context=2 * FAR,
            **arguments,
        ) as llm:
            yield llm


@contextmanager
def cache_growth(global_every: int, setup: Setup) -> Iterator[Sampler]:
    with _gemma(setup, global_every, prefix_cache=False) as llm:

        def held(depth: int) -> int:
            [prompt] = random_prompts(llm, 1, depth)
            pieces = llm.stream(prompt, max_new_tokens=STEPS, **GREEDY)
            next(pieces)
            live = llm.stats.live_bytes
            pieces.close()
            return live

        yield Sampler(lambda: (held(FAR) - held(NEAR)) / 2**20, llm.description)


@contextmanager
def time_growth(global_every: int, setup: Setup) -> Iterator[Sampler]:
    with _gemma(setup, global_every) as llm:

        def step_seconds(depth: int) -> float:
            prompts = random_prompts(llm, 1, depth)
            llm.generate(prompts, max_new_tokens=1, **GREEDY)  # into the prefix cache
            before = llm.stats.backend_seconds
            llm.generate(prompts, max_new_tokens=STEPS, **GREEDY)
            return (llm.stats.backend_seconds - before) / STEPS

        yield Sampler(lambda: 1e6 * (step_seconds(FAR) - step_seconds(NEAR)), llm.description)


WORKLOADS = [
    race("decode-hybrid-q4_k_m", Decode("hybrid-q4_k_m", 32), Target("share", 0.85)),
    race("prompt-hybrid-q4_k_m", Prompt("hybrid-q4_k_m", 512), Target("ratio", 2)),
    race("decode-moe-q4_k_m", Decode("moe-q4_k_m", 64), Target("ratio", 1.3)),
    race("prompt-moe-q4_k_m", Prompt("moe-q4_k_m", 512), Target("ratio", 2)),
    *(
        workload
        for model, depth in (
            ("gpt_oss-mxfp4_moe", 0),
            ("nemotron_h-q4_k_m", 0),
            ("latent-q4_k_m", 4096),
        )
        for workload in (
            race(f"decode-{model}", Decode(model, 64, depth), Target("share", 0.75)),
            race(f"prompt-{model}", Prompt(model, 512, depth), Target("ratio", 2)),
        )
    ),
    # With one global layer in six, the growth should be a sixth. Time is allowed its noise.
    *(
        Workload(
            f"window-{name}-growth",
            unit,
            partial(growth, LAYERS),
            {"no window": partial(growth, 1)},
            (Target("ratio", bound, at_most=True),),
            lower_is_better=True,
            timed=growth is time_growth,
        )
        for name, growth, unit, bound in (
            ("cache", cache_growth, "MiB", 0.175),
            ("time", time_growth, "µs", 0.25),
        )
    ),
]
