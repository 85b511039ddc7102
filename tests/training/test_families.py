"""What training does with sinks, biased routers, biased experts and latent attention.

tests/models/test_training.py holds every family's gradients to transformers.
"""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.test_training import SEQUENCES, network_of, packed, summed_loss
from tests.support import op_graphs
from tests.support.batch_jobs import write_rows
from tests.support.gguf_models import write_model
from tests.support.packed import assert_near
from tests.support.quantised_folders import write
from tests.support.reference import run_reference
from tests.support.zoo import ZOO, Tiny, model_class, tiny, variant
from tests.training.setups import id_rows, run, weights
from unpad.checkpoint import open_checkpoint
from unpad.graph import Weight
from unpad.models import load_model
from unpad.ragged import RaggedBatch
from unpad.training.init import initial_weights
from unpad.training.network import Network

BLOCKS = {**op_graphs.SMALL, "latent-wide-values": partial(op_graphs.latent, value=21)}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in SEQUENCES])


def load_peer(name, folder):
    peer, report = model_class(ZOO[name][0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return peer


@pytest.mark.parametrize("name", BLOCKS)
def test_each_op_has_the_gradients_of_its_reference(name):
    model, sequences = op_graphs.model_of(BLOCKS[name]), [r["input_ids"] for r in id_rows([9, 4])]
    network = Network(model.graph, lambda weight: torch.tensor(model.weights[weight].to_float32()))
    batch, named = packed(sequences), dict(network.named_parameters())
    logits = run_reference(model.graph, named, RaggedBatch.of(sequences))[batch.output_rows]
    losses = network(batch), torch.nn.functional.cross_entropy(logits, batch.targets) * 11
    trained = [parameter for parameter in named.values() if parameter.requires_grad]
    assert_near(*([loss, *torch.autograd.grad(loss, trained)] for loss in losses), floor=1e-6)


def test_latent_attention_trains_on_expanded_heads():
    config, network = tiny("deepseek_v3").model.config, network_of(tiny("deepseek_v3"))
    with torch.profiler.profile(record_shapes=True) as profile:
        network(packed(SEQUENCES))
    keys = [it.input_shapes[1][1] for it in profile.events() if it.name == "unpad::attention"]
    assert keys == [config.num_attention_heads * config.qk_head_dim] * config.num_hidden_layers


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral", "qwen3_next"])
def test_with_one_router_the_balancing_loss_is_that_of_transformers(name):
    kinds = {"layer_types": ["full_attention"]} if "layer_types" in ZOO[name][1] else {}
    model = variant(name, num_hidden_layers=1, router_aux_loss_coef=0.5, **kinds)
    expected = 0
    for ids in (torch.tensor([ids]) for ids in SEQUENCES):
        result = model.model(ids, labels=ids, use_cache=False, output_router_logits=True)
        expected += result.loss.item() * (ids.numel() - 1)
    assert network_of(model).train()(packed(SEQUENCES)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2_moe", "deepseek_v3", "glm4_moe_lite"])
def test_a_sigmoid_router_has_no_balancing_loss_and_keeps_its_bias(name, data, tmp_path):
    peer = tiny(name).model
    ours = run(tiny(name).folder, data, tmp_path / "out", steps=2, weight_decay=0.5)
    with torch.no_grad():
        expected = sum(summed_loss(peer, ids) for ids in SEQUENCES) / ours.series("targets")[0]
    assert ours.series("loss")[0] == pytest.approx(expected.item(), rel=1e-5)
    before = {key: x for key, x in peer.named_buffers() if key.endswith("bias")}
    after = dict(load_peer(name, tmp_path / "out").named_buffers())
    assert before and all(x.any() and torch.equal(after[key], x) for key, x in before.items())


def test_sinks_and_the_biases_of_experts_do_not_decay(data, tmp_path):
    options = dict(steps=1, warmup_steps=0, learning_rate=1e-6, weight_decay=1e5)
    run(tiny("gpt_oss").folder, data, tmp_path / "out", **options)
    after = weights(tmp_path / "out")
    for key, x in tiny("gpt_oss").model.named_parameters():
        kept = key.endswith(("bias", "sinks", "norm.weight"))
        assert_close(after[key], x * (1 if kept else 0.9), rtol=0, atol=1e-5, msg=key)


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h", "lfm2_moe", "qwen3_next", "deepseek_v3"])
def test_lora_adapts_each_linear_layer_and_is_saved_merged(name, data, tmp_path):
    out, base = tmp_path / "out", tiny(name).model
    ours = run(tiny(name).folder, data, out, steps=3, lora_rank=1, eval_data=data, recompute=True)
    saved = load_peer(name, out)
    for key, before in base.state_dict().items():
        change = saved.state_dict()[key] - before
        if before.dim() == 2 and key.endswith(".weight") and ".layers." in key:
            assert torch.linalg.matrix_rank(change, atol=1e-5) == 1, key
        else:
            assert not change.any(), key
    with torch.no_grad():
        loss = sum(summed_loss(saved, ids) for ids in SEQUENCES) / ours.series("targets")[0]
    first, *_, last = ours.series("held_out_loss")
    assert loss.item() == pytest.approx(last, rel=1e-5) and last < first


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h", "lfm2_moe", "deepseek_v3"])
def test_bfloat16_gradients_stay_near_float32(name):
    def gradient(narrow):
        network = network_of(tiny(name))
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            loss = network(packed(SEQUENCES))
        loss.backward()
        return torch.cat([p.grad.flatten() for p in network.parameters() if p.requires_grad])

    assert 0.95 < torch.cosine_similarity(gradient(True), gradient(False), 0) < 1


@pytest.mark.parametrize("name", ["smollm3", "gpt_oss", "lfm2_moe", "qwen3_next", "deepseek_v3"])
def test_a_gguf_file_is_saved_in_the_layout_of_transformers(name, data, tmp_path):
    run(write_model(tiny(name)), data, tmp_path / "out", steps=1, learning_rate=1e-12)
    saved, ids = Tiny(tmp_path / "out", load_peer(name, tmp_path / "out")), SEQUENCES[1]
    assert_close(saved.logits(ids), tiny(name).logits(ids), rtol=0, atol=2e-4)


def test_mxfp4_experts_are_trained_and_saved_in_float32(data, tmp_path):
    base = variant("gpt_oss", intermediate_size=96)  # square, so a transpose would pass unrefused
    stored = weights(base.folder)
    for key, x in base.model.named_parameters():
        if key.endswith("_proj"):
            shape = len(x), x.shape[2], x.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, shape, dtype=torch.uint8)
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            del stored[key]
            x.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = write(base.config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    base.check(folder, backend="torch", device="cpu", context=128)
    run(folder, data, tmp_path / "out", steps=1, learning_rate=1e-12)
    assert_close(load_peer("gpt_oss", tmp_path / "out").state_dict(), base.model.state_dict())


WIDE = {  # so that each vector has enough elements to show its distribution
    "gpt_oss": dict(num_attention_heads=256, head_dim=2, num_local_experts=256),
    "nemotron_h": dict(mamba_num_heads=256, mamba_head_dim=1),
    "qwen3_next": dict(linear_num_value_heads=256, linear_value_head_dim=2),
    **{name: {} for name in ("lfm2_moe", "deepseek_v3", "mixtral", "olmo3")},
}


@pytest.mark.parametrize("name", WIDE)
def test_new_weights_are_distributed_as_in_transformers(name, tmp_path):
    config = copy.deepcopy(tiny(name).model.config)
    config.update(WIDE[name])
    config.save_pretrained(tmp_path)
    model = load_model(open_checkpoint(tmp_path, weights=False), random_weights=True)
    draw, levels = initial_weights(model.graph, model.config, 0), torch.tensor([0.1, 0.5, 0.9])
    torch.manual_seed(0)
    peer = model_class(ZOO[name][0]).from_config(config).state_dict()
    for weight in model.graph.find(Weight):
        ours, theirs = (x.flatten()[:20_000] for x in (draw(weight), peer[weight.name]))
        margin = (7 / len(theirs) ** 0.5 + 0.1) * theirs.std(correction=0).item() + 1e-6
        assert (ours.quantile(levels) - theirs.quantile(levels)).abs().max() < margin, weight.name
