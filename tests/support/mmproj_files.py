"""Writes a model of the vision zoo as llama.cpp's converter does: a GGUF model and an mmproj file.

Tensors get their names from the `gguf` package's table, so that ours is checked against it.
"""

import re
from functools import cache
from types import SimpleNamespace

import gguf

from tests.support.gguf_models import write_model, write_tensors
from tests.support.gguf_tokenizer import add_tokenizer
from tests.support.vision_zoo import FAMILIES, seeing

PROJECTORS = dict(idefics3="idefics3", gemma3="gemma3", gemma4="gemma4v", gemma4_unified="gemma4uv")
SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


@cache
def gguf_pair(name):
    """The model's file, with mmproj-F32.gguf beside it."""
    path = write_text_model(name)
    write_mmproj(name, path.with_name("mmproj-F32.gguf"))
    return path


def write_text_model(name, title=None):
    tiny = seeing(name)
    config, tensors = tiny.config["text_config"], {}
    for key, tensor in tiny.model.state_dict().items():
        if match := re.fullmatch(r"model\.(?:language|text)_model\.(.+)|lm_head.+", key):
            tensors[f"model.{match[1]}" if match[1] else key] = tensor
    model = SimpleNamespace(state_dict=lambda: tensors, config=tiny.model.config)

    def edit(metadata, tensors):
        if sections := config["rope_parameters"].get("mrope_section"):
            metadata["rope.dimension_sections"] = [*sections, 0]
        if deep := tiny.config["vision_config"].get("deepstack_visual_indexes"):
            metadata["n_deepstack_layers"] = len(deep)

    def fill(writer):
        add_tokenizer(writer, tiny.folder, "gpt-2")
        if title:
            writer.add_name(title)

    return write_model(SimpleNamespace(config=config, model=model), edit=edit, fill=fill)


def write_mmproj(name, path, *, title=None, edit=None, quantise=None):
    """`edit(metadata, tensors)` may change both."""
    tiny = seeing(name)
    metadata, tensors = _metadata(tiny.config, FAMILIES[name].processor), dict(_tensors(tiny))
    if edit:
        edit(metadata, tensors)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    if title:
        writer.add_name(title)
    for key, value in metadata.items():
        writer.add_key_value(f"clip.vision.{key}", value, gguf.GGUFValueType.get_type(value))
    return write_tensors(writer, tensors, quantise)


def _metadata(config, processor):
    c, kind = config["vision_config"], config["model_type"]
    found = {
        "projector_type": PROJECTORS.get(kind, "qwen3vl_merger"),
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": c.get("image_size", 224),
        "patch_size": c["patch_size"],
        "embedding_length": c.get("mm_embed_dim") or c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size", 0),
        "block_count": c.get("depth") or c.get("num_hidden_layers", 0),
        "attention.head_count": c.get("num_heads") or c.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [float(it) for it in processor["image_mean"]],
        "image_std": [float(it) for it in processor["image_std"]],
    }
    if kind == "idefics3":
        found["preproc_image_size"] = processor["size"]["longest_edge"]
    if kind in ("idefics3", "gemma3"):
        found["projector.scale_factor"] = 2
    if kind.startswith("qwen"):
        found["image_size"] = int(c["num_position_embeddings"] ** 0.5) * c["patch_size"]
        found["spatial_merge_size"] = c["spatial_merge_size"]
        found["image_min_pixels"] = processor["size"]["shortest_edge"]
        found["image_max_pixels"] = processor["size"]["longest_edge"]
    return found


def _tensors(tiny):
    table, c = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), tiny.config["vision_config"]
    for name, tensor in tiny.model.state_dict().items():
        if re.match(r"model\.(language|text)_model|lm_head", name):
            continue
        values = tensor.numpy().reshape(tensor.shape or 1)
        if name.endswith("patch_embed.proj.weight"):
            yield "v.patch_embd.weight", values[:, :, 0]
            yield "v.patch_embd.weight.1", values[:, :, 1]
            continue
        if name.endswith("input_proj.weight"):
            size = c["patch_size"]
            values = values.reshape(-1, size, size, 3).transpose(0, 3, 1, 2)
        if re.search(r"patch_dense\.weight|patch_ln1", name):
            values = (
                values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
            )
        if name.endswith("pos_embedding"):
            values = values.swapaxes(0, 1)
        if "soft_emb_norm" in name:
            values = values + 1
        if deep := re.search(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            yield f"v.deepstack.{c['deepstack_visual_indexes'][int(deep[1])]}.{deep[2]}", values
            continue
        name = _respelled(tiny.config["model_type"], name)
        stored = name if name.startswith(("v.", "mm.")) else table.get_name(name, SUFFIXES)
        assert stored, name
        yield stored, values


def _respelled(kind, name):
    """As the converter does before it asks the table."""
    changes = {
        r"^model\.visual\.merger\.linear_fc1": "mm.0",
        r"^model\.visual\.merger\.linear_fc2": "mm.2",
        r"^model\.visual\.merger\.norm": "v.post_ln",
        r"^model\.visual": "visual",
        r"_weight$|\.linear\.weight$": ".weight",
        r"_table$": "_table.weight",
    }
    if kind == "gemma3":
        changes[r"^model\.vision_tower(\.vision_model)?"] = "vision_tower.vision_model"
        changes[r"^model\."] = ""
    if kind == "gemma4":
        changes[r"^model\.vision_tower\.encoder"] = "vision_model.model"
    if kind == "gemma4_unified":
        changes[r".*\.patch_dense"], changes[r".*\.patch_ln"] = "v.patch_embd", "v.patch_norm."
        changes[r".*\.pos_norm"] = "v.patch_norm.3"
        changes[r".*\.pos_embedding"] = "v.position_embd.weight"
        changes[r"multimodal_embedder\."] = ""
    for pattern, new in changes.items():
        name = re.sub(pattern, new, name)
    return name
