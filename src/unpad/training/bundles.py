"""The sequences that go into one batch together, and the room that they take there.

A prompt takes room once, however many sequences of the batch start with it. Each target takes
room even if it is shared, since the LM head runs for each.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from unpad.training.corpus import Corpus, Counts
from unpad.training.prefixes import in_prefix_order, shared_length

BLOCK = 8  # tokens; a common start that is shorter arises by chance, and is not worth a segment
_NO_BLOCKS = frozenset[int]()
_GOLDEN_RATIO = 0x9E3779B1  # of 2**32, for multiplicative hashing


class Bundles:
    """A bundle is a sequence, a preference pair, or a group that continues one prompt.

    A group that takes more room than `limit` makes several bundles. Different prompts may start
    alike, as with a system prompt: that is counted in whole blocks.
    """

    def __init__(self, corpus: Corpus, indices: Iterable[int], limit: int) -> None:
        self._corpus, chosen = corpus, np.fromiter(indices, np.int64)
        # Each bundle is named by the place in `chosen` of its first member.
        names = np.arange(len(chosen)) // corpus.sides * corpus.sides
        sizes = np.bincount(names, corpus.lengths[chosen]).astype(np.int64)
        for group in _several(corpus.groups[chosen]) if corpus.shares else ():
            for places, size in self._split(chosen, group, limit):
                names[places], sizes[min(places)] = min(places), size
        firsts, counts = np.unique(names, return_counts=True)
        self.sizes = sizes[firsts]
        self._members = chosen[np.argsort(names, kind="stable")]
        self._offsets = np.concatenate([[0], np.cumsum(counts)])
        self._last_blocks = np.full(len(firsts), -1)
        self._previous_blocks = np.empty(0, np.int64)
        if corpus.shares:
            self._find_blocks(chosen[firsts])

    def __len__(self) -> int:
        return len(self.sizes)

    def members(self, bundles: Iterable[int]) -> list[int]:
        spans = (self._members[self._offsets[at] : self._offsets[at + 1]] for at in bundles)
        return [int(index) for span in spans for index in span]

    def blocks(self, bundle: int) -> frozenset[int]:
        """Those of its prompt that other bundles start with too."""
        block, found = int(self._last_blocks[bundle]), []
        while block >= 0:
            found.append(block)
            block = self._previous_blocks.item(block)
        return frozenset(found) if found else _NO_BLOCKS

    def _split(self, chosen: Counts, group: Counts, limit: int) -> Iterator[tuple[list[int], int]]:
        """Each bundle's places in `chosen`, and its size."""
        corpus = self._corpus
        # Rows are mixed, or the steps of a large group would follow the order of its file.
        order = np.lexsort((chosen[group], corpus.rows[chosen[group]] * _GOLDEN_RATIO % 2**32))

        def room(place: int, earlier: int | None) -> int:
            index = chosen[place]
            if earlier is None:
                return int(corpus.lengths[index])
            shared = shared_length(corpus.tokens(index), corpus.tokens(chosen[earlier]))
            return int(max(corpus.lengths[index] - shared, corpus.targets[index]))

        places, size = list[int](), 0
        for first, *others in group[order].reshape(-1, corpus.sides).tolist():
            rest = sum(room(other, first) for other in others)
            added = room(first, places[-corpus.sides] if places else None) + rest
            if places and size + added > limit:
                yield places, size
                places, size, added = [], 0, room(first, None) + rest
            places += [first, *others]
            size += added
        yield places, size

    def _find_blocks(self, sequences: Counts) -> None:
        corpus, active, start = self._corpus, np.arange(len(sequences)), 0
        previous, count = [self._previous_blocks], 0
        while len(active := active[corpus.prompts[sequences[active]] >= start + BLOCK]):
            columns = corpus.starts[sequences[active], None] + start + np.arange(BLOCK)
            keys = np.column_stack([self._last_blocks[active], corpus.records["token"][columns]])
            whole = keys.view(f"V{keys.strides[0]}").ravel()
            _, firsts, ids, counts = np.unique(whole, True, True, True)
            common = counts > 1
            previous.append(keys[firsts[common], 0])
            active, ids = active[common[ids]], ids[common[ids]]
            self._last_blocks[active] = count + np.cumsum(common)[ids] - 1
            start, count = start + BLOCK, count + len(previous[-1])
        self._previous_blocks = np.concatenate(previous)


def shared_tokens(corpus: Corpus, indices: list[int]) -> int:
    """How many tokens fewer these sequences have as a forest. 0 if they are packed plainly."""
    if not corpus.shares or len(indices) < 2:
        return 0
    _, shared = in_prefix_order([corpus.tokens(index) for index in indices])
    has_group = len(np.unique(corpus.groups[indices])) < len(indices)
    return sum(shared) if has_group or max(shared) >= BLOCK else 0


def _several(labels: Counts) -> Iterator[Counts]:
    """The places of each label that occurs more than once, in rising order."""
    order = np.argsort(labels, kind="stable")
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True):
        yield order[start : start + count]
