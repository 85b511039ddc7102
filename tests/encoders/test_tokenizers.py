"""The encoders' tokenizers against transformers', from each set of files that a folder may have."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download

from tests.support.texts import PROSE
from unpad.checkpoint import open_checkpoint
from unpad.text import load_tokenizer

TEXTS = [
    "",
    " ",
    "  Héllo  Wörld\n\tİ 東京 🐢 ",
    "a\u00a0b ﬁ ½ <extra_id_0> x</s> [MASK]",
    PROSE[:2000],
]


@pytest.mark.parametrize(
    ("name", "without_json"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"),
        ("google/flan-t5-small", "spiece.model"),
        ("FacebookAI/roberta-base", "vocab.json"),
    ],
)
def test_ids_are_transformers_with_or_without_tokenizer_json(name, without_json, tmp_path):
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"]))
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    ignored = shutil.ignore_patterns("tokenizer.json", "*.safetensors")
    assert (shutil.copytree(source, tmp_path / "model", ignore=ignored) / without_json).exists()
    for folder in (source, tmp_path / "model"):
        ours = load_tokenizer(open_checkpoint(folder, weights=False))
        assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids


def test_marian_splits_by_the_source_model_and_numbers_by_the_joint_vocabulary(tmp_path):
    pieces = []
    for name, text in (("source", PROSE), ("target", PROSE[::-1] + " größer")):
        with (tmp_path / f"{name}.spm").open("wb") as file:
            lines = iter(text.split(". "))
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=lines, model_writer=file, vocab_size=150, character_coverage=1,
                hard_vocab_limit=False, minloglevel=2,
            )  # fmt: skip
        model = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{name}.spm"))
        pieces += map(model.id_to_piece, range(3, len(model)))
    ordered = ["</s>", "<unk>", ">>deu<<", *sorted(set(pieces)), "<pad>"]
    (tmp_path / "vocab.json").write_text(json.dumps({it: n for n, it in enumerate(ordered)}))
    files = (str(tmp_path / it) for it in ("source.spm", "target.spm", "vocab.json"))
    theirs = transformers.MarianTokenizer(*files)
    theirs.save_pretrained(tmp_path / "model")
    ours = load_tokenizer(open_checkpoint(tmp_path / "model", weights=False))
    texts = [*TEXTS[:3], PROSE[:2000], ">>deu<< the ship", "a ß b"]
    assert [ours.encode(text) for text in texts] == theirs(texts).input_ids
    ids = theirs(text_target="eht größer").input_ids
    assert ours.decode(ids, skip_special_tokens=True) == "eht größer"
