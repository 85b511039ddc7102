"""Checks the GGUF tokenizers against the expected ids in llama.cpp's source.

    python tools/check_vocabularies.py llama.cpp/models

Each ggml-vocab-NAME.gguf with an .inp file of texts and an .out file of ids is checked. A text that
the family's own tokenizer normalises is counted apart, since llama.cpp does not do that.
"""

import argparse
import sys
import unicodedata
from pathlib import Path

from unpad.checkpoint import open_checkpoint
from unpad.errors import UnsupportedError
from unpad.text import load_tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def check(file: Path) -> tuple[bool, str]:
    """Whether no text has wrong ids, and a line about it."""
    try:
        tokenizer = load_tokenizer(open_checkpoint(file))
    except UnsupportedError:
        return True, "refused"
    assert tokenizer
    listed = Path(f"{file}.inp").read_bytes().decode()
    texts = listed.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{file}.out").read_text().splitlines()
    normalised, wrong = 0, []
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if ids == list(map(int, line.split())):
            continue
        if tokenizer.decode(ids) == unicodedata.normalize("NFC", text) != text:
            normalised += 1
        else:
            wrong.append(text)
    equal = len(texts) - normalised - len(wrong)
    return not wrong, f"{equal} equal, {normalised} normalised, {len(wrong)} wrong {wrong or ''}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="llama.cpp's folder of vocabularies")
    if not (inputs := sorted(parser.parse_args().folder.glob("*.gguf.inp"))):
        parser.error("the folder has no .gguf.inp files")
    passed = True
    for file in (it.with_suffix("") for it in inputs):
        is_right, line = check(file)
        passed &= is_right
        print(f"{file.stem:32} {line:.200}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
