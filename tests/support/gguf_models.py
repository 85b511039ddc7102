"""Writes a model of transformers as a GGUF file, doing to it what llama.cpp's converter does.

Tensors get their names from the `gguf` package's table, so that ours is checked against it.
"""

import math
import re

import numpy as np

from tests.support import optional_gguf as gguf
from tests.support.zoo import scratch_folder
from unpad.models.families import ARCHITECTURES

# GGUF's key: config.json's, of which the first that is present counts.
KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions hidden_size",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "moe_latent_size": "moe_latent_size",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size ssm_state_size mamba_d_state linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "num_heads mamba_n_heads mamba_num_heads linear_num_value_heads "
    "time_step_rank",
}
# Families that are stored under another's GGUF type.
STORED_AS = dict(
    mistral="llama",
    mixtral="llama",
    granite="granite",
    olmo2="olmo2",
    glm4_moe_lite="deepseek2",
    gemma4_unified_text="gemma4",
)


def gguf_type(config):
    name = config["model_type"]
    if "moe" in config.get("layers_block_type", ()):
        return "nemotron_h_moe"
    return STORED_AS.get(name) or ARCHITECTURES[name].gguf_types[0]


def write_model(tiny, *, edit=None, quantise=None, fill=None):
    """`edit(metadata, tensors)` may change both. `quantise` is a type for the matrices.

    A tensor that `edit` sets to (raw blocks, type) is written as it is. `fill(writer)` adds more.
    """
    config = tiny.config
    kind = gguf_type(config)
    metadata, tensors = _metadata(kind, config), _tensors(kind, config, tiny.model)
    _add_rope(kind, config, tiny.model, metadata, tensors)
    if kind == "lfm2":
        metadata["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    if edit:
        edit(metadata, tensors)
    path = scratch_folder() / "model.gguf"
    writer = gguf.GGUFWriter(path, kind)
    for key, value in metadata.items():
        writer.add_key_value(f"{kind}.{key}", value, gguf.GGUFValueType.get_type(value))
    if fill:
        fill(writer)
    return write_tensors(writer, tensors, quantise)


def write_tensors(writer, tensors, quantise=None):
    path = writer.path
    for name, values in tensors.items():
        if isinstance(values, tuple):
            dtype = gguf.GGMLQuantizationType[values[1].upper()]
            writer.add_tensor(name, values[0], raw_dtype=dtype)
            continue
        dtype = gguf.GGMLQuantizationType.F32
        if quantise and values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name:
            dtype = gguf.GGMLQuantizationType[quantise.upper()]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(kind, c):
    found = {}
    for key, names in KEYS.items():
        values = [c[name] for name in names.split() if c.get(name) is not None]
        if values:
            found[key] = values[0]
    kinds = c.get("layer_types") or []
    if kind == "gpt2":
        found.setdefault("feed_forward_length", 4 * c["n_embd"])
    if kind in ("mamba", "mamba2", "granitehybrid"):
        found["ssm.inner_size"] = c.get("mamba_expand", c.get("expand")) * c["hidden_size"]
    if kind == "granitehybrid":
        heads = c["num_key_value_heads"]
        found["attention.head_count_kv"] = [heads * (k == "full_attention") for k in kinds]
        found["rope.scaling.finetuned"] = c["position_embedding_type"] == "rope"
    if kind.startswith(("qwen35", "qwen3next")):
        found["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
        found["attention.recurrent_layers"] = [k == "linear_attention" for k in kinds]
    if kind.startswith(("gemma", "olmo2", "muse")) and kinds:
        found["attention.sliding_window_pattern"] = [k == "sliding_attention" for k in kinds]
    if kind == "gemma4":
        whole = next(iter(c["per_layer_config"].values()))
        heads = c["num_key_value_heads"], whole.get("num_key_value_heads", c["num_key_value_heads"])
        found["attention.head_count_kv"] = [heads[k == "full_attention"] for k in kinds]
        for name in ("attention.key_length", "attention.value_length"):
            found[f"{name}_swa"], found[name] = found[name], whole["head_dim"]
        if c["use_double_wide_mlp"]:
            width, shared = c["intermediate_size"], c["num_kv_shared_layers"]
            found["feed_forward_length"] = [width] * (len(kinds) - shared) + [2 * width] * shared
    if kind == "smollm3":
        found["attention.rope_pattern"] = [bool(flag) for flag in c["no_rope_layers"]]
    if kind == "gpt-oss":
        found["expert_feed_forward_length"] = c["intermediate_size"]
    if kind.startswith(("lfm2", "nemotron_h")):
        kinds, heads = kinds or c["layers_block_type"], c["num_key_value_heads"]
        found["attention.head_count_kv"] = [heads * (k == "full_attention") for k in kinds]
    if kind.startswith("nemotron_h"):
        widths = {"mlp": c["intermediate_size"], "moe": c["moe_intermediate_size"]}
        found["feed_forward_length"] = [widths.get(k, 0) for k in kinds]
        found["block_count"] = len(kinds)
        found["ssm.inner_size"] = c["mamba_num_heads"] * c["mamba_head_dim"]
    if kind in ("deepseek2", "nemotron_h_moe"):
        found["expert_weights_norm"] = c["norm_topk_prob"]
    if kind == "deepseek2":
        rank, rotary = c["kv_lora_rank"], c["qk_rope_head_dim"]
        found.setdefault("leading_dense_block_count", 1)
        found["attention.head_count_kv"] = 1
        found["attention.key_length"], found["attention.value_length"] = rank + rotary, rank
        found["attention.key_length_mla"] = c["qk_nope_head_dim"] + rotary
    return found


def _add_rope(kind, c, model, metadata, tensors):
    rope = c.get("rope_parameters")
    if not rope:
        return
    if "full_attention" in rope:
        metadata["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    size = c.get("qk_rope_head_dim") or metadata["attention.key_length"]
    share = rope.get("partial_rotary_factor", 1)
    metadata["rope.freq_base"] = float(rope["rope_theta"])
    metadata["rope.dimension_count"] = size if kind == "gemma4" else int(size * share)
    original = rope.get("original_max_position_embeddings")
    if original and rope["rope_type"] != "llama3":
        metadata["rope.scaling.original_context_length"] = original
    if kind == "mistral3":
        metadata["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
        metadata["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
    if kind == "deepseek2" and "mscale_all_dim" in rope:
        metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    match rope["rope_type"]:
        case "linear" | "yarn":
            metadata["rope.scaling.type"] = rope["rope_type"]
            metadata["rope.scaling.factor"] = float(rope["factor"])
        case "llama3":
            plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
            scaled = model.model.rotary_emb.inv_freq.numpy()
            tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)
        case "proportional":
            rotating = np.arange(size // 2) < int(size * share / 2)
            tensors["rope_freqs.weight"] = np.where(rotating, 1, 1e30).astype(np.float32)
        case "longrope":
            stretch = math.log(c["max_position_embeddings"] / original) / math.log(original)
            metadata["rope.scaling.attn_factor"] = math.sqrt(1 + stretch)
            for length in ("short", "long"):
                tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])


def _tensors(kind, c, model):
    like = "afmoe" if kind == "muse-glimmer" else kind  # which the package does not know yet
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    table = gguf.get_tensor_name_map(architecture, 8)
    found = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if kind.startswith("nemotron_h"):
            name = name.replace("model.", "backbone.")
        for part, values in _parts(kind, c, name, _changed(kind, c, name, tensor.numpy())):
            stored = part if part.startswith("blk.") else table.get_name(part, (".weight", ".bias"))
            found[
                stored or table.get_name(part.removeprefix("transformer."), (".weight", ".bias"))
            ] = values
    assert None not in found
    return found


def _parts(kind, c, name, values):
    """Tensors that are cut in two, or whose names the table does not know as they are."""
    layer = re.search(r"\.(\d+)\.", name)
    block = f"blk.{layer and layer[1]}."
    shared = "_shexp" if c.get("num_local_experts") else ""
    if "experts.gate_up_proj" in name and kind != "gemma4":
        halves = (values[:, ::2], values[:, 1::2]) if kind == "gpt-oss" else np.split(values, 2, 1)
        leaf = "bias" if name.endswith("bias") else "weight"
        names = f"{block}ffn_gate_exps.{leaf}", f"{block}ffn_up_exps.{leaf}"
        return zip(names, halves, strict=True)
    if name.endswith("kv_b_proj.weight"):
        by_head = values.reshape(c["num_attention_heads"], -1, c["kv_lora_rank"])
        keys, values = np.split(by_head, [c["qk_nope_head_dim"]], 1)
        return (f"{block}attn_k_b.weight", keys.swapaxes(1, 2)), (f"{block}attn_v_b.weight", values)
    if name.endswith("in_proj_qkvz.weight"):
        heads, size = c["linear_num_key_heads"], c["linear_key_head_dim"]
        by_head = values.reshape(heads, -1, values.shape[1])
        edges = [size, 2 * size, by_head.shape[1] // 2 + size]
        *qkv, gate = (np.concatenate(part) for part in np.split(by_head, edges, 1))
        return (f"{block}attn_qkv.weight", np.concatenate(qkv)), (f"{block}attn_gate.weight", gate)
    if name.endswith("q_proj.weight") and kind == "muse-glimmer":
        ones = np.ones(c["head_dim"], np.float32)
        norms = {"q": ones * c["qk_scale_factor"], "k": ones}
        return (name, values), *((f"{block}attn_{n}_norm.weight", v) for n, v in norms.items())
    if name.endswith("shared_mlp.input_linear.weight"):
        names = f"{block}ffn_gate{shared}.weight", f"{block}ffn_up{shared}.weight"
        return zip(names, np.split(values, 2), strict=True)
    renamed = {
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "experts.up_proj": "ffn_up_exps.weight",
        "experts.down_proj_bias": "ffn_down_exps.bias",
        "e_score_correction_bias": "exp_probs_b.bias",
        "expert_bias": "exp_probs_b.bias",
        "sinks": "attn_sinks.weight",
        "shared_mlp.output_linear.weight": f"ffn_down{shared}.weight",
        "router.weight": "ffn_gate_inp.weight",
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "dt_bias": "ssm_dt.bias",
    }
    return [
        (next((block + new for old, new in renamed.items() if name.endswith(old)), name), values)
    ]


def _changed(kind, c, name, values):
    permutes = kind.startswith(("llama", "mistral", "granite", "smollm3", "nemotron_h", "muse"))
    if permutes and re.search(r"\.[qk]_proj\.", name):
        values = _swapped(values, (-1, 2, c["head_dim"] // 2), 1)
    if kind == "bloom" and "query_key_value" in name:
        values = _swapped(values, (c["n_head"], 3, -1), 0)
    if kind == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        values = values.T
    if kind == "gpt-oss" and name.endswith("_proj"):
        values = values.swapaxes(1, 2)
    centred = kind.startswith(("gemma3", "qwen35", "qwen3next"))
    if centred and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        values = values + 1
    if kind == "muse-glimmer" and name.endswith("layernorm.weight"):
        values = values + 1
    if name.endswith("A_log"):
        values = -np.exp(values)
    if name.endswith(("conv1d.weight", "conv.conv.weight", "shared_expert_gate.weight")):
        values = values.squeeze()
    if kind.startswith("qwen35") and "linear_attn." in name and ".norm." not in name:
        heads = c["linear_num_value_heads"]
        size = c["linear_value_head_dim"] if re.search("qkv|_z|conv|out_proj", name) else 1
        rows = (values.T if "out_proj" in name else values).copy()
        tail = rows[-heads * size :]
        tail[:] = _swapped(tail, (c["linear_num_key_heads"], -1, size), 0).copy()
        values = rows.T if "out_proj" in name else rows
    if kind.startswith(("mamba2", "granitehybrid", "nemotron_h")):
        if name.endswith(("A_log", ".D")):
            values = values[:, None]
        if name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
            values = values.reshape(c.get("n_groups") or c["mamba_n_groups"], -1)
    return values


def _swapped(values, shape, axis):
    """With the rows seen in this shape, and one of its axes swapped with the next."""
    return values[np.arange(len(values)).reshape(shape).swapaxes(axis, axis + 1).ravel()]
