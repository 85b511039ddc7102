"""All of a run's sequences, tokenized once into a temporary file that is then mapped."""

import hashlib
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from unpad.datafiles import BadRow, DataFile, Row, open_data
from unpad.datafiles.rows import Location
from unpad.errors import DataError, OptionError, PromptError, TemplateError
from unpad.training.columns import Parts
from unpad.training.config import TrainConfig
from unpad.training.conversations import is_conversation
from unpad.training.data_report import DataReport
from unpad.training.examples import Example, ExampleTokenizer
from unpad.training.selection import RowFilter

Counts = NDArray[np.int64]

_RECORD = np.dtype([("token", "<i4"), ("target", "?")])
_BAD_ROWS_SHOWN = 20
_DEFAULT_HOLDOUT, _MIN_SEQUENCES_FOR_HOLDOUT, _MAX_HELD_OUT = 0.05, 100, 256
_SMALL_HOLDOUT = 16  # sequences that may be held out to keep a group whole, however few were asked


@dataclass(frozen=True)
class Corpus:
    records: NDArray[Any]  # a token, and whether it is predicted from those before it
    starts: Counts
    lengths: Counts
    targets: Counts
    digest: str
    prompts: Counts  # tokens before the first target
    rows: Counts  # the same for the sequences of one chat, or of one pair
    groups: Counts  # the same for those, and for other rows with the same prompt
    reference: NDArray[np.float64]  # DPO's log-probability of each answer; NaN until it is known
    paired: bool = False  # each chosen answer is followed by its rejected one
    shares: bool = True  # whether a batch holds a common prefix once

    def __len__(self) -> int:
        return len(self.lengths)

    def sequence(self, index: int) -> NDArray[Any]:
        return self.records[self.starts[index] : self.starts[index] + self.lengths[index]]

    def tokens(self, index: int) -> NDArray[np.int32]:
        tokens: NDArray[np.int32] = self.sequence(index)["token"]
        return tokens

    @property
    def sides(self) -> int:
        """The sequences of an example."""
        return 2 if self.paired else 1

    def describe(self) -> str:
        count = len(self) // self.sides
        return f"{count:,} {'pair' if self.paired else 'sequence'}{'s' * (count != 1)}"

    def split(self, share: float | None, seed: int) -> tuple["Corpus", "Corpus | None"]:
        """The sequences to train on, and those held out.

        A prompt is on one side with all its answers, unless every prompt has too many for that.
        """
        examples = len(self) // self.sides
        if share is None:
            default = min(round(_DEFAULT_HOLDOUT * examples), _MAX_HELD_OUT)
            count = default if examples >= _MIN_SEQUENCES_FOR_HOLDOUT else 0
        else:
            count = max(1, round(share * examples)) if share else 0
        if not count:
            return self, None
        if count >= examples:
            raise DataError(f"--holdout {share} leaves none of {self.describe()} to train on")
        choices = [self.groups, self.rows] * self.shares + [np.arange(len(self)) // self.sides]
        drawn = (_draw(labels, count * self.sides, seed) for labels in choices)
        held = next(mask for mask in drawn if mask.any())
        return self._subset(~held), self._subset(held)

    def _subset(self, at: NDArray[np.bool_]) -> "Corpus":
        names = "starts", "lengths", "targets", "prompts", "rows", "groups", "reference"
        return replace(self, **{name: getattr(self, name)[at] for name in names})


def _draw(labels: Counts, count: int, seed: int) -> NDArray[np.bool_]:
    """Marks about `count` places, or none: all of a label's, and never all labels."""
    names, sizes = np.unique(labels, return_counts=True)
    most, total, taken = min(max(2 * count, _SMALL_HOLDOUT), len(labels) - 1), 0, []
    for at in np.random.RandomState(seed).permutation(len(names)):
        if total + sizes[at] <= most:
            taken.append(names[at])
            total += sizes[at]
        if total >= count:
            break
    return np.isin(labels, taken)


def _hash(tokens: NDArray[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest()) >> 1


def read_corpus(
    paths: Sequence[Path],
    tokenizer: ExampleTokenizer,
    config: TrainConfig,
    *,
    max_length: int,
    vocab_size: int,
    tell: Callable[[str], None],
) -> Corpus:
    """Reports through `tell` the rows that are skipped, truncated or split, and unused fields."""
    expect = tokenizer.columns.names()
    files = [open_data(path, expect=expect, encoding=config.encoding) for path in paths]
    try:
        with tempfile.TemporaryFile() as out:
            writer = _Writer(out, tokenizer, max_length, vocab_size, config.skip_bad_rows, tell)
            for file in files:
                writer.add_file(file)
            return writer.finish(", ".join(map(str, paths)))
    except OSError as error:
        raise DataError(
            f"cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
        ) from None


class _Writer:
    def __init__(
        self,
        file: IO[bytes],
        tokenizer: ExampleTokenizer,
        max_length: int,
        vocab_size: int,
        skip_bad_rows: bool,
        tell: Callable[[str], None],
    ) -> None:
        self._file, self._tokenizer, self._log = file, tokenizer, tell
        self._max_length, self._vocab_size, self._skip_bad = max_length, vocab_size, skip_bad_rows
        self._lengths, self._targets = array("q"), array("q")
        self._prompts, self._rows, self._groups = array("q"), array("q"), array("q")
        self._paired: bool | None = None  # as the first row is
        self._digest = hashlib.sha256()
        self._report = DataReport(tokenizer.columns, tell)

    def add_file(self, file: DataFile) -> None:
        as_document = file.format == "text"
        for note in file.notes:
            self._log(note)
        rows = self._valid_rows(file.items())
        if as_document:
            self._add_document(file, rows)
        else:
            row_filter = RowFilter(file, self._tokenizer.columns)
            for row in rows:
                self._add_row(row, row_filter)
        if not self._report.kinds:
            raise DataError(f"{file.path} has no rows to train on")
        self._report.end_file(file.path, is_text=as_document)

    def finish(self, name: str) -> Corpus:
        self._report.end()
        if not self._lengths:
            cut = self._report.has("--max-length")
            cause = f": the limit of {self._max_length} tokens cuts off every answer" if cut else ""
            raise DataError(f"{name} has no tokens to predict{cause}")
        self._file.flush()
        records = np.memmap(self._file, _RECORD, "r").view(np.ndarray)
        lengths, targets = np.array(self._lengths), np.array(self._targets)
        self._digest.update(lengths.tobytes())
        starts = np.cumsum(lengths) - lengths
        prompts, rows = np.array(self._prompts), np.array(self._rows)
        _, firsts, ids = np.unique(self._groups, return_index=True, return_inverse=True)
        return Corpus(
            *(records, starts, lengths, targets, self._digest.hexdigest()),
            *(prompts, rows, firsts[ids][rows]),
            reference=np.full(len(lengths), np.nan),
            paired=bool(self._paired),
        )

    def _valid_rows(self, items: Iterable[Row | BadRow]) -> Iterator[Row]:
        for item in items:
            if isinstance(item, BadRow):
                self._reject(item.place, item.cause)
            else:
                yield item

    def _reject(self, location: Location, cause: str) -> None:
        if not self._skip_bad:
            raise location.error(f"{cause} (--skip-bad-rows leaves such rows out)")
        if self._report.count("skipped as bad", location) <= _BAD_ROWS_SHOWN:
            self._log(f"{location}: skipped: {cause}")

    def _add_document(self, file: DataFile, lines: Iterable[Row]) -> None:
        if not self._tokenizer.columns.allow_plain_text:
            raise OptionError(
                f"{file.path} is read as plain text, which has no --columns; "
                "a table's name must end in .csv or .tsv"
            )
        if self._paired:
            raise DataError(f"{file.path} is plain text, but the rows before it are pairs for DPO")
        self._paired = False
        rest: list[int] = []
        for block in self._tokenizer.encode_document(lines):
            self._report.kinds["text"] = 1
            self._check_ids(block, str(file.path))
            rest = self._write_chunks(rest + block)
        self._write(rest)

    def _add_row(self, row: Row, row_filter: RowFilter) -> None:
        try:
            parts = self._tokenizer.parts(row)
            if not row_filter.keeps(parts):
                return self._report.add(parts, trained=False)
            if is_conversation(parts):
                _ = self._tokenizer.chat  # raises here: a bad template is not a bad row
        except PromptError as error:
            return self._reject(row.place, str(error))
        try:
            self._check_objective(parts)
            examples = self._tokenizer.encode(parts)
        except (PromptError, TemplateError) as error:
            return self._reject(row.place, str(error))
        self._report.add(parts, trained=True)
        self._paired = parts.is_pair

        limit = f"{self._max_length:,} tokens (see --max-length)"
        if parts.is_pair and (cause := self._why_useless(examples[0], examples[1], limit)):
            self._report.count(f"skipped: {cause}", row.place, warning=True)
            return None
        events, written, first = set(), 0, len(self._lengths)
        for example in examples:
            self._check_ids(example.tokens, str(row.place))
            written += self._add_example(example)
            if len(example.tokens) > self._max_length:
                if example.targets is None:
                    events.add(f"split into pieces of {limit}")
                elif any(example.targets[self._max_length :]):
                    events.add(f"cut to {limit}")
        if not written:
            cause = f"no answer starts within {limit}" if events else "nothing to predict"
            events = {f"skipped: {cause}"}
        for event in sorted(events):
            self._report.count(event, row.place)
        if parts.is_pair or is_conversation(parts):
            self._rows[first:] = array("q", [first] * written)

    def _check_objective(self, parts: Parts) -> None:
        if self._paired not in (None, parts.is_pair):
            raise PromptError(
                f"this is a row of {parts.kind.name}, but the rows before it are "
                f"{'' if self._paired else 'not '}pairs for DPO, and a run has one objective. "
                "--objective sft trains on the chosen answers together with other rows"
            )

    def _why_useless(self, chosen: Example, rejected: Example, limit: str) -> str | None:
        """A pair teaches through the tokens in which its answers differ."""
        if chosen.tokens == rejected.tokens:
            return "the chosen and the rejected answer are the same"
        kept = slice(self._max_length)
        answered = all(any((it.targets or [])[1 : kept.stop]) for it in (chosen, rejected))
        if not answered or chosen.tokens[kept] == rejected.tokens[kept]:
            return f"the answers do not differ within {limit}"
        return None

    def _add_example(self, example: Example) -> bool:
        if example.targets is not None:
            kept = slice(self._max_length)
            return self._write(example.tokens[kept], example.targets[kept])
        return self._write(self._write_chunks(example.tokens))

    def _write_chunks(self, tokens: list[int]) -> list[int]:
        """Returns the last chunk unwritten. Chunks overlap by a token, so each is a target once."""
        start = 0
        while len(tokens) - start > self._max_length:
            self._write(tokens[start : start + self._max_length])
            start += self._max_length - 1
        return tokens[start:]

    def _write(self, tokens: list[int], targets: list[bool] | None = None) -> bool:
        records = np.empty(len(tokens), _RECORD)
        records["token"], records["target"] = tokens, True if targets is None else targets
        records["target"][:1] = False
        count = int(records["target"].sum())
        if count:
            self._file.write(records.tobytes())
            self._digest.update(records.tobytes())
            prompt, index = int(records["target"].argmax()), len(self._lengths)
            # One token, such as BOS, is no prompt.
            self._groups.append(_hash(records["token"][:prompt]) if prompt > 1 else -1 - index)
            self._prompts.append(prompt)
            self._rows.append(index)
            self._lengths.append(len(tokens))
            self._targets.append(count)
        return count > 0

    def _check_ids(self, tokens: list[int], location: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise DataError(
                    f"{location}: token id {token} is outside the model's vocab_size of "
                    f"{self._vocab_size}; do the tokenizer and the model belong together?"
                )
