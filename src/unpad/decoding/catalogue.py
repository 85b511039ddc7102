"""A catalogue of strings as a trie of tokens, for `choices` and `classify`."""

from collections import defaultdict
from collections.abc import Sequence

from unpad.errors import OptionError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer

Entry = tuple[list[int], str]


class Catalogue:
    """Each string is spelled as the tokenizer would spell it alone, then any EOS token."""

    def __init__(
        self, strings: Sequence[str], tokenizer: Tokenizer, end_ids: Sequence[int], vocab_size: int
    ) -> None:
        distinct = list(dict.fromkeys(strings))
        spellings: dict[tuple[int, ...], str] = {}
        entries = list(zip(tokenizer.encode_plain(distinct), distinct, strict=True))
        for tokens, text in entries:
            if not tokens or max(tokens) >= vocab_size or any(end in tokens for end in end_ids):
                raise OptionError(f"the model cannot generate {text!r}")
            if (other := spellings.setdefault(tuple(tokens), text)) != text:
                raise OptionError(f"{other!r} and {text!r} are the same tokens to this model")
        if not end_ids:
            _refuse_prefixes(spellings)
        self.size = len(entries)
        self.longest = max(len(tokens) for tokens, _ in entries) + bool(end_ids)
        self.root = Branching(entries, 0, tuple(end_ids))


class Branching:
    """A node, whose children are made when it is first reached: most of a big trie never is."""

    __slots__ = ("_allowed", "_children", "_depth", "_end_ids", "_entries", "complete", "text")

    def __init__(self, entries: list[Entry], depth: int, end_ids: tuple[int, ...]) -> None:
        self._entries = entries
        self._depth = depth
        self._end_ids = end_ids
        self._children: dict[int, list[Entry] | Branching] = {}
        self._allowed: Indices | None = None
        tokens, text = entries[0]
        self.complete = depth >= len(tokens) + bool(end_ids)
        self.text = text if self.complete else None

    def allowed(self) -> Indices:
        if self._allowed is None:
            groups = defaultdict(list)
            for entry in self._entries:
                for token in entry[0][self._depth : self._depth + 1] or self._end_ids:
                    groups[token].append(entry)
            self._children.update(groups)
            self._allowed = indices(sorted(groups))
        return self._allowed

    def after(self, token: int) -> "Branching":
        self.allowed()
        child = self._children[token]
        if isinstance(child, list):
            child = self._children[token] = Branching(child, self._depth + 1, self._end_ids)
        return child


def _refuse_prefixes(spellings: dict[tuple[int, ...], str]) -> None:
    for tokens, text in spellings.items():
        for length in range(1, len(tokens)):
            if shorter := spellings.get(tokens[:length]):
                raise OptionError(
                    f"{shorter!r} begins {text!r}, and with no EOS token they cannot be told "
                    "apart; pass eos_token_id="
                )
