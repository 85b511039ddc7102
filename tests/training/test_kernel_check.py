"""The trainer's check of a GPU's kernels, here turned on for the CPU's."""

import json

import pytest
import torch

from tests.training.setups import id_rows, run
from unpad.errors import UnsupportedError
from unpad.nn import kernel_check, ops

SHARED = list(range(4, 40))


@pytest.fixture
def train(checkpoint, tmp_path):
    def train(kind, name, shared=(), **options):
        rows = [{"input_ids": [*shared, *row["input_ids"]]} for row in id_rows([9, 5, 7])]
        (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return run(checkpoint(kind), data, tmp_path / name, steps=2, **options).series("loss")

    return train


@pytest.mark.parametrize(
    ("kind", "options", "calls"),
    [
        ("llama", {"dtype": "bfloat16", "shared": SHARED}, ["attention"]),
        ("mamba2", {"recompute": True}, ["causal_conv", "mamba2_scan", "gated_norm"]),
    ],
)
def test_each_distinct_call_is_checked_once_and_no_bit_changes(
    kind, options, calls, train, monkeypatch
):
    expected, checked, check = train(kind, "unchecked", **options), [], kernel_check._check
    monkeypatch.setattr(kernel_check, "DEVICES", {"cpu"})
    monkeypatch.setattr(kernel_check, "_check", lambda op, x: (checked.append(op), check(op, x)))
    assert train(kind, "checked", **options) == expected
    assert checked == calls


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_stops_the_run_before_any_update(factor, train, monkeypatch, tmp_path):
    def wrong(*arguments, backward=ops.attention_backward._backend_fns["cpu"]):
        dq, dk, dv = backward(*arguments)
        return [dq, dk * factor, dv]

    monkeypatch.setattr(kernel_check, "DEVICES", {"cpu"})
    monkeypatch.setitem(ops.attention_backward._backend_fns, "cpu", wrong)
    with pytest.raises(UnsupportedError, match=r"attention kernel is wrong .* gradient of k"):
        train("llama", "out")
    assert not list((tmp_path / "out").glob("*.safetensors"))
