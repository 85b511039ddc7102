"""CPU time and memory of each kind of job at a usual size and at ten times that.

    python -m benchmarks.growth [NAME ...]

The model is tiny, so the code around it dominates. It is a Mamba, whose own cost is linear.
"""

import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir, redirect_stderr, suppress
from pathlib import Path

from unpad import LLM
from unpad.cli.app import run
from unpad.datafiles import open_data
from unpad.text.replies import ReplyFormat, ReplyParser
from unpad.text.tool_choice import Tools

TOKENIZER = Path(__file__).parents[1] / "tests/released/model"
CONFIG = {"model_type": "mamba", "vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 1}
FOREVER = {"ignore_eos": True, "temperature": 1.0, "seed": 0}


def load(layers=1):
    shutil.copytree(TOKENIZER, "model", dirs_exist_ok=True)
    Path("model/config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    return LLM("model", random_weights=True, threads=1)


def words(count):
    return [f"item {number}" for number in range(count)]


def table(rows):
    Path("rows.csv").write_text("prompt\n" + "\n".join(words(rows)))
    return "rows.csv"


def batch(llm, rows):
    flags = "--out out.csv --random-weights --threads 1 --max-new-tokens 4"
    with suppress(SystemExit), open("log", "w") as log, redirect_stderr(log):
        run(["batch", "model", table(rows), *flags.split()])
    assert len(Path("out.csv").read_bytes().splitlines()) > rows


def callers(llm, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda text: llm.generate(text, max_new_tokens=64, **FOREVER), words(count)))


def chat(llm, messages):
    llm.chat([{"role": "user", "content": text} for text in words(messages)], max_new_tokens=1)


def tool_call(llm, lines):
    call = json.dumps({"name": "write", "arguments": {"text": "\n".join(words(lines))}})
    ReplyParser(ReplyFormat(None, Tools({}))).push(f"<tool_call>{call}", last=True)


def writing(**options):
    return lambda llm, count: llm.generate("a", max_new_tokens=count, **options)


# The usual size, and the job.
JOBS = {
    "prompt tokens": (20_000, lambda llm, n: llm.generate("ab" * (n // 2), max_new_tokens=1)),
    "scored tokens": (5_000, lambda llm, n: llm.score("ab" * (n // 2))),
    "new tokens": (1_000, writing(**FOREVER, stop=["never said"], logprobs=True)),
    "new tokens, looping": (1_000, writing(ignore_eos=True)),
    "new tokens, penalties": (
        1_000,
        writing(**FOREVER, repetition_penalty=1.1, frequency_penalty=0.1, no_repeat_ngram_size=4),
    ),
    "new tokens, 4 beams": (500, writing(num_beams=4, ignore_eos=True)),
    "new tokens, regex": (500, writing(regex="[a-z ]{100000}")),
    "beams": (100, lambda llm, n: llm.generate("a", num_beams=n, max_new_tokens=16)),
    "prompts in a call": (300, lambda llm, n: llm.generate(words(n), max_new_tokens=4)),
    "calling threads": (16, callers),
    "choices": (5_000, lambda llm, n: llm.generate("a", choices=words(n), num_beams=4)),
    "labels": (400, lambda llm, n: llm.classify("a", words(n))),
    "messages": (1_000, chat),
    "lines in a tool call": (4_000, tool_call),
    "layers": (60, lambda llm, n: load(n).generate("a", max_new_tokens=1)),
    "rows read": (10_000, lambda llm, n: sum(1 for _ in open_data(table(n)).rows())),
    "rows of a batch job": (300, batch),
}


def measure(name, size):
    """Seconds of CPU, and the MiB by which the process's peak grew."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), load() as llm:
        llm.chat([{"role": "user", "content": "a"}], max_new_tokens=2, regex="a+")
        before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        JOBS[name][1](llm, size)
        seconds = time.process_time() - started
        return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main(names):
    print("| Job | Usual size | Seconds | At ten times | Growth | MiB | At ten times |")
    print("|---|---|---|---|---|---|---|")
    for name in names or JOBS:
        usual, figures = JOBS[name][0], []
        for size in (usual, 10 * usual):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                figures += fresh.submit(measure, name, size).result()
        seconds, memory, more_seconds, more_memory = figures
        print(
            f"| {name.capitalize()} | {usual:,} | {seconds:.2f} | {more_seconds:.2f} "
            f"| {more_seconds / seconds:.0f}× | {memory:.0f} | {more_memory:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
