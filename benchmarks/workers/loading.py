"""What loading takes in each library, whatever the kind of model."""

import json
import os
from pathlib import Path
from typing import Any

from benchmarks.workers.batching import BatchingPeer


def tokenizer(folder: str, most_tokens: int) -> Any:
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    loaded.no_padding()
    loaded.enable_truncation(most_tokens)
    return loaded


def generation_config(folder: str) -> dict[str, Any]:
    return json.loads((Path(folder) / "generation_config.json").read_bytes())


def padded(rows: list[list[int]], pad: int) -> tuple[Any, Any]:
    """The ids and the attention mask."""
    import numpy as np

    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def ctranslate2_options(peer: BatchingPeer) -> dict[str, Any]:
    """Call this before importing CTranslate2, which reads its choice of kernels once."""
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"  # for MKL, its choice on Intel
    workers = peer.settings.workers
    return {"compute_type": "int8", "intra_threads": peer.threads_each, "inter_threads": workers}


def openvino_folder(peer: BatchingPeer) -> Path:
    return Path(peer.folder) / peer.settings.variant


def openvino_properties(peer: BatchingPeer) -> dict[str, Any]:
    """For one worker's own copy of a model. Pinned, every copy would take the same cores."""
    unpinned = {"ENABLE_CPU_PINNING": False} if peer.settings.workers > 1 else {}
    return {"INFERENCE_NUM_THREADS": peer.threads_each, **unpinned}


def torch_model(peer: BatchingPeer, auto_class: str) -> Any:
    import torch
    import transformers

    torch.set_num_threads(peer.threads_each)
    model = getattr(transformers, auto_class).from_pretrained(peer.folder, dtype=torch.float32)
    if peer.settings.variant == "float32":
        return model
    by_channel = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    return torch.ao.quantization.quantize_dynamic(model, by_channel, inplace=True)
