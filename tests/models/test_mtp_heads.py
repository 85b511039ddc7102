"""Finding an MTP head in a checkpoint, and saying why there is none."""

import numpy as np
import pytest
import torch

from tests.support.gguf_models import write_model
from tests.support.mtp import NAMES, headed
from tests.support.reference import run_reference
from tests.support.zoo import random_ids, tiny
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import mtp
from unpad.models import load_model
from unpad.ragged import RaggedBatch


def load(source, use="required", **arguments):
    return load_model(open_checkpoint(source), mtp=use, **arguments)


def as_published(tensors):
    """Inside a multimodal model, and with a tensor for each expert."""
    for name in list(tensors):
        values, module = tensors.pop(name), name.rpartition(".")[0]
        if name.endswith("experts.gate_up_proj"):
            for expert, both in enumerate(values):
                for part, half in zip(("gate", "up"), np.split(both, 2), strict=True):
                    tensors[f"{module}.{expert}.{part}_proj.weight"] = half
        elif name.endswith("experts.down_proj"):
            tensors |= {f"{module}.{n}.down_proj.weight": rows for n, rows in enumerate(values)}
        else:
            tensors[name.replace("model.", "model.language_model.", 1)] = values


@pytest.mark.parametrize("form", ["folder", "published", "gguf"])
@pytest.mark.parametrize("name", [*NAMES, "qwen3_next"])
def test_the_head_has_the_logits_of_transformers_layers(name, form):
    peer = headed(name)
    if form == "published":
        source = peer.edited(lambda c: c.pop("mtp_num_hidden_layers"), as_published).folder
    else:
        source = peer.gguf() if form == "gguf" else peer.folder
    model, sequences = load(source), [random_ids(9), random_ids(5)]
    weights = {weight.name: torch.tensor(it.to_float32()) for weight, it in model.weights.items()}
    with torch.no_grad():
        found = run_reference(mtp.for_training(model.graphs), weights, RaggedBatch.of(sequences))
        rows = torch.cat([peer.head(peer.model, ids, peer.hidden(ids)) for ids in sequences])
        np.testing.assert_allclose(found, peer.model.lm_head(rows), atol=2e-5)


def test_a_declared_head_that_the_file_lacks_is_missed_only_when_it_is_required(caplog):
    def declare(metadata, tensors):
        metadata |= {"block_count": 4, "nextn_predict_layers": 1}
        metadata["attention.recurrent_layers"].append(False)

    folder = tiny("qwen3_5").edited(lambda config: config.update(mtp_num_hidden_layers=1)).folder
    for source, names in ((folder, "mtp"), (write_model(tiny("qwen3_5"), edit=declare), "nextn")):
        assert "mtp" not in load(source, "optional").graphs
        with pytest.raises(CheckpointError, match=f"has no MTP head: it holds no .*{names}"):
            load(source)
    assert "mtp" not in load(tiny("llama").folder, "optional").graphs
    with pytest.raises(UnsupportedError, match="has no MTP head: it is a llama"):
        load(tiny("llama").folder)
    assert not caplog.records


def own_output_matrix(metadata, tensors):
    tensors["blk.3.nextn.shared_head_head.weight"] = tensors["output.weight"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda m: m.edited(None, lambda t: t.pop("mtp.fc.weight")).folder, "lacks .* mtp.fc"),
        (lambda m: m.edited(lambda c: c.update(mtp_num_hidden_layers=2)).folder, "layers = 2"),
        (lambda m: m.edited(lambda c: c.update(mtp_num_hidden_layers="a")).folder, "whole number"),
        (lambda m: m.gguf(lambda _, t: t.pop("blk.3.attn_q.weight")), "lacks .* blk.3.attn_q"),
        (lambda m: m.gguf(own_output_matrix), "shared_head_head.* no use"),
    ],
)
def test_an_unusable_head_is_refused_or_else_left_out_with_a_warning(make, reason, caplog):
    source = make(headed("qwen3_5"))
    with pytest.raises((CheckpointError, UnsupportedError), match=reason):
        load(source)
    assert "mtp" not in load(source, "optional").graphs
    assert "The MTP head is left out" in caplog.text


def test_a_head_is_loaded_only_on_request_and_a_random_one_only_if_required():
    folder = headed("qwen3_5").folder
    assert "mtp" in load(folder, "optional").graphs and "mtp" not in load(folder, "skip").graphs
    assert not any(weight.name.startswith("mtp.") for weight in load(folder, "skip").weights)
    assert "mtp" in load(folder, random_weights=True).graphs
    assert "mtp" not in load(folder, "optional", random_weights=True).graphs
