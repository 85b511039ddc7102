"""RoPE's scalings, sliding windows and ALiBi."""

import numpy as np
import pytest

from tests.support.gguf_models import write_model
from tests.support.zoo import MINISTRAL3_ROPE, build, random_ids, tight_memory, tiny, variant
from unpad.errors import UnsupportedError
from unpad.ragged import PAGE_TOKENS

ORIGINAL = {"original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"factor": 8.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 8.0, **ORIGINAL},
}


def in_old_spelling(type_key, kind=None):
    def respell(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = scaling.pop("rope_theta")
        scaling.pop("type", None)
        own = scaling.pop("rope_type")
        config["rope_scaling"] = {**scaling, type_key: kind or own}

    return respell


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_in_every_spelling(kind):
    parameters = {"rope_type": kind, "rope_theta": 500.0, **SCALINGS[kind]}
    model = variant("llama", max_position_embeddings=256, rope_parameters=parameters)
    folders = [model.edited(in_old_spelling(key)).folder for key in ("type", "rope_type")]
    for source in (model.folder, *folders, write_model(model)):
        model.check(source, length=200)


def test_yarn_on_a_part_of_each_head():
    parameters = {"rope_type": "yarn", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    model = variant("qwen3_5", rope_parameters=parameters | SCALINGS["yarn"])
    model.check(length=200)
    model.check(write_model(model), length=200)


def test_yarn_attn_factor_in_a_gguf_file_changes_nothing():
    parameters = {"rope_type": "yarn", "rope_theta": 500.0, "attn_factor": 0.878}
    model = variant("qwen3", rope_parameters=parameters | SCALINGS["yarn"])
    key = {"rope.scaling.yarn_attn_factor": 0.878}
    model.check(write_model(model, edit=lambda metadata, _: metadata.update(key)))


@pytest.mark.parametrize(
    "changes",
    [
        {"mscale_all_dim": 0.0},
        {"mscale_all_dim": 0.5},
        {"llama_4_scaling_beta": 0.0},
        {"rope_type": "default"},
    ],
)
def test_ministral_3_scales_its_queries_and_yarn_as_the_config_says(changes):
    model = variant("ministral3", rope_parameters=MINISTRAL3_ROPE | changes, sliding_window=37)
    model.check()
    model.check(write_model(model))


def test_ministral_3_has_a_default_scaling():
    model = variant("ministral3", rope_parameters=None)
    model.edited(lambda config: config.pop("rope_parameters")).check()


def test_gemma_3_scales_only_its_global_layers():
    def respell(config):
        del config["rope_parameters"]
        config.update(rope_theta=900, rope_local_base_freq=70)
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}

    parameters = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    }
    model = variant("gemma3", rope_parameters=parameters)
    for source in (model.folder, model.edited(respell).folder, write_model(model)):
        model.check(source)


def test_unknown_scaling_is_refused():
    with pytest.raises(UnsupportedError, match="dynamic"):
        tiny("llama").edited(in_old_spelling("type", "dynamic")).llm()


def test_longrope_takes_its_factors_from_the_context():
    factors = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2, 3, 5, 7, 9.0]}
    parameters = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    model = variant("phi3", max_position_embeddings=256, rope_parameters=parameters, **ORIGINAL)
    old = model.edited(in_old_spelling("type", "su"))
    for source in (model.folder, old.folder, write_model(model)):
        model.check(source, length=32, context=32)
        model.check(source, length=33, context=33)
        model.check(source, length=200)
    # transformers would switch to the short factors for this prompt.
    ids = random_ids(200)
    with model.llm() as llm:
        np.testing.assert_allclose(llm.logits(ids[:20]), model.logits(ids)[:20], atol=2e-4)


@pytest.mark.parametrize("window", [1, 4, PAGE_TOKENS, PAGE_TOKENS + 1, 8 * PAGE_TOKENS + 3])
def test_a_position_reacts_only_to_its_window(window):
    model = variant("mistral", num_hidden_layers=1, sliding_window=window)
    ids = random_ids(window + 70)
    model.check(length=len(ids))
    for step_tokens in (1, 7, 512):
        with model.llm(step_tokens=step_tokens, threads=2) as llm:
            plain = llm.logits(ids)
            for changed in (0, PAGE_TOKENS - 1, PAGE_TOKENS):
                other = [*ids[:changed], (ids[changed] + 1) % 200, *ids[changed + 1 :]]
                reacting = np.flatnonzero((llm.logits(other) != plain).any(1))
                assert reacting.tolist() == list(range(changed, changed + window))


def test_a_window_needs_the_same_memory_at_any_length():
    model, options = (
        tiny("mistral"),
        dict(max_new_tokens=300, temperature=1.0, seed=1, logprobs=True),
    )
    memory = tight_memory(model, 200, step_tokens=16)
    assert tight_memory(model, 1000, step_tokens=16) == memory
    with model.llm(context=1000, memory=memory, step_tokens=16) as llm, model.llm() as roomy:
        prompts = [random_ids(600), random_ids(500)]
        found, expected = llm.generate(prompts, **options), roomy.generate(prompts, **options)
        assert [r.outputs for r in found] == [r.outputs for r in expected]
        assert llm.stats.live_bytes == 0


def test_only_global_layers_grow_with_the_context():
    def growth(model):
        return np.diff([tight_memory(model, n * PAGE_TOKENS, step_tokens=16) for n in (10, 30)])

    assert 2 * growth(tiny("gemma3")) == growth(tiny("llama")) > 0


@pytest.mark.parametrize(("heads", "size"), [(6, 80), (12, 8)])
def test_alibi_far_into_a_sequence(heads, size):
    model = build("bloom", hidden_size=size * heads, n_head=heads, n_layer=1)
    ids = random_ids(2100)
    with model.llm(context=2200) as llm:
        found = llm.generate(ids, max_new_tokens=3, logprobs=True).outputs[0]
    logits = model.logits(ids + found.token_ids[:-1])[-3:]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(found.logprobs, expected[range(3), found.token_ids], atol=5e-4)
