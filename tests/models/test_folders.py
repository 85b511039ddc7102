"""The ways in which published folders store a model, and spell its config."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import unpad
from tests.support.encoder_zoo import ENCODER_DECODERS, ENCODERS, WHISPER
from tests.support.zoo import GEMMA, ZOO, build, scratch_folder, tiny, variant
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.frontend.planning import plan_engine
from unpad.models import load_model
from unpad.models.families import ARCHITECTURES


def renaming(change):
    def rename(tensors):
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)

    return rename


def setting(*removed, **values):
    def change(config):
        for key in removed:
            del config[key]
        config.update(values)

    return change


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", dict(attention_bias=True, mlp_bias=True, hidden_act="gelu", head_dim=24)),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, n_inner=50, tie_word_embeddings=False)),
        ("mamba", dict(use_bias=True, use_conv_bias=False, conv_kernel=2)),
        ("mistral", dict(sliding_window=None)),
        ("qwen2", dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)),
        ("qwen3", dict(attention_bias=True, use_sliding_window=False, sliding_window=9)),
        (
            "qwen3_moe",
            dict(
                norm_topk_prob=False, mlp_only_layers=[0], use_sliding_window=True, sliding_window=9
            ),
        ),
        ("qwen3_moe", dict(decoder_sparse_step=2, num_experts_per_tok=7)),
        ("qwen3_5", dict(attention_bias=True, linear_num_key_heads=6, linear_conv_kernel_dim=2)),
        ("bloom", dict(apply_residual_connection_post_layernorm=True)),
        ("gemma3", dict(query_pre_attn_scalar=40, attention_bias=True, tie_word_embeddings=False)),
        ("gemma4", dict(attention_k_eq_v=True, global_head_dim=512, attention_bias=True)),
        ("granite", dict(mamba_proj_bias=True, mamba_conv_bias=False, time_step_limit=(0.3, 0.9))),
    ],
)
def test_options_that_the_zoo_leaves_out(name, changes):
    variant(name, **changes).check(length=50)


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("bloom", setting("hidden_size", "n_head", n_embed=96, num_attention_heads=6)),
        ("granite", setting(layer_types=["mamba", "attention"], position_embedding_type="nope")),
        (
            "gemma4",
            setting("per_layer_config", global_head_dim=32, use_bidirectional_attention="vision"),
        ),
        (
            "gemma4_moe",
            setting("per_layer_config", global_head_dim=32, num_global_key_value_heads=1),
        ),
        (
            "gemma3",
            setting(
                "layer_types",
                "rope_parameters",
                "tie_word_embeddings",
                "hidden_activation",
                sliding_window_pattern=2,
            ),
        ),
        ("qwen2", setting("layer_types", sliding_window=9, max_window_layers=0)),
        ("phi3", setting(auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})),
        ("qwen3_5", setting(attn_output_gate=True, mlp_only_layers=[], mtp_num_hidden_layers=1)),
    ],
)
def test_configs_as_they_are_published(name, respell):
    tiny(name).edited(respell).check(length=50)


@pytest.mark.parametrize(
    ("name", "outer", "rename"),
    [
        ("qwen3_5", "qwen3_5", lambda n: n.replace("model.", "model.language_model.", 1)),
        ("qwen3_5_moe", "qwen3_5_moe", lambda n: n),
        ("gemma4", "gemma4", lambda n: n.replace("model.", "model.language_model.", 1)),
        ("gemma3", "gemma3", lambda n: f"language_model.{n}"),
        ("mistral", "mistral3", lambda n: f"language_model.{n}"),
        ("ministral3", "mistral3", lambda n: f"language_model.{n}"),
    ],
)
def test_a_multimodal_checkpoint_loads_its_text_model_and_says_so(name, outer, rename, caplog):
    def wrap(config):
        text = dict(config)
        config.clear()
        config.update(
            model_type=outer, text_config=text, vision_config={}, tie_word_embeddings=True
        )

    def add_other_parts(tensors):
        renaming(rename)(tensors)
        tensors["model.visual.norm.weight"] = tensors["mtp.norm.weight"] = np.ones(3, np.float32)

    with caplog.at_level(logging.WARNING, "unpad"):
        tiny(name).edited(wrap, add_other_parts).check(length=50)
    assert "multimodal" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_moe", "granite"])
@pytest.mark.parametrize("original", [True, False])
def test_sharded_folders_with_experts_joined_or_apart(name, original):
    folder = scratch_folder()
    tiny(name).model.save_pretrained(folder, max_shard_size="100KB", save_original_format=original)
    assert len(list(folder.glob("*.safetensors"))) > 2
    tiny(name).check(folder, length=50)


@pytest.mark.parametrize("name", ["bloom", "gpt2", "qwen3"])
def test_a_model_saved_without_its_head(name):
    tiny(name).edited(tensors=renaming(lambda n: n.partition(".")[2])).check(length=20)


def test_gemma_4_under_its_other_name():
    build("gemma4_unified_text", **GEMMA, global_head_dim=32, attention_k_eq_v=True).check()


def test_a_tied_pair_may_be_stored_under_either_name():
    as_head = renaming(lambda name: name.replace("model.embed_tokens", "lm_head"))
    tiny("qwen3").edited(tensors=as_head).check(length=20)


def test_a_head_with_values_of_its_own_is_not_tied():
    tiny("llama").edited(setting(tie_word_embeddings=True)).check(length=20)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("qwen3_5", "model.layers.2.linear_attn.A_log"),
        ("qwen3_moe", "model.layers.1.mlp.experts.4.up_proj.weight"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(name, tensor):
    with pytest.raises(CheckpointError, match=f"lacks the tensor {tensor}"):
        tiny(name).edited(tensors=lambda tensors: tensors.pop(tensor)).llm()
    with pytest.raises(CheckpointError, match=f"{tensor} has shape"):
        tiny(name).edited(tensors=lambda t: t.update({tensor: t[tensor][1:]})).llm()


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("llama", "model_type", "rwkv", "rwkv"),
        ("llama", "hidden_act", "mish", "mish"),
        ("llama", "partial_rotary_factor", 0.5, None),
        ("llama", "is_causal", False, None),
        ("llama", "per_layer_config", {"1": {"head_dim": 8}}, None),
        ("llama", "quantization_config", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gpt2", "add_cross_attention", True, None),
        ("mistral", "layer_types", ["full_attention"] * 2, None),
        ("qwen3", "layer_types", ["full_attention", "chunked_attention"], "chunked_attention"),
        ("qwen3_5", "attn_output_gate", False, None),
        ("qwen3_5_moe", "norm_topk_prob", False, None),
        ("phi3", "lm_head_bias", True, None),
        ("gemma3", "attn_logit_softcapping", 50.0, None),
        ("gemma3", "use_bidirectional_attention", True, None),
        ("gemma4", "use_bidirectional_attention", "all", None),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 8}}, "sliding_window"),
        ("granite", "position_embedding_type", "alibi", None),
    ],
)
def test_unsupported_options_are_refused_by_name(name, key, value, named):
    with pytest.raises(UnsupportedError, match=named or key):
        unpad.LLM(tiny(name).edited(setting(**{key: value})).folder)


@pytest.mark.parametrize("name", ZOO)
def test_a_wrong_or_absurd_value_is_planned_for_or_gets_our_error(name):
    checkpoint = open_checkpoint(tiny(name).folder)
    sound = [node.op for node in load_model(checkpoint).graph.nodes]
    for key in checkpoint.config:
        for value in (None, 0, -1, 2**24, 10**400, float("nan"), "x", True, [[]], {"a": 1}):
            try:
                model = load_model(replace(checkpoint, config={**checkpoint.config, key: value}))
                if [node.op for node in model.graph.nodes] != sound:
                    plan_engine(model, EngineConfig(threads=1))
            except UnpadError:
                continue
            except Exception as error:
                pytest.fail(f"{key} = {value!r:.20}: {error!r}")


def test_every_family_has_an_entry_in_the_zoo():
    files = {name: item.build.__module__ for name, item in ARCHITECTURES.items()}
    entries = *ZOO.values(), *ENCODERS.values(), *ENCODER_DECODERS.values(), WHISPER
    assert {files[model_type] for model_type, _ in entries} == set(files.values())
