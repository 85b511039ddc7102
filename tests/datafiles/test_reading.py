import csv
import gzip
import io
import json
import os
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unpad.datafiles import BadRow, Row, json_rows, open_data
from unpad.errors import DataError, OptionError, UnpadError

ROWS = [
    {"prompt": "Two and two?", "completion": "Four, of course; really."},
    {"prompt": "Name a café", "completion": 'Le "Chat"\nin Paris 🐢'},
    {"prompt": "Say hi", "completion": " hi\u2028there"},
]
NAMES = ("prompt", "completion")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **style):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **style})
    writer.writerows([NAMES, *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_data(path, **{"expect": NAMES, **options})

    return save


def values(file):
    return [{name: row.get(name) for name in NAMES} for row in file.rows()]


SAVED_AS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 LE without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n", 1) + "\n\n",
    "no last newline": lambda text: text.rstrip("\n"),
    "code fence": lambda text: f"```\n{text.rstrip()}\n```\n",
    "capitals": lambda text: text.replace("prompt", "Prompt "),
    "gzip": lambda text: gzip.compress(text.encode()),
}
LAYOUTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "comment.jsonl": "// exported\n" + JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped and indented.json": json.dumps({"data": ROWS}, indent=1),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.CSV": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title.csv": "Support questions\n" + table(),
    "padded title.csv": "Questions, 2026;\n;\n" + table(delimiter=";"),
    "details.csv": "Exported,Monday\nBy,Ann\n\n" + table(),
    "empty cells.csv": table(lineterminator=",\n") + ",,\n,,\n",
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them_give_the_same_rows(saved, how):
    for name, text in LAYOUTS.items():
        assert values(saved(name, SAVED_AS[how](text))) == ROWS, name


@pytest.mark.parametrize("named", [None, "utf-16"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["Żółw", "вопрос", "一开始", "上"])
def test_utf_16_without_a_mark_may_start_in_any_script(saved, name, encoding, named):
    file = saved("a.csv", f"{name},b\r\n1,2\r\n".encode(encoding), encoding=named)
    assert [row.fields for row in file.rows()] == [{name: "1", "b": "2"}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_needs_no_latin_letter(saved, encoding):
    file = saved("a.txt", "привет\nмир\n".encode(encoding))
    assert [row.get("text") for row in file.rows()] == ["привет", "мир"]


@pytest.mark.parametrize("first", ["ab\0c", "ab\0", "abc\0", "ab\0\0\0"])
def test_a_stray_nul_does_not_turn_utf_8_into_utf_16(saved, first):
    assert [row.get("text") for row in saved("a.txt", f"{first}\nd\n").rows()] == [first, "d"]


def test_a_table_tells_its_columns_dialect_and_what_was_skipped(saved):
    file = saved("a.csv", ("sep=;\nTitle\n" + table(delimiter=";")).encode("utf-8-sig"), expect=())
    assert file.columns == NAMES
    assert (file.dialect.delimiter, file.dialect.encoding) == (";", "utf-8-sig")
    assert file.notes == (f"{file.path}, line 2: skipped, above the header",)
    assert [row.place.line for row in file.rows()] == [4, 5, 7]


def test_a_data_row_that_holds_an_expected_name_is_not_the_header(saved):
    file = saved("a.csv", "word,kind\nrun,verb\nprompt,adjective\n")
    assert file.columns == ("word", "kind")
    assert len(list(file.rows())) == 2


def test_one_column_keeps_its_commas_and_tsv_its_quotes(saved):
    assert next(saved("a.csv", "prompt\nWell, yes\nNo\n").rows()).fields == {"prompt": "Well, yes"}
    row = next(saved("a.tsv", 'prompt\tcompletion\n"Hi" she said\tok\n').rows())
    assert row.get("prompt") == '"Hi" she said'


def test_text_is_a_row_a_line(saved):
    rows = saved("a.txt", "[1] one\r\n\r\n  two \r\n").rows()
    assert [(row.place.line, row.get("text")) for row in rows] == [(1, "[1] one"), (3, "  two ")]


GOOD = b'{"prompt": "a"}\n'
HEADER = b"prompt,completion\n"


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", GOOD + b"null\n" + GOOD, 2, "this is null"),
        ("a.jsonl", GOOD + b'{"prompt": "ha\n' + GOOD, 2, "cut off"),
        ("a.jsonl", b'{"prompt": "ha\n' + GOOD + GOOD, 1, "cut off"),
        ("a.jsonl", b"[1]\n" + GOOD + GOOD, 1, "an array"),
        ("a.jsonl", GOOD + b"{'prompt': 'a'}\n" + GOOD, 2, "double quotes"),
        ("a.jsonl", GOOD + b'{"a": 1, "a": 2}\n' + GOOD, 2, "'a' appears twice"),
        ("a.jsonl", GOOD + b'{"a": 1,}\n' + GOOD, 2, "comma"),
        ("a.jsonl", GOOD + b"[" * 100_000 + b"\n" + GOOD, 2, "too deeply"),
        ("a.jsonl", GOOD + b'{"prompt": "caf\xe9"}\n' + GOOD, 2, "not UTF-8"),
        ("a.json", b'[{"a": 1},\n7,\n{"a": 1}]', 2, "a number"),
        ("a.csv", HEADER + b"a,b\nhalf\nc,d\n", 3, "1 cells"),
        ("a.csv", HEADER + b"a,b\nwell, yes,no\nc,d\n", 3, "quotes around"),
        ("a.csv", HEADER + b'a,b\nx,"open\nc,d\n', 3, "not closed"),
        ("a.csv", HEADER + b'a,b\nx,"open\nc,"d"\n', 3, "not closed"),
        ("a.csv", HEADER + b"a,b\ncaf\xe9,x\nc,d\n", 3, "cp1252"),
        ("a.txt", b"a\ncaf\xe9\nb\n", 2, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_reported_and_the_rest_are_read(saved, name, content, line, cause):
    file = saved(name, content)
    items = list(file.items())
    assert sum(isinstance(item, Row) for item in items) == 2
    assert [item.place.line for item in items if isinstance(item, BadRow)] == [line]
    with pytest.raises(DataError, match=f"{name}, line {line}: .*{cause}"):
        list(file.rows())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"a": 1},\n{"a": oops},\n{"a": 1}\n]', "line 3: invalid JSON"),
        ("a.json", '[\n{"a": 1},\n', "cut off"),
        ("a.json", '{"data": [{"a": 1}], "more": [{"a": 2}]}', "more follows"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: .* twice"),
        ("a.csv", "Prompt,PROMPT\na,b\n", "line 2: both"),
        ("a.csv", b"PK\x03\x04....", "workbook"),
        ("a.txt", bytes(100), "binary"),
        ("a.parquet", b"PAR1\x15", "cut off"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(saved, name, content, message):
    with pytest.raises(DataError, match=message):
        values(saved(name, content))


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("none", "does not exist"), ("", "folder"), ("pipe", "pipe or")]:
        with pytest.raises(DataError, match=message):
            open_data(tmp_path / name)


def test_a_named_encoding_is_used(saved):
    content = table(ROWS[:1]).replace("Two", "Twö").encode("cp1252")
    assert values(saved("a.csv", content, encoding="cp1252"))[0]["prompt"] == "Twö and two?"
    with pytest.raises(OptionError, match="klingon"):
        saved("a.csv", content, encoding="klingon")


def test_parquet_keeps_nested_values(tmp_path):
    import pyarrow
    import pyarrow.parquet

    rows = [{"messages": [{"role": "user", "content": str(n)}]} for n in range(600)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a", row_group_size=70)
    file = open_data(tmp_path / "a")
    read = list(file.rows())
    assert file.columns == ("messages",)
    assert [row.fields for row in read] == rows
    assert str(read[-1].place).endswith("row 600")


def through_parquet(tmp_path, table):
    import pyarrow.parquet

    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    return list(open_data(tmp_path / "a.parquet").rows())


def test_parquet_gives_the_objects_that_were_saved_without_a_structs_fillers(tmp_path):
    import pyarrow

    draw = random.Random(0)

    def nested(depth):
        makers = {"n": lambda: draw.randint(0, 1), "s": lambda: draw.choice(["", "null"])}
        makers["gaps"] = lambda: [None, 1]
        if depth:
            makers["o"] = lambda: nested(depth - 1)
            makers["l"] = lambda: [draw.choice([None, nested(depth - 1)]) for _ in range(2)]
        return {key: make() for key, make in makers.items() if draw.random() < 0.6}

    rows = [{"id": None if n % 2 else n, "value": nested(3)} for n in range(300)]
    table = pyarrow.Table.from_pylist(rows)
    read = through_parquet(tmp_path, table)
    assert [row.fields for row in read] == rows
    assert [row.as_stored().fields for row in read] == table.to_pylist() != rows


def test_parquet_keeps_the_nulls_of_maps_and_json(tmp_path):
    import pyarrow

    written = {"city": "Oslo", "unit": None}
    text = pyarrow.array([json.dumps(written), None], pyarrow.json_())
    columns = {
        "map": pyarrow.array([written, None], pyarrow.map_(pyarrow.string(), pyarrow.string())),
        "json": text,
        "inside": pyarrow.StructArray.from_arrays([text], ["arguments"]),
    }
    assert [row.fields for row in through_parquet(tmp_path, pyarrow.table(columns))] == [
        {"map": written, "json": written, "inside": {"arguments": written}},
        {"map": None, "json": None, "inside": {}},
    ]


def test_a_title_that_is_an_expected_name_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt\nid,prompt\n1,Hi\n")
    [row] = open_data(tmp_path / "a.csv", expect=["prompt"]).rows()
    assert row.fields == {"id": "1", "prompt": "Hi"}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(saved, name):
    rows = [{"prompt": "x" * 4000, "completion": "y"}] * 4000
    lines = "\n".join(map(json.dumps, rows))
    file = saved(name, {"a.json": json.dumps(rows), "a.jsonl": lines, "a.csv": table(rows)}[name])
    tracemalloc.start()
    count = sum(1 for _ in file.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < file.path.stat().st_size / 3


texts = st.text(st.sampled_from('ab ,;"\t\n\\[]{}é🐢'), max_size=400).map(lambda text: f"x{text}")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_python_writes_is_read_back(tmp_path_factory, pairs, delimiter):
    rows = [dict(zip(NAMES, pair, strict=True)) for pair in pairs]
    folder = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", 7)
        for name, text in [
            ("a.csv", table(rows, delimiter=delimiter)),
            ("a.json", json.dumps(rows)),
        ]:
            (folder / name).write_bytes(text.encode())
            assert values(open_data(folder / name, expect=NAMES)) == rows


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(LAYOUTS)), st.integers(0, 150), st.binary(max_size=4), st.booleans())
def test_damage_never_escapes_as_another_error(tmp_path_factory, name, at, noise, cut):
    path = tmp_path_factory.mktemp("damaged") / name
    content = LAYOUTS[name].encode()
    path.write_bytes(content[:at] + noise + (b"" if cut else content[at + 1 :]))
    try:
        assert all(item.place.line > 0 for item in open_data(path, expect=NAMES).items())
    except UnpadError as error:
        assert name in str(error)


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a,b\n" + 'x","\n' * 30000, 30000),  # each line opens a quote that never ends
        ("a,b\n" + " " * 200000 + "x,y\n", 1),
        ("sep=;" + "\t" * 200000 + "x\n1\n", 1),
    ],
    ids=["quotes", "spaces", "tabs"],
)
def test_time_does_not_grow_with_the_square_of_the_file(saved, text, count):
    assert sum(1 for _ in saved("a.csv", text).items()) == count


def test_an_open_quote_holds_one_rows_memory_at_most(saved, monkeypatch):
    monkeypatch.setattr("unpad.datafiles.tables._MAX_ROW_LINES", 3)
    file = saved("a.csv", 'prompt,completion\n"1\n2\n3",a\n"4\n5,b\n6,c\n7",d\n')
    assert [getattr(item, "fields", {}).get("completion") for item in file.items()] == [
        *("a", None, "b", "c", "d")
    ]
