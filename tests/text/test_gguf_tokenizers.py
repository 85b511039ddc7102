import dataclasses
import json
import random
import unicodedata

import numpy as np
import pytest
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.checkpoint_files import add_sample_arrays, write_gguf, write_json
from tests.support.gguf_tokenizer import add_tokenizer
from tests.support.texts import awkward_texts
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.text import Detokenizer, load_tokenizer
from unpad.text.byte_level import PRE_TOKENIZERS


def as_gguf(folder, path, pre="smollm"):
    return open_checkpoint(write_gguf(path, lambda writer: add_tokenizer(writer, folder, pre)))


def changed(checkpoint, **changes):
    """With these `tokenizer.ggml` values; None removes one."""
    config = checkpoint.config | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return dataclasses.replace(checkpoint, config=config)


def assert_same_ids(ours, backend):
    for text in awkward_texts(extra=["<|endoftext|>", "<|im_end|>"]):
        assert ours.encode(text, False) == backend.encode(text, add_special_tokens=False).ids, text


def test_smollm_equals_its_tokenizer_json(smol_gguf, smol, smol_folder):
    assert_same_ids(smol_gguf, tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json")))
    for name in ("bos_token_id", "eos_token_id", "vocab_size", "chat_template"):
        assert getattr(smol_gguf, name) == getattr(smol, name)


@pytest.fixture(scope="module")
def gpt2_gguf(gpt2_folder, tmp_path_factory):
    return as_gguf(gpt2_folder, tmp_path_factory.mktemp("gpt2") / "m.gguf", "gpt-2")


def test_gpt2_equals_its_tokenizer_json(gpt2_gguf, gpt2_folder):
    backend = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    assert_same_ids(load_tokenizer(gpt2_gguf), backend)


@pytest.mark.parametrize(
    ("pre", "name"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5"), ("olmo", "GPTNeoX")]
)
def test_words_are_split_as_by_the_familys_class(gpt2_gguf, gpt2_folder, pre, name):
    theirs = getattr(transformers, f"{name}Tokenizer").from_pretrained(gpt2_folder)
    assert_same_ids(load_tokenizer(changed(gpt2_gguf, pre=pre)), theirs.backend_tokenizer)


def test_llama_3_splits_words_as_tiktoken_and_adds_bos(gpt2_gguf, gpt2_folder):
    backend = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    backend.model.ignore_merges = True
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(
                tokenizers.Regex(TikTokenConverter().pattern), "isolated"
            ),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    ours = load_tokenizer(changed(gpt2_gguf, pre="llama-bpe"))
    assert_same_ids(ours, backend)
    assert ours.encode("a") == ours.encode("<|endoftext|>a") == [50256, 64]


# The words of each text, as the family's own patterns give them.
@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", ["x", " ", "123", "4", "你好", "_id", "(a", ");\n", "नमस्ते"]),
        ("deepseek-llm", ["Привет", ",", " мир", "\n", "\n", "你好", "。", "12345"]),
        ("kimi-k2", ["你好", "camel", "Case's", " ÉCOLE", "123", "4", ".\n", "/"]),
        ("gpt-4o", ["你好camel", "Case's", " ÉCOLE", "123", "4", ".\n/"]),
        ("tekken-num3", ["It", "'s", " ", "1", "234", "567"]),
        ("tiny_aya", ["It's", " ", "12", "345", "."]),
        ("seed-coder", ["f", "();", "\n\n", "1", "2"]),
        ("ufakzeka", ["Ankara", "'da"]),
        ("minicpm5", ["a", "  ", "123", "45"]),
        ("jais-2", ["a", " " * 8, " " * 2, " b"]),
        ("exaone-moe", ["two words", ".\n", "\n"]),
        ("superbpe", ["by the way, ", "12", "345"]),
        ("viking", ["a-b", ",", " c", "1", "2"]),
    ],
)
def test_words_are_split_by_the_names_rules(small_folder, tmp_path, pre, words):
    backend = load_tokenizer(as_gguf(small_folder, tmp_path / "m.gguf", pre))._backend
    text = "".join(words)
    assert [text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


def test_every_name_keeps_all_of_a_text(small_folder, tmp_path):
    checkpoint = as_gguf(small_folder, tmp_path / "m.gguf")
    for name in {pre: name for name, pre in PRE_TOKENIZERS.items()}.values():
        tokenizer = load_tokenizer(changed(checkpoint, pre=name))
        for text in awkward_texts(20):
            kept = unicodedata.normalize("NFC", text) if PRE_TOKENIZERS[name].nfc else text
            assert tokenizer.decode(tokenizer.encode(text, False)) == kept, name


def test_smollm3_takes_a_whole_word_that_no_merge_makes(small_folder, tmp_path):
    whole = json.loads((small_folder / "tokenizer.json").read_bytes())
    whole["model"]["vocab"]["zqzq"] = 1000
    write_json(small_folder / "tokenizer.json", whole)
    checkpoint = as_gguf(small_folder, tmp_path / "m.gguf", "smaug-bpe")
    assert load_tokenizer(checkpoint).encode("zqzq") == [1000]
    assert len(load_tokenizer(changed(checkpoint, pre="dbrx")).encode("zqzq")) == 4


def test_sentencepiece_equals_the_sentencepiece_package(spm_gguf, spm_model):
    for text in awkward_texts(1000, extra=[" " * 9, "====", "***", "statement", "eee"]):
        ids = spm_model.encode(text)
        assert spm_gguf.encode(text) == [1, *ids], text
        assert spm_gguf.decode([1, *ids], skip_special_tokens=True) == text


def test_pieces_of_equal_score_merge_from_the_left(tmp_path):
    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *("▁" * n for n in (1, 2, 4, 3))])
        writer.add_add_space_prefix(False)
        writer.add_add_bos_token(False)

    tokenizer = load_tokenizer(open_checkpoint(write_gguf(tmp_path / "m.gguf", fill)))
    assert tokenizer.encode(" " * 7) == [5, 6]
    assert tokenizer.decode([5, 6]) == " " * 7


def test_padding_gives_no_text_and_user_tokens_do(small_folder, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(small_folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "é à"])
    backend.save(str(small_folder / "tokenizer.json"))
    write_json(small_folder / "config.json", {"vocab_size": 1024})
    tokenizer = load_tokenizer(as_gguf(small_folder, tmp_path / "m.gguf"))
    assert (tokenizer.vocab_size, tokenizer.encode("<think>é à")) == (1002, [1000, 1001])
    pieces = map(Detokenizer(tokenizer, [1]).push, [1000, 1010, 2, 1001])
    assert list(pieces) == ["<think>", "", "", "é à"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pre": "brand-new"}, UnsupportedError, "'brand-new', which is unknown"),
        ({"pre": "default"}, UnsupportedError, "'default', which is unknown"),
        ({"pre": None}, UnsupportedError, "pre .* is missing"),
        ({"model": "rwkv"}, UnsupportedError, "'rwkv'"),
        ({"merges": None}, CheckpointError, "merges is missing"),
        ({"tokens": 5}, CheckpointError, "tokens has the wrong type"),
        ({"token_type": np.ones(3)}, CheckpointError, "3 entries for 1000 tokens"),
    ],
)
def test_what_cannot_be_reproduced_is_reported(small_folder, tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        load_tokenizer(changed(as_gguf(small_folder, tmp_path / "m.gguf"), **changes))


@pytest.mark.parametrize("merge", ["nospace", "a b c", "a 龘", "q q"])
def test_a_bad_merge_is_reported(small_folder, tmp_path, merge):
    whole = json.loads((small_folder / "tokenizer.json").read_bytes())
    whole["model"]["merges"].append(merge)
    write_json(small_folder / "tokenizer.json", whole)
    with pytest.raises(CheckpointError, match=r"m.gguf is damaged"):
        load_tokenizer(as_gguf(small_folder, tmp_path / "m.gguf"))


def test_a_mutated_tokenizer_works_or_is_refused(small_folder, tmp_path):
    path = as_gguf(small_folder, tmp_path / "m.gguf").path
    data, rng, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(200):
        mutated = bytearray(data)
        mutated[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(mutated)
        try:
            tokenizer = load_tokenizer(open_checkpoint(path))
            outcomes.add(tokenizer.decode(tokenizer.encode("the end")))
        except UnpadError:
            outcomes.add(None)
    assert outcomes == {"the end", None}


def test_a_file_may_have_no_tokenizer(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", add_sample_arrays)
    assert load_tokenizer(open_checkpoint(path)) is None


@pytest.mark.parametrize("model", ["gemma4", "gpt2"])
def test_gemma_4_equals_its_class_in_transformers(spm_model, tmp_path, model):
    pieces = [spm_model.id_to_piece(id_) for id_ in range(len(spm_model))]
    pieces = ["<unk>", "<bos>", "<eos>", *pieces[3:], "\n", "\n\n", "<pad>", "<mask>"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    theirs = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges)

    def fill(writer):
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre("gemma4")
        writer.add_token_list(pieces)
        writer.add_token_scores([-1000.0] * len(pieces))
        writer.add_token_types([3 if piece in theirs.all_special_tokens else 1 for piece in pieces])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(1)
        writer.add_unk_token_id(0)

    ours = load_tokenizer(open_checkpoint(write_gguf(tmp_path / "m.gguf", fill)))
    assert_same_ids(ours, theirs.backend_tokenizer)
    text = " two  words\n\nand 🐢"
    assert ours.encode(text) == [1, *ours.encode(text, False)]
    assert ours.decode(ours.encode(text, False)) == text
