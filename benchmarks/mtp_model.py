"""Trains a small Qwen3.5 hybrid together with its MTP head, for the draft-mtp-* workloads.

    python -m benchmarks.mtp_model gsm8k_train.jsonl

The data has `question` and `answer` fields. Of its first 2,000 rows, the last 100 are held out.
"""

import argparse
import json
import os
import shutil
import sys
from itertools import islice
from pathlib import Path

from benchmarks.workspace import BenchmarkError, Workspace, default_folder, note, run

HELD_OUT = "held-out.jsonl"
_END = "<|endoftext|>"
_TEMPLATE = "{{ messages[-1].content + '\\n' }}"  # a question, as the training texts have it
_ROWS, _HELD_OUT_ROWS = 2000, 100
_VOCAB_SIZE = 2048
_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
_FLAGS = (
    "--mtp-weight=0.5 --steps=900 --batch-tokens=1024 --learning-rate=3e-3 --weight-decay=0.1 "
    "--eval-every=300 --threads=1 --device=cpu"
)
_WIDE_MLP = 1 << 16


def trained(workspace: Workspace) -> Path:
    if not (folder := workspace.folder / "mtp").exists():
        raise BenchmarkError(f"{folder} is missing: run python -m benchmarks.mtp_model first")
    return folder


def widened(workspace: Workspace) -> Path:
    """The same function at the cost of 127M parameters: every MLP gains columns that add zero."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import load_file, save_file

    source, folder = trained(workspace), workspace.folder / "mtp-wide"
    if folder.exists():
        return folder
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if ".mlp.down_proj" in name:
            tensor = np.pad(tensor, ((0, 0), (0, _WIDE_MLP - tensor.shape[1])))
        elif ".mlp." in name:
            tensor = np.resize(tensor, (_WIDE_MLP, tensor.shape[1]))
        tensors[name] = tensor.astype(ml_dtypes.bfloat16) if ".mlp." in name else tensor
    with workspace.creating(folder) as partial:
        partial.mkdir()
        save_file(tensors, partial / "model.safetensors")
        for path in (*source.glob("*.json"), *source.glob("*.jinja")):
            shutil.copy(path, partial)
        config = json.loads((source / "config.json").read_text())
        (partial / "config.json").write_text(json.dumps(config | {"intermediate_size": _WIDE_MLP}))
    return folder


def train(workspace: Workspace, data: Path) -> None:
    with data.open() as lines:
        rows = [json.loads(line) for line in islice(lines, _ROWS)]
    texts = [f"{row['question']}\n{row['answer']}" for row in rows]
    seen, unseen = texts[:-_HELD_OUT_ROWS], texts[-_HELD_OUT_ROWS:]
    with workspace.creating(workspace.folder / "mtp") as out:
        start = out.parent
        (start / "config.json").write_text(json.dumps(_CONFIG))
        _write_tokenizer(seen, start)
        for name, part in (("seen.jsonl", seen), (HELD_OUT, unseen)):
            (start / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        files = start / "config.json", start / "seen.jsonl", "--eval-data", start / HELD_OUT
        note(run(sys.executable, "-m", "unpad", "train", *files, "--out", out, *_FLAGS.split()))
        (start / HELD_OUT).replace(out / HELD_OUT)
        (out / "chat_template.jinja").write_text(_TEMPLATE)


def _write_tokenizer(texts: list[str], folder: Path) -> None:
    """A small vocabulary, or the output matrix would take all of the training time."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB_SIZE,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the draft-mtp-* workloads' model.")
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    folder = os.environ.get("UNPAD_BENCHMARK_DIR") or default_folder()
    parser.add_argument("--work-dir", type=Path, default=folder)
    arguments = parser.parse_args()
    if (folder := arguments.work_dir / "mtp").exists():
        parser.error(f"{folder} exists; delete it to train again")
    train(Workspace(arguments.work_dir), arguments.data)


if __name__ == "__main__":
    main()
