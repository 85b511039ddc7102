"""Alternate unpad and its peers on the same weights, and print how they compare."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import unpad
from benchmarks import report
from benchmarks.engines import PEER_NAMES
from benchmarks.measure import Result, measure
from benchmarks.models import gguf_file
from benchmarks.workload import Setup, Workload
from benchmarks.workloads import select
from benchmarks.workspace import BenchmarkError, Workspace, default_folder, note, processor_name

DATA_FLAGS = {"text": "file", "questions": "file", "clips": "folder"}


def main(argv: list[str] | None = None) -> int:
    """Exit status 1 means that something could not run; a missed target is only reported."""
    arguments = _parser().parse_args(argv)
    workspace = Workspace(arguments.work_dir, arguments.llama_cpp)
    try:
        workloads = select(arguments.workloads)
        if arguments.peers is not None:
            workloads = [_only_against(arguments.peers, workload) for workload in workloads]
        if arguments.list:
            print("\n".join(workload.name for workload in workloads))
        elif arguments.make:
            for name in arguments.make:
                print(gguf_file(workspace, name))
        else:
            setup = Setup(workspace, arguments.threads, arguments.pairs, arguments.text)
            setup = replace(setup, chats=arguments.chats, soak_seconds=arguments.soak_seconds)
            setup = replace(setup, questions=arguments.questions, clips=arguments.clips)
            return _run(_runnable(workloads, setup), setup, arguments.json)
    except (BenchmarkError, OSError) as error:
        note(f"error: {error}")
        return 1
    return 0


def _only_against(names: list[str], workload: Workload) -> Workload:
    left_out = set(PEER_NAMES) - set(names)
    peers = {name: peer for name, peer in workload.peers.items() if name not in left_out}
    targets = tuple(
        target
        for target in workload.targets
        if target.measure != "ratio" or (peers and target.peer not in left_out)
    )
    beside = tuple(_only_against(names, other) for other in workload.beside)
    return replace(workload, peers=peers, targets=targets, beside=beside)


def _runnable(workloads: list[Workload], setup: Setup) -> list[Workload]:
    missing = []
    for flag, kind in DATA_FLAGS.items():
        path = getattr(setup, flag)
        if path and not (path.is_dir() if kind == "folder" else path.is_file()):
            raise BenchmarkError(f"--{flag}: {path} is not a {kind}")
        if not path and any(workload.needs == flag for workload in workloads):
            missing.append(flag)
    runnable = [workload for workload in workloads if workload.needs not in missing]
    if not runnable:
        raise BenchmarkError(f"these workloads need {', '.join(f'--{flag}' for flag in missing)}")
    for flag in missing:
        skipped = [workload.name for workload in workloads if workload.needs == flag]
        note(f"Without --{flag}, skipping {', '.join(skipped)}")
    return runnable


def _run(workloads: list[Workload], setup: Setup, json_file: Path | None) -> int:
    results: list[Result] = []
    failed = False
    try:
        for workload in workloads:
            note(workload.name)
            try:
                result = measure(workload, setup)
                results += [result, *result.beside]
            except (BenchmarkError, unpad.UnpadError) as error:
                note(f"error: {error}")
                failed = True
            if json_file:
                _save(results, setup, json_file)
    except KeyboardInterrupt:
        return 130
    finally:  # whatever ends a long run, what it measured is shown
        if results:
            print(f"{processor_name()}, {setup.threads} threads, medians of {setup.pairs}\n")
            print(report.table(results))
    return int(failed)


def _save(results: list[Result], setup: Setup, path: Path) -> None:
    document = {
        "version": report.JSON_VERSION,
        "unpad": unpad.__version__,
        "processor": processor_name(),
        "threads": setup.threads,
        "workloads": [report.record(result) for result in results],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help="names, or patterns such as 'decode-*' (default: all)")
    add("--pairs", type=_positive, default=5, metavar="N", help="samples of each (default: 5)")
    add("--threads", type=_positive, default=2, metavar="N", help="for each engine (default: 2)")
    add(
        "--llama-cpp",
        type=Path,
        default=os.environ.get("UNPAD_LLAMA_CPP") or None,
        metavar="DIR",
        help="source tree with a native build in build/ (default: $UNPAD_LLAMA_CPP, or build one)",
    )
    add(
        "--work-dir",
        type=Path,
        default=os.environ.get("UNPAD_BENCHMARK_DIR") or default_folder(),
        metavar="DIR",
        help="keeps models, llama.cpp and peers' best settings "
        "(default: $UNPAD_BENCHMARK_DIR, or ~/.cache/unpad/benchmarks)",
    )
    add("--peers", nargs="*", choices=PEER_NAMES, help="leave the other engines out")
    add(
        "--text", type=Path, metavar="FILE", help="text for perplexity and summaries, 40 kB or more"
    )
    add("--chats", type=Path, metavar="FILE", help="MT-Bench's question.jsonl")
    add("--questions", type=Path, metavar="FILE", help="GSM8K's train.jsonl, to embed")
    add("--clips", type=Path, metavar="DIR", help="FLAC clips and LJ Speech's metadata.csv")
    add("--soak-seconds", type=_positive, default=600, metavar="N", help="(default: 600)")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    add("--list", action="store_true", help="name the workloads and stop")
    add("--make", nargs="+", metavar="MODEL", help="make GGUF files such as 135m-q8_0 and stop")
    return parser


if __name__ == "__main__":
    sys.exit(main())
