"""The peers that have beam search: OpenVINO GenAI, CTranslate2 and transformers.

The first two want an older transformers, so they get an environment of their own, made on demand.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.engines import beam_worker
from benchmarks.models import checkpoint_folder
from benchmarks.tuning import best_settings
from benchmarks.workload import Sampler, Setup
from benchmarks.workspace import BenchmarkError, Workspace, clean_environment, note, run

PACKAGES = (
    "ctranslate2==4.9.4",
    "nncf==3.4.0",
    "openvino-genai==2026.4.1.0",
    "optimum-intel==2.2.0",
    "torch==2.13.0",
)
UNWANTED = ("torchvision", "openvino-telemetry")


@dataclass(frozen=True)
class Beams:
    """The rate is the best beam's tokens over the whole time, the prompt included."""

    model: str = "135m"
    beams: int = 8
    prompt_tokens: int = 512
    new_tokens: int = 64

    def prompts(self) -> Iterator[list[int]]:
        """The same for every engine, and new each time: some peers cache prefixes."""
        rng = random.Random(0)
        while True:
            yield rng.choices(range(100, 30000), k=self.prompt_tokens)


def openvino(task: Beams, setup: Setup) -> AbstractContextManager[Sampler]:
    export = ["export", "openvino", "--task", "text-generation-with-past"]
    command = ["optimum.commands.optimum_cli", *export, "--weight-format", "int8"]
    return _converted_peer("openvino", command, ("PA", "SDPA"), task, setup)


def ctranslate2(task: Beams, setup: Setup) -> AbstractContextManager[Sampler]:
    command = ["ctranslate2.converters.transformers", "--quantization", "int8", "--output_dir"]
    return _converted_peer("ctranslate2", command, ("int8",), task, setup)


@contextmanager
def transformers(task: Beams, setup: Setup) -> Iterator[Sampler]:
    folder = checkpoint_folder(setup.workspace, task.model)
    with _worker(sys.executable, "transformers", folder, task, setup, "float32") as sample:
        yield Sampler(sample, "float32")


def _converted_peer(
    peer: str, converter: list[str], settings: Sequence[str], task: Beams, setup: Setup
) -> AbstractContextManager[Sampler]:
    """`converter` is a module and its arguments, which the output folder follows."""
    workspace = setup.workspace
    python, folder = _python(workspace), workspace.folder / f"{task.model}-{peer}-int8"
    if not folder.exists():
        source = checkpoint_folder(workspace, task.model)
        note(f"Making {folder}")
        with workspace.creating(folder) as target:
            run(python, "-m", *converter, target, "--model", source)
    start = partial(_worker, python, peer, folder, task, setup)
    return best_settings(f"{peer}; {PACKAGES}; {task}", settings, start, setup)


def _python(workspace: Workspace) -> Path:
    folder = workspace.folder / "peers"
    if not folder.exists():
        note(f"Installing OpenVINO GenAI and CTranslate2 in {folder}")
        with workspace.creating(folder) as target:  # its python survives the move; scripts do not
            run(sys.executable, "-m", "venv", target)
            run(target / "bin" / "python", "-m", "pip", "install", *PACKAGES)
            run(target / "bin" / "python", "-m", "pip", "uninstall", "--yes", *UNWANTED)
    return folder / "bin" / "python"


@contextmanager
def _worker(
    python: Path | str, peer: str, folder: Path, task: Beams, setup: Setup, settings: str
) -> Iterator[Callable[[], float]]:
    command = list(map(str, (python, beam_worker.__file__, peer, folder, setup.threads, settings)))
    pipe, environment = subprocess.PIPE, clean_environment()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        ) as process,
    ):

        def rate(prompt: list[int], new_tokens: int) -> float:
            assert process.stdin and process.stdout
            print(json.dumps([prompt, task.beams, new_tokens]), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(beam_worker.ANSWER):
                    seconds, tokens = json.loads(line.removeprefix(beam_worker.ANSWER))
                    if tokens != new_tokens:
                        raise BenchmarkError(f"{peer} made {tokens} tokens, not {new_tokens}")
                    return float(tokens / seconds)
            log.seek(0)
            raise BenchmarkError(f"{peer} ended:\n{log.read().decode(errors='replace')[-2000:]}")

        try:
            rate(list(range(100, 116)), 4)
            prompts = task.prompts()
            yield lambda: rate(next(prompts), task.new_tokens)
        finally:
            process.kill()
