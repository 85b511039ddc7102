"""Users' regular expressions: what they cost to compile, and whether llguidance can follow them."""

import json
import math
import re
import sys
from collections.abc import Iterator

import llguidance

from unpad.errors import OptionError

MAX_PATTERNS = 512
# llguidance's own limits apply only once a pattern is parsed, and these make parsing slow.
_LIMITS = {
    "groups and repetitions": 4096,  # quadratic, where they may match nothing
    "characters beyond ASCII in classes": 8192,  # quadratic
    r"uses of \p and \w": 4096,  # about 20 us each
    "classes beyond ASCII under (?i)": 32,  # up to 14 ms each, to fold the case of every member
}

_TOKEN = re.compile(r"\\.|\[\^?\]?|\(\?|.", re.DOTALL)
_CASELESS = re.compile(r"\(\?[a-zA-Z]*i")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")  # its comments could hide where a class ends
_ASCII_CLASS = re.compile(r"\[\^?+(?:[ -Z^-~]|\\[ -/:-@\[-`{-~dnrst])++\]")
_CLASS_OR_OPERATOR = re.compile(r"\[|\\[pP]|&&|--|~~")


class Patterns:
    """The patterns of one grammar, each tried alone so that one that fails can be left out."""

    def __init__(self) -> None:
        self._bytes = llguidance.LLTokenizer("byte")
        self._matchers: dict[str, llguidance.LLMatcher] = {}
        self._totals = dict.fromkeys(_LIMITS, 0)

    def __len__(self) -> int:
        return len(self._matchers)

    def count(self, pattern: str) -> None:
        """Call it before compiling the pattern."""
        for (what, limit), count in zip(_LIMITS.items(), _costs(pattern), strict=True):
            self._totals[what] += count
            if self._totals[what] > limit:
                raise OptionError(
                    f"the schema or regex is not usable: it has {self._totals[what]:,} {what}; "
                    f"the limit is {limit:,}"
                )

    def error(self, expression: str, *patterns: str) -> str:
        """Why a Lark expression that holds these patterns does not compile; empty if it does."""
        if expression not in self._matchers:
            if len(self._matchers) == MAX_PATTERNS:
                raise OptionError(
                    f"the schema has too many distinct patterns; the limit is {MAX_PATTERNS}"
                )
            for pattern in patterns:
                self.count(pattern)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            self._matchers[expression] = llguidance.LLMatcher(
                self._bytes, f"start: {expression}", log_level=0, limits=limits
            )
        return self._matchers[expression].get_error()

    def matches(self, expression: str, text: str) -> bool:
        """For an expression that `error` has passed. Python's `re` could take exponential time."""
        matcher = self._matchers[expression].deep_copy()
        return matcher.consume_tokens(self._bytes.tokenize_str(text)) and matcher.is_accepting()


def whole_match(pattern: str) -> str:
    r"""A Lark expression for text that matches the pattern, in which `\d` is 0 to 9."""
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def longest_fixed_text(pattern: str) -> int:
    """A bound on the characters in a row that the pattern leaves no choice about."""
    if _VERBOSE.search(pattern):  # a comment may be inside a count
        return sys.maxsize
    counts = re.findall(r"\{\s*0*(\d{1,10})", pattern)
    return len(pattern) * math.prod(max(int(count), 1) for count in counts)


def search(pattern: str) -> str:
    """A Lark expression for text in which a JSON schema's pattern is found."""
    options: list[list[str]] = [[]]
    depth = 0
    for token, in_class in _tokens(pattern):
        depth += 0 if in_class else token.startswith("(") - (token == ")")
        if token == "|" and not depth and not in_class:
            options.append([])
        else:
            options[-1].append(token)
    for option in options:
        option[:1] = [] if option[:1] == ["^"] else ["(?s:.*)", *option[:1]]
        option[-1:] = [] if option[-1:] == ["$"] else [*option[-1:], "(?s:.*)"]
    return f"/(?:{llguidance.regex_to_lark('|'.join(map(''.join, options)), 'dw')})/"


def library_rule(schema: dict[str, object]) -> str:
    """A Lark expression for a string or number, from llguidance's own schema compiler."""
    # Without white space of its own, it shares a lexer with the rules around it.
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})


def _tokens(pattern: str) -> Iterator[tuple[str, bool]]:
    """Each escape or character, and whether it is part of a class."""
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += token[0] == "["
        yield token, depth > 0
        depth -= token == "]" and depth > 0


def _costs(pattern: str) -> tuple[int, int, int, int]:
    """In the order of _LIMITS."""
    verbose = bool(_VERBOSE.search(pattern))
    operators = wide = unicode = 0
    for token, in_class in _tokens(pattern):
        operators += token[0] in "(?*{" and (verbose or not in_class)
        wide += (verbose or in_class) and (not token.isascii() or token in (r"\x", r"\u", r"\U"))
        unicode += token in (r"\p", r"\P", r"\w", r"\W")
    folded = ""
    if verbose or _CASELESS.search(pattern):
        folded = _ASCII_CLASS.sub("", pattern)
    return operators, wide, unicode, len(_CLASS_OR_OPERATOR.findall(folded))
