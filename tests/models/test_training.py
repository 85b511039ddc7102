"""Packed training of each entry of the zoo, against transformers on one sequence at a time."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support.batch_jobs import write_rows
from tests.support.zoo import ZOO, Tiny, model_class, random_ids, tiny
from tests.training.setups import run
from unpad.checkpoint import open_checkpoint
from unpad.graph import Weight
from unpad.models import load_model
from unpad.training.batches import Batch
from unpad.training.init import initial_weights
from unpad.training.network import Network

SEQUENCES = [random_ids(length) for length in (4, 70, 2, 7)]  # one is longer than any window


def network_of(model, **options):
    loaded = load_model(open_checkpoint(model.folder))
    return Network(loaded.graph, lambda w: torch.tensor(loaded.weights[w].to_float32()), **options)


def packed(sequences):
    tokens = torch.tensor([token for ids in sequences for token in ids])
    positions = torch.cat([torch.arange(len(ids)) for ids in sequences])
    offsets = torch.tensor([0, *map(len, sequences)]).cumsum(0).int()
    targets = positions.nonzero()[:, 0]
    return Batch(tokens, positions, offsets, targets - 1, tokens[targets])


def assert_same_gradients(network, peer):
    ours = {name: p for name, p in network.named_parameters() if p.requires_grad}
    assert ours.keys() == dict(peer.named_parameters()).keys()
    scale = max(parameter.grad.norm() for parameter in peer.parameters())
    for name, parameter in peer.named_parameters():
        error = (ours[name].grad - parameter.grad).norm()
        assert error <= 2e-4 * parameter.grad.norm() + 1e-6 * scale, name


def summed_loss(peer, ids):
    logits = peer(torch.tensor([ids]), use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="sum")


@pytest.mark.parametrize("name", ZOO)
def test_packed_gradients_are_those_of_separate_sequences(name):
    peer, network = copy.deepcopy(tiny(name).model), network_of(tiny(name), recompute=True).eval()
    expected, found = sum(summed_loss(peer, ids) for ids in SEQUENCES), network(packed(SEQUENCES))
    (expected + found).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(network, peer)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "granite"])
def test_each_router_is_balanced_over_each_sequence(name):
    model = tiny(name).edited(lambda config: config.update(router_aux_loss_coef=0.5))
    peer, network = copy.deepcopy(model.model), network_of(model).train()
    expected = 0
    for ids in SEQUENCES:
        scores = peer(torch.tensor([ids]), use_cache=False, output_router_logits=True).router_logits
        counts = scores[0].shape[1], peer.config.num_experts_per_tok
        balance = sum(load_balancing_loss_func((layer,), *counts) for layer in scores) / len(scores)
        expected += summed_loss(peer, ids) + 0.5 * balance * (len(ids) - 1)
    found = network(packed(SEQUENCES))
    (expected + found).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(network, peer)


@pytest.mark.parametrize("name", ZOO)
def test_a_trained_model_loads_in_transformers(name, tmp_path):
    data = write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in SEQUENCES])
    run(tiny(name).folder, data, tmp_path / "out", steps=2, warmup_steps=0, learning_rate=1e-3)
    saved, report = model_class(ZOO[name][0]).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        assert summed_loss(saved, SEQUENCES[1]) < 0.97 * summed_loss(tiny(name).model, SEQUENCES[1])
    Tiny(tmp_path / "out", saved).check(length=50)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "gemma3", "granite"])
def test_new_weights_are_distributed_as_in_transformers(name):
    loaded = load_model(open_checkpoint(tiny(name).folder))
    draw = initial_weights(loaded.graph, loaded.config, seed=0)
    theirs = transformers.AutoModelForCausalLM.from_config(tiny(name).model.config).state_dict()
    for weight in loaded.graph.find(Weight):
        ours, expected = draw(weight), theirs[weight.name]
        if expected.min() == expected.max():
            assert torch.equal(ours, expected), weight.name
        elif ours.numel() > 500:
            np.testing.assert_allclose(ours.std(), expected.std(), rtol=0.2, err_msg=weight.name)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("mamba", {"causal_conv", "selective_scan"}),
        ("granite", {"causal_conv", "mamba2_scan", "gated_norm", "attention"}),
        ("qwen3_5", {"causal_conv", "gated_delta_rule", "attention"}),
    ],
)
def test_training_uses_the_fast_kernels_and_not_the_reference(name, operators):
    network = network_of(tiny(name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(packed(SEQUENCES))
    assert {event.name for event in profile.events()} >= {f"unpad::{op}" for op in operators}
