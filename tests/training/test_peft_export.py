"""The adapter that a LoRA run writes, as the PEFT library and unpad load it, and --save-dtype."""

import copy
import errno
import json
import os
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import unpad
from tests.models.test_training import SEQUENCES, summed_loss
from tests.support.batch_jobs import write_rows
from tests.support.gguf_models import write_model
from tests.support.vision_zoo import seeing
from tests.support.zoo import Tiny, tiny
from tests.training.setups import CHATML, metrics, run, save_tokenizer, weights
from unpad.errors import CheckpointError, OptionError

FAMILIES = ["llama", "gpt2", "bloom", "phi3", "mixtral", "granite", "qwen3_next", "deepseek_v3"]
TOWERS = ["idefics3", "gemma3", "qwen3_5_moe"]
LORA = {"lora_rank": 2, "lora_alpha": 3, "steps": 2, "learning_rate": 0.02}
IDS = SEQUENCES[1]


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in SEQUENCES])


def adapter(out):
    return load_file(out / "adapter/adapter_model.safetensors")


def with_peft(model, out):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")  # of missing tensors, or unknown settings
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), out / "adapter")


def check(base, out, ours, adapted=None):
    """PEFT has the run's last loss, and the logits of unpad with the adapter and once merged."""
    adapted = Tiny(out, adapted or with_peft(base.model, out))
    with torch.no_grad():
        loss = sum(summed_loss(adapted.model, ids) for ids in SEQUENCES) / ours.series("targets")[0]
    assert loss.item() == pytest.approx(ours.series("held_out_loss")[-1], rel=1e-5)
    assert np.abs(adapted.logits(IDS) - base.logits(IDS)).max() > 0.05
    for folder in (out, out / "adapter"):
        adapted.check(folder, length=20, context=64)


@pytest.mark.parametrize("name", FAMILIES)
def test_peft_loads_the_adapter_to_the_same_logits(name, data, tmp_path):
    ours = run(tiny(name).folder, data, tmp_path / "out", eval_data=data, **LORA)
    check(tiny(name), tmp_path / "out", ours)
    assert not any("PEFT" in message for message in ours.messages)


@pytest.mark.parametrize("name", TOWERS)
def test_a_multimodal_model_gets_the_adapter_in_its_text_model(name, data, tmp_path):
    base, out = seeing(name), tmp_path / "out"
    ours = run(base.folder, data, out, eval_data=data, **LORA)
    check(base, out, ours)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_an_adapter_trained_on_a_gguf_file_fits_the_original(name, data, tmp_path):
    ours = run(write_model(tiny(name)), data, tmp_path / "out", eval_data=data, **LORA)
    check(tiny(name), tmp_path / "out", ours)


@pytest.mark.parametrize("name", ["mamba", "nemotron_h"])
def test_a_mamba_run_names_the_modules_that_peft_can_adapt(name, data, tmp_path):
    base, out = tiny(name), tmp_path / "out"
    ours = run(base.folder, data, out, eval_data=data, **LORA)
    with pytest.raises(ValueError, match="out_proj"):
        with_peft(base.model, out)
    unnamed = copy.deepcopy(base.model)
    unnamed.config.model_type = ""  # only that check stands in the way of merging
    check(base, out, ours, with_peft(unnamed, out).merge_and_unload())

    (modules,) = (it.split()[-1] for it in ours.messages if "--lora-modules" in it)
    ours = run(base.folder, data, out, eval_data=data, lora_modules=modules, overwrite=True, **LORA)
    check(base, out, ours)


def test_the_adapter_stops_at_the_end_of_turn_that_it_learned(checkpoint, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama")).save_pretrained(base)
    save_tokenizer(base, template=None)
    data = write_rows(tmp_path / "chat.jsonl", [{"user": "the cat", "assistant": "sat"}])
    run(base, data, out, chat_template=CHATML, save_dtype="none", **LORA)
    assert sorted(os.listdir(out)) == ["adapter", "loss.png", "metrics.jsonl", "training.json"]
    for folder in (out, out / "adapter"):
        with unpad.LLM(folder, threads=1) as llm:
            result = llm.chat([{"role": "user", "content": "a"}], logit_bias={3: 100})
        assert result.finish_reason == "stop" and result.usage.completion_tokens == 1
    run(base, data, out, chat_template=CHATML, overwrite=True, steps=1)
    assert not (out / "adapter").exists()


@pytest.mark.parametrize(("dtype", "lora_rank"), [("bfloat16", None), ("float16", 2)])
def test_16_bit_checkpoints_resume_to_the_rounded_result(
    checkpoint, pairs, tmp_path, dtype, lora_rank
):
    model, wide, out = checkpoint("gpt2"), tmp_path / "wide", tmp_path / "out"
    options = {"steps": 4, "batch_tokens": 60, "lora_rank": lora_rank, "resume": True}
    run(model, pairs, wide, **options)
    for stop, saved in ((1, dtype), (2, None), (3, dtype), (None, dtype)):
        run(model, pairs, out, stop_after=stop, save_dtype=saved, **options)
        assert json.loads((out / "config.json").read_text())["dtype"] == (saved or "float32")
    assert metrics(out) == metrics(wide)
    for read in (weights, adapter) if lora_rank else (weights,):
        rounded = {name: x.to(getattr(torch, dtype)) for name, x in read(wide).items()}
        assert_close(read(out), rounded, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == getattr(torch, dtype)


@pytest.mark.parametrize(
    ("dtype", "rate", "is_lost"),
    [("bfloat16", 4e-5, True), ("bfloat16", 1e-3, False), ("float16", 4e-5, False)],
)
def test_a_type_that_rounds_the_training_away_gets_a_warning(data, tmp_path, dtype, rate, is_lost):
    base = tiny("llama").folder
    ours = run(base, data, tmp_path / "out", steps=4, learning_rate=rate, save_dtype=dtype)
    before, after = (weights(it)["lm_head.weight"] for it in (base, tmp_path / "out"))
    assert ((before.to(after.dtype) == after).float().mean() > 0.5) == is_lost
    assert any("round most of the training away" in it for it in ours.messages) == is_lost


def test_a_weight_too_large_for_float16_is_named(data, tmp_path):
    base = tiny("llama").edited(tensors=lambda it: it["model.norm.weight"].fill(1e5))
    with pytest.raises(OptionError, match=r"model\.norm\.weight .* --save-dtype bfloat16"):
        run(base.folder, data, tmp_path / "out", save_dtype="float16", **LORA)
    assert not list((tmp_path / "out").rglob("*.safetensors"))


@pytest.mark.parametrize("save_dtype", [None, "none"])
def test_a_failure_between_renames_loses_nothing(data, tmp_path, monkeypatch, save_dtype):
    model, options = tiny("llama").folder, LORA | {"save_every": 1, "save_dtype": save_dtype}
    replace, renames, failing = Path.replace, [], None

    def counted(source, target):
        if target.suffix == ".safetensors":
            renames.append(target)
            if len(renames) == failing:
                raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", counted)
    run(model, data, whole := tmp_path / "whole", **options)
    assert len(renames) == (3 if save_dtype else 5)
    for failing in range(1, len(renames) + 1):
        renames.clear()
        with pytest.raises(CheckpointError, match="Input/output"):
            run(model, data, out := tmp_path / str(failing), **options)
        run(model, data, out, resume=True, **options)
        for read in (adapter,) if save_dtype else (adapter, weights):
            assert_close(read(out), read(whole), rtol=0, atol=0)
    with pytest.raises(OptionError, match="only the adapter"):
        run(model, data, whole, resume=True, **LORA, save_dtype=None if save_dtype else "none")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 2, "lora_modules": "q_proj,query"}, "'query'.* down_proj, gate_proj"),
        ({"lora_modules": "q_proj"}, "--lora-modules needs --lora-rank"),
        ({"quant": "q4_0"}, "--quant needs --lora-rank"),
        ({"save_dtype": "none"}, "needs --lora-rank"),
        ({"lora_rank": 2, "quant": "q8_0", "mtp_weight": 1}, "no MTP head"),
    ],
)
def test_options_that_do_not_fit_are_refused(data, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        run(tiny("llama").folder, data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
