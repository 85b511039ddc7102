"""Tokens that end a turn, whatever type a GGUF file gives them."""

import gguf
import pytest

from tests.support.checkpoint_files import write_gguf
from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.end_tokens import turn_end_ids
from unpad.text import load_tokenizer

NORMAL, CONTROL, USER = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED


def vocabulary(folder, **last):
    """Gemma 4's layout, in which the recorded EOS is the end of a turn."""
    types = {"<bos>": CONTROL, "<turn|>": CONTROL, "a": NORMAL, "b": NORMAL, "ab": NORMAL} | last

    def fill(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(list(types))
        writer.add_token_types(list(types.values()))
        writer.add_token_merges(["a b"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)

    return open_checkpoint(write_gguf(folder / "m.gguf", fill))


@pytest.mark.parametrize("kind", [NORMAL, USER, CONTROL])
@pytest.mark.parametrize("text", ["<eos>", "<|im_end|>", "<｜end▁of▁sentence｜>"])
def test_an_end_token_of_any_type_is_a_control_token_that_stops(tmp_path, text, kind):
    checkpoint = vocabulary(tmp_path, **{text: kind})
    tokenizer = load_tokenizer(checkpoint)
    assert tokenizer.encode(f"ab{text}") == [0, 4, 5]
    assert tokenizer.decode([4, 5], skip_special_tokens=True) == "ab"
    assert checkpoint.generation_defaults["eos_token_id"] == [1, 5]


@pytest.mark.parametrize("kind", [NORMAL, USER])
def test_htmls_closing_tag_stays_text(tmp_path, kind):
    checkpoint = vocabulary(tmp_path, **{"</s>": kind})
    assert load_tokenizer(checkpoint).decode([4, 5], skip_special_tokens=True) == "ab</s>"
    assert checkpoint.generation_defaults["eos_token_id"] == [1]


def test_stored_jobs_keep_the_ids_that_they_hashed(tmp_path):
    last = {"<eos>": NORMAL, "</s>": CONTROL, "<|im_end|>": USER}
    metadata = vocabulary(tmp_path, **last).config
    assert (turn_end_ids(metadata, version_1=True), turn_end_ids(metadata)) == (
        [7, 1],
        [7, 1, 5, 6],
    )
