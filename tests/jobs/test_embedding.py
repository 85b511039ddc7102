import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest

import unpad
from tests.support.batch_jobs import save_byte_model, write_rows
from unpad.cli.app import run

KINDS = [".npy", ".jsonl", ".parquet"]
MAX_TOKENS = 16
ROWS = [
    {"text": "one"},
    "{oops",
    {"Text ": "x" * 40},
    {"text": None},
    {"text": [5, 6]},
    {"text": 7},
]
TEXTS, FAILED = ["one", "x" * 40, [5, 6], "7"], [1, 3]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_byte_model(tmp_path_factory.mktemp("embedder"))
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode": "mean"},
        "sentence_bert_config.json": {"max_seq_length": MAX_TOKENS},
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def expected(embedder):
    with unpad.LLM(embedder, threads=1) as llm:
        yield llm.embed


@pytest.fixture
def embed(embedder, capsys):
    def call(data, out, *flags, model=embedder):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run(list(map(str, ["embed", model, data, "--out", out, "--threads", 1, *flags])))
        stdout, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code, out=stdout, err=err)

    return call


def records(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def vectors(path):
    if path.suffix == ".npy":
        return np.load(path)
    return np.array([it.get("embedding") or [np.nan] * 32 for it in records(path)], np.float32)


def growing(out):
    return Path(f"{out}.partial") if out.suffix == ".parquet" else out


@pytest.mark.parametrize("kind", KINDS)
def test_rows_have_the_bits_of_embed_and_a_bad_one_fails_alone(embed, expected, tmp_path, kind):
    data, out = write_rows(tmp_path / "in.jsonl", ROWS), tmp_path / f"out{kind}"
    outcome = embed(data, out, "--json")
    assert outcome.status == 3 and "2 of 6 rows failed" in outcome.err and "line 2" in outcome.err
    assert outcome.err.count("1 of 6 texts is longer than 16 tokens") == 1
    assert json.loads(outcome.out)["truncated"] == 1
    assert np.array_equal(np.delete(vectors(out), FAILED, 0), expected(TEXTS))
    assert np.isnan(vectors(out)[FAILED]).all()
    if kind == ".npy":
        assert "line 4: the row has nothing under 'text'" in outcome.err
    else:
        found = records(out)
        assert [it["id"] for it in found] == list(range(6))
        assert [it["id"] for it in found if it.get("truncated")] == [2]
        assert "line 4: the row has nothing under 'text'" in found[3]["error"]
    before, again = out.read_bytes(), embed(data, out, "--json")
    summary = {"rows": 6, "resumed": 6, "failed": 2, "truncated": int(kind != ".npy")}
    assert (again.status, json.loads(again.out), out.read_bytes()) == (3, summary, before)
    assert {it.name for it in tmp_path.iterdir()} == {"in.jsonl", out.name, f"{out.name}.resume"}


def test_the_text_comes_from_a_column_or_a_template(embed, expected, tmp_path):
    (table := tmp_path / "in.csv").write_text("ID;Title;Body\na;One;1\n;Two;2\n")
    (lines := tmp_path / "in.txt").write_text("One\n\nTwo\n")
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": "One"}, {"prompt": "Two"}])
    texts, out = ["One", "Two"], tmp_path / "out.parquet"
    for data, flags, wanted in [
        (lines, ["--prompt", "p: "], expected(texts, prompt="p: ")),
        (prompts, ["--prompt-name", "query"], expected(["q: One", "q: Two"])),
        (table, ["--column", "title", "--dimensions", 8], expected(texts, dimensions=8)),
        (table, ["--template", "{title}: {body}"], expected(["One: 1", "Two: 2"])),
    ]:
        assert embed(data, out, "--overwrite", *flags).status == 0
        assert np.array_equal(vectors(out), wanted)
    assert [it["id"] for it in records(out)] == ["a", "1"]


def test_a_mistake_in_the_command_is_refused_before_anything_is_written(embed, tmp_path):
    (data := tmp_path / "in.csv").write_text("title,body\na,b\n")
    both = write_rows(tmp_path / "both.jsonl", [{"text": "a", "prompt": "b"}])
    out, title = tmp_path / "out.npy", ["--column", "title"]
    for cause, outcome in {
        "only 'title', 'body'": embed(data, out),
        "both text and prompt": embed(both, out),
        "did you mean 'title'": embed(data, out, "--column", "titel"),
        "cannot go together": embed(data, out, *title, "--template", "{body}"),
        "from 1 to 32": embed(data, out, *title, "--dimensions", 33),
        "one of 'query'": embed(data, out, *title, "--prompt-name", "passage"),
        ".npy, .jsonl or .parquet": embed(data, tmp_path / "out.csv", *title),
        "the input itself": embed(both, both, "--column", "text"),
    }.items():
        assert outcome.status == 1 and cause in outcome.err
    assert {it.name for it in tmp_path.iterdir()} == {"in.csv", "both.jsonl"}


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_cut_anywhere_is_completed_to_the_same_bytes(embed, tmp_path, kind):
    data = write_rows(tmp_path / "in.jsonl", ROWS * 2)
    out, whole = tmp_path / f"out{kind}", tmp_path / f"whole{kind}"
    embed(data, whole)
    assert "1 rows are left" in embed(data, out, "--limit", 11).err
    assert np.array_equal(vectors(out), vectors(whole)[:11], equal_nan=True)
    begun = growing(out).read_bytes()
    for cut in [len(begun), 3, len(begun) - 1, *random.Random(0).sample(range(len(begun)), 5)]:
        # After a power cut, the end of a file can be zeros.
        growing(out).write_bytes(begun[:cut] + bytes(300 * (cut % 2) * (cut > 128)))
        assert json.loads(embed(data, out, "--json").out)["failed"] == 4
        assert out.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("kind", [".npy", ".parquet"])
def test_after_kill_9_the_same_command_gives_the_same_bytes(embed, embedder, tmp_path, kind):
    data = write_rows(tmp_path / "in.jsonl", [{"text": str(n)} for n in range(1500)])
    out, whole = tmp_path / f"out{kind}", tmp_path / f"whole{kind}"
    command = [sys.executable, "-m", "unpad", "embed", embedder, data, "--out", out]
    with subprocess.Popen([*command, "--threads", "1"]) as process:
        file = growing(out)
        while process.poll() is None and not (file.exists() and file.stat().st_size > 2000):
            time.sleep(0.002)
        process.kill()
    with pytest.raises((ValueError, FileNotFoundError)):  # it does not pass for a finished file
        vectors(out)
    assert 0 < json.loads(embed(data, out, "--json").out)["resumed"] < 1500
    assert embed(data, whole).status == 0 and out.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_another_job_is_never_mixed_in(embed, embedder, tmp_path, kind):
    data, out = write_rows(tmp_path / "in.txt", ["a", "b", "c"]), tmp_path / f"out{kind}"
    embed(data, out, "--limit", 2)
    before, moved = out.read_bytes(), shutil.copytree(embedder, tmp_path / "moved")

    def refused(cause, *flags, data=data):
        outcome = embed(data, out, *flags, model=moved)
        assert outcome.status == 1 and cause in outcome.err and out.read_bytes() == before

    refused("different input", data=write_rows(tmp_path / "b.txt", ["a", "b", "d"]))
    refused("different --dimensions", "--dimensions", 8)
    refused("different --prompt", "--prompt", "p: ")
    pooling = moved / "1_Pooling/config.json"
    pooling.write_text(pooling.read_text().replace("mean", "max"))
    refused("different model")
    pooling.write_text(pooling.read_text().replace("max", "mean"))
    assert json.loads(embed(data, out, "--json", model=moved).out)["resumed"] == 2
    before = out.read_bytes()
    refused("different --quant", "--quant", "q8_0")
    Path(f"{out}.resume").unlink()
    refused("--overwrite")


def test_parquet_without_its_partial_rows_is_not_taken_for_finished(embed, tmp_path):
    data, out = write_rows(tmp_path / "in.txt", ["a", "b", "c"]), tmp_path / "out.parquet"
    embed(data, out, "--limit", 2)
    growing(out).unlink()
    outcome = embed(data, out)
    assert outcome.status == 1 and "out.parquet.partial is gone" in outcome.err
    assert embed(data, out, "--overwrite").status == 0 and len(records(out)) == 3


def test_pooling_files_leave_the_digest_of_a_decoders_batch_job_as_it_was(
    batch, embed, embedder, tmp_path
):
    data, out = write_rows(tmp_path / "in.txt", ["a", "b"]), tmp_path / "out.jsonl"
    batch(data, out, "--limit", 1)
    assert "command" in embed(data, out).err
    assert json.loads(batch(data, out, "--json", model=embedder).out)["resumed"] == 1
