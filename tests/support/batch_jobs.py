"""A tiny Llama that reads bytes and chats, made without PyTorch so that jobs start at once."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_byte_model(folder, seed=0):
    folder.mkdir(exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = dict(eos_token="</s>", chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(text))
    config = dict(
        model_type="llama",
        vocab_size=257,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=512,
        eos_token_id=256,
    )
    (folder / "config.json").write_text(json.dumps(config))
    layer = [f"self_attn.{x}_proj" for x in "qkvo"]
    layer += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (32, 32) for name in layer}
    shapes |= {f"model.layers.0.{x}_layernorm": (32,) for x in ("input", "post_attention")}
    shapes |= {"model.embed_tokens": (257, 32), "lm_head": (257, 32), "model.norm": (32,)}
    chance = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": chance.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def read_results(path):
    return [comparable(json.loads(line)) for line in path.read_text().splitlines()]


def comparable(result):
    """What was cached depends on which rows ran before."""
    result.get("usage", {}).pop("cached_tokens", None)
    return result
