import fcntl
import json
import os
import pty
import random
import re
import shutil
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pytest

from tests.support.batch_jobs import read_results, save_byte_model, write_rows


def rows(count):
    return [{"prompt": f'"{n}",\n'} if n % 7 else "null" for n in range(count)]


def command(model, data, out, before=""):
    flags = ["--out", out, "--threads", "1", "--max-new-tokens", "4"]
    program = f"{before}\nimport unpad.cli; unpad.cli.main()"
    return [sys.executable, "-c", program, "batch", model, data, *flags]


def test_after_kill_9_no_row_is_lost_or_doubled(batch, model, tmp_path):
    data, out = write_rows(tmp_path / "in.jsonl", rows(1500)), tmp_path / "out.jsonl"
    with subprocess.Popen(command(model, data, out)) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 2000):
            time.sleep(0.002)
        process.kill()
    kept = out.read_bytes().rpartition(b"\n")[0]
    outcome = batch(data, out, "--json")
    assert 0 < json.loads(outcome.out)["resumed"] < 1500
    assert out.read_bytes().startswith(kept)
    assert batch(data, whole := tmp_path / "whole.jsonl").status == outcome.status == 3
    assert read_results(out) == read_results(whole)


def test_a_terminal_shows_a_bar_and_ctrl_c_keeps_the_results(model, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": str(n)} for n in range(20_000)])
    out, (screen, terminal) = tmp_path / "out.jsonl", pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    # As a shell would: the terminal is the job's own, and Ctrl-C is not ignored.
    own = "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY)\n"
    own += "signal.signal(signal.SIGINT, signal.default_int_handler)"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    how = dict(start_new_session=True, env=os.environ | {"TERM": "xterm"}, **streams)
    with subprocess.Popen(command(model, data, out, own), **how) as process:
        os.close(terminal)
        shown = b""
        while not (re.search(rb"\d:\d\d:\d\d", shown) and out.stat().st_size):  # the time left
            shown += os.read(screen, 4096)
        os.write(screen, b"\x03")
        with suppress(OSError):  # how Linux says that the other side has closed
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 130 and b"Traceback" not in shown
    assert b"20,000 rows" in shown and b"The same command goes on" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back
    kept = [result["id"] for result in read_results(out)]
    assert 0 < len(kept) < 20_000 and kept == list(range(len(kept)))


@pytest.mark.parametrize("room", [100, 3000])
def test_a_full_disk_is_named_and_the_job_goes_on_later(batch, model, tmp_path, room):
    data, out = write_rows(tmp_path / "in.jsonl", rows(60)), tmp_path / "out.jsonl"
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    full = subprocess.run(command(model, data, out, limit), capture_output=True, text=True)
    assert full.returncode == 1 and "cannot write" in full.stderr and "Trace" not in full.stderr
    assert room == 100 or 0 < len(read_results(out)) < 60  # whole lines only
    assert batch(data, out).status == batch(data, whole := tmp_path / "whole.jsonl").status
    assert read_results(out) == read_results(whole)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_an_output_cut_anywhere_is_completed(batch, tmp_path, name):
    data, out = write_rows(tmp_path / "in.jsonl", rows(9)), tmp_path / name
    batch(data, out, "--no-prefix-cache")
    whole = out.read_bytes()
    for cut in [0, 3, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 12)]:
        out.write_bytes(whole[:cut] + (b"\0\0\0\n" if cut % 2 else b""))
        assert json.loads(batch(data, out, "--no-prefix-cache", "--json").out)["failed"] == 2
        assert out.read_bytes() == whole


def test_another_job_is_never_mixed_in(batch, model, tmp_path):
    data, out = write_rows(tmp_path / "in.jsonl", rows(5)[1:]), tmp_path / "out.jsonl"
    state = tmp_path / "out.jsonl.resume"
    batch(data, out)
    first, second, *_ = out.read_bytes().splitlines(keepends=True)

    def refused(cause, *flags, data=data, content=first, **model):
        out.write_bytes(content)
        outcome = batch(data, out, *flags, **model)
        assert outcome.status == 1 and cause in outcome.err and out.read_bytes() == content

    refused("different input", data=write_rows(tmp_path / "b.jsonl", rows(6)[1:]))
    refused("different model", model=save_byte_model(tmp_path / "other", seed=1))
    refused("different --seed", "--seed", 1)
    refused("different --quant", "--quant", "q8_0")
    refused("result 1", content=second)
    refused("top_p", "--overwrite", "--top-p", 7)
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("another job", "--overwrite")
    moved = shutil.copytree(model, tmp_path / "moved")
    assert batch(data, out, "--step-tokens", 8, model=moved).status == 0
    state.write_text('{"format_version": 2}')
    refused("version 2")
    state.write_text("[")
    refused("damaged")
    state.unlink()
    refused("--overwrite")
    assert batch(data, out, "--overwrite").status == 0 and len(read_results(out)) == 4
