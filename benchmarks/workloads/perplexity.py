"""Perplexity on the same file and text: the second half of each of the first windows is scored."""

import json
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.engines import llama_cpp
from benchmarks.engines.libraries import CTRANSLATE2, OPENVINO, Library
from benchmarks.models import checkpoint_folder, gguf_file
from benchmarks.tasks import Prompt
from benchmarks.workload import Contender, Sampler, Setup, Target, Workload
from benchmarks.workspace import run
from unpad.cli.perplexity import Method, cut_windows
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


@contextmanager
def _library(library: Library, model: str, setup: Setup) -> Iterator[Sampler]:
    from tokenizers import Tokenizer

    assert setup.text
    folder = checkpoint_folder(setup.workspace, model.rpartition("-")[0])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(read_text_file(setup.text)).ids
    windows, skipped = cut_windows(tokens, [], WINDOW, Method.LLAMA_CPP)
    with library.running(model, setup, library.settings(Prompt(model, WINDOW))[0]) as call:

        def sample() -> float:
            scores = (s for window in windows[:WINDOWS] for s in call("score", window)[1][skipped:])
            return math.exp(-fmean(scores))

        yield Sampler(sample, library.types[model.rpartition("-")[2]])


def _peers(model: str) -> dict[str, Contender]:
    libraries = {"OpenVINO": OPENVINO, "CTranslate2": CTRANSLATE2}
    return {"llama.cpp": partial(_llama_cpp, model)} | {
        name: partial(_library, library, model)
        for name, library in libraries.items()
        if library.contender(Prompt(model, WINDOW))
    }


WORKLOADS = [
    Workload(
        f"perplexity-{model}",
        "",
        partial(_ours, model),
        _peers(model),
        (Target("ratio", 1.003, at_most=True, peer="llama.cpp"),),
        lower_is_better=True,
        timed=False,
        needs="text",
    )
    for model in ("135m-q8_0", "135m-q4_0", "1.7b-q8_0", "1.7b-q4_k_m", "gpt2-q8_0", "gpt2-q4_k_m")
]
