import csv
import io
import json
import re

import pytest

from tests.support.batch_jobs import read_results, write_rows
from unpad.cli.job_display import describe
from unpad.jobs.file_job import Progress

HI = [{"role": "user", "content": "Hi"}]


def table(path, delimiter=","):
    text = path.read_bytes().decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))


def test_each_row_gets_what_it_would_alone_with_its_own_options(batch, llm, tmp_path):
    own = [dict(max_new_tokens=40), dict(temperature=0.8, seed=0), dict(max_new_tokens=0)]
    own += [dict(num_beams=3, num_return_sequences=2), dict(logprobs=1), dict(seed=None)]
    rows = [dict(id=f"r{n}", prompt=f"row {n}", **options) for n, options in enumerate(own)]
    rows += [dict(messages=HI), dict(prompt=[1, 2, 3], max_new_tokens="4")]
    out = tmp_path / "new" / "out.jsonl"
    assert batch(write_rows(tmp_path / "in.jsonl", rows), out).status == 0
    alone = [llm.generate(f"row {n}", **{"max_new_tokens": 4, **o}) for n, o in enumerate(own)]
    alone += [llm.chat(HI, max_new_tokens=4), llm.generate([1, 2, 3], max_new_tokens=4)]
    results = read_results(out)
    assert [r["id"] for r in results] == ["r0", "r1", "r2", "r3", "r4", "r5", 6, 7]
    assert [(r["text"], r["token_ids"]) for r in results] == [(a.text, a.token_ids) for a in alone]
    assert [o["score"] for o in results[3]["outputs"]] == [o.score for o in alone[3].outputs]
    assert results[4]["logprobs"] == alone[4].outputs[0].logprobs
    assert list(results[0]) == ["id", "text", "token_ids", "finish_reason", "usage"]


def test_a_role_may_be_in_capitals_or_have_spaces(batch, tmp_path):
    roles = [("system", "user"), ("System", " USER "), ("system", "User2")]
    rows = [{"messages": [{"role": role, "content": "Hi"} for role in pair]} for pair in roles]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    batch(data, out, "--system", "Be brief.", "--max-new-tokens", 4)
    plain, typed, custom = (row["usage"]["prompt_tokens"] for row in read_results(out))
    assert plain == typed == custom - 1


def test_bad_rows_are_reported_and_the_rest_finish(batch, tmp_path):
    bad = {
        "null": "JSON object",
        '{"prompt": "cut': "cut off",
        json.dumps({"prompt": "x" * 600}): "600 tokens",
        '{"id": "\\ud800", "prompt": "\\ud800"}': "surrogate",
        '{"id": NaN, "prompt": null}': "neither",
        '{"prompt": "a", "max_tokens": 1}': "max_new_tokens",
        '{"prompt": "a", "temprature": 1}': "temperature",
        '{"prompt": "a", "Top_p": 7}': "top_p",
        '{"messages": [1]}': "messages must be",
        json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(257), float("-inf"))}): "ban",
    }
    rows = [row for line in bad for row in ({"prompt": "good", "topic": "data"}, line)]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    for run in range(2):  # a finished job ends the same way again
        outcome = batch(data, out, "--json")
        assert run or "line 2: a row must be a JSON object" in outcome.err
        assert (outcome.status, json.loads(outcome.out)["failed"]) == (3, len(bad))
    results = read_results(out)
    assert len({r["text"] for r in results[::2]}) == 1
    for number, (result, cause) in enumerate(zip(results[1::2], bad.values(), strict=True), 1):
        assert list(result) == ["id", "error"]
        assert f"in.jsonl, line {2 * number}: " in result["error"] and cause in result["error"]


def test_every_format_gives_the_same_results(batch, tmp_path):
    import pyarrow.parquet

    rows = [{"prompt": "żółw"}, {"prompt": "two"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "array.jsonl").write_text(json.dumps(rows, indent=1), "utf-8-sig")
    (tmp_path / "a.txt").write_bytes("żółw\r\n\r\ntwo".encode("utf-16"))
    (tmp_path / "a.csv").write_text(
        "Title\n\nPrompt;Max new tokens;do_sample\nżółw;4.0;\ntwo;;FALSE"
    )
    results = []
    for data in sorted(tmp_path.iterdir()):
        out = tmp_path / f"{data.name}.out"
        assert batch(data, out).status == 0
        results.append(read_results(out))
    assert results == [results[0]] * 5 and len(results[0]) == 2


def test_a_spreadsheet_comes_back_with_labels(batch, llm, tmp_path):
    data, labels, out = tmp_path / "in.csv", tmp_path / "labels.txt", tmp_path / "out.csv"
    data.write_text('Subject;body;label;seed\nHi;"a;\n""{b}""";old;-x\n;;old;\n', "utf-16")
    labels.write_text("yes \r\n\r\nno")
    flags = "--template", "{{{subject}}}: {body}", "--system", "Sort", "--labels", labels
    assert batch(data, out, *flags).status == 3
    asked = [dict(role="system", content="Sort"), dict(role="user", content='{Hi}: a;\n"{b}"')]
    expected = llm.classify(asked, ["yes", "no"])
    good, empty = table(out, ";")
    theirs = {"Subject": "Hi", "body": 'a;\n"{b}"', "label": "old", "seed": "-x"}
    ours = {"unpad_label": expected.label, "confidence": str(expected.confidence), "error": ""}
    assert good == theirs | ours
    assert "line 4" in empty["error"] and empty["label"] == "old"
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")


def test_text_never_becomes_a_formula(batch, tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\r=1", "\n=1", "＝1"]
    rows = [dict(prompt="=2", n=-2, choices=[text], max_new_tokens=9) for text in [*texts, "a=1"]]
    assert batch(write_rows(tmp_path / "in.jsonl", rows), out := tmp_path / "o.csv").status == 0
    guarded = ["'" + re.sub("([\t\r\n])", r"\1'", text) for text in texts]
    assert [row["text"] for row in table(out)] == [*guarded, "a=1"]
    assert {(row["prompt"], row["n"]) for row in table(out)} == {("'=2", "-2")}


def test_openai_requests_get_openai_responses(batch, llm, tmp_path):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    def request(name, url, **body):
        return dict(custom_id=name, method="POST", url=f"/v1/{url}", body=body)

    rows = [
        request("a", "chat/completions", messages=HI, max_tokens=6, stream=True),
        request("b", "completions", prompt=["x", "y"]),
        request("c", "completions", prompt="x" * 600),
        request("d", "embeddings", input="x"),
        "{half",
        request("a", "completions", prompt="x", max_tokens="many"),
    ]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    first = batch(data, out)
    assert first.status == batch(data, out).status == 3
    assert "several rows have the custom_id 'a';" in first.err
    a, b, c, d, _, many = results = read_results(out)
    assert [r["custom_id"] for r in results] == ["a", "b", "c", "d", None, "a"]
    assert [r["response"] and r["response"]["status_code"] for r in results[:3]] == [200, 200, None]
    assert all((r["response"] is None) != (r["error"] is None) for r in results)
    chat = ChatCompletion.model_validate(a["response"]["body"])
    assert chat.choices[0].message.content == llm.chat(HI, max_new_tokens=6).text
    texts = [choice.text for choice in Completion.model_validate(b["response"]["body"]).choices]
    assert texts == [r.text for r in llm.generate(["x", "y"], max_new_tokens=4)]
    assert (a["error"], c["error"]["code"]) == (None, "context_length_exceeded")
    assert "line 4" in d["error"]["message"] and "max_tokens" in many["error"]["message"]


def test_a_request_may_be_for_a_response(batch, llm, tmp_path):
    from openai.types.responses import Response

    row = dict(custom_id="a", url="/v1/responses", body=dict(input=HI, max_output_tokens=6))
    data, out = write_rows(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl"
    assert batch(data, out).status == 0
    response = Response.model_validate(read_results(out)[0]["response"]["body"])
    assert response.output_text == llm.chat(HI, max_new_tokens=6).text and not response.store


@pytest.mark.parametrize(
    ("out", "flags", "cause"),
    [
        ("o.csv", [], "--template '{body}'"),
        ("o.csv", ["--template", "{subjet}"], "did you mean {subject}"),
        ("o.csv", ["--template", "{body.__class__}"], "does not"),
        ("o.csv", ["--template", "{body"], "lone {"),
        ("o.csv", ["--template", "{body}", "--top-p", 7], "top_p"),
        ("o.csv", ["--template", "{body}", "--limit", 0], "--limit"),
        ("o.csv", ["--template", "{body}", "--json-schema", '{"type": 1}'], "type must be"),
        ("o.xlsx", ["--template", "{body}"], ".csv"),
        ("in.csv", ["--template", "{body}", "--overwrite"], "the input itself"),
    ],
)
def test_a_mistake_in_the_command_writes_nothing(batch, tmp_path, out, flags, cause):
    (data := tmp_path / "in.csv").write_text("subject,body\na,b\n")
    outcome = batch(data, tmp_path / out, *flags)
    assert outcome.status == 1 and cause in outcome.err
    assert list(tmp_path.iterdir()) == [data] and data.read_text() == "subject,body\na,b\n"


def test_time_left_counts_only_this_runs_rows():
    progress = Progress(rows=10_000, resumed=900, finished=1000, written=950, failed=2)
    assert describe(progress, 50) == "1,000 of 10,000 rows, 2 failed, 2.0 rows/s, 1 h 15 min left"
