"""transformers on the GPU workload, at the largest batch that fits.

A whole run takes minutes, so decode steps are timed at evenly spaced depths and summed by the
trapezoid rule. That leaves out generate()'s own work, which favours transformers. Its dynamic and
static caches are each tried with each fused attention kernel, and the fastest counts.
"""

import gc
import os
import re
import time
from itertools import product
from statistics import median

import numpy as np

DEPTHS, STEPS = 5, 5
_OUT_OF_MEMORY = re.compile("OutOfMemory|out of memory|ALLOC(ATION)?_FAILED")


def measure(config, most, prompt, new, device):
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # a larger batch
    import torch
    import transformers
    from torch.nn.attention import SDPBackend, sdpa_kernel

    config = transformers.AutoConfig.for_model(**config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    heads, size = config.num_key_value_heads, config.head_dim

    def new_cache(kind):
        if kind == "static":
            return transformers.StaticCache(config=config, max_cache_len=prompt + new)
        return transformers.DynamicCache(config=config)

    def forward_seconds(ids, cache):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        logits = model(ids, past_key_values=cache, logits_to_keep=1).logits
        logits.argmax(-1).cpu()
        return time.perf_counter() - start

    def step_seconds(kind, batch, depth):
        cache, ids = new_cache(kind), torch.randint(config.vocab_size, (batch, 1), device=device)
        past = torch.randn(batch, heads, depth, size, dtype=torch.bfloat16, device=device)
        for layer in range(config.num_hidden_layers):
            cache.update(past, past, layer)
        del past
        return median(forward_seconds(ids, cache) for _ in range(STEPS))

    def rate(kind, batch):
        # The deepest first, as it decides whether the batch fits.
        depths = np.linspace(prompt + new - STEPS, prompt, DEPTHS).astype(int).tolist()
        steps = [step_seconds(kind, batch, depth) for depth in depths]
        ids = torch.randint(config.vocab_size, (batch, prompt), device=device)
        first = min(forward_seconds(ids, new_cache(kind)) for _ in range(2))
        mean = (sum(steps) - (steps[0] + steps[-1]) / 2) / (DEPTHS - 1)
        return batch * new / (first + mean * (new - 1))

    kernels = {
        "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
        "cuDNN": [SDPBackend.CUDNN_ATTENTION],
    }
    tried, refused = {}, {}
    for kind, kernel in product(("dynamic", "static"), kernels):
        for batch in range(most + 2, 0, -1):
            gc.collect()
            torch.cuda.empty_cache()
            name = f"{kind} cache, {kernel}, batch {batch}"
            try:
                with torch.inference_mode(), sdpa_kernel(kernels[kernel]):
                    tried[name] = rate(kind, batch)
                break
            except Exception as error:
                # cuBLAS and cuDNN report a lack of memory in their own words.
                if not _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
                    refused[name] = f"{error!r:.200}"  # such as a kernel that this build lacks
                    break
    if not tried:
        raise RuntimeError(f"transformers ran in no setting: {refused or 'no batch fits'}")
    return {
        "tokens/s": max(tried.values()),
        **tried,
        **refused,
        "version": transformers.__version__,
    }
