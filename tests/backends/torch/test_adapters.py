"""Adapters on several ranks and under Triton's kernels, against peft."""

import numpy as np
import pytest

import unpad
from tests.support.adapters import adapt, adapters_of, folders
from tests.support.devices import on_torch
from tests.support.gguf_models import write_model
from tests.support.zoo import random_ids, tiny, variant
from unpad.config import EngineConfig
from unpad.models.loading import load_for_worker

IDS = random_ids(12)


@pytest.mark.parametrize(
    ("name", "from_gguf"),
    [("phi3", False), ("gpt2", False), ("qwen3_next", True), ("deepseek_v3", True)],
)
def test_two_ranks_split_an_adapter_as_they_split_its_weights(name, from_gguf, ranks_as_threads):
    heads = dict(num_attention_heads=4, num_key_value_heads=4)
    base = variant(name, **heads) if name == "deepseek_v3" else tiny(name)
    source, adapter = write_model(base) if from_gguf else base.folder, adapt(base.model)
    arguments = dict(backend="torch", device="cpu", context=64, kv_dtype="float32")
    arguments |= dict(tensor_parallel=2, adapters={"a": adapter.folder})
    ranks_as_threads(load_for_worker(str(source), EngineConfig(**arguments), ["main"]))
    with unpad.LLM(source, **arguments) as llm:
        np.testing.assert_allclose(llm.logits(IDS, adapter="a"), adapter.logits(IDS), atol=5e-4)
        np.testing.assert_allclose(llm.logits(IDS), base.logits(IDS), atol=5e-4)


def test_tritons_kernels_run_beside_an_adapter(triton_device):
    adapters, device = adapters_of("llama"), "cuda" if triton_device else "cpu"
    with on_torch("llama", device, adapters=folders(adapters)) as llm:
        found = llm.logits(IDS[:3], adapter="all")
    np.testing.assert_allclose(found, adapters["all"].logits(IDS[:3]), atol=5e-4)
