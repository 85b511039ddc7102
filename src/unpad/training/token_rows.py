"""Rows that are already tokenized: their padding, their masks and their packing."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from unpad.errors import PromptError
from unpad.training.columns import LOSS_MASKS, Parts

IGNORED_LABEL = -100


def read_token_ids(parts: Parts) -> Iterator[tuple[list[int], list[bool] | None]]:
    """Each sequence without padding, and its loss mask: None if every token is a target."""
    tokens = _numbers(parts, "input_ids")
    if not tokens:
        raise PromptError(f"{parts.name('input_ids')} is empty")

    def aligned(part: str) -> list[int] | None:
        values = _numbers(parts, part)
        if values is not None and len(values) != len(tokens):
            raise PromptError(
                f"{parts.name(part)} has {len(values):,} items, "
                f"but {parts.name('input_ids')} has {len(tokens):,}"
            )
        return values

    targets = [True] * len(tokens)
    for part in LOSS_MASKS:
        if mask := aligned(part):
            if not set(mask) <= {0, 1}:
                raise PromptError(f"{parts.name(part)} must hold only 0 and 1")
            targets = [target and mark == 1 for target, mark in zip(targets, mask, strict=True)]
    attention, labels = aligned("attention_mask") or [1] * len(tokens), aligned("labels")
    if min(attention) < 0:
        raise PromptError(f"{parts.name('attention_mask')} must be 1 on tokens and 0 on padding")
    real = [at for at, mark in enumerate(attention) if mark]
    if labels:
        if any(labels[at] not in (tokens[at], IGNORED_LABEL) for at in real):
            raise PromptError(
                f"{parts.name('labels')} must repeat {parts.name('input_ids')}, "
                "with -100 where there is no target"
            )
        targets = [t and label != IGNORED_LABEL for t, label in zip(targets, labels, strict=True)]

    starts = _sequence_starts(parts, real, attention, aligned("position_ids"))
    for start, stop in pairwise([*starts, len(real)]):
        marks = [targets[at] for at in real[start:stop]]
        yield [tokens[at] for at in real[start:stop]], marks if labels or not all(marks) else None


def _sequence_starts(
    parts: Parts, real: list[int], attention: list[int], positions: list[int] | None
) -> list[int]:
    """Indices into `real`. A packed row numbers its sequences, resets positions or has lengths."""
    lengths = _numbers(parts, "seq_lengths") or [len(attention)]
    if min(lengths) < 0 or sum(lengths) not in (len(real), len(attention)):
        raise PromptError(
            f"{parts.name('seq_lengths')} must add up to the length of {parts.name('input_ids')}"
        )
    counts_padding, ends, starts = sum(lengths) == len(attention), set(accumulate(lengths)), [0]
    for index, (before, at) in enumerate(pairwise(real), 1):
        step = positions[at] - positions[before] if positions else 1
        passed = range(before + 1, at + 1) if counts_padding else (index,)
        if step < 1 or attention[at] != attention[before] or not ends.isdisjoint(passed):
            starts.append(index)
        elif step > at - before:
            raise PromptError(
                f"{parts.name('position_ids')} skips positions, which the trainer cannot do; "
                "--columns position_ids= ignores them"
            )
    return starts


def _numbers(parts: Parts, part: str) -> list[int] | None:
    """A data frame may have made floats of them, and a mask may hold true and false."""
    values: list[Any] | None = parts.items(part)
    types = (int, bool) if "mask" in part else (int,)
    for value in values or ():
        if type(value) not in types and not (type(value) is float and value.is_integer()):
            raise PromptError(
                f"{parts.name(part)} must be a list of whole numbers, but holds {value!r:.60}"
            )
    return None if values is None else list(map(int, values))
