"""The peers that are Python libraries: OpenVINO GenAI, CTranslate2 and transformers.

The first two convert the original weights themselves, to the bit width of the task's GGUF file.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.engines.processes import PACKAGES, Call, peers_python, worker
from benchmarks.models import checkpoint_folder, shape_of
from benchmarks.tasks import Batch, Beams, Decode, Prompt, Questions, Task
from benchmarks.tuning import best_settings
from benchmarks.workload import Contender, Sampler, Setup
from benchmarks.workspace import BenchmarkError, Workspace, note, run


@dataclass(frozen=True)
class Library:
    name: str
    worker_class: str
    types: dict[str, str]
    """Its own type of the same bit width, by GGUF type."""
    converter: Callable[[str], list[str]] | None
    """For a type: a module and its arguments, which the output folder follows."""
    settings: Callable[[Task], Sequence[str]]

    def contender(self, task: Task) -> Contender | None:
        at_depth = isinstance(task, Decode) and task.depth > 0  # only whole calls are timed
        if at_depth or not shape_of(task.model) or task.model.split("-")[-1] not in self.types:
            return None
        return partial(self._tuned, task)

    def _tuned(self, task: Task, setup: Setup) -> AbstractContextManager[Sampler]:
        key = f"{self.name}; {PACKAGES}; {task}"
        return best_settings(key, self.settings(task), partial(self._timed, task, setup), setup)

    @contextmanager
    def _timed(self, task: Task, setup: Setup, settings: str) -> Iterator[Callable[[], float]]:
        with self.running(task.model, setup, settings) as call:

            def rate() -> float:
                work = next(rounds)
                seconds, made = call("generate", work.prompts, work.beams, work.new_tokens)
                if made != [work.new_tokens] * len(work.prompts):
                    raise BenchmarkError(f"{self.name} made {made} tokens, not {work.new_tokens}")
                return work.counted / seconds

            rounds = task.rounds(setup)
            # The peers compile kernels for each shape that they meet.
            first = next(task.rounds(setup))
            warm = [[token + 1 for token in prompt[:512]] for prompt in first.prompts]
            warm = warm if len(warm) == 1 else [prompt[:4] for prompt in warm]
            call("generate", warm, first.beams, min(first.new_tokens, 4))
            yield rate

    def running(self, model: str, setup: Setup, settings: str) -> AbstractContextManager[Call]:
        python = peers_python(setup.workspace) if self.converter else sys.executable
        folder = self._folder(model, setup.workspace)
        return worker(python, f"generation.{self.worker_class}", folder, setup.threads, settings)

    def _folder(self, model: str, workspace: Workspace) -> Path:
        name, _, gguf_type = model.rpartition("-")
        if not self.converter:
            return checkpoint_folder(workspace, name)
        own_type = self.types[gguf_type]
        folder = workspace.folder / f"{name}-{self.name}-{own_type}"
        if not folder.exists():
            source = checkpoint_folder(workspace, name)
            note(f"Making {folder}")
            with workspace.creating(folder) as target:
                command = (peers_python(workspace), "-m", *self.converter(own_type))
                run(*command, target, "--model", source)
        return folder


def _openvino_converter(weights: str) -> list[str]:
    export = ["export", "openvino", "--task", "text-generation-with-past"]
    groups = ["--group-size", "64"] if weights == "int4" else []  # 128 does not divide 576
    return ["optimum.commands.optimum_cli", *export, "--weight-format", weights, *groups]


def _openvino_settings(task: Task) -> Sequence[str]:
    """Paged attention with so many tokens a step, or its attention for one sequence."""
    if isinstance(task, Batch | Questions):
        return ("PA 512",)
    if isinstance(task, Prompt) and task.tokens > 512:
        return ("PA 512", f"PA {task.tokens}", "SDPA")
    return ("PA 512",) if isinstance(task, Beams) else ("PA 512", "SDPA")


OPENVINO = Library(
    "openvino",
    "OpenVino",
    {"bf16": "fp16", "q8_0": "int8", "q4_0": "int4", "q4_k_m": "int4"},
    _openvino_converter,
    _openvino_settings,
)
CTRANSLATE2 = Library(
    "ctranslate2",
    "CTranslate2",
    {"q8_0": "int8"},
    lambda weights: [
        "ctranslate2.converters.transformers",
        f"--quantization={weights}",
        "--output_dir",
    ],
    lambda task: ("int8",),
)
TRANSFORMERS = Library(
    "transformers", "Transformers", {"bf16": "bfloat16"}, None, lambda task: ("float32", "bfloat16")
)
