"""Texts on which tokenizers tend to disagree, and plain prose for perplexities."""

import random

_FRAGMENTS = [
    " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "the", "The", "function", "'s",
    "'LL", "1", "23", "4567", "²", ".", "!!", "/", "-", "naïve", "e\u0301", "żółw", "你好", "🐢",
    "龘", "नमस्ते", "camelCase", "\ufffd",
]  # fmt: skip

PROSE = """\
The lighthouse keeper counted the ships each evening, and wrote their names in a green book. In \
1887 there were forty-two of them; by 1901, only nine came past the rocks, so she began to record \
the weather as well. She noted the wind at dawn, the height of the waves at noon, and the hour at \
which the fog came in. When the railway reached the harbour, most of the trade moved inland, and \
the village grew quiet.

Years later, a student found the book in a cupboard under the stairs. He was writing a thesis \
about storms on the northern coast, and he had been told that no records survived from before the \
war. He spent the whole summer copying the numbers into a table. Some pages had been damaged by \
water, and on others the ink had faded, but the pattern was clear enough: the worst gales arrived \
in late November, about two days after a sudden fall in pressure.

His teacher was not convinced. "One observer is not enough," she said. "How do you know that the \
instrument was any good?" So he wrote to the museum in the next town, which owned the logs of a \
fishing boat from the same period. The two sources agreed on all but three days. On those days, \
as it turned out, the keeper had been ill, and her young son had climbed the tower in her place.

The thesis was published the following spring. Today the green book lies in a glass case near the \
door of the public library, open at the page for the great storm of 1894. Visitors often ask why \
the last line is written in pencil. Nobody knows the answer, although the librarian likes to say \
that the ink had simply frozen in the bottle.
"""


def awkward_texts(count=300, extra=()):
    rng = random.Random(0)
    fragments = [*_FRAGMENTS, *extra]
    mixed = ["".join(rng.choices(fragments, k=rng.randint(1, 12))) for _ in range(count)]
    return ["", "I'LL pay 1234567.89!!\r\n\n   naïve 你好", *mixed]
