"""Folders whose only tokenizer is tokenizer.model or tekken.json."""

import base64
import io
import json
import pydoc_data.topics
import random

import pytest
import sentencepiece
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.support.checkpoint_files import write_json
from tests.support.texts import awkward_texts
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.text import load_tokenizer


def load(folder, name, data, model_type="mistral", **settings):
    (folder / name).write_bytes(data)
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", settings)
    return load_tokenizer(open_checkpoint(folder, weights=False))


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_bpe_equals_sentencepiece(tmp_path, spm_model, name):
    ours = load(tmp_path, name, spm_model.serialized_model_proto())
    assert (ours.bos_token_id, ours.eos_token_id, ours.vocab_size) == (1, 2, len(spm_model))
    for text in awkward_texts():
        ids = spm_model.encode(text, add_bos=True)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids, skip_special_tokens=True) == spm_model.decode(ids)


@pytest.mark.parametrize(
    "settings",
    [
        dict(model_type="unigram"),  # with NFKC, collapsed spaces and no byte fallback
        dict(model_type="bpe", add_dummy_prefix=False, byte_fallback=True, unk_id=3, pad_id=0),
    ],
)
def test_the_settings_inside_the_model_are_followed(tmp_path, settings):
    lines, model = "".join(pydoc_data.topics.topics.values()).splitlines()[:400], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=450, num_threads=1,
        minloglevel=2, **settings,
    )  # fmt: skip
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ours = load(tmp_path, "tokenizer.model", model.getvalue())
    for text in ["  the ﬁrst   value is ① ", "naïve 你好\tnames\nof classes", "assert"]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [True, False])
def test_tokenizer_config_counts_as_in_transformers(tmp_path, spm_model, model_type, legacy):
    settings = dict(tokenizer_class="LlamaTokenizer", legacy=legacy, add_bos_token=False)
    added = {"content": "<|im_end|>", "special": True, "normalized": False}
    settings |= dict(added_tokens_decoder={len(spm_model): added}, eos_token="<|im_end|>")
    data = spm_model.serialized_model_proto()
    ours = load(tmp_path, "tokenizer.model", data, model_type, **settings)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert ours.eos_token_id == theirs.eos_token_id == len(spm_model)
    for text in ["the value", "<s>[INST] a name<|im_end|>is</s>"]:
        assert ours.encode(text) == theirs.encode(text), text


def test_a_renamed_piece_keeps_its_id(tmp_path, spm_model):
    renamed = {"2": {"content": "<|im_end|>", "special": True}}
    data = spm_model.serialized_model_proto()
    ours = load(tmp_path, "tokenizer.model", data, added_tokens_decoder=renamed)
    assert (ours.encode("<|im_end|>"), ours.vocab_size) == ([1, 2], len(spm_model))


@pytest.fixture
def tekken(small_template):
    model = json.loads((small_template / "tokenizer.json").read_bytes())["model"]
    to_byte = {char: byte for byte, char in bytes_to_unicode().items()}
    merged = [bytes(map(to_byte.get, merge.replace(" ", ""))) for merge in model["merges"]]
    pieces = [bytes([byte]) for byte in range(256)] + merged
    config = {"default_vocab_size": 800, "default_num_special_tokens": 30, "version": "v13"}
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[ARGS]"]
    return {
        "config": config | {"pattern": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|\s+(?!\S)|\s+|\S"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }


def test_tekken_equals_transformers(tmp_path, tekken):
    ours = load(tmp_path, "tekken.json", json.dumps(tekken).encode("utf-8-sig"))
    theirs = MistralConverter(write_json(tmp_path / "tekken.json", tekken)).converted()
    assert (ours.bos_token_id, ours.eos_token_id, ours.vocab_size) == (1, 2, 800)
    for text in awkward_texts(extra=["[INST]", "[ARGS]", "</s>", "<SPECIAL_29>"]):
        assert ours.encode(text) == [1, *theirs.encode(text).ids], text
        assert ours.decode(ours.encode(text, False)) == text


def test_an_early_tekken_file_has_mistrals_special_tokens(tmp_path, tekken):
    del tekken["special_tokens"]
    ours = load(tmp_path, "tekken.json", json.dumps(tekken).encode())
    assert ours.encode("[INST][/INST][TOOL_CALLS][SYSTEM_PROMPT]</s>") == [1, 3, 4, 9, 17, 2]


@pytest.mark.parametrize(
    ("name", "data", "error", "cause"),
    [
        ("tokenizer.model", b"", CheckpointError, "is empty"),
        ("tokenizer.model", b"version https://git-lfs.github", CheckpointError, "LFS pointer"),
        ("tokenizer.model", b"\x0a\x7f\x0a", CheckpointError, "cut off, or is not a Sentence"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", UnsupportedError, "tiktoken"),
        ("tekken.json", b'{"vocab": []}', CheckpointError, "lacks 'config'"),
        ("tekken.json", b'{"vocab": [', CheckpointError, "not valid JSON"),
    ],
)
def test_a_file_that_is_no_tokenizer_says_why(tmp_path, name, data, error, cause):
    with pytest.raises(error, match=f"{name}.* {cause}"):
        load(tmp_path, name, data)


def test_a_size_of_the_wrong_type_is_named(tmp_path, tekken):
    tekken["config"]["default_vocab_size"] = "800"
    with pytest.raises(CheckpointError, match="default_vocab_size must be a positive whole"):
        load(tmp_path, "tekken.json", json.dumps(tekken).encode())


def test_a_damaged_model_loads_or_gets_our_error(tmp_path, spm_model):
    whole, rng, refused = spm_model.serialized_model_proto(), random.Random(0), 0
    for _ in range(40):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert load(tmp_path, "tokenizer.model", data).encode("a value")
        except UnpadError:
            refused += 1
    assert 0 < refused < 40
