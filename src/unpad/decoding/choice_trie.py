"""A list of strings as a trie of tokens, for `choices` and `classify`.

The token sequences are sorted and concatenated in one array, so a node is a depth and a range of
sequences. Nodes are made when they are reached and never stored, since most are never visited.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from unpad.errors import OptionError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer

_END = -1  # ends each sequence; below every id, as a sequence sorts before its extensions


class ChoiceTrie:
    """Each string has the tokens that the tokenizer gives it alone, then any EOS token."""

    def __init__(
        self, strings: Sequence[str], tokenizer: Tokenizer, end_ids: Sequence[int], vocab_size: int
    ) -> None:
        distinct = list(dict.fromkeys(strings))
        entries = sorted(zip(tokenizer.encode_plain(distinct), distinct, strict=True))
        self.texts = tuple(text for _, text in entries)
        self.end_ids = indices(end_ids)
        self.tokens = indices(chain.from_iterable((*tokens, _END) for tokens, _ in entries))
        ends = np.flatnonzero(self.tokens == _END)
        self.starts = np.concatenate([[0], ends[:-1] + 1])
        self.longest = int((ends - self.starts).max()) + bool(end_ids)

        impossible = (self.tokens >= vocab_size) | np.isin(self.tokens, self.end_ids)
        impossible[self.starts] |= ends == self.starts
        if impossible.any():
            text = self.texts[ends.searchsorted(impossible.argmax())]
            raise OptionError(f"the model cannot generate {text!r:.200}")
        for (tokens, text), (next_tokens, next_text) in pairwise(entries):
            if tokens == next_tokens:
                raise OptionError(
                    f"{text!r:.200} and {next_text!r:.200} are the same tokens to this model"
                )
            if not end_ids and tokens == next_tokens[: len(tokens)]:
                raise OptionError(
                    f"{text!r:.200} begins {next_text!r:.200}, and with no EOS token they cannot "
                    "be told apart; pass eos_token_id="
                )
        self.root = TrieNode(self, 0, len(entries), 0)


class TrieNode:
    """The sequences from `first` up to `stop`, which agree in their first `depth` tokens."""

    __slots__ = ("_depth", "_first", "_next", "_stop", "_trie", "complete", "text")

    def __init__(
        self, trie: ChoiceTrie, first: int, stop: int, depth: int, ended: bool = False
    ) -> None:
        self._trie = trie
        self._first, self._stop, self._depth = first, stop, depth
        self._next: tuple[Indices, Indices] | None = None
        self.complete = ended or (
            not len(trie.end_ids) and trie.tokens[trie.starts[first] + depth] == _END
        )
        self.text = trie.texts[first] if self.complete else None

    def allowed(self) -> Indices:
        return self._next_tokens()[1]

    def after(self, token: int) -> "TrieNode":
        column, first = self._next_tokens()[0], self._first
        if len(column) == 1:  # most nodes have one child
            start, stop = 0, int(column[0] == token)
        else:
            start, stop = column.searchsorted(indices((token, token + 1))).tolist()
        if start == stop:  # no sequence has it, so it is an EOS token
            return TrieNode(self._trie, first, first + 1, self._depth, ended=True)
        return TrieNode(self._trie, first + start, first + stop, self._depth + 1)

    def _next_tokens(self) -> tuple[Indices, Indices]:
        """Each sequence's next token, and the distinct ids that may come next."""
        if self._next is None:
            trie = self._trie
            column = trie.tokens[trie.starts[self._first : self._stop] + self._depth]
            allowed = column
            if len(column) > 1:
                allowed = column[np.concatenate([[True], column[1:] != column[:-1]])]
            if allowed[0] == _END:
                allowed = np.sort(np.concatenate([allowed[1:], trie.end_ids]))
            self._next = column, allowed
        return self._next
