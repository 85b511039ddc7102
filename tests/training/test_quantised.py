"""LoRA over frozen quantised weights, against the same run over their dequantised values."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import unpad
from tests.models.test_training import SEQUENCES, packed
from tests.support.batch_jobs import write_rows
from tests.support.gguf_models import write_model
from tests.support.zoo import tiny, variant
from tests.training.setups import metrics, run, weights
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, OptionError
from unpad.models import load_model
from unpad.models.quantising import quantise
from unpad.training import matmul, quantised, weight_files
from unpad.training.config import TrainConfig
from unpad.training.lora import Lora
from unpad.training.network import Network

LORA = {"lora_rank": 2, "steps": 3, "learning_rate": 2e-3}
ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in SEQUENCES])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that tiny matrices take several."""
    monkeypatch.setattr(matmul, "_BLOCK_ELEMENTS", 5000)
    monkeypatch.setattr(quantised, "_LOADED_ELEMENTS", 5000)
    monkeypatch.setattr(weight_files, "_PART_ELEMENTS", 5000)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantising_and_decoding_agree_with_ggml_to_the_bit(format):
    generator, kind = torch.Generator().manual_seed(0), gguf.GGMLQuantizationType[format.upper()]
    values = torch.randn(700, 96, generator=generator) * torch.logspace(-9, 3, 700)[:, None]
    values = values.bfloat16().float().numpy()  # so that there are ties
    values[7, :32], values[8, :2] = 0, (-9, 9)
    blocks = quantise(values, format)
    np.testing.assert_array_equal(blocks, gguf.quantize(values, kind))
    data, expected = torch.from_numpy(blocks), gguf.dequantize(blocks, kind)
    decoded = quantised.TORCH_DECODERS[format](data.view(2100, -1))  # as on a GPU
    np.testing.assert_array_equal(decoded.view(700, 96), expected)
    torch.set_num_threads(2)
    matrix = quantised.QuantisedMatrix(data, format, (700, 96))
    np.testing.assert_array_equal(matrix.rows(0, 700), expected)


@pytest.mark.parametrize(
    ("name", "stored", "quant"),
    [
        ("llama", "q5_1", None),
        ("qwen3_next", "q8_0", None),
        ("gpt2", None, "q4_0"),
        ("gpt_oss", None, "q4_0"),
        ("deepseek_v3", None, "q8_0"),
        ("nemotron_h", None, "q8_0"),
    ],
)
def test_the_run_is_that_over_the_dequantised_weights(name, stored, quant, data, tmp_path):
    base = write_model(tiny(name), quantise=stored) if stored else tiny(name).folder
    floats, ours, theirs = tmp_path / "floats", tmp_path / "ours", tmp_path / "theirs"
    options = {"quant": quant, "save_dtype": "float32"}
    run(base, data, floats, **options, **LORA | {"steps": 1, "learning_rate": 1e-30})
    found = run(base, data, ours, **options, **LORA)
    expected = run(floats, data, theirs, **LORA)
    assert any("stay quantised" in message for message in found.messages)
    for series in ("loss", "gradient_norm"):
        assert found.series(series) == pytest.approx(expected.series(series), rel=1e-4)
    assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-4)
    if stored:
        sources = load_model(open_checkpoint(base), for_saving=True).weights
        values = {weight.name: torch.tensor(it.to_float32()) for weight, it in sources.items()}
        assert_close(weights(floats), values, rtol=0, atol=1e-20)


def test_no_float_copy_of_a_matrix_is_held_or_saved_for_backward():
    model = load_model(open_checkpoint(write_model(tiny("mixtral"), quantise="q4_0")))
    config = TrainConfig("model", (), None, lora_rank=2)
    held = quantised.QuantisedWeights(model, config, torch.device("cpu"))
    sources, saved = model.weights, []
    network = Network(
        model.graph,
        lambda it: held.load(it) if it in held else torch.tensor(sources[it].to_float32()),
        lora=Lora(2, 4),
    )
    floats = [name for name, x in network.named_parameters() if x.dim() > 1 and not x.requires_grad]
    assert floats and all(name.endswith(".gate.weight") for name in floats)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        network(packed([[5, 6, 7]]))
    assert saved and all(x.dim() < 2 or min(x.shape) <= 6 for x in saved)


def test_the_folder_of_a_quant_run_resumes_and_opens_as_it_was_trained(data, tmp_path):
    base, whole, out = tiny("llama").folder, tmp_path / "whole", tmp_path / "out"
    options = LORA | {"quant": "q4_0", "resume": True}
    run(base, data, whole, **options)
    run(base, data, out, stop_after=1, **options)
    with pytest.raises(OptionError, match="--quant was q4_0"):
        run(base, data, out, **options | {"quant": "q8_0"})
    run(base, data, out, recompute=True, **options)
    assert_close(load_file(out / ADAPTER), load_file(whole / ADAPTER), rtol=0, atol=0)
    assert metrics(out) == metrics(whole) and not (out / "model.safetensors").exists()

    def logits(model, **arguments):
        with unpad.LLM(model, threads=1, kv_dtype="float32", context=128, **arguments) as llm:
            return llm.logits(SEQUENCES[1])

    found = logits(out)
    np.testing.assert_array_equal(found, logits(base, quant="q4_0", adapter=out / "adapter"))
    run(base, data, merged := tmp_path / "merged", save_dtype="float32", **options)
    # Inference also rounds activations to 8 bits, which costs far less than 4-bit weights do.
    error, rounding = (
        np.abs(it - logits(merged)).mean() for it in (found, logits(out / "adapter"))
    )
    assert error < rounding / 5


def test_dpo_over_quantised_weights_starts_from_its_reference_and_learns(checkpoint, tmp_path):
    rows = [{"prompt": "the cat", "chosen": " sat", "rejected": " ran on a mat"}]
    data, out = write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "out"
    ours = run(checkpoint("llama"), data, out, quant="q4_0", **LORA)
    first, *_, last = ours.series("loss")
    assert first == pytest.approx(np.log(2), abs=1e-5) and last < first - 0.01
    with unpad.LLM(checkpoint("llama"), threads=1, adapters={"tuned": out / "adapter"}) as llm:
        scores = [llm.score("the cat sat", adapter=name) for name in (None, "tuned")]
    assert scores[1][-1] > scores[0][-1]


def test_a_weight_that_is_not_finite_is_named(data, tmp_path):
    name = "model.layers.1.self_attn.q_proj.weight"
    base = variant("llama").edited(tensors=lambda it: it[name].put(7, np.nan))
    with pytest.raises(CheckpointError, match=name):
        run(base.folder, data, tmp_path / "out", quant="q4_0", **LORA)
