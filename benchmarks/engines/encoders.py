"""Races on models with an encoder: text or audio goes in, and every timed answer is also scored."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import unpad
from benchmarks.engines.processes import PACKAGES, peers_python, worker
from benchmarks.models import WEIGHTS, download
from benchmarks.tuning import best_settings
from benchmarks.workers.batching import Settings
from benchmarks.workload import Contender, DataFlag, Sampler, Setup, Target, Workload
from benchmarks.workspace import Workspace, note, run

WORKER_CLASSES = {
    "CTranslate2": "CTranslate2",
    "faster-whisper": "FasterWhisper",
    "onnxruntime": "OnnxRuntime",
    "OpenVINO": "OpenVino",
    "PyTorch": "PyTorch",
}


@dataclass(frozen=True)
class Job:
    """One sample's work."""

    inputs: list[str]
    counted: float
    """The amount that the rate counts."""
    score: Callable[[Any], Sequence[float]]
    """From the answers, a value for each of `Race.scores`."""


@dataclass(frozen=True)
class Peer:
    recipe: str | None
    """The function of `benchmarks.workers.convert` that makes its model, if it needs one."""
    one_worker: Sequence[tuple[str, int]]
    """Variants and batch sizes to try with all the threads on one batch."""
    many_workers: Sequence[tuple[str, int]]
    """Those to try with a batch for each thread."""

    def candidates(self, threads: int) -> list[str]:
        tried = [Settings(*choice, 1) for choice in self.one_worker]
        tried += [Settings(*choice, threads) for choice in self.many_workers]
        return [*dict.fromkeys(map(str, tried))]


@dataclass(frozen=True)
class Race:
    name: str
    hub_id: str
    module: str
    """Of `benchmarks.workers`. Its classes' `run` takes the inputs and then `arguments`."""
    arguments: tuple[int, ...]
    ours: Callable[["unpad.LLM", list[str]], Any]
    """Answers in the form that the workers do."""
    peers: Mapping[str, Peer]
    job: Callable[[Setup], Job]
    scores: Mapping[str, str]
    """Units, by the name that follows the race's own."""
    warm_up: int
    """How many inputs run before timing."""

    def workload(self, unit: str, target: Target, needs: DataFlag) -> Workload:
        peers: dict[str, Contender] = {name: partial(self._peer, name) for name in self.peers}
        speed = Workload(self.name, unit, self._unpad, peers, needs=needs)
        scores = tuple(
            replace(speed, name=f"{self.name}-{name}", unit=its_unit, timed=False, has_ratios=False)
            for name, its_unit in self.scores.items()
        )
        return replace(speed, targets=(target,), beside=scores)

    def float32_answers(self, inputs: list[str], setup: Setup) -> Any:
        """transformers' answers, one input at a time, kept in the work folder."""
        digest = hashlib.sha256(json.dumps([inputs, self.arguments]).encode()).hexdigest()
        path = setup.workspace.folder / f"{self.name}-float32-{digest[:16]}.json"
        if not path.exists():
            note(f"Making {path}")
            kind, source = f"{self.module}.PyTorch", download(self.hub_id, WEIGHTS)
            settings = str(Settings("float32", 1, 1))
            with (
                worker(sys.executable, kind, source, setup.threads, settings) as call,
                setup.workspace.creating(path) as target,
            ):
                target.write_text(json.dumps(call("run", inputs, *self.arguments)[1]))
        return json.loads(path.read_text())

    @contextmanager
    def _unpad(self, setup: Setup) -> Iterator[Sampler]:
        job = self.job(setup)
        # Every sample has the same inputs, and no peer reuses work between them.
        options: dict[str, Any] = {"threads": setup.threads, "prefix_cache": False}
        with unpad.LLM(self.hub_id, quant="q8_0", **options) as llm:
            self.ours(llm, job.inputs[: self.warm_up])
            scores: list[Sequence[float]] = []

            def rate() -> float:
                start = time.perf_counter()
                answers = self.ours(llm, job.inputs)
                seconds = time.perf_counter() - start
                scores.append(job.score(answers))
                return job.counted / seconds

            yield self._with_scores(Sampler(rate, llm.description), scores)

    @contextmanager
    def _peer(self, name: str, setup: Setup) -> Iterator[Sampler]:
        job, peer = self.job(setup), self.peers[name]
        kind, python = f"{self.module}.{WORKER_CLASSES[name]}", peers_python(setup.workspace)
        folder = self._folder(peer, job, setup.workspace)
        scores: list[Sequence[float]] = []

        @contextmanager
        def start(settings: str) -> Iterator[Callable[[], float]]:
            with worker(python, kind, folder, setup.threads, settings) as call:

                def rate() -> float:
                    seconds, answers = call("run", job.inputs, *self.arguments)
                    scores.append(job.score(answers))
                    return job.counted / seconds

                call("run", job.inputs[: self.warm_up], *self.arguments)
                yield rate

        key = f"{name}; {PACKAGES}; {self.name}"
        with best_settings(key, peer.candidates(setup.threads), start, setup) as sampler:
            yield self._with_scores(sampler, scores)

    def _with_scores(self, sampler: Sampler, scores: list[Sequence[float]]) -> Sampler:
        """Report the last of `scores` beside each sample, which leaves the settings' trials out."""
        beside: dict[str, list[float]] = {f"{self.name}-{name}": [] for name in self.scores}

        def sample() -> float:
            rate = sampler.sample()
            for values, value in zip(beside.values(), scores[-1], strict=True):
                values.append(value)
            return rate

        return Sampler(sample, sampler.settings, beside)

    def _folder(self, peer: Peer, job: Job, workspace: Workspace) -> Path:
        if not peer.recipe:
            return download(self.hub_id, WEIGHTS)
        folder = workspace.folder / f"{self.hub_id.split('/')[-1]}-{peer.recipe}"
        if not folder.exists():
            source = download(self.hub_id, WEIGHTS)
            note(f"Making {folder}")
            with workspace.creating(folder) as target:
                inputs = target.with_name("inputs.json")
                inputs.write_text(json.dumps(job.inputs))
                convert = (peers_python(workspace), "-m", "benchmarks.workers.convert")
                run(*convert, peer.recipe, source, target, inputs)
        return folder
