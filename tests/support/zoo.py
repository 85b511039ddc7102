"""A small random model of every architecture, built by transformers. One entry adds a family."""

import atexit
import copy
import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import unpad

VOCAB = 211
WEIGHTS = "model.safetensors"

# Sizes are awkward on purpose: heads are not KV heads squared, and widths fill no whole vector.
LLAMA = dict(
    hidden_size=96,
    intermediate_size=168,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=1024,
)
MAMBA = dict(hidden_size=40, num_hidden_layers=2, state_size=6)
EXPERTS = dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=40)
QWEN3_5 = dict(
    LLAMA,
    num_hidden_layers=3,
    head_dim=32,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=12,
    linear_value_head_dim=20,
)
# The window is no multiple of a page, and shorter than most tests' sequences.
GEMMA = dict(
    LLAMA,
    num_hidden_layers=2,
    sliding_window=37,
    layer_types=["sliding_attention", "full_attention"],
    final_logit_softcapping=4.0,
)
MULTIPLIERS = dict(
    embedding_multiplier=3.0, residual_multiplier=0.6, attention_multiplier=0.2, logits_scaling=1.5
)
GRANITE = dict(
    LLAMA,
    **MULTIPLIERS,
    intermediate_size=32,
    shared_intermediate_size=64,
    layer_types=["linear_attention", "full_attention"],
    num_local_experts=5,
    mamba_n_heads=6,
    mamba_n_groups=2,
    mamba_d_state=6,
    mamba_chunk_size=16,
)
# The original context is shorter than most tests' sequences, so that the queries are scaled.
MINISTRAL3_ROPE = dict(
    rope_type="yarn",
    rope_theta=500.0,
    factor=64.0,
    original_max_position_embeddings=16,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.2,
)
YARN = dict(rope_type="yarn", rope_theta=500.0, factor=16.0, original_max_position_embeddings=64)
WINDOWED = dict(LLAMA, sliding_window=37, layer_types=["sliding_attention", "full_attention"])
SIGMOID_ROUTING = dict(
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=40,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=1.7,
)
LATENT = dict(
    hidden_size=96,
    intermediate_size=168,
    num_hidden_layers=2,
    num_attention_heads=5,
    num_key_value_heads=5,
    max_position_embeddings=1024,
    q_lora_rank=56,
    kv_lora_rank=40,
    qk_rope_head_dim=12,
    qk_nope_head_dim=20,
    v_head_dim=28,
)
NEMOTRON_H = dict(
    {key: value for key, value in LLAMA.items() if key != "num_hidden_layers"},
    layers_block_type=["linear_attention", "full_attention", "mlp"],
    mamba_num_heads=6,
    mamba_head_dim=20,
    n_groups=2,
    ssm_state_size=6,
    chunk_size=16,
)
LFM2 = dict(LLAMA, num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"])

# name: (model type, config)
ZOO = {
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", dict(n_embd=96, n_head=4, n_layer=2, n_positions=1024, n_ctx=1024)),
    "mamba": ("mamba", MAMBA),
    "mamba2": ("mamba2", dict(MAMBA, num_heads=4, head_dim=20, n_groups=2, chunk_size=16)),
    "mistral": ("mistral", dict(LLAMA, sliding_window=37)),
    "ministral3": ("ministral3", dict(LLAMA, rope_parameters=MINISTRAL3_ROPE)),
    "qwen2": ("qwen2", LLAMA),
    "qwen3": ("qwen3", dict(LLAMA, head_dim=24, tie_word_embeddings=True)),
    "qwen3_moe": ("qwen3_moe", dict(LLAMA, **EXPERTS, norm_topk_prob=True)),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        dict(QWEN3_5, **EXPERTS, shared_expert_intermediate_size=64),
    ),
    "phi3": (
        "phi3",
        dict(
            LLAMA,
            sliding_window=64,
            original_max_position_embeddings=1024,
            partial_rotary_factor=0.75,
        ),
    ),
    "bloom": ("bloom", dict(hidden_size=96, n_head=6, n_layer=2)),
    "gemma3": ("gemma3_text", dict(GEMMA, query_pre_attn_scalar=16)),
    # As the small published models: shared keys and values, and embeddings for each layer.
    "gemma4": (
        "gemma4_text",
        dict(
            GEMMA,
            num_hidden_layers=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            global_head_dim=32,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=VOCAB,
        ),
    ),
    # As the large ones: keys used as values, and experts.
    "gemma4_moe": (
        "gemma4_text",
        dict(
            GEMMA,
            global_head_dim=32,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=6,
            top_k_experts=2,
            moe_intermediate_size=32,
        ),
    ),
    "granite": ("granitemoehybrid", GRANITE),
    "granite_dense": ("granite", dict(LLAMA, **MULTIPLIERS, mlp_bias=True)),
    "mixtral": ("mixtral", dict(LLAMA, intermediate_size=40, num_local_experts=5)),
    "smollm3": ("smollm3", dict(LLAMA, no_rope_layer_interval=2)),
    "olmo3": (
        "olmo3",
        dict(
            WINDOWED,
            rope_parameters=dict(
                full_attention=YARN, sliding_attention=dict(rope_type="default", rope_theta=500.0)
            ),
        ),
    ),
    "qwen3_next": ("qwen3_next", dict(QWEN3_5, **EXPERTS, shared_expert_intermediate_size=64)),
    "muse_glimmer": (
        "muse_glimmer_text",
        dict(GEMMA, layer_rope_theta=[1e4, 0], qk_scale_factor=1.3, output_multiplier=0.8),
    ),
    "gpt_oss": (
        "gpt_oss",
        dict(
            WINDOWED,
            intermediate_size=40,
            num_local_experts=7,
            num_experts_per_tok=3,
            rope_parameters=dict(YARN, truncate=False),
        ),
    ),
    "nemotron_h": (
        "nemotron_h",
        dict(
            NEMOTRON_H,
            **SIGMOID_ROUTING,
            layers_block_type=["linear_attention", "moe", "full_attention", "mlp"],
            moe_shared_expert_intermediate_size=56,
        ),
    ),
    "lfm2": ("lfm2", dict(LFM2, block_multiple_of=24)),
    "lfm2_moe": ("lfm2_moe", dict(LFM2, **EXPERTS, num_dense_layers=1)),
    "deepseek_v3": (
        "deepseek_v3",
        dict(
            LATENT,
            **SIGMOID_ROUTING,
            first_k_dense_replace=1,
            n_shared_experts=2,
            rope_parameters=dict(YARN, mscale=0.7, mscale_all_dim=0.7),
        ),
    ),
    # Sizes of whole blocks, so that the maps to and from the latent can be quantised.
    "glm4_moe_lite": (
        "glm4_moe_lite",
        dict(
            LATENT,
            kv_lora_rank=64,
            qk_nope_head_dim=32,
            n_routed_experts=7,
            num_experts_per_tok=3,
            moe_intermediate_size=40,
        ),
    ),
}


@dataclass(frozen=True)
class Tiny:
    folder: Path
    model: object  # transformers', in float32

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    def llm(self, **arguments):
        return unpad.LLM(self.folder, **{"kv_dtype": "float32", "threads": 1, **arguments})

    def edited(self, config=None, tensors=None):
        """A copy of the folder, after functions that change its config or tensors in place."""
        from safetensors.numpy import load_file, save_file

        folder, values, stored = scratch_folder(), self.config, load_file(self.folder / WEIGHTS)
        for edit, target in ((config, values), (tensors, stored)):
            if edit:
                edit(target)
        (folder / "config.json").write_text(json.dumps(values))
        save_file(stored, folder / WEIGHTS)
        return Tiny(folder, self.model)

    def check(self, source=None, *, length=100, **arguments):
        """That unpad, on the folder or on another form of it, has transformers' logits."""
        ids = random_ids(length)
        with replace(self, folder=source or self.folder).llm(step_tokens=45, **arguments) as llm:
            np.testing.assert_allclose(llm.logits(ids), self.logits(ids), atol=2e-4)

    def logits(self, ids):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


@cache
def tiny(name):
    model_type, config = ZOO[name]
    return build(model_type, **config)


def variant(name, **changes):
    model_type, config = ZOO[name]
    return build(model_type, **{**config, **changes})


def build(model_type, *, seed=0, **config):
    """Every weight is random, norms and biases too, so that none can be dropped unnoticed."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    transformers.utils.logging.disable_progress_bar()
    plain = dict(vocab_size=VOCAB, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**plain, **config}))
    model = model_class(model_type).from_config(config).float().eval()
    if model_type in ("mamba2", "granitemoehybrid", "nemotron_h"):
        mend_old_mamba2_layers(model)
    randomise(model, model_type)
    folder = scratch_folder()
    model.save_pretrained(folder)
    return Tiny(folder, model)


def mend_old_mamba2_layers(model):
    """transformers 5.17 normalises all groups as one, and gives Nemotron-H's step a floor."""
    for layer in (it for it in model.modules() if hasattr(it, "time_step_limit")):
        layer.time_step_limit = model.config.time_step_limit
        if not hasattr(layer.norm, "group_size"):
            from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

            size, eps = layer.intermediate_size, layer.norm.variance_epsilon
            layer.norm = Zamba2RMSNormGated(size, size // layer.n_groups, eps)


def randomise(model, model_type):
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
                parameter.normal_(0, 1.2 * inputs**-0.5)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.6, 1.2)
            elif name.endswith("linear_attn.A_log"):  # as drawn, it would forget within a token
                tensor.uniform_(-5, -1)
            elif name.endswith("q_norm.weight") and model_type.startswith("gemma4"):
                tensor.mul_(len(tensor) ** -0.5)  # nothing else scales its scores
            elif name.endswith(("e_score_correction_bias", "expert_bias")):  # buffers
                tensor.normal_(0, 0.2)
            elif name.endswith(".sinks"):
                tensor.normal_(1, 2)
            elif model_type == "gpt_oss" and name.endswith("_proj"):  # so that some are clamped
                tensor.mul_(2.5 if "gate_up" in name else 0.1)


def model_class(model_type):
    """What has `from_config` and `from_pretrained` for this type of model."""
    import transformers

    if model_type == "muse_glimmer_text":
        from tests.support.muse_glimmer import MuseGlimmerText

        return MuseGlimmerText
    return transformers.AutoModelForCausalLM


def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="unpad-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def random_ids(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([seed, length]).integers(vocab, size=length).tolist()


def tight_memory(tiny_model, context, **arguments):
    """The least memory= that holds one sequence of `context` tokens."""
    from unpad.checkpoint import open_checkpoint
    from unpad.config import EngineConfig
    from unpad.frontend.planning import plan_checkpoint

    settings = EngineConfig(
        **{"kv_dtype": "float32", "threads": 1, "context": context, **arguments}
    )
    planned = plan_checkpoint(open_checkpoint(tiny_model.folder), settings)[1]
    plan = planned.budget.plan
    return plan.total - plan.cache + planned.sizer.bytes(planned.sizer.of(context))
