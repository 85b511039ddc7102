"""Tiny checkpoints made by transformers, and runs of the trainer inside the test's process."""

import json
import random

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from unpad.training.config import TrainConfig
from unpad.training.run import train

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["unhappy", "un", "happy", "the", "cat", "sat", "on", "a", "mat", "dog", "ran"]
VOCAB_SIZE = 320
_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
CONFIGS = {
    "llama": _SMALL | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "mamba": _SMALL | {"state_size": 8},
    "mamba2": _SMALL | {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1}
    | {"chunk_size": 16},
}  # fmt: skip


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS[kind] | changes)


def save_tokenizer(folder, *, sentencepiece=False, template=CHATML):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(10, 127)]
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([*WORDS, " ".join(WORDS)], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, kind, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind, **changes))
    with torch.no_grad():
        for parameter in model.parameters():  # ones and zeros would hide a misplaced vector
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def id_rows(lengths):
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(4, 40), k=length)} for length in lengths]


def pair_rows(count):
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(2 * count))
    return [{"prompt": next(texts), "completion": f" {next(texts)}"} for _ in range(count)]


def preference_rows(count):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": " dog" * (2 + at % 3)}
        for at, row in enumerate(pair_rows(count))
    ]


class Listener:
    def __init__(self, stop_after=None):
        self.messages, self.entries, self._stop_after = [], [], stop_after

    def tell(self, message):
        self.messages.append(message)

    def measured(self, entry, steps):
        self.entries.append(entry)

    def wants_to_stop(self):
        return bool(self.entries) and self.entries[-1]["step"] == self._stop_after

    def series(self, name):
        return [entry[name] for entry in self.entries if name in entry]


def run(model, data, out, *, stop_after=None, **options):
    listener = Listener(stop_after)
    usual = {"threads": 1, "device": "cpu", "learning_rate": 3e-3}
    listener.summary = train(TrainConfig(str(model), (data,), out, **usual | options), listener)
    return listener


def weights(folder):
    return load_file(folder / "model.safetensors")


def metrics(folder):
    """Without timings."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in lines]
