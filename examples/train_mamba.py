"""Train a small Mamba on a text file, in a few minutes on a CPU, and let it write.

    python examples/train_mamba.py novel.txt --out mamba-novel

It needs no download: the tokenizer is learnt from the same text. Stop it whenever you like; the
same command goes on from there. Other flags, such as --threads, are passed on to `unpad train`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import unpad
from unpad.datafiles import open_data

END = "<|endoftext|>"
MAMBA = {
    "model_type": "mamba",
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "initializer_range": 0.02,
    "rescale_prenorm_residual": True,
}
TRAINING = (
    "--steps 500 --batch-tokens 1024 --max-length 128 --learning-rate 3e-3 --weight-decay 0.1"
)


def describe_model(text: Path, folder: Path) -> Path:
    """Writes a config, and beside it a byte-level BPE tokenizer for this text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        (row.get("text") or "" for row in open_data(text).rows()), trainer
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "config.json").write_text(json.dumps(MAMBA))
    return folder / "config.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a few hundred kB or more")
    parser.add_argument("--out", type=Path, default=Path("mamba-trained"))
    parser.add_argument("--prompt", default="The")
    arguments, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        config = describe_model(arguments.text, Path(scratch))
        train = [sys.executable, "-m", "unpad", "train", config, arguments.text, *TRAINING.split()]
        with subprocess.Popen([*train, "--out", arguments.out, "--resume", *flags]) as process:
            try:
                process.wait()
            except KeyboardInterrupt:  # the trainer got it too, and is saving
                process.wait()
    if process.returncode:
        sys.exit(process.returncode)

    with unpad.LLM(str(arguments.out)) as llm:
        result = llm.generate(arguments.prompt, max_new_tokens=150, temperature=0.7, seed=0)
    print(arguments.prompt + result.text)


if __name__ == "__main__":
    try:
        main()
    except unpad.UnpadError as error:
        sys.exit(f"error: {error}")
