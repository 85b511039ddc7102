import sys

import pytest

from benchmarks.__main__ import main
from benchmarks.models import MODELS, Shape
from benchmarks.tasks import needed_operations
from benchmarks.workloads import WORKLOADS, select
from benchmarks.workspace import Workspace, run


def test_one_token_multiplies_every_weight_of_smollm2_once():
    parameters, norms = 134_515_008, 61 * 576  # as transformers counts them
    matrices, attention = needed_operations(MODELS["135m"].shape, rows=1, outputs=1)
    assert matrices == 2 * (parameters - norms)
    assert attention == 30 * 4 * 576


def test_rows_without_logits_need_only_keys_and_values_from_the_last_block():
    shape = Shape(8, 16, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    one, ten = (needed_operations(shape, rows, outputs=1) for rows in (1, 10))
    assert ten[0] - one[0] == 9 * 2 * (2 * 4 * 8)
    assert ten[1] == 10 * one[1]


def test_workloads_have_unique_names_and_are_chosen_by_pattern():
    assert len({workload.name for workload in WORKLOADS}) == len(WORKLOADS)
    chosen = select(["decode-1.7b-q?_0", "decode-1.7b-q4_0"])
    assert [workload.name for workload in chosen] == ["decode-1.7b-q8_0", "decode-1.7b-q4_0"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["decod*x"], "no workload matches"),
        (["perplexity-*"], "--text"),
        (["embed-*", "transcribe-*"], "need --questions, --clips"),
        (["embed-*", "--questions", __file__], "each line must be JSON"),
        (["transcribe-*", "--clips", __file__], "is not a folder"),
        (["transcribe-*", "--clips", "."], "metadata.csv is missing"),
        (["--make", "7b-q8_0"], "unknown model"),
        (["--make", "135m-bf16", "--llama-cpp", "."], "not a llama.cpp source tree"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(arguments, cause, tmp_path, capsys):
    assert main([*arguments, "--work-dir", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_interrupted_file_is_not_cached(tmp_path):
    target = tmp_path / "model.gguf"
    with pytest.raises(KeyboardInterrupt), Workspace(tmp_path).creating(target) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_peers_do_not_inherit_thread_settings(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    assert "OMP_WAIT_POLICY" not in run(sys.executable, "-c", "import os; print(*os.environ)")
