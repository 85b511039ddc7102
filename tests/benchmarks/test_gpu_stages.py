"""python -m benchmarks.gpu, as far as it goes without a GPU."""

import json
import subprocess
import sys

from benchmarks import gpu


def test_the_kept_codebooks_are_those_that_a_build_generates(tmp_path):
    generated = tmp_path / "codebooks.h"
    subprocess.run([sys.executable, gpu.ROOT / "csrc/generate_codebooks.py", generated], check=True)
    assert generated.read_text() == (gpu.ROOT / "benchmarks/gguf_codebooks.h").read_text()


def test_parts_that_fail_or_hang_lose_no_other_result(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(
        "import time\n"
        "def fails(rehearse): raise ValueError('no kernel')\n"
        "def hangs(rehearse): time.sleep(100)\n"
        "def works(rehearse): return {'tokens/s': 2.0}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "PARTS", dict.fromkeys(["fails", "hangs", "works"], gpu.Part("parts")))
    monkeypatch.setattr(gpu, "PART_SECONDS", 0.5)
    for stage in ("fails",), ("hangs", "works"):
        gpu.Session(tmp_path / "out", rehearse=False).run_stage(stage)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["fails"]["failed"] == "exit status 1: ValueError: no kernel"
    assert results["hangs"]["failed"].startswith("stopped after")
    assert results["works"]["tokens/s"] == 2 and "failed" not in results["works"]


def test_a_flood_of_output_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text("def floods(_): print('first', 'x' * 9999); 1 / 0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "PARTS", {"floods": gpu.Part("parts")})
    monkeypatch.setattr(gpu, "_LOG_BYTES", 200)
    gpu.Session(tmp_path, rehearse=False).run_stage(("floods",))
    log = (tmp_path / "log.txt").read_text()
    assert len(log) < 2000 and "\nfirst x" in log and log.endswith("division by zero\n")


def test_outcomes_are_counted_with_and_without_workers():
    output = "a.py::x PASSED [ 9%]\n[gw1] [ 18%] FAILED a.py::y[q] \na.py::z PASSED\na.py::hung "
    assert gpu.count_outcomes(output) == {"tests passed": 2, "tests failed": 1}
