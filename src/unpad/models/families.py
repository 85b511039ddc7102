"""Every architecture, by the model type in its config."""

from unpad.models import (
    bloom,
    gemma3,
    gemma4,
    gpt2,
    granite,
    llama,
    mamba,
    mamba2,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
)
from unpad.models.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    architecture.model_type: architecture
    for architecture in (
        bloom.ARCHITECTURE,
        gemma3.ARCHITECTURE,
        gemma4.ARCHITECTURE,
        gemma4.UNIFIED,
        gpt2.ARCHITECTURE,
        granite.ARCHITECTURE,
        llama.ARCHITECTURE,
        mamba.ARCHITECTURE,
        mamba2.ARCHITECTURE,
        mistral.ARCHITECTURE,
        phi3.ARCHITECTURE,
        qwen2.ARCHITECTURE,
        qwen3.ARCHITECTURE,
        qwen3_5.ARCHITECTURE,
        qwen3_5_moe.ARCHITECTURE,
        qwen3_moe.ARCHITECTURE,
    )
}
