"""Rows saved in each file format, and read as the trainer reads them."""

import csv
import json

from tests.support.batch_jobs import write_rows
from tests.training.setups import VOCAB_SIZE, save_tokenizer
from unpad.checkpoint import open_checkpoint
from unpad.text import load_tokenizer
from unpad.training.columns import Columns
from unpad.training.config import TrainConfig
from unpad.training.corpus import read_corpus
from unpad.training.examples import ExampleTokenizer

FILES = ("data.jsonl", "data.csv", "pandas.csv", "data.parquet")
CHAT = [
    {"role": "system", "content": "be a cat"},
    {"role": "user", "content": "sat on"},
    {"role": "assistant", "content": "a mat"},
    {"role": "user", "content": "a mat"},
    {"role": "assistant", "content": "the dog"},
]


def save(path, rows):
    """`pandas.csv` holds Python's literals, as pandas writes lists and dicts."""
    if path.suffix == ".jsonl":
        return write_rows(path, rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.table({name: [row.get(name) for row in rows] for name in columns})
        return pyarrow.parquet.write_table(table, path)
    nested = repr if path.stem == "pandas" else json.dumps
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {k: nested(v) for k, v in row.items() if type(v) in (list, dict)})
    return path


class Reader:
    def __init__(self, folder, **style):
        self.folder, self.messages = folder, []
        self.peer = save_tokenizer(folder, **style)
        self.tokenizer = load_tokenizer(open_checkpoint(folder, weights=False))

    def __call__(self, content, name="data.jsonl", max_length=500, columns=None, **options):
        path = self.folder / name
        self.messages.clear()
        path.write_text(content) if isinstance(content, str) else save(path, content)
        return read_corpus(
            [path],
            ExampleTokenizer(self.tokenizer, 1, Columns(columns, options.get("objective"))),
            TrainConfig("model", (path,), self.folder, **options),
            max_length=max_length,
            vocab_size=VOCAB_SIZE,
            tell=self.messages.append,
        )

    def learnt(self, corpus):
        parts = map(corpus.sequence, range(len(corpus)))
        return [self.tokenizer.decode(part["token"][part["target"]]) for part in parts]

    def texts(self, corpus):
        return [self.tokenizer.decode(corpus.sequence(at)["token"]) for at in range(len(corpus))]

    @property
    def warnings(self):
        return "\n".join(message for message in self.messages if message.startswith("warning: "))
