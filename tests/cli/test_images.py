"""Pictures in `unpad generate`, `unpad chat` and `unpad batch`."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.batch_jobs import read_results, write_rows
from tests.support.vision_zoo import asking, picture, seeing

PICTURES = {"a.png": picture(90, 30), "b c.png": picture(90, 30, seed=1)}
A, B = PICTURES.values()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in PICTURES.items():
        image.save(name)


@pytest.fixture
def seeing_command(unpad_command):
    def call(command, *arguments, model=None, **more):
        model = model or seeing().folder
        return unpad_command(command, model, *arguments, "--max-new-tokens", 4, **more)

    return call


def answer(*parts):
    return seeing().answer(asking(*parts), 4)[0]


def test_generate(seeing_command):
    outcome = seeing_command("generate", "Hi", "--image", "a.png", "--image", "b c.png", "--json")
    assert outcome.json_lines()[0]["token_ids"] == answer(A, B, "Hi")


def test_a_missing_file_or_tower_is_named(seeing_command, model):
    missing = seeing_command("generate", "Hi", "--image", "d.png", model="no such model")
    assert missing.status and "'d.png' cannot be read" in missing.err
    blind = seeing_command("generate", "Hi", "--image", "a.png", model=model)
    assert blind.status and "no vision tower" in blind.err


@pytest.mark.parametrize("typed", ["b c.png", "'b c.png' ", r"b\ c.png"])
def test_chat(seeing_command, typed):
    lines = f"/image {typed}\nHi\nMore\n/image a.png\n/clear\nHi\n".encode()
    first, second, last = seeing_command(
        "chat", "--image", "a.png", "--json", stdin=lines
    ).json_lines()
    assert (first["token_ids"], last["token_ids"]) == (answer(A, B, "Hi"), answer("Hi"))
    assert 0 < second["usage"]["prompt_tokens"] - first["usage"]["prompt_tokens"] < 50


def test_batch_rows_and_their_errors(seeing_command):
    Path("data").mkdir()
    B.save("data/a.png")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:200])
    slot = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}]
    rows = [
        {"prompt": "Hi", "image": "a.png"},
        {"prompt": "Hi", "images": [str(Path("a.png").absolute()), "b c.png"]},
        {"messages": asking("Hi"), "image": None},
        {"messages": slot, "image": "b c.png"},
        {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]},
        *({"prompt": "Hi", "image": it} for it in ("cut.png", "gone.png", 5)),
    ]
    outcome = seeing_command("batch", write_rows(Path("data/in.jsonl"), rows), "--out", "o.jsonl")
    results = read_results(Path("o.jsonl"))
    expected = [answer(B, "Hi"), answer(A, B, "Hi"), answer("Hi"), answer("Hi", B), answer(B)]
    assert (outcome.status, [it.get("token_ids") for it in results[:5]]) == (3, expected)
    for result, words in zip(results[5:], ("cut short", "No such file", "not int"), strict=True):
        assert words in result["error"]


def test_a_column_of_paths_resumes_only_with_the_same_tower(seeing_command):
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([["File"], ["a.png"], ['["b c.png", "a.png"]']])
    model = shutil.copytree(seeing().folder, Path("model"))
    job = "batch", "in.csv", "--out", "o.jsonl", "--template", "Hi", "--image", "file"
    assert seeing_command(*job, "--limit", 1).status == 0
    settings = json.loads((model / "preprocessor_config.json").read_text())
    (model / "preprocessor_config.json").write_text(json.dumps(settings | {"resample": 2}))
    assert "different vision tower" in seeing_command(*job, model=model).err
    assert seeing_command(*job, "--json").json_lines()[0]["resumed"] == 1
    results = read_results(Path("o.jsonl"))
    assert [it["token_ids"] for it in results] == [answer(A, "Hi"), answer(B, A, "Hi")]
    assert "has only 'File'" in seeing_command(*job, "--image", "photo").err


def test_pictures_as_the_datasets_library_stores_them(seeing_command):
    row = {"prompt": "Hi", "image": {"bytes": Path("a.png").read_bytes(), "path": "gone.png"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "in.parquet")
    assert seeing_command("batch", "in.parquet", "--out", "o.jsonl").status == 0
    assert read_results(Path("o.jsonl"))[0]["token_ids"] == answer(A, "Hi")


def test_a_column_that_is_not_read_gets_a_warning(seeing_command, model):
    data = write_rows(Path("in.jsonl"), [{"prompt": "Hi", "image": "gone.png"}])
    blind = seeing_command("batch", data, "--out", "1.jsonl", model=model)
    assert blind.status == 0 and "takes no images" in blind.err
    templated = seeing_command("batch", data, "--out", "2.jsonl", "--template", "{prompt}")
    assert templated.status == 0 and "--image image" in templated.err
