"""In bfloat16 and float16, the worst row is within a measured multiple of the rounding unit.

Rounding can send a token to another expert, which changes that row and all later ones by much more.
So the float32 reference is made to use the experts that the back end chose, and each such choice
must have been a near tie.
"""

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, on_torch
from tests.support.routing import Routing
from tests.support.zoo import ZOO, random_ids, tiny
from unpad.checkpoint import open_checkpoint
from unpad.models import load_model

# The worst row's relative error on a CPU, in rounding units, rounded up: the larger of the two
# dtypes'. They are alike although float16's unit is 8 times smaller, so the error is rounding.
MEASURED = dict(llama=9, gpt2=3, mamba=16, mamba2=5, mistral=9, qwen2=8, qwen3=6, qwen3_moe=6)
MEASURED |= dict(qwen3_5=14, qwen3_5_moe=33, phi3=7, bloom=3, gemma3=4, gemma4=19, gemma4_moe=4)
MEASURED |= dict(granite=14)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("device", DEVICES)
def test_the_worst_row_loses_only_its_rounding(name, device, dtype, monkeypatch):
    model, prompt = load_model(open_checkpoint(tiny(name).folder)), random_ids(40)
    routing, unit = Routing(model, monkeypatch), torch.finfo(getattr(torch, dtype)).eps / 2
    options = dict(dtype=dtype, kv_dtype="float16", draft=None, **routing.options)
    with on_torch(name, device, **options) as llm:
        assert dtype in llm.description
        logits, expected = llm.logits(prompt), routing.logits(prompt)
        output = llm.generate(prompt, max_new_tokens=5, logprobs=True).outputs[0]
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    decoded = torch.tensor(routing.logits(prompt + output.token_ids[:-1])[39:])
    rescored = decoded.log_softmax(-1)[range(5), output.token_ids]
    scale = decoded.square().mean(1).sqrt().numpy()
    bound = 2 * MEASURED.get(name, 10) * unit  # other kernels round in other places
    assert errors.max() < bound
    # Each of these is a difference of two rounded values.
    assert (np.abs(output.logprobs - rescored.numpy()) / scale).max() < 2 * bound
    assert routing.widest_gap < 2 * bound
