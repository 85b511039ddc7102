"""What a run leaves in its folder, and going on from it."""

import errno
import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support.batch_jobs import write_rows
from tests.training.setups import CHATML, CONFIGS, metrics, run, save_tokenizer, weights
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, DataError, MemoryBudgetError, NumericalError, OptionError
from unpad.text import load_tokenizer
from unpad.training import folder as folders
from unpad.training.config import TrainConfig

SHORT = {"steps": 6, "batch_tokens": 100, "holdout": 0.2, "eval_every": 2}
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_stopped_run_resumes_to_the_same_bits(checkpoint, pairs, tmp_path, lora_rank):
    model, options = checkpoint("gpt2", resid_pdrop=0.1), SHORT | {"lora_rank": lora_rank}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run(model, pairs, whole, **options)
    for stop in (2, 5, None):
        summary = run(model, pairs, broken, resume=True, stop_after=stop, **options).summary
        assert (summary.steps, summary.finished) == (stop or 6, stop is None)
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert metrics(broken) == metrics(whole)
    assert sorted(os.listdir(broken)) == sorted(os.listdir(whole))
    assert "already finished" in run(model, pairs, broken, resume=True, **options).messages[-1]


def test_a_full_disk_at_any_write_loses_nothing(checkpoint, pairs, tmp_path, monkeypatch):
    model, options = checkpoint("llama"), {"steps": 3, "batch_tokens": 40, "save_every": 1}
    replace, renames, failing = Path.replace, [], None

    def counted(source, target):
        renames.append(target)
        if len(renames) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", counted)
    run(model, pairs, tmp_path / "whole", **options)
    assert len(renames) > 10
    for failing in range(1, len(renames) + 1):
        renames.clear()
        out = tmp_path / str(failing)
        with pytest.raises(CheckpointError, match="No space"):
            run(model, pairs, out, **options)
        run(model, pairs, out, resume=True, **options)
        assert_close(weights(out), weights(tmp_path / "whole"), rtol=0, atol=0)
        assert metrics(out) == metrics(tmp_path / "whole")


@pytest.mark.parametrize("steps", [4, 6])
def test_divergence_keeps_the_last_good_checkpoint(checkpoint, pairs, tmp_path, monkeypatch, steps):
    model, options = checkpoint("gpt2"), {"steps": steps, "batch_tokens": 60, "save_every": 1}
    monkeypatch.setattr(
        TrainConfig, "learning_rate_at", lambda _, at, steps: 1e30 if at > 2 else 1e-3
    )
    run(model, pairs, tmp_path / "good", stop_after=3, **options)
    with pytest.raises(NumericalError, match="checkpoint of step 3 is intact"):
        run(model, pairs, tmp_path / "out", **options)
    assert_close(weights(tmp_path / "out"), weights(tmp_path / "good"), rtol=0, atol=0)


def test_a_folder_is_never_overwritten_unasked(checkpoint, pairs, tmp_path):
    model, out = checkpoint("llama"), tmp_path / "out"
    shutil.copytree(checkpoint("gpt2"), out)
    (out / "notes.txt").write_text("mine")
    (out / "added_tokens.json").write_text('{"stale": 320}')
    before = contents(out)
    for start, data, options, error, message in [
        (model, pairs, {}, OptionError, "not empty"),
        (model, pairs, {"resume": True}, OptionError, "no run to resume"),
        (out, pairs, {"overwrite": True}, OptionError, "which this run reads"),
        (model, tmp_path / "typo.jsonl", {"overwrite": True}, DataError, "does not exist"),
    ]:
        with pytest.raises(error, match=message):
            run(start, data, out, **options)
        assert contents(out) == before
    with pytest.raises(OptionError, match="is a file"):
        run(model, pairs, pairs, overwrite=True)
    run(model, pairs, out, overwrite=True)
    assert weights(out).keys() == weights(model).keys()
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "added_tokens.json").exists()
    assert (out / "model.safetensors").stat().st_mode == (out / "notes.txt").stat().st_mode


def test_resuming_refuses_whatever_would_change_the_result(checkpoint, pairs, tmp_path):
    model, out = checkpoint("llama"), tmp_path / "out"
    run(model, pairs, out, stop_after=2, **SHORT)
    before = contents(out)
    other = write_rows(tmp_path / "other.jsonl", [{"text": "the cat"}] * 9)
    for start, data, changes, message in [
        (model, pairs, {"seed": 1}, "--seed was 0"),
        (model, pairs, {"lora_rank": 2}, "--lora-rank was not given"),
        (model, other, {}, "data changed"),
        (checkpoint("mamba"), pairs, {}, "model changed"),
    ]:
        with pytest.raises(OptionError, match=message):
            run(start, data, out, resume=True, **SHORT | changes)
    assert contents(out) == before

    state = out / "resume/step-2.safetensors"
    state.write_bytes(before[state][:-9])
    with pytest.raises(CheckpointError, match=r"cannot resume from .*step-2"):
        run(model, pairs, out, resume=True, **SHORT)
    (out / "training.json").write_text('{"format_version": 2}')
    with pytest.raises(CheckpointError, match="format version 2"):
        run(model, pairs, out, resume=True, **SHORT)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_template_that_writes_the_time_does_not_stop_resuming(checkpoint, tmp_path, is_legacy):
    data, out = write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}]), tmp_path / "out"
    options = {"steps": 2, "chat_template": "{{ strftime_now('%S.%f')[:-3] }}" + CHATML}
    assert (
        "only 2 steps" in run(checkpoint("llama"), data, out, stop_after=1, **options).messages[-1]
    )
    if is_legacy:
        record = json.loads((out / "training.json").read_text())
        started = datetime.fromisoformat(record.pop("started")).timestamp()
        del record["data_version"]
        (out / "training.json").write_text(json.dumps(record))
        os.utime(out / "training.json", (started, started))
    assert run(checkpoint("llama"), data, out, resume=True, **options).summary.finished


def test_a_run_that_merged_later_system_messages_resumes_so(checkpoint, tmp_path):
    rules = [{"role": "system", "content": it} for it in ("dog", "ran")]
    chat = [rules[0], CHAT[0], rules[1], *CHAT[1:]]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    template = CHATML.replace("in messages", "in messages if m.role != 'developer'")
    options = {"steps": 2, "chat_template": template}
    assert template != CHATML

    def trained(name, **more):
        assert run(checkpoint("llama"), data, tmp_path / name, **options, **more).summary.finished
        return {key: it.tolist() for key, it in weights(tmp_path / name).items()}

    with pytest.MonkeyPatch.context() as patch:  # as the earlier release
        patch.setattr(folders, "_DATA_VERSION", 2)
        patch.setattr(folders.CheckpointWriter, "merges_system", lambda self: True)
        run(checkpoint("llama"), data, tmp_path / "begun", stop_after=1, resume=True, **options)
        merged = trained("merged", resume=True)
    assert trained("begun", resume=True) == merged != trained("new", resume=True)


def test_two_runs_cannot_share_a_folder(checkpoint, pairs, tmp_path):
    first = folders.CheckpointWriter(tmp_path / "out")
    first.start({}, {}, resume=False, overwrite=False)
    with pytest.raises(OptionError, match="another run"):
        run(checkpoint("llama"), pairs, first.path, overwrite=True)
    first.close()


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_new_model_is_saved_with_its_tokenizer_template_and_end_of_turn(kind, tmp_path):
    given = save_tokenizer(tmp_path / "words", template=None)
    config, out = tmp_path / "config.json", tmp_path / "out"
    config.write_text(json.dumps({"model_type": kind, "eos_token_id": 9, **CONFIGS[kind]}))
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    with pytest.raises((OptionError, CheckpointError), match="--tokenizer"):
        run(config, data, out)
    run(config, data, out, tokenizer=str(tmp_path / "words"), chat_template=CHATML)

    expected = given.apply_chat_template(CHAT, chat_template=CHATML, return_dict=False)
    saved = transformers.AutoTokenizer.from_pretrained(out)
    assert saved.apply_chat_template(CHAT, return_dict=False) == expected
    assert saved.encode("unhappy cat") == given.encode("unhappy cat")
    ours = open_checkpoint(out)
    assert load_tokenizer(ours).encode_chat(CHAT, add_generation_prompt=False) == expected
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert (
        model.generation_config.eos_token_id == ours.generation_defaults["eos_token_id"] == [3, 1]
    )
    assert model.config.architectures == [type(model).__name__]
    assert model.config.vocab_size == len(given)


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_transformers_does_not_rescale_the_saved_weights(checkpoint, pairs, tmp_path, kind):
    config, out = tmp_path / "config.json", tmp_path / "out"
    settings = {"model_type": kind, "rescale_prenorm_residual": True, **CONFIGS[kind]}
    config.write_text(json.dumps(settings))
    run(config, pairs, out, tokenizer=str(checkpoint(kind)), steps=1, batch_tokens=60)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    assert_close({name: loaded[name] for name in weights(out)}, weights(out), rtol=0, atol=0)


def test_a_model_too_large_for_memory_is_refused(pairs, checkpoint, tmp_path):
    huge = CONFIGS["llama"] | {
        "model_type": "llama",
        "head_dim": 128,
        "hidden_size": 1 << 20,
        "intermediate_size": 1 << 20,
    }
    (tmp_path / "config.json").write_text(json.dumps(huge))
    with pytest.raises(MemoryBudgetError, match="GiB"):
        run(tmp_path / "config.json", pairs, tmp_path / "out", tokenizer=str(checkpoint("llama")))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"steps": 0}, "--steps must be a whole number from 1 "),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"weight_decay": float("nan")}, "--weight-decay"),
        ({"dtype": "float16"}, "bfloat16"),
        ({"holdout": 10}, "share"),
        ({"holdout": 0.999}, "leaves none"),
        ({"max_length": 129}, "context of 128"),
        ({"max_length": 100, "batch_tokens": 50}, "does not fit"),
        ({"device": "gpu"}, "--device"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "there is no cuda"),
        ({"lora_rank": 10**9}, "--lora-rank"),
    ],
)
def test_senseless_options_are_refused(checkpoint, pairs, tmp_path, options, message):
    with pytest.raises((OptionError, DataError), match=message):
        run(checkpoint("gpt2"), pairs, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_learning_rate_warms_up_and_decays():
    config = TrainConfig("m", (), Path(), learning_rate=6, warmup_steps=3, schedule="linear")
    rates = [config.learning_rate_at(step, 6) for step in range(6)]
    assert rates == pytest.approx([2, 4, 6, 6, 4, 2])
