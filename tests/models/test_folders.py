"""The ways in which published folders store a model, and spell its config."""

from dataclasses import replace

import numpy as np
import pytest

import unpad
from tests.support.encoder_zoo import ENCODER_DECODERS, ENCODERS, WHISPER
from tests.support.gguf_models import write_model
from tests.support.zoo import GEMMA, LLAMA, YARN, ZOO, Tiny, build, scratch_folder, tiny, variant
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.errors import CheckpointError, UnpadError, UnsupportedError
from unpad.frontend.planning import plan_engine
from unpad.models import load_model
from unpad.models.families import ARCHITECTURES

OLD_YARN = dict(type="yarn", factor=16.0, original_max_position_embeddings=64)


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
        ("mixtral", dict(sliding_window=9, num_experts_per_tok=1)),
        ("smollm3", dict(use_sliding_window=True, sliding_window=9, attention_bias=True)),
        ("qwen3_next", dict(norm_topk_prob=False, linear_num_key_heads=6)),
        ("muse_glimmer", dict(layer_rope_theta=[0, 1e4], post_norm_eps=0.1, attention_bias=True)),
        ("muse_glimmer", dict(num_hidden_layers=5, layer_types=None, layer_rope_theta=None)),
        ("gpt_oss", dict(swiglu_limit=0.8, swiglu_alpha=0.6, attention_bias=False)),
        ("nemotron_h", dict(moe_latent_size=24, mlp_bias=True, norm_topk_prob=False)),
        ("nemotron_h", dict(use_bias=True, use_conv_bias=False, time_step_limit=(0.3, 0.9))),
        ("lfm2", dict(conv_bias=True, conv_L_cache=5, block_ffn_dim_multiplier=1.3)),
        ("lfm2", dict(block_auto_adjust_ff_dim=False, tie_word_embeddings=False)),
        ("lfm2_moe", dict(use_expert_bias=False, norm_topk_prob=False, routed_scaling_factor=1.4)),
        ("deepseek_v3", dict(q_lora_rank=None, rope_interleave=False, attention_bias=True)),
        ("deepseek_v3", dict(rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.4))),
        ("glm4_moe_lite", dict(mlp_layer_types=["sparse", "dense"], attention_bias=True)),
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
        ("mixtral", setting("rope_parameters")),
        ("smollm3", setting("rope_parameters", "no_rope_layers", "layer_types")),
        ("olmo3", setting("rope_parameters", rope_scaling=OLD_YARN, rope_theta=500)),
        ("olmo3", setting(rope_parameters=YARN)),
        (
            "gpt_oss",
            setting(
                "rope_parameters",
                "swiglu_alpha",
                "layer_types",
                rope_scaling=dict(OLD_YARN, truncate=False),
                rope_theta=500,
            ),
        ),
        (
            "nemotron_h",
            setting(
                "layers_block_type",
                hybrid_override_pattern="ME*-",
                auto_map={"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
            ),
        ),
        (
            "nemotron_h",
            setting(
                "ssm_state_size",
                "n_groups",
                layers_block_type=["mamba", "moe", "attention", "mlp"],
                mamba_state_dim=6,
                mamba_num_groups=2,
            ),
        ),
        (
            "lfm2",
            setting(
                "layer_types",
                "intermediate_size",
                "rope_parameters",
                "tie_word_embeddings",
                full_attn_idxs=[1],
                block_ff_dim=168,
                tie_embedding=True,
            ),
        ),
        (
            "deepseek_v3",
            setting(
                "rope_parameters",
                "rope_interleave",
                rope_scaling=dict(OLD_YARN, mscale=0.7, mscale_all_dim=0.7),
                rope_theta=500,
                topk_method="noaux_tc",
                auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
            ),
        ),
        ("glm4_moe_lite", setting("mlp_layer_types", first_k_dense_replace=1)),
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
def test_a_multimodal_checkpoint_without_a_usable_tower_loads_its_text_model(name, outer, rename):
    def wrap(config):
        text = dict(config)
        config.clear()
        config.update(
            model_type=outer, text_config=text, vision_config={}, tie_word_embeddings=True
        )

    def add_other_parts(tensors):
        renaming(rename)(tensors)
        tensors["model.visual.norm.weight"] = tensors["mtp.norm.weight"] = np.ones(3, np.float32)

    edited = tiny(name).edited(wrap, add_other_parts)
    edited.check(length=50)
    with pytest.raises(UnsupportedError, match="cannot take images"):
        load_model(open_checkpoint(edited.folder)).require_vision()


@pytest.mark.parametrize("name", ["qwen3_moe", "granite", "mixtral", "nemotron_h", "lfm2_moe"])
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


def test_olmo_2_from_a_folder_and_a_file():
    model = build("olmo2", **LLAMA)
    model.check()
    model.check(write_model(model))


def test_muse_glimmer_as_transformers_runs_and_saves_it_with_its_vision_tower():
    import transformers

    text, folder = tiny("muse_glimmer").model, scratch_folder()
    vision = dict(num_hidden_layers=1, hidden_size=16, num_attention_heads=2, intermediate_size=8)
    config = transformers.MuseGlimmerConfig(
        text_config=text.config.to_dict(),
        vision_config=vision,
        out_hidden_size=64,
        projector_hidden_size=8,
    )
    whole = transformers.MuseGlimmerForConditionalGeneration(config).eval()
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    Tiny(folder, whole).check()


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
        ("mixtral", "attention_bias", True, None),
        ("qwen3_next", "decoder_sparse_step", 2, None),
        ("muse_glimmer", "layer_rope_theta", [500.0, 0], None),
        ("muse_glimmer", "output_soft_cap_temp", 20.0, None),
        ("gpt_oss", "hidden_act", "gelu", None),
        ("nemotron_h", "layers_block_type", ["mamba", "rwkv"], "rwkv"),
        ("nemotron_h", "sliding_window", 8, None),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"], "sliding_attention"),
        ("deepseek_v3", "scoring_func", "softmax", None),
        ("deepseek_v3", "topk_method", "greedy", None),
        ("glm4_moe_lite", "num_key_value_heads", 1, None),
    ],
)
def test_unsupported_options_are_refused_by_name(name, key, value, named):
    with pytest.raises(UnsupportedError, match=named or key):
        unpad.LLM(tiny(name).edited(setting(**{key: value})).folder)


@pytest.mark.parametrize(("groups", "active"), [(5, 1), (12, 3), (6, 1)])
def test_groups_that_cannot_supply_the_experts_are_named(groups, active):
    with pytest.raises(CheckpointError, match="n_group"):
        tiny("deepseek_v3").edited(setting(n_group=groups, topk_group=active)).llm()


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
