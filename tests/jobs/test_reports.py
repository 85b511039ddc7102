"""What a job writes and says when rows are cut short, limited, structured or broken."""

import csv
import io
import json
import random

import pytest

from tests.jobs.test_rows import HI, table
from tests.support.batch_jobs import read_results, write_rows
from unpad.backends.cpu.backend import NativeBackend
from unpad.frontend.client import Client
from unpad.frontend.events import End
from unpad.jobs.formulas import guard_inside

ANSWER = {"Prompt": "=1+1", "age": -4, "error": True, "tags": ["a", 1], "none": None}
PERSON = {
    "properties": {key: {"const": value} for key, value in ANSWER.items()},
    "required": list(ANSWER),
    "additionalProperties": False,
}
SCHEMA = json.dumps({"type": "object", "$ref": "#/$defs/P", "$defs": {"P": PERSON}})


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
def test_rows_that_a_limit_cuts_short_are_counted_over_all_runs(batch, tmp_path, name):
    rows = [dict(prompt="a", json_schema=PERSON), dict(prompt="a", ignore_eos=True)]
    rows += [dict(prompt="a", regex="b"), dict(prompt="a", regex="b{99}")]
    data = write_rows(tmp_path / "in.jsonl", rows)
    for flags, cut in ((["--limit", 1], 1), ([], 2), ([], 2)):
        outcome = batch(data, tmp_path / name, "--json", *flags)
        assert (outcome.status, json.loads(outcome.out)["cut_short"]) == (0, cut)
        assert f"{cut} of " in outcome.err and "Raise --max-new-tokens" in outcome.err


def test_a_request_that_is_cut_short_is_counted(batch, tmp_path):
    form = {"type": "json_schema", "json_schema": {"name": "p", "schema": json.loads(SCHEMA)}}
    bodies = [dict(messages=HI, response_format=form), dict(messages=HI, ignore_eos=True)]
    bodies.append(dict(messages=HI, n_predict=2))  # which wins over the flag's own name for it
    rows = [dict(custom_id=n, url="/v1/chat/completions", body=it) for n, it in enumerate(bodies)]
    outcome = batch(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "o.json")
    assert outcome.status == 0
    assert "1 of 3 rows were cut short" in outcome.err and "will hold JSON lines" in outcome.err


def test_a_limited_job_goes_on_to_the_same_results(batch, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [dict(prompt=str(n), top_p=0.5) for n in range(5)])
    out, whole = tmp_path / "o.jsonl", tmp_path / "whole.jsonl"
    assert batch(data, whole).err.count("top_p has no effect") == 1
    for limit, rows, resumed in ((2, 2, 0), (1, 2, 2), (3, 3, 2), (99, 5, 3)):
        summary = json.loads(batch(data, out, "--limit", limit, "--json").out)
        assert (summary["rows"], summary["resumed"]) == (rows, resumed)
        assert read_results(out) == read_results(whole)[:rows]


def test_a_table_gets_a_column_for_each_property(batch, tmp_path):
    own = {"const": {"city": "Oslo"}}
    rows = [dict(prompt="a"), dict(prompt="a", max_new_tokens=3), dict(prompt=None)]
    data, out = (
        write_rows(tmp_path / "in.jsonl", [*rows, dict(prompt="a", json_schema=own)]),
        tmp_path / "o.csv",
    )
    flags = "--json-schema", SCHEMA, "--max-new-tokens", 500
    for limit in (3, 4):
        assert json.loads(batch(data, out, *flags, "--limit", limit, "--json").out)["failed"] == 1
    good, cut, failed, other = table(out)
    added = ["unpad_Prompt", "age", "unpad_error", "tags", "none", "city"]
    assert list(good)[3:] == ["text", "finish_reason", "error", *added]
    assert [good[name] for name in added] == ["'=1+1", "-4", "true", '["a", 1]', "", ""]
    assert not any(row[name] for row in (cut, failed) for name in added)
    assert other["city"] == "Oslo"


def test_an_integer_has_no_point_in_its_column(batch, tmp_path):
    schema = {"properties": {"n": {"type": "integer"}, "x": {"type": "number"}}}
    rows = [dict(prompt="a", json_schema=schema), dict(prompt="a", choices=['{"n":4.0,"x":4.0}'])]
    batch(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "o.csv", "--max-new-tokens", 30)
    assert [table(tmp_path / "o.csv")[1][key] for key in "nx"] == ["4", "4.0"]


def test_a_table_that_the_first_release_began_keeps_its_columns(batch, tmp_path):
    import pyarrow.parquet

    rows = [{"prompt": "a;=b", "meta": {"x": 1}}, {"prompt": "b", "meta": {"y": 2}}]
    data, out = tmp_path / "in.parquet", tmp_path / "o.csv"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    batch(data, out, "--json-schema", SCHEMA, "--limit", 1)
    old = b'prompt,meta,text,finish_reason,error\r\n"a;=b","{""x"": 1, ""y"": null}",{,length,\r\n'
    out.write_bytes(old)
    assert batch(data, out, "--json-schema", SCHEMA).status == 0
    assert out.read_bytes().startswith(old)
    assert [len(row) for row in table(out)] == [5, 5]


def test_text_is_no_formula_under_any_separator(batch, tmp_path):
    rng = random.Random(0)
    pieces = [*';,\t\n\r" x', "=1+1", "@A1", "+A1", "-f(1)", "- f(1)", "\uff1d1"]
    texts = ["x;=1+1;y"] + ["".join(rng.choices(pieces, k=6)) for _ in range(60)]
    rows = [dict(prompt=text, choices=[text], max_new_tokens=50) for text in texts]
    data = write_rows(tmp_path / "in.jsonl", rows)
    for name, own in (("o.csv", ","), ("o.tsv", "\t")):
        assert batch(data, tmp_path / name).status == 0
        assert [row["text"].replace("'", "") for row in table(tmp_path / name, own)] == texts
        for separator in ",;\t":
            text = io.StringIO((tmp_path / name).read_bytes().decode(), newline="")
            cells = [cell for row in csv.reader(text, delimiter=separator) for cell in row]
            assert [it for it in cells if it.strip().startswith(tuple("=+-@\uff1d"))] == []


@pytest.mark.parametrize(
    "text", ["[1, -2.5e-3, -4]", "[\n -1,\n -2\n]", "Do:\n- one\n- **two**", "a, b = c"]
)
def test_numbers_and_plain_lists_are_left_as_they_are(text):
    assert guard_inside(text, ",") == guard_inside(text, ";") == text


@pytest.mark.parametrize(("name", "column"), [("o.csv", "extra"), ("o.jsonl", "id")])
def test_a_value_that_cannot_be_written_fails_its_row_alone(batch, tmp_path, name, column):
    deep = f'{{"prompt": "a", "{column}": {"[" * 600}NaN{"]" * 600}}}'
    data = write_rows(tmp_path / "in.jsonl", [dict(prompt="a"), deep, dict(prompt="b")])
    out = tmp_path / name
    assert [batch(data, out).status for _ in range(2)] == [3, 3]
    errors = [row.get("error") for row in (table if name == "o.csv" else read_results)(out)]
    assert not errors[0] and not errors[2] and "line 2: a value with NaN" in errors[1]


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize("error", [IndexError, MemoryError, Panic])
@pytest.mark.parametrize("place", ["preparing", "a step", "its result"])
def test_no_rows_failure_ends_the_job_or_fails_another(batch, tmp_path, monkeypatch, error, place):
    data = write_rows(tmp_path / "in.jsonl", [dict(prompt=[n] * 9) for n in (1, 255, 3)])
    owner, name, is_ours = {
        "preparing": (Client, "prepare", lambda _, prompt, task: 255 in prompt),
        "a step": (
            NativeBackend,
            "launch",
            lambda _, graph, batch, *rest: sum(batch.tokens == 255) > 8,
        ),
        "its result": (End, "result", lambda end: 255 in end.request.prompt.ids),
    }[place]
    real = getattr(owner, name)

    def failing(*arguments, **keywords):
        if is_ours(*arguments):
            raise error
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)
    assert batch(data, tmp_path / "o.jsonl").status == 3
    errors = [row.get("error") for row in read_results(tmp_path / "o.jsonl")]
    assert errors[::2] == [None, None] and "line 2" in errors[1]
