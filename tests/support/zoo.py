"""A small random model of every architecture, built by transformers. One entry adds a family."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import unpad

VOCAB = 211

# Sizes are awkward on purpose: heads are not KV heads squared, and widths fill no whole vector.
LLAMA = dict(
    hidden_size=96,
    intermediate_size=168,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=1024,
)
MAMBA = dict(hidden_size=40, num_hidden_layers=2, state_size=6)

# name: (model type, config)
ZOO = {
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", dict(n_embd=96, n_head=4, n_layer=2, n_positions=1024, n_ctx=1024)),
    "mamba": ("mamba", MAMBA),
    "mamba2": ("mamba2", dict(MAMBA, num_heads=4, head_dim=20, n_groups=2, chunk_size=16)),
}


@dataclass(frozen=True)
class Tiny:
    folder: Path
    model: object  # transformers', in float32

    def llm(self, **arguments):
        return unpad.LLM(self.folder, **{"kv_dtype": "float32", "threads": 1, **arguments})

    def logits(self, ids):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


@cache
def tiny(name):
    model_type, config = ZOO[name]
    return build(model_type, **config)


def build(model_type, *, seed=0, **config):
    """Every weight is random, norms and biases too, so that none can be dropped unnoticed."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    transformers.utils.logging.disable_progress_bar()
    plain = dict(vocab_size=VOCAB, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **{**plain, **config})
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
    folder = scratch_folder()
    model.save_pretrained(folder)
    return Tiny(folder, model)


def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="unpad-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def random_ids(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([seed, length]).integers(vocab, size=length).tolist()


def tight_memory(tiny_model, context, **arguments):
    """The least memory= that holds one sequence of `context` tokens."""
    from unpad.calls.planning import plan_engine
    from unpad.calls.settings import Settings
    from unpad.checkpoint import open_checkpoint
    from unpad.models import load_model

    settings = Settings(**{"kv_dtype": "float32", "threads": 1, "context": context, **arguments})
    planned = plan_engine(load_model(open_checkpoint(tiny_model.folder)), settings)
    plan = planned.budget.plan
    return plan.total - plan.cache + planned.needs.bytes(planned.needs.of(context))
