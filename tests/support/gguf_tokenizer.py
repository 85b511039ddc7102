"""Writes a folder's byte-level BPE tokenizer into a GGUF file, as llama.cpp's converter does."""

import json
from pathlib import Path

import gguf


def _load(path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre: str):
    tokenizer = _load(folder / "tokenizer.json")
    settings = _load(folder / "tokenizer_config.json")
    config = _load(folder / "config.json")

    kinds = dict.fromkeys(tokenizer["model"]["vocab"].values(), gguf.TokenType.NORMAL)
    ids = dict(tokenizer["model"]["vocab"])
    for added in tokenizer["added_tokens"]:
        text = added["content"]
        control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        kinds[added["id"]] = gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
        ids[text] = added["id"]
    texts = {id_: text for text, id_ in ids.items()}
    size = max(config.get("vocab_size", 0), max(texts) + 1)
    merges = tokenizer["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([kinds.get(id_, gguf.TokenType.UNUSED) for id_ in range(size)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])

    for role in ("bos", "eos", "unk", "pad"):
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        id_ = ids.get(text, config.get(f"{role}_token_id"))
        if isinstance(id_, int):
            getattr(writer, f"add_{role}_token_id")(id_)
    for role in ("bos", "eos"):
        if isinstance(adds := settings.get(f"add_{role}_token"), bool):
            getattr(writer, f"add_add_{role}_token")(adds)

    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
    if template:
        writer.add_chat_template(template)
