"""The trainer against transformers, which sees one sequence at a time."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import unpad
from tests.support.batch_jobs import write_rows
from tests.support.reference import run_reference
from tests.training.setups import CONFIGS, VOCAB_SIZE, config_of, id_rows, run, weights
from unpad.checkpoint import open_checkpoint
from unpad.errors import UnsupportedError
from unpad.graph import Builder, Graph, Weight, ops
from unpad.graph.ir import Op
from unpad.models import load_model
from unpad.nn.registry import kernel
from unpad.ragged import RaggedBatch
from unpad.training import head
from unpad.training.batches import Batch
from unpad.training.init import initial_weights
from unpad.training.network import Network

LENGTHS = [2, 3, 50, 9, 4]
load_peer = transformers.AutoModelForCausalLM.from_pretrained


def peer_loss(model, rows):
    """Summed over targets."""
    sequences = [torch.tensor([row["input_ids"]]) for row in rows]
    return sum(
        model(ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in sequences
    )


def batch_of(rows):
    sequences = [torch.tensor(row["input_ids"]) for row in rows]
    tokens = torch.cat(sequences)
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])
    offsets = torch.tensor([0, *map(len, sequences)]).cumsum(0).int()
    targets = positions.nonzero()[:, 0]
    return Batch(tokens, positions, offsets, targets - 1, tokens[targets])


def network_of(folder, edit=lambda graph: graph, **options):
    model = load_model(open_checkpoint(folder))
    return Network(
        edit(model.graph), lambda w: torch.tensor(model.weights[w].to_float32()), **options
    )


@pytest.mark.parametrize("kind", CONFIGS)
def test_packed_gradients_equal_transformers_under_its_names(checkpoint, kind):
    rows, peer = id_rows(LENGTHS), load_peer(checkpoint(kind))
    expected = peer_loss(peer, rows)
    expected.backward()
    for recompute in (False, True):
        network = network_of(checkpoint(kind), recompute=recompute)
        found = network(batch_of(rows))
        found.backward()
        assert_close(found, expected, rtol=1e-5, atol=0)
        assert network.state_dict().keys() == peer.state_dict().keys()
        ours = dict(network.named_parameters())
        assert ours.keys() == dict(peer.named_parameters()).keys()  # so tying is the same
        for name, parameter in peer.named_parameters():
            assert (ours[name].grad - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name


@pytest.mark.parametrize("kind", CONFIGS)
def test_ten_steps_follow_transformers_and_the_result_loads_in_both(checkpoint, kind, tmp_path):
    rows = id_rows([2, 19, 7])
    data, out = write_rows(tmp_path / "ids.jsonl", rows), tmp_path / "out"
    ours = run(checkpoint(kind), data, out, steps=10, warmup_steps=0, weight_decay=0.5)

    peer = load_peer(checkpoint(kind)).train()
    matrices = [p for name, p in peer.named_parameters() if p.dim() > 1 and "A_log" not in name]
    others = [p for p in peer.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, lr=3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, 0, 10)
    losses, norms = [], []
    for _ in range(10):
        mean = peer_loss(peer, rows) / 25
        mean.backward()
        losses.append(mean.item())
        norms.append(torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0).item())
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    assert max(norms) > 1 and losses[-1] < losses[0] - 0.3
    assert ours.series("loss") == pytest.approx(losses, rel=1e-4)
    assert ours.series("gradient_norm") == pytest.approx(norms, rel=1e-3)

    saved, report = load_peer(out, output_loading_info=True)
    assert not any(report.values())
    assert_close(peer_loss(saved, rows), peer_loss(peer, rows), rtol=1e-4, atol=0)
    ids = rows[1]["input_ids"]
    with unpad.LLM(str(out), kv_dtype="float32", threads=1, context=64) as llm:
        logits = torch.tensor(llm.logits([ids])[0])
    assert_close(logits, saved(torch.tensor([ids])).logits[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_accumulated_passes_give_the_same_update(checkpoint, kind, tmp_path):
    rows = id_rows(LENGTHS)
    data = write_rows(tmp_path / "ids.jsonl", rows)
    whole = run(checkpoint(kind), data, tmp_path / "a", steps=2)
    parts = run(checkpoint(kind), data, tmp_path / "b", steps=2, micro_batch_tokens=10)
    assert parts.series("targets") == [63, 63]
    first = peer_loss(load_peer(checkpoint(kind)), rows).item() / 63
    assert parts.series("loss")[0] == pytest.approx(first, rel=1e-5)
    assert parts.series("gradient_norm") == pytest.approx(whole.series("gradient_norm"), rel=1e-4)
    assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=1e-4)


def test_the_short_last_step_of_an_epoch_counts_in_full(checkpoint, tmp_path):
    same = id_rows([10]) * 5
    data = write_rows(tmp_path / "ids.jsonl", same)
    ours = run(checkpoint("llama"), data, tmp_path / "a", batch_tokens=40, learning_rate=1e-12)
    assert ours.series("targets") == [36, 9]
    assert ours.series("gradient_norm")[1] == pytest.approx(ours.series("gradient_norm")[0], 1e-4)


@pytest.mark.parametrize("kind", CONFIGS)
def test_lora_changes_every_projection_alone_and_is_saved_merged(checkpoint, kind, tmp_path):
    rows = id_rows([9, 5])
    data, out = write_rows(tmp_path / "ids.jsonl", rows), tmp_path / "out"
    ours = run(checkpoint(kind), data, out, steps=4, lora_rank=1, eval_data=data, recompute=True)
    before, after = weights(checkpoint(kind)), weights(out)
    for name in before:
        change = after[name] - before[name]
        if name.endswith(("proj.weight", "c_attn.weight", "c_fc.weight")):
            assert torch.linalg.matrix_rank(change, atol=1e-5) == 1, name
        else:
            assert not change.any(), name
    held_out = ours.series("held_out_loss")
    assert held_out[-1] < held_out[0]
    assert peer_loss(load_peer(out), rows).item() / 12 == pytest.approx(held_out[-1], rel=1e-5)


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("kind", CONFIGS)
def test_bfloat16_stays_near_float32(checkpoint, kind, lora_rank, tmp_path):
    load_peer(checkpoint(kind), dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "ids.jsonl", id_rows([9, 5]))
    wide, narrow = (
        run(tmp_path / "base", data, tmp_path / dtype, steps=3, dtype=dtype, lora_rank=lora_rank)
        for dtype in ("float32", "bfloat16")
    )
    assert narrow.series("loss") != wide.series("loss")
    assert narrow.series("loss") == pytest.approx(wide.series("loss"), rel=1e-2)


def test_dropout_acts_in_training_only(checkpoint):
    batch, plain = batch_of(id_rows([20])), network_of(checkpoint("gpt2"))
    for key in ("resid_pdrop", "attn_pdrop"):
        network = network_of(checkpoint("gpt2", **{key: 0.3}))
        assert network(batch) != network(batch)
        assert network.eval()(batch) == plain(batch)


def test_recomputation_keeps_few_activations_and_the_same_dropout(checkpoint):
    def measure(recompute):
        network = network_of(checkpoint("gpt2", attn_pdrop=0.3), recompute=recompute)
        sizes = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            total = network(batch_of(id_rows([100, 100])))
        total.backward()
        return sum(sizes), [parameter.grad for parameter in network.parameters()]

    (kept, expected), (fewer, found) = measure(False), measure(True)
    assert fewer < kept / 4
    assert_close(found, expected)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_logits_never_exist_for_all_tokens(monkeypatch, cap):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * VOCAB_SIZE)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 4, requires_grad=True) for rows in (100, VOCAB_SIZE)]
    targets = torch.randint(VOCAB_SIZE, (100,))
    with Largest() as largest:
        found = head.cross_entropy_sum(*inputs, targets, cap)
        gradients = torch.autograd.grad(found / 3, inputs)
    logits = inputs[0] @ inputs[1].T
    logits = cap * (logits / cap).tanh() if cap else logits
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    assert 7 * VOCAB_SIZE <= largest.size < 8 * VOCAB_SIZE
    assert_close((found, gradients), (expected, torch.autograd.grad(expected / 3, inputs)))


def test_ops_outside_the_tested_architectures_follow_the_reference():
    g = Builder()
    x = g.embed("table", 40, 16)
    first, second = g.split_heads(g.scale_by("factor", x), 4, 2)
    x = g.gate("silu", g.linear("gate", first, 1), g.head_norm(None, second, 1e-5, 4))
    graph = g.head("head", g.rms_norm("norm", x, 1e-5, offset=1), 40, tied=False, cap=3.0)
    torch.manual_seed(0)
    network, rows = Network(graph, lambda weight: torch.randn(weight.shape)), id_rows([7, 4])
    batch, named = batch_of(rows), dict(network.named_parameters())
    logits = run_reference(graph, named, RaggedBatch.of([row["input_ids"] for row in rows]))
    expected = torch.nn.functional.cross_entropy(logits[batch.output_rows], batch.targets)
    assert_close(network(batch) / 9, expected)
    assert not named["factor"].requires_grad


def test_a_new_op_with_a_loss_of_its_own_needs_one_kernel(checkpoint):
    @dataclass(frozen=True)
    class Taxed(Op):
        pass

    def edit(graph):
        return Graph(tuple(replace(n, op=Taxed()) if n.op == ops.Add() else n for n in graph.nodes))

    with pytest.raises(UnsupportedError, match="Taxed has no reference kernel"):
        network_of(checkpoint("mamba"), edit)
    kernel(Taxed, "train")(lambda op, ctx, a, b: (a + b, a.new_tensor(5.0)))
    batch = batch_of(id_rows([6]))
    taxed = network_of(checkpoint("mamba"), edit, recompute=True)(batch)
    assert_close(taxed, network_of(checkpoint("mamba"))(batch) + 10)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"hidden_size": 256, "attention_bias": True}),
        ("gpt2", {"n_embd": 256}),
        ("mamba", {"hidden_size": 256, "rescale_prenorm_residual": True, "use_bias": True}),
        ("mamba", {"hidden_size": 256, "time_step_init_scheme": "constant"}),
        ("mamba2", {"hidden_size": 256, "num_heads": 512, "head_dim": 1}),
    ],
)
def test_new_weights_are_distributed_as_in_transformers(kind, changes, tmp_path):
    config = config_of(kind, **changes)
    settings = json.loads(config.to_json_string(use_diff=False))
    del settings["initializer_range"]  # the default differs by family
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = load_model(
        open_checkpoint(tmp_path / "config.json", weights=False), random_weights=True
    )
    draw = initial_weights(model.graph, model.config, 0)
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    levels = torch.tensor([0.01, 0.25, 0.5, 0.75, 0.99])
    for weight in model.graph.find(Weight):
        ours, theirs = (x.flatten()[:20_000] for x in (draw(weight), peer[weight.name]))
        margin = 7 * theirs.std().item() / len(theirs) ** 0.5 + 0.1 * theirs.std().item() + 1e-6
        assert (ours.quantile(levels) - theirs.quantile(levels)).abs().max() < margin, weight.name
