"""Texts on which tokenizers tend to disagree."""

import random

_FRAGMENTS = [
    " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "the", "The", "function", "'s",
    "'LL", "1", "23", "4567", "²", ".", "!!", "/", "-", "naïve", "e\u0301", "żółw", "你好", "🐢",
    "龘", "नमस्ते", "camelCase", "\ufffd",
]  # fmt: skip


def awkward_texts(count=300, extra=()):
    rng = random.Random(0)
    fragments = [*_FRAGMENTS, *extra]
    mixed = ["".join(rng.choices(fragments, k=rng.randint(1, 12))) for _ in range(count)]
    return ["", "I'LL pay 1234567.89!!\r\n\n   naïve 你好", *mixed]
