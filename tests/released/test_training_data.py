"""A run that release 0.1.0 began on rows which are now read differently."""

import json

import pytest


@pytest.fixture
def train(samples, command, monkeypatch):
    """The sample stopped after two steps of six."""
    monkeypatch.setattr("unpad.training.run.loss_plot", lambda history: b"")
    flags = "--epochs 2 --batch-tokens 40 --learning-rate 3e-3 --lora-rank 2 --threads 1 --json"
    line = f"train model fields.jsonl {flags} --device cpu --out training-1-fields"
    return lambda more: command(f"{line} {more}")


def test_it_ends_where_that_release_ended_and_the_user_is_told(train):
    status, printed, messages = train("--resume")
    assert status == 0 and "from step 2" in messages
    assert json.loads(printed)["loss"] == pytest.approx(5.286708, abs=1e-4)
    assert "warning: an earlier release began this run" in messages and "--overwrite" in messages
    assert "fields.jsonl, line 6" in messages


def test_other_data_is_still_refused(samples, train):
    path = samples / "fields.jsonl"
    path.write_text(path.read_text().replace("Hello", "Hallo"))
    status, _, messages = train("--resume --skip-bad-rows")
    assert status == 1 and "the tokenized data changed" in messages


def test_starting_again_reads_the_rows_rightly(train):
    status, _, messages = train("--overwrite --skip-bad-rows")
    assert status == 0 and "1 row left out as rejected" in messages and "4 sequences" in messages
    status, _, messages = train("--resume --skip-bad-rows")
    assert status == 0 and "already finished" in messages and "earlier release" not in messages


def test_rows_that_are_read_as_before_get_no_warning(resume_training):
    assert "earlier release" not in resume_training("training-1")[2]
