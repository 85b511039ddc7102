"""Guesses that a sequence goes on as it did the last time that it ended the same way.

Tokens are kept as the characters of a string, so the search is str.rfind and needs no index. It
takes far less time than attention over the same tokens, and none while a quotation goes on.
"""

import sys
from collections.abc import Iterator, Sequence

_LONGEST = 24  # a longer match is no better evidence
_NEARBY = 48  # after an edit, a quotation tends to resume within this many tokens

# A guess's kind, by the number of tokens that match before it, and how often each kind is right
# before anything is measured.
_KINDS = (0, 0, 1, 2, 3, 3, *[4] * 3, *[5] * 5, *[6] * 10, 7)
FIRST_RATES = (0.1, 0.3, 0.45, 0.55, 0.7, 0.8, 0.88, 0.94)


class NgramProposer:
    __slots__ = ("_left_at", "_matched", "_prompt_length", "_source", "_text")

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = _as_text(prompt)
        self._prompt_length = len(prompt)
        self._source = 0  # the `_matched` tokens before this are also the text's last
        self._matched = 0
        self._left_at: int | None = None  # where the last long match broke off

    def follow(self, written: Sequence[int]) -> bool:
        """Takes in the output so far, and says whether there is a guess."""
        new = _as_text(written[len(self._text) - self._prompt_length :])
        self._text += new
        if self._matched and self._text.startswith(new, self._source):
            self._source += len(new)
            self._matched += len(new)
            if self._matched >= _LONGEST:
                return True
        else:
            self._left_at = self._source if self._matched >= 4 else self._left_at
            self._matched = 0
        self._search()
        return self._matched > 0

    def guesses(self, most: int) -> Iterator[tuple[int, int]]:
        """Tokens and their kinds. A match that reaches the text's end goes round again."""
        text, source = self._text, self._source
        for ahead in range(most):
            token = ord(text[source + ahead % (len(text) - source)])
            yield token, _KINDS[min(self._matched + ahead, _LONGEST)]

    def _search(self) -> None:
        """Moves to the latest of the longest matches, if that is longer than the present one."""
        text, before = self._text, self._matched
        length, end = before, len(text) - 1
        while length < _LONGEST and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            self._source = end = start + length
            while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
                length += 1
        self._matched = length
        if length > before and self._left_at is not None:
            first, last = max(self._left_at - length, 0), self._left_at + _NEARBY
            if (start := text.find(text[-length:], first, min(last, len(text) - 1))) >= 0:
                self._source = start + length


def _as_text(tokens: Sequence[int]) -> str:
    # Ids that share a character can only make a guess wrong.
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
