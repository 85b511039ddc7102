import io
import json
import pydoc_data.topics
import shutil

import pytest
import sentencepiece

from tests.support.checkpoint_files import write_gguf, write_json
from tests.support.gguf_tokenizer import add_tokenizer
from unpad.checkpoint import open_checkpoint
from unpad.text import load_tokenizer


@pytest.fixture(scope="session")
def smol_folder():
    return open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).path


@pytest.fixture(scope="session")
def gpt2_folder():
    return open_checkpoint("openai-community/gpt2", weights=False).path


@pytest.fixture(scope="session")
def smol(smol_folder):
    return load_tokenizer(open_checkpoint(smol_folder, weights=False))


@pytest.fixture(scope="session")
def smol_gguf(smol_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "m.gguf"
    write_gguf(path, lambda writer: add_tokenizer(writer, smol_folder, "smollm"))
    return load_tokenizer(open_checkpoint(path))


@pytest.fixture
def small_folder(tmp_path, small_template):
    """A copy to edit: SmolLM2's tokenizer, cut to its first 1,000 tokens."""
    return shutil.copytree(small_template, tmp_path / "small")


@pytest.fixture(scope="session")
def small_template(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    whole = json.loads((smol_folder / "tokenizer.json").read_bytes())
    model = whole["model"]
    vocabulary = model["vocab"] = {text: id_ for text, id_ in model["vocab"].items() if id_ < 1000}
    model["merges"] = [m for m in model["merges"][:1000] if m.replace(" ", "") in vocabulary]
    write_json(folder / "tokenizer.json", whole)
    write_json(folder / "config.json", {"model_type": "llama"})
    shutil.copyfile(smol_folder / "tokenizer_config.json", folder / "tokenizer_config.json")
    return folder


@pytest.fixture(scope="session")
def spm_model():
    """Trained with Llama's settings, on Python's own help texts."""
    lines = "".join(pydoc_data.topics.topics.values()).splitlines()[:3000]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=900,
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True, split_digits=True, num_threads=1, minloglevel=2,
    )  # fmt: skip
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="session")
def spm_gguf_checkpoint(spm_model, tmp_path_factory):
    def kind(id_):
        special = {2: spm_model.is_unknown, 3: spm_model.is_control, 6: spm_model.is_byte}
        return next((number for number, test in special.items() if test(id_)), 1)

    def fill(writer):
        ids = range(len(spm_model))
        writer.add_tokenizer_model("llama")
        writer.add_token_list([spm_model.id_to_piece(id_) for id_ in ids])
        writer.add_token_scores([spm_model.get_score(id_) for id_ in ids])
        writer.add_token_types([kind(id_) for id_ in ids])

    return open_checkpoint(write_gguf(tmp_path_factory.mktemp("spm") / "m.gguf", fill))


@pytest.fixture(scope="session")
def spm_gguf(spm_gguf_checkpoint):
    return load_tokenizer(spm_gguf_checkpoint)


@pytest.fixture(params=["smol", "smol_gguf", "spm_gguf"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
