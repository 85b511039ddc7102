"""Every workload. A new family is a module with a `WORKLOADS` list, named here."""

from fnmatch import fnmatchcase

from benchmarks.workload import Workload
from benchmarks.workloads import (
    adapters,
    agents,
    apis,
    architectures,
    batch_jobs,
    beams,
    disk_cache,
    drafts,
    embedding,
    generation,
    memory,
    mtp,
    overheads,
    perplexity,
    pictures,
    preferences,
    quantised_training,
    serving,
    several_models,
    summarising,
    threads,
    training,
    transcribing,
    whole_training,
)
from benchmarks.workspace import BenchmarkError

WORKLOADS = [
    *architectures.WORKLOADS,
    *generation.WORKLOADS,
    *beams.WORKLOADS,
    *disk_cache.WORKLOADS,
    *embedding.WORKLOADS,
    *summarising.WORKLOADS,
    *transcribing.WORKLOADS,
    *pictures.WORKLOADS,
    *drafts.WORKLOADS,
    *mtp.WORKLOADS,
    *adapters.WORKLOADS,
    *batch_jobs.WORKLOADS,
    *threads.WORKLOADS,
    *overheads.WORKLOADS,
    *memory.WORKLOADS,
    *perplexity.WORKLOADS,
    *serving.WORKLOADS,
    *agents.WORKLOADS,
    *apis.WORKLOADS,
    *several_models.WORKLOADS,
    *whole_training.WORKLOADS,
    *preferences.WORKLOADS,
    *quantised_training.WORKLOADS,
    *training.WORKLOADS,
]


def select(patterns: list[str]) -> list[Workload]:
    """The workloads that match any of the shell-style patterns, or all of them."""
    for pattern in patterns:
        if not any(fnmatchcase(workload.name, pattern) for workload in WORKLOADS):
            raise BenchmarkError(f"no workload matches {pattern!r}; --list names them")
    return [w for w in WORKLOADS if any(fnmatchcase(w.name, p) for p in patterns or ["*"])]
