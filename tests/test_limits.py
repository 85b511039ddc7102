"""Each limit of docs/limits.md, passed in one process that has little memory.

`python -m tests.test_limits FOLDER` prints what each refusal says and takes.
"""

import gzip
import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import time
from functools import cache, reduce
from pathlib import Path

import pytest

import unpad
from unpad.checkpoint import open_checkpoint
from unpad.cli.text_input import read_text_file
from unpad.datafiles import open_data

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "tests/released/model"
ADDRESS_SPACE = 2 << 30


@cache
def llm():
    return unpad.LLM(MODEL, threads=1, memory="60MiB")


def generating(prompt="a", **options):
    return lambda: llm().generate(prompt, **options)


def loading(**arguments):
    return lambda: unpad.LLM(MODEL, **arguments)


def configured(**changes):
    def load():
        config = json.loads((MODEL / "config.json").read_text()) | changes
        Path("config.json").write_text(json.dumps(config))
        unpad.LLM("config.json", random_weights=True, threads=1)

    return load


def opening(name, start):
    """Beside a sound model's files, one that begins so and goes on as a gigabyte of zeros."""

    def load():
        folder = shutil.copytree(MODEL, Path("model"), dirs_exist_ok=True)
        with (folder / name).open("wb") as file:
            file.write(start)
            file.truncate(1 << 30)
        try:
            open_checkpoint(folder / name if name.endswith(".gguf") else folder)
        finally:
            shutil.rmtree(folder)

    return load


def gguf(tensors=0, keys=1, value=b""):
    return opening("m.gguf", b"GGUF" + struct.pack("<IQQQ1s", 3, tensors, keys, 1, b"k") + value)


def reading(name, start, piece):
    """A small compressed file, in which a megabyte of `piece` follows `start` 1,000 times."""

    def read():
        megabyte = gzip.compress(piece * ((1 << 20) // len(piece)))
        Path(name).write_bytes(gzip.compress(start) + 1000 * megabyte)
        list(open_data(name).rows())

    return read


def nested(depth):
    return reduce(lambda inner, _: {"items": inner}, range(depth), {})


REFERENCES = {
    "anyOf": [{"$ref": f"#/$defs/{n}"} for n in range(257)],
    "$defs": {str(n): {"const": n} for n in range(257)},
}
# The figure on the page, what the refusal must say, and the attempt.
CASES = {
    "context": ("16,777,216", "16,777,216", loading(context=2**24 + 1)),
    "context in memory": ("memory=", "context", loading(context=2**24, memory="100MiB")),
    "step_tokens": ("65,536", "65,536", loading(step_tokens=65537)),
    "threads": ("1,024", "1,024", loading(threads=1025)),
    "threads that cannot start": ("1,024", "threads", loading(threads=1024, memory="1GiB")),
    "tensor_parallel": ("1,024", "1,024", loading(tensor_parallel=1025)),
    "max_graphs": ("4,096", "4,096", loading(max_graphs=4097)),
    "layers": ("1,024", "1,024", configured(num_hidden_layers=10**9)),
    "width": ("16,777,216", "16,777,216", configured(intermediate_size=2**24 + 1)),
    "weights": ("memory=", "memory", configured(vocab_size=2**24, intermediate_size=2**24)),
    "heads": ("16,384", "16,384", configured(num_attention_heads=16385)),
    "head size": ("1,024", "1024", configured(head_dim=1026)),
    "derived head size": ("16,384", "works out as 32768", configured(hidden_size=32768)),
    "prompt": ("context", "holds 512", generating([1] * 10**6)),
    "text": ("256 characters", "characters", lambda: llm().generate("a" * 10**8)),
    "beams": ("4,096", "4,096", generating(num_beams=4097)),
    "beams in memory": ("memory=", "would fit", generating(num_beams=4096, max_new_tokens=500)),
    "labels": ("4,096", "4096", lambda: llm().classify("a", list(map(str, range(4097))))),
    "stop": ("256", "256", generating(stop=list(map(str, range(257))))),
    "regex": ("262,144", "262,144", generating(regex="a" * 262145)),
    "regex that expands": ("262,144", "regex", generating(regex="(" * 9999 + "a" + "){9}" * 9999)),
    "references": ("256", "256", generating(json_schema=REFERENCES)),
    "schema depth": ("128", "schema", generating(json_schema=nested(500))),
    "message depth": ("100", "deeply", lambda: llm().chat([{"role": "user", "x": nested(101)}])),
    "safetensors header": (
        "100 MB",
        "100,000,000",
        opening("model.safetensors", struct.pack("<Q", 10**8 + 1) + b"{"),
    ),
    "config file": ("256 MiB", "too many", opening("config.json", b"{")),
    "GGUF tensors": ("131,072", "131,073 tensors", gguf(tensors=131073)),
    "GGUF keys": ("131,072", "131,073 metadata", gguf(keys=131073)),
    "GGUF header": ("128 MiB", "absurd", gguf(value=struct.pack("<IIQ", 9, 10, 1 << 24))),
    "GGUF strings": ("4,194,304", "strings", gguf(value=struct.pack("<IIQ", 9, 8, 4194305))),
    "GGUF depth": ("four deep", "deeply", gguf(value=b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 4)),
    "line": ("67,108,864", "67,108,864", reading("a.jsonl.gz", b'{}\n{"a": "', b"a")),
    "array's row": ("67,108,864", "67,108,864", reading("a.json.gz", b'[\n{"a": "', b"a")),
    "open quote": ("1,048,576", "not closed", reading("a.csv.gz", b'a,b\n"', b"a" * 999 + b"\n")),
    "endless text": ("256 MiB", "256 MiB", lambda: read_text_file(Path("/dev/zero"))),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    command = [sys.executable, "-m", "tests.test_limits", tmp_path_factory.mktemp("limits")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_the_refusal_names_it(refusals, name):
    figure, expected, _ = CASES[name]
    assert figure in (ROOT / "docs/limits.md").read_text()
    assert expected in refusals[name][1]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    llm()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    for name, (_, _, attempt) in CASES.items():
        started, message = time.process_time(), "not refused"
        try:
            attempt()
        except unpad.UnpadError as error:
            message = str(error)[:300]
        print(json.dumps([name, round(time.process_time() - started, 2), message]), flush=True)
