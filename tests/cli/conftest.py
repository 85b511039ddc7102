import io
import json
import sys
from dataclasses import dataclass

import pytest

from unpad.cli.app import run


@pytest.fixture(scope="session")
def reference():
    """A tiny random Llama with SmolLM2's tokenizer and chat template, in transformers."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=65536,
        initializer_range=0.2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


@pytest.fixture(scope="session")
def model(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in reference:
        part.save_pretrained(folder)
    return str(folder)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json_lines(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def unpad_command(capsys, monkeypatch):
    """Runs a command in this process, on one thread with an f32 cache."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        command, *rest = map(str, arguments)
        with pytest.raises(SystemExit) as ending:
            run([command, "--threads", "1", "--kv-dtype", "float32", *rest])
        return Outcome(ending.value.code, *capsys.readouterr())

    return call
