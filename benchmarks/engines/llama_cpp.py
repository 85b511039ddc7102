"""llama.cpp, timed by its own tools, whose clocks leave out loading, sampling and text."""

import json
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benchmarks.models import gguf_file
from benchmarks.tasks import Batch, Decode, Prompt, Questions, Task
from benchmarks.tuning import TRIAL_SAMPLES, best_settings
from benchmarks.workload import Contender, Sampler, Setup
from benchmarks.workspace import BenchmarkError, clean_environment, run

SETTINGS = ("-fa on", "-fa off")
BATCH_SETTINGS = (*SETTINGS, "-fa on -kvu", "-fa on -ub 128", "-fa off -ub 128")
TUNED_BATCH = Batch("135m-q8_0", 16, 128, 128)
LONG_PROMPT = 2e11
"""File bytes times tokens: seconds of work, beside which first touching a buffer is nothing."""


def decode(task: Decode, setup: Setup) -> AbstractContextManager[Sampler]:
    return _llama_bench(task, setup, ["-p", 0, "-d", task.depth, "-n"], task.tokens)


def prompt(task: Prompt, setup: Setup) -> AbstractContextManager[Sampler]:
    # llama-bench warms up by running the whole prompt before each test.
    work = gguf_file(setup.workspace, task.model).stat().st_size * task.tokens
    warm_up = ["--no-warmup"] if work > LONG_PROMPT else []
    return _llama_bench(task, setup, [*warm_up, "-n", 0, "-d", task.depth, "-p"], task.tokens)


def batch(task: Batch, setup: Setup) -> AbstractContextManager[Sampler]:
    tool = setup.workspace.llama_cpp_tool("llama-batched-bench")
    # The prefill yields the first new token, so one step fewer remains.
    sizes = ["-npl", task.sequences, "-npp", task.prompt_tokens, "-ntg", task.new_tokens - 1]
    context = task.sequences * (task.prompt_tokens + task.new_tokens)
    command = [*_command(tool, task, setup), *sizes, "-c", context, "--output-format", "jsonl"]

    def sample(settings: str) -> float:
        output = run(*command, "-tb", setup.threads, *settings.split())
        return task.sequences * task.new_tokens / _number(r'"t": ([\d.]+)', output)

    candidates = BATCH_SETTINGS
    if task != TUNED_BATCH:  # trying each setting on the long batches would take hours
        with batch(TUNED_BATCH, setup) as tuned:
            candidates = (tuned.settings,)
    return best_settings(
        _key(tool, task), candidates, lambda flags: nullcontext(lambda: sample(flags)), setup
    )


def questions(task: Questions, setup: Setup) -> AbstractContextManager[Sampler]:
    """llama-batched-bench takes one length. The mean keeps the token count and eases attention."""
    prompts = next(task.rounds(setup)).prompts
    length = sum(map(len, prompts)) // len(prompts)
    return batch(Batch(task.model, len(prompts), length, task.new_tokens), setup)


def perplexity(model: Path, text: Path, window: int, windows: int, setup: Setup) -> float:
    tool = setup.workspace.llama_cpp_tool("llama-perplexity")
    sizes = ["-c", window, "-b", window, "--chunks", windows]
    output = run(tool, "-m", model, "-f", text, "-t", setup.threads, "--no-escape", *sizes)
    return _number(r"Final estimate: PPL = ([\d.]+)", output)


def _llama_bench(
    task: Task, setup: Setup, flags: Sequence[object], tokens: int
) -> AbstractContextManager[Sampler]:
    """`flags` ends with the one that takes a list of token counts, a test for each."""
    tool = setup.workspace.llama_cpp_tool("llama-bench")
    tests = ",".join([str(tokens)] * (TRIAL_SAMPLES + setup.pairs))
    command = [*_command(tool, task, setup), *flags, tests]
    return best_settings(
        _key(tool, task), SETTINGS, lambda flags: _paused([*command, *flags.split()]), setup
    )


@contextmanager
def _paused(command: Sequence[object]) -> Iterator[Callable[[], float]]:
    """Run one test of llama-bench per call, and keep the process stopped in between.

    It then loads the model and fills the depth once for all pairs. `--delay` is the gap, outside
    its clock, in which to stop it.
    """
    words = [*map(str, command), "-r", "1", "--delay", "1", "-o", "jsonl"]
    with (
        tempfile.TemporaryFile() as log,
        # In its own process group, the stopped child is killed if this process dies.
        subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=log, env=clean_environment(), process_group=0
        ) as process,
    ):

        def sample() -> float:
            assert process.stdout
            resumed = time.perf_counter()
            process.send_signal(signal.SIGCONT)
            line = process.stdout.readline()
            awake = time.perf_counter() - resumed
            if not line:
                log.seek(0)
                reason = log.read().decode(errors="replace")[-2000:]
                raise BenchmarkError(f"llama-bench ended early:\n{reason}")
            time.sleep(0.2)  # let it reach its delay, which then runs out while it is stopped
            process.send_signal(signal.SIGSTOP)
            test = json.loads(line)
            if test["avg_ns"] / 1e9 > awake:
                raise BenchmarkError("llama-bench was stopped inside a test; is the machine busy?")
            return float(test["avg_ts"])

        try:
            process.send_signal(signal.SIGSTOP)
            yield sample
        finally:
            process.kill()


def _command(tool: Path, task: Task, setup: Setup) -> list[object]:
    return [tool, "-m", gguf_file(setup.workspace, task.model), "-t", setup.threads]


def _key(tool: Path, task: Task) -> str:
    return f"{tool.name} built at {tool.stat().st_mtime:.0f}; {task}"


def _number(pattern: str, output: str) -> float:
    found = re.search(pattern, output)
    if not found:
        raise BenchmarkError(f"llama.cpp printed no result:\n{output[-2000:]}")
    return float(found[1])


def contender(task: Task) -> Contender | None:
    runner = {Decode: decode, Prompt: prompt, Batch: batch, Questions: questions}.get(type(task))
    return runner and partial(runner, task)
