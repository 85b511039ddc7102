"""Every architecture from a GGUF file, in each of the layouts that converters have written."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

import unpad
from tests.support.gguf_models import write_model
from tests.support.zoo import ZOO, model_class, random_ids, tiny, variant
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.models import load_model


def fuse(tensors, fused, *parts, axis=0):
    for name in [name for name in tensors if f".{parts[-1]}." in name]:
        pieces = [tensors.pop(name.replace(parts[-1], part)) for part in parts]
        tensors[name.replace(parts[-1], fused)] = np.concatenate(pieces, axis)


@pytest.mark.parametrize("name", ZOO)
def test_logits_match_transformers(name):
    tiny(name).check(write_model(tiny(name)))


@pytest.mark.parametrize("name", ZOO)
def test_weights_and_config_for_saving_make_the_same_model_in_transformers(name):
    import torch
    import transformers

    model = load_model(open_checkpoint(write_model(tiny(name))), for_saving=True)
    config = transformers.AutoConfig.for_model(**{**model.config, "pad_token_id": None})
    rebuilt = model_class(config.model_type).from_config(config).eval()
    weights = {w.name: torch.tensor(source.to_float32()) for w, source in model.weights.items()}
    report = rebuilt.load_state_dict(weights, strict=False)
    assert not report.unexpected_keys and set(report.missing_keys) <= {"lm_head.weight"}
    ids = random_ids(50)
    with torch.no_grad():
        logits = rebuilt(torch.tensor([ids]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits, tiny(name).logits(ids), atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_moe", "bloom"])
def test_a_quantised_file_has_the_bits_of_quantising_at_load(name):
    ids = random_ids(40)
    with (
        unpad.LLM(write_model(tiny(name), quantise="q8_0"), kv_dtype="float32") as stored,
        tiny(name).llm(quant="q8_0") as at_load,
    ):
        assert np.array_equal(stored.logits(ids), at_load.logits(ids))


def test_fused_tensors_are_split():
    def fuse_delta_net(metadata, tensors):
        fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)

    def fuse_attention(metadata, tensors):
        fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")

    tiny("qwen3_5_moe").check(write_model(tiny("qwen3_5_moe"), edit=fuse_delta_net))
    for name in ("llama", "qwen2"):
        tiny(name).check(write_model(tiny(name), edit=fuse_attention))


def test_mixtral_with_a_tensor_for_each_expert():
    def separate(metadata, tensors):
        for name in [name for name in tensors if "_exps." in name]:
            for expert, values in enumerate(tensors.pop(name)):
                tensors[name.replace("_exps.", f".{expert}.")] = values

    tiny("mixtral").check(write_model(tiny("mixtral"), edit=separate))


def test_qwen3_next_with_its_projection_whole():
    weights = tiny("qwen3_next").model.state_dict()

    def keep_whole(metadata, tensors):
        for n in (0, 2):
            del tensors[f"blk.{n}.attn_qkv.weight"], tensors[f"blk.{n}.attn_gate.weight"]
            whole = weights[f"model.layers.{n}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{n}.ssm_in.weight"] = whole.numpy()

    tiny("qwen3_next").check(write_model(tiny("qwen3_next"), edit=keep_whole))


@pytest.mark.parametrize("also_split", [False, True])
def test_deepseek_with_kv_b_whole(also_split):
    weights = tiny("deepseek_v3").model.state_dict()

    def keep_whole(metadata, tensors):
        for name in ("attention.key_length", "attention.value_length"):
            metadata[name] = metadata.pop(f"{name}_mla")
        for n in range(2):
            whole = weights[f"model.layers.{n}.self_attn.kv_b_proj.weight"]
            tensors[f"blk.{n}.attn_kv_b.weight"] = whole.numpy()
            if not also_split:
                del tensors[f"blk.{n}.attn_k_b.weight"], tensors[f"blk.{n}.attn_v_b.weight"]

    tiny("deepseek_v3").check(write_model(tiny("deepseek_v3"), edit=keep_whole))


@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe_lite", "qwen3_next"])
def test_matrices_that_the_converter_cuts_up_stay_quantised(name):
    path = write_model(tiny(name), quantise="q8_0")
    checkpoint = open_checkpoint(path)
    stored = sum(prod(it.shape) for it in checkpoint.tensors.values() if it.dtype == "q8_0")
    sources = load_model(checkpoint).weights.values()
    assert sum(prod(it.weight.shape) for it in sources if it.dtype == "q8_0") == stored > 0


def test_deepseek_v2_is_refused():
    def drop_biases(metadata, tensors):
        del tensors["blk.1.exp_probs_b.bias"]

    with pytest.raises(UnsupportedError, match="DeepSeek-V2"):
        unpad.LLM(write_model(tiny("deepseek_v3"), edit=drop_biases))


def test_muse_glimmer_with_trained_head_norms_runs_but_cannot_be_saved():
    def change(metadata, tensors):
        # The scores stay as they are, since the second layer has no RoPE.
        factors = np.linspace(0.5, 2, 16, dtype=np.float32)
        tensors["blk.1.attn_q_norm.weight"] *= factors
        tensors["blk.1.attn_k_norm.weight"] /= factors

    path = write_model(tiny("muse_glimmer"), edit=change)
    tiny("muse_glimmer").check(path)
    with pytest.raises(UnsupportedError, match="attn_q_norm"):
        load_model(open_checkpoint(path), for_saving=True)


@pytest.mark.parametrize(
    "changes", [dict(moe_latent_size=24), dict(layers_block_type=["mlp", "linear_attention"])]
)
def test_nemotron_with_latent_experts_or_none(changes):
    model = variant("nemotron_h", **changes)
    model.check(write_model(model))


@pytest.mark.parametrize("name", ["glm4_moe_lite", "nemotron_h"])
def test_a_head_that_is_not_run_is_left_out_silently(name, caplog):
    def add_mtp_head(metadata, tensors):
        tensors[f"blk.{metadata['block_count']}.nextn.enorm.weight"] = np.ones(96, np.float32)
        metadata["block_count"] += 1
        metadata["nextn_predict_layers"] = 1
        for value in metadata.values():
            if isinstance(value, list):
                value.append(2)

    tiny(name).check(write_model(tiny(name), edit=add_mtp_head), length=40)
    assert "MTP" not in caplog.text


@pytest.mark.parametrize("stored", [True, False])
def test_a_multi_token_prediction_head_is_left_out(stored):
    def add_mtp_head(metadata, tensors):
        metadata["block_count"] += 1
        metadata["nextn_predict_layers"] = 1
        metadata["attention.recurrent_layers"].append(False)
        if stored:
            tensors |= {
                n.replace("blk.1.", "blk.3."): t for n, t in tensors.items() if "blk.1." in n
            }
            tensors["blk.3.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)

    tiny("qwen3_5").check(write_model(tiny("qwen3_5"), edit=add_mtp_head))


def test_gemma_4_may_keep_the_keys_of_layers_that_share():
    def keep(metadata, tensors):
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            tensors[f"blk.3.{name}.weight"] = tensors[f"blk.1.{name}.weight"]

    tiny("gemma4").check(write_model(tiny("gemma4"), edit=keep))


def test_layer_patterns_follow_from_the_type_where_the_file_has_none():
    for name, layers, key in (
        ("gemma3", 6, "attention.sliding_window_pattern"),
        ("qwen3_5", 4, "attention.recurrent_layers"),
        ("olmo3", 4, "attention.sliding_window_pattern"),
    ):
        model = variant(name, num_hidden_layers=layers, layer_types=None)
        model.check(
            write_model(model, edit=lambda metadata, _, key=key: metadata.pop(key)), length=60
        )


def test_granite_without_experts_and_with_rope():
    model = variant("granite", num_local_experts=0, position_embedding_type="rope")
    model.check()
    model.check(write_model(model))


def test_dense_granite_without_biases():
    model = variant("granite_dense", mlp_bias=False, tie_word_embeddings=True)
    model.check()
    model.check(write_model(model))


def test_dense_granite_may_have_gate_and_up_of_different_types():
    checkpoint = open_checkpoint(write_model(variant("granite_dense", mlp_bias=False)))
    up = replace(checkpoint.tensors["blk.1.ffn_up.weight"], dtype="f16")
    model = load_model(replace(checkpoint, tensors={**checkpoint.tensors, up.name: up}))
    types = {weight.name: source.dtype for weight, source in model.weights.items()}
    assert [types[f"model.layers.1.mlp.{n}_proj.weight"] for n in ("gate", "up")] == ["f32", "f16"]


def test_the_head_is_tied_only_if_the_file_has_none():
    path = write_model(tiny("llama"), edit=lambda _, tensors: tensors.pop("output.weight"))
    assert load_model(open_checkpoint(path)).config["tie_word_embeddings"]
    assert not load_model(open_checkpoint(write_model(tiny("llama")))).config["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "blk.1.ffn_up.weight"),
        ("qwen3_moe", "blk.1.ffn_up_exps.weight"),
        ("granite", "blk.0.ffn_gate_shexp.weight"),
        ("qwen3_5", "blk.2.ssm_a"),
        ("gpt_oss", "blk.1.ffn_up_exps.bias"),
        ("deepseek_v3", "blk.1.attn_v_b.weight"),
    ],
)
def test_a_missing_tensor_is_named(name, tensor):
    path = write_model(tiny(name), edit=lambda _, tensors: tensors.pop(tensor))
    with pytest.raises(CheckpointError, match=f"lacks the tensor {tensor}"):
        unpad.LLM(path)


def test_a_tensor_that_would_go_unused_is_named():
    extra = {"blk.0.attn_sinks.weight": np.ones(6, np.float32)}
    with pytest.raises(UnsupportedError, match=r"blk\.0\.attn_sinks"):
        unpad.LLM(write_model(tiny("qwen3_5"), edit=lambda _, tensors: tensors.update(extra)))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ministral3", "expert_count", 8),
        ("llama", "rope.dimension_count", 8),
        ("qwen3", "attention.causal", False),
        ("qwen3_moe", "expert_gating_func", 2),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("mamba", "ssm.dt_b_c_rms", True),
        ("mixtral", "expert_gating_func", 2),
        ("deepseek_v3", "expert_gating_func", 1),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("lfm2", "attention.sliding_window", 8),
    ],
)
def test_unsupported_metadata_is_refused_by_name(name, key, value):
    path = write_model(tiny(name), edit=lambda metadata, _: metadata.update({key: value}))
    with pytest.raises(UnsupportedError, match=key):
        unpad.LLM(path)


@pytest.mark.parametrize("name", ZOO)
def test_wrong_metadata_loads_or_gets_our_error(name):
    checkpoint = open_checkpoint(write_model(tiny(name)))
    for key in checkpoint.config:
        for value in (None, 0, 1, -1, 2**32 - 1, float("nan"), "x", np.arange(3), np.ones(2)):
            try:
                load_model(replace(checkpoint, config={**checkpoint.config, key: value}))
            except UnpadError:
                continue
            except Exception as error:
                pytest.fail(f"{key} = {value!r}: {error!r}")
