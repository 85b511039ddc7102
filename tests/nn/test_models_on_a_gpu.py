"""Whole models on the GPU's kernels, against transformers on the CPU, one document at a time."""

import copy
import json

import pytest
import torch
from torch.nn import functional

from tests.support.devices import needs_gpu
from tests.support.packed import assert_near, offsets_of, positions_of, tiny_hybrid, tiny_mamba
from tests.training.setups import config_of, run, save_tokenizer
from unpad.nn import Mamba, Mamba2

pytestmark = needs_gpu
LENGTHS = [2, 3, 90, 9, 4]
RECURRENT = ["mamba", "mamba2", "granitemoehybrid", "qwen3_5_text"]


def model_of(kind):
    import transformers

    if kind == "llama":
        return transformers.AutoModelForCausalLM.from_config(config_of(kind))
    if kind.startswith("mamba"):
        return tiny_mamba(kind, vocab_size=320, n_groups=1)
    return tiny_hybrid(kind, vocab_size=320, num_local_experts=0, attention_bias=False)


def mean_loss(model, rows):
    logits = torch.cat([model(row[None], use_cache=False).logits[0, :-1] for row in rows])
    return functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


@pytest.mark.parametrize("kind", RECURRENT)
def test_enable_packing_gives_the_same_gradients(kind):
    from unpad.hf import enable_packing

    theirs, tokens = model_of(kind), torch.randint(4, 40, (1, sum(LENGTHS)))
    ours = enable_packing(copy.deepcopy(theirs).cuda())
    loss = ours(tokens.cuda(), labels=tokens.cuda(), position_ids=positions_of(LENGTHS).cuda()).loss
    found, expected = (
        [x, *torch.autograd.grad(x, list(model.parameters()), materialize_grads=True)]
        for x, model in ((loss, ours), (mean_loss(theirs, tokens[0].split(LENGTHS)), theirs))
    )
    assert_near(found, expected)


@pytest.mark.parametrize("kind", ["llama", *RECURRENT])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 2e-2)])
def test_training_follows_transformers(kind, dtype, tolerance, tmp_path):
    model, rows = model_of(kind), torch.randint(4, 40, (sum(LENGTHS),)).split(LENGTHS)
    model.save_pretrained(tmp_path / "start")
    save_tokenizer(tmp_path / "start")
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
    options = dict(steps=5, warmup_steps=0, schedule="constant", max_grad_norm=0, dtype=dtype)
    losses = run(tmp_path / "start", data, tmp_path / "out", device="cuda", **options).series(
        "loss"
    )

    optimiser, expected = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(5):
        optimiser.zero_grad()
        loss = mean_loss(model, rows)
        loss.backward()
        optimiser.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("kind", [Mamba, Mamba2])
def test_a_layer_with_boundaries_on_the_host_never_waits(kind):
    layer, x = kind(64).cuda(), torch.randn(1, sum(LENGTHS), 64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x, cu_seqlens=offsets_of(LENGTHS))
            alone = torch.cat([layer(part) for part in x.split(LENGTHS, 1)], 1)
        y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near([y], [alone], 2e-2)
