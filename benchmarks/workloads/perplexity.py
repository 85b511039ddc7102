"""Perplexity on the same file and text: the second half of each of the first windows is scored."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.engines import llama_cpp
from benchmarks.models import gguf_file
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import run
from unpad.cli.text_input import read_text_file

WINDOW, WINDOWS = 512, 16


@contextmanager
def _ours(model: str, setup: Setup) -> Iterator[Sampler]:
    command = [sys.executable, "-m", "unpad", "perplexity", gguf_file(setup.workspace, model)]
    flags = ["--method", "llama.cpp", "--window", WINDOW, "--max-windows", WINDOWS, "--json"]

    def sample() -> float:
        output = run(*command, setup.text, *flags, "--threads", setup.threads)
        return float(json.loads(output.splitlines()[0])["perplexity"])

    yield Sampler(sample)


@contextmanager
def _llama_cpp(model: str, setup: Setup) -> Iterator[Sampler]:
    assert setup.text
    path = gguf_file(setup.workspace, model)
    with tempfile.TemporaryDirectory() as scratch:
        # llama.cpp takes bytes as they are, so it gets the text as unpad decodes it.
        text = Path(scratch) / "text.txt"
        text.write_bytes(f"{read_text_file(setup.text)}\n".encode())
        yield Sampler(lambda: llama_cpp.perplexity(path, text, WINDOW, WINDOWS, setup))


WORKLOADS = [
    Workload(
        f"perplexity-{model}",
        "",
        partial(_ours, model),
        {"llama.cpp": partial(_llama_cpp, model)},
        (Target("ratio", 1.005, at_most=True),),
        lower_is_better=True,
        timed=False,
        needs_text=True,
    )
    for model in ("135m-q8_0", "135m-q4_0", "gpt2-q8_0", "gpt2-q4_k_m")
]
