"""`unpad train` in processes of its own: killed, interrupted and under torchrun."""

import json
import signal
import subprocess
import sys
import time

import pytest
from torch.testing import assert_close

from tests.support.batch_jobs import write_rows
from tests.training.setups import id_rows, metrics, preference_rows, run, weights


def flags(**options):
    named = {"device": "cpu", "threads": 1, "learning_rate": 3e-3} | options
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in named.items())
    return [name if value is True else f"{name}={value}" for name, value in pairs]


def command(model, data, out, launcher=(), **options):
    return [
        sys.executable,
        *launcher,
        "-m",
        "unpad",
        "train",
        model,
        data,
        *flags(out=out, **options),
    ]


def interrupt(argv, out, step, number):
    """Sends a signal once the run has logged that step."""
    log = out / "metrics.jsonl"
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and f'"step": {step},' not in (
            (log.exists() and log.read_text()) or ""
        ):
            time.sleep(0.005)
        process.send_signal(number)
        errors = process.communicate()[1]
    return process.returncode, errors


def test_a_killed_run_resumes_to_the_same_bits(checkpoint, pairs, tmp_path):
    model, out = checkpoint("gpt2", resid_pdrop=0.1), tmp_path / "out"
    options = {"steps": 40, "batch_tokens": 60, "holdout": 0.1}
    run(model, pairs, tmp_path / "whole", **options)

    argv = command(model, pairs, out, resume=True, save_every=4, **options)
    assert interrupt(argv, out, 8, signal.SIGKILL)[0] == -signal.SIGKILL
    status, errors = interrupt(argv, out, 14, signal.SIGINT)
    assert status == 130 and "from step" in errors and "--resume" in errors
    assert "tokens/s" in errors and "padding saved" in errors
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")

    run(model, pairs, out, resume=True, **options)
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
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    argv = command(
        model,
        data,
        two,
        torchrun,
        parallel=parallel,
        resume=True,
        json=True,
        save_every=3,
        **options,
    )
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "on 2 processes" in done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["steps"] == steps >= 6
    assert metrics(two) == [pytest.approx(entry, rel=1e-4, abs=1e-5) for entry in metrics(one)]
    assert_close(weights(two), weights(one), rtol=0, atol=1e-4)


def test_a_mistake_is_one_message(tmp_path):
    done = subprocess.run(command("m", "d", tmp_path, steps=0), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: --steps must be") and done.stderr.count("\n") == 1
