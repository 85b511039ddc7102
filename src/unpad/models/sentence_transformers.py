"""Reads the files in which sentence-transformers describes a model's pooling and prompts."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import read_json, read_json_value
from unpad.checkpoint.layout import choose_safetensors
from unpad.checkpoint.safetensors import read_safetensors
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Weight
from unpad.models import weights
from unpad.models.config import MAX_SIZE, Config
from unpad.models.pooling import ACTIVATIONS, Dense, DenseSpec, Mode, PoolingHead, normalise
from unpad.models.weights import WeightSource

# Older files have a flag for each mode, and join the results in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def read_pooling(checkpoint: Checkpoint, width: int, *, random_weights: bool) -> PoolingHead | None:
    """None if the folder lists no module after the model. `width` is the hidden state's."""
    modules = [it for it in _modules(checkpoint) if it[0] not in ("Transformer", "Dropout")]
    if not modules:
        return None
    (kind, folder), *later = modules
    if kind != "Pooling":
        raise _unsupported(checkpoint, kind)
    pooling = Config(read_json(folder / "config.json"))
    modes = _modes(pooling)
    head = PoolingHead("embed", width * len(modes), modes)
    for kind, folder in later:
        if kind == "Normalize":
            head = replace(head, layers=(*head.layers, normalise))
        elif kind == "Dense":
            dense = _dense(folder, head.width, random_weights)
            head = replace(head, layers=(*head.layers, dense), width=dense.weight.rows)
        else:
            raise _unsupported(checkpoint, kind)
    return replace(head, pools_prompt=pooling.flag("include_prompt", True))


def with_text_settings(head: PoolingHead, folder: Path) -> PoolingHead:
    """Adds the maximum length, lower-casing and the prompts."""
    model = _optional(folder / "sentence_bert_config.json")
    longest = _optional(folder / "tokenizer_config.json").get("model_max_length")
    if type(longest) is not int or not 0 < longest < MAX_SIZE:  # "no limit" is written as 1e30
        longest = MAX_SIZE
    settings = _optional(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in settings.section("prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.error("prompts", "an object of strings")
    if (default := settings.get("default_prompt_name")) not in (None, *prompts):
        raise settings.error("default_prompt_name", "the name of one of the prompts")
    return replace(
        head,
        max_tokens=model.size("max_seq_length", longest),
        lower_case=model.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
    )


def _modules(checkpoint: Checkpoint) -> list[tuple[str, Path]]:
    """Each module's class name and folder."""
    path = checkpoint.path / "modules.json"
    if checkpoint.format == "gguf" or not path.exists():
        return []
    listed = read_json_value(path)
    if not isinstance(listed, list) or not all(map(_is_module, listed)):
        raise CheckpointError(f"{path} must list modules, each with a type and a folder's name")
    return [(it["type"].rpartition(".")[2], checkpoint.path / it["path"]) for it in listed]


def _is_module(entry: Any) -> bool:
    match entry:
        case {"type": str(), "path": str(name)}:
            return name == Path(name).name and name != ".." and "\0" not in name
    return False


def _modes(pooling: Config) -> tuple[Mode, ...]:
    flagged = [it for key, it in _MODE_FLAGS.items() if pooling.flag(f"pooling_mode_{key}", False)]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    return tuple(
        pooling.changed(pooling_mode=modes).choices("pooling_mode", len(modes), get_args(Mode))
    )


def _dense(folder: Path, inputs: int, random_weights: bool) -> Dense:
    c = Config(read_json(folder / "config.json"))
    c.require("use_residual", False)
    for key in ("module_input_name", "module_output_name"):
        c.require(key, "sentence_embedding")
    activation = str(c.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise UnsupportedError(f"{folder} has the activation {activation:.80}, which unpad lacks")
    spec = DenseSpec("linear", inputs, c.size("out_features"), activation, c.flag("bias", True))
    return spec.find(weights.random if random_weights else partial(_dense_weight, folder))


def _dense_weight(folder: Path, weight: Weight) -> WeightSource:
    name = choose_safetensors(str(folder), [path.name for path in folder.iterdir()])
    tensor = read_safetensors(folder / name).get(weight.name)
    if tensor is None or tensor.shape != weight.shape or tensor.dtype not in weights.QUANTISABLE:
        raise CheckpointError(f"{folder} lacks {weight.name}, as {list(weight.shape)} floats")
    return weights.stored(weight, tensor, transposed=False)


def _optional(path: Path) -> Config:
    return Config(read_json(path) if path.exists() else {})


def _unsupported(checkpoint: Checkpoint, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.name} has the sentence-transformers module {kind:.80} in a place where unpad "
        "runs only Pooling, and then Dense and Normalize"
    )
