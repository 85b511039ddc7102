"""The benchmarks' models, made on demand by llama.cpp's own converter and quantiser.

A GGUF file is named `<model>-<type>`, as in `135m-q8_0`. A new model is an entry in `MODELS`.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workspace import BenchmarkError, Workspace, note, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
F16_BYTES = 2


@dataclass(frozen=True)
class Shape:
    """A Llama's sizes, under its config's names."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 49152

    @property
    def kv_width(self) -> int:
        return self.hidden_size // self.num_attention_heads * self.num_key_value_heads

    @property
    def block_matrices(self) -> dict[str, tuple[int, int]]:
        width, mlp = self.hidden_size, self.intermediate_size
        return {
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (self.kv_width, width),
            "self_attn.v_proj": (self.kv_width, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (mlp, width),
            "mlp.up_proj": (mlp, width),
            "mlp.down_proj": (width, mlp),
        }


@dataclass(frozen=True)
class Model:
    hub_id: str
    stored_type: str
    shape: Shape | None = None
    random_weights: bool = False
    """Take only the tokenizer and the rest of the config from `hub_id`."""
    unused_suffix: str | None = None
    """Marks stored tensors that are not weights, and that llama.cpp's converter refuses."""
    config: dict[str, object] | None = None
    """With random weights, a whole config for transformers to initialise."""
    converter_flags: tuple[str, ...] = ()
    added_tokens: tuple[str, ...] = ()
    """That the converter looks for."""
    layers: tuple[int, ...] = ()
    """A quantised file has copies of these layers of the config's."""
    random_blocks_in: str | None = None
    """The GGUF file whose matrices are replaced, at any type."""


_COMMON: dict[str, object] = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
HYBRID = _COMMON | {
    "model_type": "qwen3_5_text",
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MOE = _COMMON | {
    "model_type": "qwen3_moe",
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
# Published widths, with one layer of each kind: gpt-oss-20b, Nemotron 3 Nano and GLM-4.7-Flash.
_SMOLLM2_IDS = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
GPT_OSS: dict[str, object] = {
    **_SMOLLM2_IDS,
    "model_type": "gpt_oss",
    "num_hidden_layers": 1,
    "num_local_experts": 32,
}
NEMOTRON_H: dict[str, object] = {
    **_SMOLLM2_IDS,
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*",
    "hidden_size": 2688,
    "max_position_embeddings": 262144,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
}
LATENT: dict[str, object] = {
    **_SMOLLM2_IDS,
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "vocab_size": 49184,
}
_SHAPE_1_7B = Shape(2048, 8192, 24, 32, 32)

MODELS = {
    "135m": Model(SMOLLM2, "bf16", Shape(576, 1536, 30, 9, 3)),
    "1.7b": Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", "bf16", _SHAPE_1_7B),
    "hybrid": Model(
        SMOLLM2, "bf16", random_weights=True, config=HYBRID, converter_flags=("--no-mtp",)
    ),
    "moe": Model(SMOLLM2, "bf16", random_weights=True, config=MOE),
    "random1.7b": Model(SMOLLM2, "bf16", _SHAPE_1_7B, random_blocks_in="1.7b-q8_0"),
    "gpt_oss": Model(SMOLLM2, "bf16", random_weights=True, config=GPT_OSS, layers=(0,) * 8),
    "nemotron_h": Model(
        SMOLLM2,
        "bf16",
        random_weights=True,
        config=NEMOTRON_H,
        layers=tuple(map("ME*".index, "MEMEM*EME")),
    ),
    "latent": Model(
        SMOLLM2,
        "bf16",
        random_weights=True,
        config=LATENT,
        added_tokens=("[gMASK]", "<|user|>", "<|observation|>"),
        layers=(0, *[1] * 7),
    ),
    "smolvlm": Model("HuggingFaceTB/SmolVLM-256M-Instruct", "bf16"),
    "gpt2": Model("openai-community/gpt2", "f32", unused_suffix=".attn.bias"),
    "mamba": Model(
        SMOLLM2,
        "bf16",
        random_weights=True,
        config={
            "model_type": "mamba",
            "vocab_size": 50280,
            "hidden_size": 768,
            "num_hidden_layers": 24,
        },
    ),
}


def shape_of(gguf_name: str) -> Shape | None:
    return _model(gguf_name.rpartition("-")[0]).shape


def decode_bytes(workspace: Workspace, gguf_name: str, depth: float) -> float:
    """Bytes read to decode a token: the weights that it uses, and the cache of `depth` tokens."""
    from unpad.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(gguf_file(workspace, gguf_name))
    sizes = {name: tensor.nbytes for name, tensor in checkpoint.tensors.items()}
    prefix = f"{checkpoint.config['general.architecture']}."
    config = {key.removeprefix(prefix): value for key, value in checkpoint.config.items()}
    read: float = sum(sizes.values())
    if "output.weight" in sizes:
        read -= sizes["token_embd.weight"]
    if count := config.get("expert_count"):
        experts = sum(size for name, size in sizes.items() if "_exps" in name)
        read -= (1 - config["expert_used_count"] / count) * experts
    if shape := shape_of(gguf_name):
        read += depth * 2 * shape.num_hidden_layers * shape.kv_width * F16_BYTES
    elif rank := config.get("attention.kv_lora_rank"):
        read += depth * config["block_count"] * (rank + config["rope.dimension_count"]) * F16_BYTES
    return read


def checkpoint_folder(workspace: Workspace, name: str) -> Path:
    """The model as safetensors, which is what peers with converters of their own start from."""
    model = _model(name)
    if not model.random_weights and not model.unused_suffix:
        return download(model.hub_id, WEIGHTS)
    folder = workspace.folder / name
    if not folder.exists():
        note(f"Making {folder}")
        with workspace.creating(folder) as partial:
            shutil.copytree(download(model.hub_id), partial, ignore=_weight_files)
            if model.config:
                _write_initialised(model.config, partial)
                _add_tokens(model.added_tokens, partial)
            elif model.unused_suffix:
                source = download(model.hub_id, WEIGHTS) / WEIGHTS
                _copy_without(model.unused_suffix, source, partial / WEIGHTS)
    return folder


def gguf_file(workspace: Workspace, name: str) -> Path:
    path = workspace.folder / f"{name}.gguf"
    if path.exists():
        return path
    model_name, _, dtype = name.rpartition("-")
    model = _model(model_name)
    if model.random_blocks_in:
        from benchmarks.gguf_copies import with_random_matrices

        source = gguf_file(workspace, model.random_blocks_in)
        note(f"Making {path}")
        with workspace.creating(path) as partial:
            with_random_matrices(source, partial, dtype)
    elif dtype == model.stored_type:
        _convert(workspace, model_name, dtype, path, *model.converter_flags)
    else:
        quantiser = workspace.llama_cpp_tool("llama-quantize")
        source = gguf_file(workspace, f"{model_name}-{model.stored_type}")
        note(f"Making {path}")
        with workspace.creating(path) as partial:
            run(quantiser, source, partial, dtype)
            if model.layers:
                from benchmarks.gguf_copies import with_layers

                with_layers(shallow := partial.rename(f"{partial}.shallow"), partial, model.layers)
                shallow.unlink()
    return path


def mmproj_file(workspace: Workspace, name: str) -> Path:
    """The vision tower of the GGUF file of this name, in the same type."""
    path = workspace.folder / f"mmproj-{name}.gguf"
    if not path.exists():
        model_name, _, dtype = name.rpartition("-")
        _convert(workspace, model_name, dtype, path, "--mmproj")
    return path


def _convert(workspace: Workspace, name: str, dtype: str, path: Path, *flags: str) -> None:
    converter = workspace.llama_cpp() / "convert_hf_to_gguf.py"
    folder = checkpoint_folder(workspace, name)
    note(f"Making {path}")
    with workspace.creating(path) as partial:
        run(sys.executable, converter, folder, "--outtype", dtype, "--outfile", partial, *flags)


def _model(name: str) -> Model:
    if name not in MODELS:
        raise BenchmarkError(f"unknown model {name!r}; the models are {', '.join(MODELS)}")
    return MODELS[name]


def download(hub_id: str, *weights: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.jinja", *weights]
    return Path(snapshot_download(hub_id, allow_patterns=wanted, ignore_patterns=["*/*"]))


def _weight_files(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.endswith((".json", ".txt", ".jinja"))]


def _copy_without(suffix: str, source: Path, target: Path) -> None:
    from safetensors.numpy import load_file, save_file

    save_file({k: v for k, v in load_file(source).items() if not k.endswith(suffix)}, target)


def _add_tokens(tokens: tuple[str, ...], folder: Path) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(path)


def _write_initialised(config: dict[str, object], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.to(torch.bfloat16).save_pretrained(folder)
