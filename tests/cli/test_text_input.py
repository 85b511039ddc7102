import codecs

import pytest

from unpad.cli.text_input import read_text_file
from unpad.errors import DataError, OptionError

TEXT = "Żółw 🐢\n\n[red]second[/red] line"


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "text.txt").write_bytes(data)
        return tmp_path / "text.txt"

    return save


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", ["", "\n"])
def test_marked_encodings_and_line_ends_read_alike(saved, line_end, last):
    text = (TEXT + last).replace("\n", line_end)
    assert read_text_file(saved(text.encode())) == TEXT
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert read_text_file(saved(f"\ufeff{text}".encode(encoding))) == TEXT


def test_an_unmarked_encoding_is_asked_for_not_guessed(saved):
    path = saved("one\r\ncafé".encode("cp1252"))
    with pytest.raises(DataError, match=r"text\.txt, line 2: not valid UTF-8.*--encoding"):
        read_text_file(path)
    assert read_text_file(path, "cp1252") == "one\ncafé"
    with pytest.raises(DataError, match="NUL"):
        read_text_file(saved("plain".encode("utf-16-le")))


def test_unreadable_input_names_the_cause(saved, tmp_path):
    with pytest.raises(DataError, match="No such file"):
        read_text_file(tmp_path / "absent")
    with pytest.raises(DataError, match="directory"):
        read_text_file(tmp_path)
    with pytest.raises(DataError, match="not valid UTF-16"):
        read_text_file(saved(codecs.BOM_UTF16_LE + b"a"))
    with pytest.raises(OptionError, match="base64"):
        read_text_file(saved(b"text"), "base64")
