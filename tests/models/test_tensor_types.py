"""Every GGUF type in every role, and tensors of different types that are joined."""

from functools import cache

import gguf
import numpy as np
import pytest

import unpad
from tests.support.gguf_models import write_model
from tests.support.graphs import gguf_values, random_blocks
from tests.support.zoo import random_ids, variant
from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.dtypes import BLOCKS, QUANTISED
from unpad.models import load_model

TYPES = [it for it in QUANTISED if it.upper() in gguf.GGMLQuantizationType.__members__]
# Rows are whole blocks of any type. Every expert is active, so rounding cannot choose another.
WIDE = dict(hidden_size=256, intermediate_size=256, num_attention_heads=2, num_hidden_layers=1)
MODELS = {
    # Permuted rows of Q and K, which are merged with V.
    "mixtral": dict(WIDE, head_dim=128, num_local_experts=2, num_experts_per_tok=2),
    "glm4_moe_lite": dict(
        WIDE,
        num_key_value_heads=2,
        num_hidden_layers=2,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"), 256),
        v_head_dim=128,
        moe_intermediate_size=256,
        n_routed_experts=2,
        num_experts_per_tok=2,
    ),
}
DISTINCT_BLOCKS = 48
IDS = random_ids(20)
ROUNDING = 0.1  # 8-bit activations give up to 0.06, and a misread matrix far more


@cache
def model(name):
    return variant(name, **MODELS[name])


@cache
def small_blocks(dtype):
    """Random blocks, and their values, which are about as large as a model's weights."""
    blocks = random_blocks(
        dtype, DISTINCT_BLOCKS, BLOCKS[dtype][0], np.random.default_rng(0), 0.05, 0.3
    )
    return blocks, gguf_values(blocks, dtype)


def files(name, type_of):
    """A file whose matrices have the types that `type_of(name)` gives, and its float32 twin."""

    def fill(tensors, quantised):
        generator = np.random.default_rng(0)
        for key, values in tensors.items():
            if values.ndim > 1 and "gate_inp" not in key:
                dtype = type_of(key)
                chosen = generator.integers(DISTINCT_BLOCKS, size=values.size // BLOCKS[dtype][0])
                raw, plain = (
                    it[chosen].reshape(*values.shape[:-1], -1) for it in small_blocks(dtype)
                )
                tensors[key] = (raw, dtype) if quantised else plain

    return [
        write_model(model(name), edit=lambda _, tensors, it=it: fill(tensors, it))
        for it in (True, False)
    ]


def error(quantised, plain, **arguments):
    logits = []
    for path in (quantised, plain):
        with unpad.LLM(path, threads=1, context=64, kv_dtype="float32", **arguments) as llm:
            logits.append(llm.logits(IDS))
    return np.linalg.norm(logits[0] - logits[1]) / np.linalg.norm(logits[1])


@pytest.mark.parametrize("first", range(len(TYPES)))
@pytest.mark.parametrize("name", MODELS)
def test_each_matrix_takes_each_type_beside_others(name, first):
    order = {}

    def type_of(key):
        at = order.setdefault(key.replace("gate_exps", "up_exps"), len(order))
        return TYPES[(first + at) % len(TYPES)]

    quantised, plain = files(name, type_of)
    loaded = load_model(open_checkpoint(quantised))
    assert not loaded.conversions
    assert {source.dtype for source in loaded.weights.values()} > set(map(type_of, order))
    assert error(quantised, plain) < ROUNDING


@pytest.mark.parametrize("up", ["iq3_s", "q8_0"])
def test_gate_and_up_experts_may_differ_in_type(up, caplog):
    paths = files("mixtral", lambda key: up if "up_exps" in key else "iq2_xs")
    assert error(*paths, backend="torch") < 1e-5
    assert not caplog.text
    assert error(*paths) < ROUNDING
    assert f"joined IQ2_XS and {up.upper()} weights are converted to Q8_0" in caplog.text
