"""Starts peers as `benchmarks.workers`.

Most want an older transformers, so they get an environment of their own, made on demand.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.workers import ANSWER
from benchmarks.workspace import BenchmarkError, Workspace, clean_environment, note, run

PACKAGES = (
    "ctranslate2==4.9.4",
    "faster-whisper==1.2.1",
    "nncf==3.4.0",
    "onnx==1.24.0",
    "onnx-ir==1.2.0",
    "onnxruntime==1.32.0",
    "onnxruntime-genai==0.18.0",
    "openvino-genai==2026.4.1.0",
    "optimum-intel==2.2.0",
    "torch==2.13.0",
)
UNWANTED = ("torchvision", "openvino-telemetry")

Call = Callable[..., tuple[float, Any]]
"""Takes a method of the worker and its arguments; returns the seconds and the result."""


def peers_python(workspace: Workspace) -> Path:
    folder = workspace.folder / "peers"
    python, installed = folder / "bin" / "python", folder / "packages.txt"
    if not folder.exists():
        with workspace.creating(folder) as target:  # its python survives the move; scripts do not
            run(sys.executable, "-m", "venv", target)
    if not installed.exists() or installed.read_text().split() != [*PACKAGES]:
        note(f"Installing the peers in {folder}")
        run(python, "-m", "pip", "install", *PACKAGES)
        run(python, "-m", "pip", "uninstall", "--yes", *UNWANTED)
        installed.write_text("\n".join(PACKAGES))
    return python


@contextmanager
def worker(
    python: Path | str, kind: str, folder: Path, threads: int, settings: str
) -> Iterator[Call]:
    """Run `kind`, a module and class of `benchmarks.workers`, on the model in `folder`."""
    words = (python, "-m", "benchmarks.workers", kind, folder, threads, settings)
    pipe, environment = subprocess.PIPE, clean_environment()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*map(str, words)], stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        ) as process,
    ):

        def call(*request: object) -> tuple[float, Any]:
            assert process.stdin and process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(ANSWER):
                    return tuple(json.loads(line.removeprefix(ANSWER)))
            log.seek(0)
            reason = log.read().decode(errors="replace")[-2000:]
            raise BenchmarkError(f"{kind} ended:\n{reason}")

        try:
            yield call
        finally:
            process.kill()
