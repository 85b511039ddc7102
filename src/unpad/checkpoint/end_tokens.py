"""The tokens of a GGUF vocabulary that end a turn.

Converters record one EOS id and seldom the others, and some type them as normal text. So they are
recognised by their text, as in llama.cpp.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unpad.checkpoint.strings import StringArray

_CONTROL, _USER_DEFINED = 3, 4
_VERSION_1 = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|endoftext|>", "<|end_of_text|>",
)  # fmt: skip
_TEXTS = (
    *_VERSION_1, "<EOT>", "▁<EOT>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "</s>", "[EOT]",
    "[EOS]",
)  # fmt: skip


def turn_end_ids(metadata: Mapping[str, Any], *, version_1: bool = False) -> list[int]:
    """With `version_1`, only the ids that the digest of a stored batch job covers."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, StringArray):
        return []
    types = metadata.get("tokenizer.ggml.token_type")

    def has_type(id_: int, *kinds: int) -> bool:
        return isinstance(types, np.ndarray) and id_ < len(types) and types[id_] in kinds

    ids = tokens.find(_VERSION_1 if version_1 else _TEXTS)
    if version_1:
        ids = {text: id_ for text, id_ in ids.items() if has_type(id_, _CONTROL, _USER_DEFINED)}
    if "</s>" in ids and not has_type(ids["</s>"], _CONTROL):
        del ids["</s>"]  # HTML's closing tag, in Qwen and Gemma
    if "<|return|>" in ids:
        ids.pop("<|end|>", None)  # in gpt-oss it ends a message inside a turn
    return list(ids.values())
