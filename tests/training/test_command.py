"""`unpad train` in processes of its own: killed, interrupted, and as torchrun starts them."""

import json
import signal
import subprocess
import sys

import pytest
from torch.distributed import TCPStore
from torch.testing import assert_close

from tests.support.batch_jobs import write_rows
from tests.training import processes
from tests.training.setups import id_rows, metrics, preference_rows, run, weights


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    with processes.fork_server():
        yield


def flags(**options):
    named = {"device": "cpu", "threads": 1, "learning_rate": 3e-3} | options
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in named.items())
    return [name if value is True else f"{name}={value}" for name, value in pairs]


def test_a_killed_run_resumes_to_the_same_bits(checkpoint, pairs, tmp_path):
    model, out = checkpoint("gpt2", resid_pdrop=0.1), tmp_path / "out"
    options = {"steps": 12, "batch_tokens": 60, "holdout": 0.1}
    run(model, pairs, tmp_path / "whole", **options)

    arguments = model, pairs, *flags(out=out, resume=True, save_every=4, **options)
    (killed,) = processes.train(*arguments, signals={6: signal.SIGKILL})
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (stopped,) = processes.train(*arguments, signals={7: signal.SIGINT}, draws=True)
    assert stopped.returncode == 130, stopped.stderr
    for words in ("from step 4", "step 7: loss", "tokens/s", "padding saved", "--resume"):
        assert words in stopped.stderr
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")

    assert len(run(model, pairs, out, resume=True, **options).series("loss")) == 12 - 7
    assert_close(weights(out), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert metrics(out) == metrics(tmp_path / "whole")


# A long row fills a step alone, which leaves a process idle; other steps are uneven.
IDS = id_rows([2, 3, 50, 9, 4, 21, 7])
BRANCHES = [{"input_ids": [*IDS[5]["input_ids"][:length], 41, 42]} for length in (9, 15)]
PAIRS = [*preference_rows(4), {"prompt": "x" * 44, "chosen": " a", "rejected": " dog"}]


@pytest.mark.parametrize(
    ("parallel", "kind", "rows", "more"),
    [
        ("ddp", "llama", PAIRS, {"lora_rank": 2}),
        ("fsdp", "mamba", IDS + BRANCHES, {"recompute": True}),
    ],
)
def test_two_processes_equal_one(checkpoint, tmp_path, parallel, kind, rows, more):
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"epochs": 3, "batch_tokens": 50, "micro_batch_tokens": 25, "eval_data": data} | more
    model, one, two = checkpoint(kind), tmp_path / "one", tmp_path / "two"
    steps = run(model, data, one, **options).summary.steps

    if rows is not PAIRS:  # whose reference the two processes are to compute
        run(model, data, two, stop_after=1, **options)  # state carries over to more processes
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    given = flags(out=two, parallel=parallel, resume=True, json=True, save_every=3, **options)
    first, second = processes.train(
        model, data, *given, environments=processes.as_torchrun(store, 2)
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "on 2 processes" in first.stderr and "on 2 processes" not in second.stderr
    assert json.loads(first.stdout.splitlines()[-1])["steps"] == steps >= 6
    assert metrics(two) == [pytest.approx(entry, rel=1e-4, abs=1e-5) for entry in metrics(one)]
    assert_close(weights(two), weights(one), rtol=0, atol=1e-4)


def test_a_mistake_is_one_message(tmp_path):
    command = [sys.executable, "-m", "unpad", "train", "m", "d", *flags(out=tmp_path, steps=0)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: --steps must be") and done.stderr.count("\n") == 1
