"""Whatever was released keeps working, and whatever it wrote keeps opening."""

import json
from pathlib import Path

import pytest

import unpad
from tests.released import surface


def test_every_released_name_argument_flag_and_route_is_still_there():
    released = Path(__file__).with_name("surface.txt").read_text().splitlines()
    present = set(surface.facts())
    assert len(released) > 600
    assert [fact for fact in released if fact not in present] == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_batch_job_of_format_1_is_finished(samples, resume_batch, name):
    out = samples / "batch-1" / name
    whole = out.read_bytes().splitlines(keepends=True)
    # An edit that only a resumed job keeps, then a row that was cut short.
    kept = b"".join(whole[:3]).replace(b"aay", b"old")
    out.write_bytes(kept + whole[3][:9])
    assert resume_batch(out)[0] == 0
    assert b"old" in kept and out.read_bytes().startswith(kept)
    assert out.read_bytes().count(b"aaz") == 5 and out.read_bytes().count(b"\n") == len(whole)


@pytest.mark.parametrize(
    ("out", "loss"), [("training-1", 5.705773), ("training-1-lora --lora-rank 2", 5.895302)]
)
def test_a_training_run_of_format_1_ends_where_that_release_ended(resume_training, out, loss):
    status, printed, messages = resume_training(out)
    assert status == 0 and "from step 2" in messages
    assert json.loads(printed)["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_hub_listing_of_format_1_spares_asking_the_hub(hub_listing, monkeypatch):
    monkeypatch.delattr("unpad.checkpoint.hub._list")
    with unpad.LLM("owner/model", threads=1) as llm:
        assert llm.generate("1 plus", max_new_tokens=2, ignore_eos=True).usage.prompt_tokens == 6


@pytest.mark.parametrize("out", ["training-1", "training-1-lora --lora-rank 2"])
def test_a_training_run_of_format_1_keeps_its_arithmetic(resume_training, monkeypatch, out):
    for name in ("native.call", "rowwise.call", "matmul.linear", "head.cross_entropy_sum"):
        monkeypatch.setattr(f"unpad.training.{name}", None)
    assert resume_training(out)[0] == 0
