import doctest
import json
import random

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.support.checkpoint_files import write_folder, write_json
from tests.support.texts import awkward_texts
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, PromptError
from unpad.text import Detokenizer, Tokenizer, load_tokenizer


def load(folder):
    return load_tokenizer(open_checkpoint(folder, weights=False))


def edit(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def assert_as_transformers(folder, extra=("<|im_end|>", "<|endoftext|>")):
    ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.vocab_size == len(theirs)
    for text in awkward_texts(extra=extra):
        for special in (False, True):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, special) == ids, text
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
    return ours, theirs


@pytest.mark.parametrize("name", ["smol_folder", "gpt2_folder"])
def test_real_tokenizers_equal_transformers(request, name):
    ours, theirs = assert_as_transformers(request.getfixturevalue(name))
    rng = random.Random(0)
    for _ in range(500):  # the low ids are single bytes, which make broken characters
        ids = [rng.randrange(rng.choice([300, ours.vocab_size])) for _ in range(8)]
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": True},
        {"split_special_tokens": True},
        {"pad_token": "<pad>", "additional_special_tokens": ["<new>"]},
        {"eos_token": {"__type": "AddedToken", "content": "<|endoftext|>", "normalized": False}},
        {"added_tokens_decoder": {"1000": {"content": "<new>", "rstrip": True, "special": False}}},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_settings_act_as_in_transformers(small_folder, tokenizer_class, settings):
    edit(small_folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, **settings)
    assert_as_transformers(small_folder, extra=["<new>", "<pad>", "<|im_end|>"])


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [
        ("deepseek_v3", "LlamaTokenizerFast"),
        ("olmo3", "GPT2Tokenizer"),
        ("glm4_moe_lite", "PreTrainedTokenizer"),
        ("lfm2", "TokenizersBackend"),
        ("gpt_oss", "PreTrainedTokenizerFast"),
    ],
)
def test_newer_families_follow_the_file_whatever_class_they_name(
    small_folder, model_type, tokenizer_class
):
    write_json(small_folder / "config.json", {"model_type": model_type})
    edit(small_folder / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    ours, _ = assert_as_transformers(small_folder)
    file = tokenizers.Tokenizer.from_file(str(small_folder / "tokenizer.json"))
    assert all(ours.encode(text) == file.encode(text).ids for text in awkward_texts())


def test_saved_truncation_and_padding_are_ignored(small_folder):
    backend = tokenizers.Tokenizer.from_file(str(small_folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=16)
    backend.save(str(small_folder / "tokenizer.json"))
    assert_as_transformers(small_folder)


@pytest.mark.parametrize(
    "settings",
    [{}, {"add_bos_token": True, "add_prefix_space": True}, {"tokenizer_class": "Qwen2Tokenizer"}],
)
def test_a_vocabulary_and_merges_are_enough(small_folder, settings):
    model = json.loads((small_folder / "tokenizer.json").read_bytes())["model"]
    (small_folder / "tokenizer.json").unlink()
    write_json(small_folder / "vocab.json", model["vocab"])
    (small_folder / "merges.txt").write_text("\r\n".join(["#version: 0.2", *model["merges"], ""]))
    edit(small_folder / "tokenizer_config.json", **settings)
    assert_as_transformers(small_folder)


@pytest.fixture
def llama_folder(spm_model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm_model.serialized_model_proto())
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(tmp_path / "tokenizer_config.json", settings)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_llama_tokenizer_marks_spaces_as_in_transformers(llama_folder, settings):
    edit(llama_folder / "tokenizer_config.json", **settings)
    ours, _ = assert_as_transformers(llama_folder, extra=["</s>"])
    assert ours.encode("<s>a") == ours.encode("<s>a", add_special_tokens=False)
    assert ours.encode("a")[0] == ours.bos_token_id


def test_a_word_level_tokenizer_decodes_and_streams(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a b a")) == "a b a"
    assert list(map(Detokenizer(tokenizer, []).push, [0, 1, 9])) == ["a", " b", ""]
    with pytest.raises(PromptError, match="cannot be tokenized"):
        tokenizer.encode("c")


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert load(write_folder(tmp_path)) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_as_windows_editors_save_them(small_folder, encoding):
    expected = load(small_folder).encode_chat([{"role": "user", "content": "żółw"}])
    for path in small_folder.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load(small_folder).encode_chat([{"role": "user", "content": "żółw"}]) == expected


@pytest.mark.parametrize(
    "settings",
    [{"eos_token": 7}, {"added_tokens_decoder": {"x": "y"}}, {"added_tokens_decoder": [1]}],
)
def test_nonsense_in_the_settings_is_reported(small_folder, settings):
    edit(small_folder / "tokenizer_config.json", **settings)
    with pytest.raises(CheckpointError, match=r"tokenizer_config.json"):
        load(small_folder)


def test_a_cut_off_tokenizer_is_named(small_folder):
    path = small_folder / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match=r"tokenizer.json is not a valid tokenizer"):
        load(small_folder)


@pytest.mark.parametrize(
    ("text", "message"), [("a\ud83d", "lone surrogate.*index 1"), (b"a", "bytes"), (None, "None")]
)
def test_what_is_not_text_is_refused(smol, text, message):
    with pytest.raises(PromptError, match=message):
        smol.encode(text)


@pytest.mark.parametrize("ids", [[-1], [49152], [2**70], [1.0], ["a"], [[1]], None, 5, "", b"a"])
def test_what_are_not_ids_is_refused(smol, ids):
    with pytest.raises(PromptError, match="token id"):
        smol.decode(ids)


def test_the_docstrings_examples_hold(smol):
    tests = doctest.DocTestFinder().find(Tokenizer, globs={"tokenizer": smol})
    results = [doctest.DocTestRunner().run(test) for test in tests if test.examples]
    assert [result.failed for result in results] == [0] * 7


def test_arrays_of_ids_decode(smol):
    assert smol.decode(np.array(smol.encode("żółw 🐢"))) == "żółw 🐢"
