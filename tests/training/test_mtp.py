"""Training a model together with its MTP head."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support.batch_jobs import write_rows
from tests.support.mtp import NAMES, Head, Headed, headed
from tests.support.zoo import tiny
from tests.training.setups import id_rows, metrics, run, weights
from unpad.checkpoint import open_checkpoint
from unpad.errors import OptionError, UnsupportedError
from unpad.models import load_model

ROWS = id_rows([2, 19, 7])


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "ids.jsonl", ROWS)


def peer_losses(peer):
    """The model's and the head's mean loss, with each sequence alone."""
    total = 0
    for ids in (row["input_ids"] for row in ROWS):
        hidden = peer.hidden(ids)
        both = hidden, peer.head(peer.model, ids, hidden)
        targets = torch.tensor(ids[1:])
        total += torch.stack(
            [cross_entropy(peer.model.lm_head(x[:-1]), targets, reduction="sum") for x in both]
        )
    return total / sum(len(row["input_ids"]) - 1 for row in ROWS)


@pytest.mark.parametrize("name", NAMES)
def test_packed_steps_follow_transformers_layers_and_the_result_loads(name, data, tmp_path):
    start = headed(name).edited(lambda config: config.update(router_aux_loss_coef=0.0))
    out, settings = tmp_path / "out", {"schedule": "constant", "recompute": name == "qwen3_5"}
    ours = run(start.folder, data, out, steps=2, mtp_weight=0.4, max_grad_norm=0, **settings)

    peer = copy.deepcopy(headed(name))
    parameters = [*peer.model.parameters(), *peer.head.parameters()]
    optimiser = torch.optim.AdamW(parameters, 3e-3, weight_decay=0)
    for entry in ours.entries:
        loss, mtp_loss = peer_losses(peer)
        (loss + 0.4 * mtp_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, torch.inf)
        found = entry["loss"], entry["mtp_loss"], entry["gradient_norm"]
        assert found == pytest.approx((loss.item(), mtp_loss.item(), norm.item()), rel=2e-4)
        optimiser.step()
        optimiser.zero_grad()

    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    head = Head(model)
    head.load_state_dict({k[4:]: v for k, v in weights(out).items() if k.startswith("mtp.")})
    with torch.no_grad():
        np.testing.assert_allclose(peer_losses(Headed(out, model, head)), peer_losses(peer), 1e-3)
    assert "mtp" in load_model(open_checkpoint(out), mtp="required").graphs


@pytest.mark.parametrize("start", ["config", "lora"])
def test_a_new_head_learns_and_resumes_to_the_same_bits(start, data, tmp_path):
    folder = tiny("qwen3_5").folder
    model, options = folder / "config.json", {"steps": 3, "mtp_weight": 1.0, "eval_data": data}
    if start == "lora":
        model, options = folder, options | {"lora_rank": 2}
    whole = run(model, data, tmp_path / "a", **options)
    first, *_, last = whole.series("held_out_mtp_loss")
    assert last < first - 0.5
    assert json.loads((tmp_path / "a/config.json").read_text())["mtp_num_hidden_layers"] == 1

    run(model, data, tmp_path / "b", stop_after=1, **options)
    with pytest.raises(OptionError, match=r"--mtp-weight was 1\.0"):
        run(model, data, tmp_path / "b", resume=True, **options | {"mtp_weight": 0.5})
    run(model, data, tmp_path / "b", resume=True, **options)
    assert metrics(tmp_path / "b") == metrics(tmp_path / "a")
    expected, found = weights(tmp_path / "a"), weights(tmp_path / "b")
    assert all(found[name].equal(tensor) for name, tensor in expected.items())
    assert found["mtp.norm.weight"].any()  # it starts at zero, and has no adapter


def test_a_run_from_before_there_were_heads_resumes_without_one(data, tmp_path):
    folder, out = headed("qwen3_5").folder, tmp_path / "out"
    begun = run(folder, data, out, steps=2, stop_after=1)
    assert any("MTP head is left out" in message for message in begun.messages)
    record = json.loads((out / "training.json").read_text())
    del record["run"]["--mtp-weight"]
    (out / "training.json").write_text(json.dumps(record))
    assert run(folder, data, out, steps=2, resume=True).summary.finished
    assert not any(name.startswith("mtp.") for name in weights(out))


def test_a_head_is_refused_for_other_architectures_and_for_no_weight(data, tmp_path):
    with pytest.raises(UnsupportedError, match="no MTP head: it is a llama"):
        run(tiny("llama").folder, data, tmp_path / "out", mtp_weight=0.3)
    with pytest.raises(OptionError, match="--mtp-weight must be a positive number"):
        run(tiny("qwen3_5").folder, data, tmp_path / "out", mtp_weight=0.0)
    assert not (tmp_path / "out").exists()
