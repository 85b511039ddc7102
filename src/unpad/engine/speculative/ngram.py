"""Prompt lookup: proposes the tokens that followed the sequence's last n-gram earlier in it.

Tokens are stored as the characters of a string, so the search is str.rfind and needs no index. It
takes far less time than attention over the same tokens, and is skipped while a long match lasts.
"""

import sys
from collections.abc import Iterator, Sequence

_MAX_MATCH = 24  # a longer match is no better evidence
_NEARBY = 48  # after an edit, copying from the prompt tends to resume within this many tokens

# The acceptance bucket for each length of match, and each bucket's rate before any is measured.
_BUCKETS = (0, 0, 1, 2, 3, 3, *[4] * 3, *[5] * 5, *[6] * 10, 7)
PRIOR_RATES = (0.1, 0.3, 0.45, 0.55, 0.7, 0.8, 0.88, 0.94)


class NgramProposer:
    __slots__ = ("_left_at", "_matched", "_prompt_length", "_source", "_text")

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = _as_text(prompt)
        self._prompt_length = len(prompt)
        self._source = 0  # the match ends here, and is `_matched` tokens long
        self._matched = 0
        self._left_at: int | None = None  # where the last long match broke off

    def update(self, output: Sequence[int]) -> bool:
        """Takes the output so far. True if there is a match."""
        new = _as_text(output[len(self._text) - self._prompt_length :])
        self._text += new
        if self._matched and self._text.startswith(new, self._source):
            self._source += len(new)
            self._matched += len(new)
            if self._matched >= _MAX_MATCH:
                return True
        else:
            self._left_at = self._source if self._matched >= 4 else self._left_at
            self._matched = 0
        self._search()
        return self._matched > 0

    def propose(self, count: int) -> Iterator[tuple[int, int]]:
        """Tokens with their buckets. A match that reaches the end of the text repeats."""
        text, source = self._text, self._source
        for ahead in range(count):
            token = ord(text[source + ahead % (len(text) - source)])
            yield token, _BUCKETS[min(self._matched + ahead, _MAX_MATCH)]

    def _search(self) -> None:
        """Moves to the latest of the longest matches, if it is longer than the current match."""
        text, before = self._text, self._matched
        length, end = before, len(text) - 1
        while length < _MAX_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            self._source = end = start + length
            while length < min(end, _MAX_MATCH) and text[end - length - 1] == text[-length - 1]:
                length += 1
        self._matched = length
        if length > before and self._left_at is not None:
            first, last = max(self._left_at - length, 0), self._left_at + _NEARBY
            if (start := text.find(text[-length:], first, min(last, len(text) - 1))) >= 0:
                self._source = start + length


def _as_text(tokens: Sequence[int]) -> str:
    # Two ids may map to one character, which can only cause a rejected draft.
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
