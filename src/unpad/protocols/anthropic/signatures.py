"""A thinking block's signature. It proves nothing, but carries reasoning that is not displayed."""

import base64
from contextlib import suppress

_PREFIX = "unpad1/+"  # with the format's version; in base64's alphabet, which some clients decode


def signature(hidden_reasoning: str = "") -> str:
    return _PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def hidden_reasoning(signature: str) -> str:
    """Empty for another server's signature."""
    with suppress(ValueError):
        if signature.startswith(_PREFIX):
            return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
