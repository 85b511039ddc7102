"""Each family that takes images, against transformers, preprocessing included."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

import unpad
from tests.support.mmproj_files import gguf_pair
from tests.support.towers import check_tower, encoder, vision_of
from tests.support.vision_zoo import FAMILIES, SIGLIP, asking, build, picture, seeing
from tests.support.zoo import random_ids, scratch_folder
from unpad.backends.cpu.matrices import choose_formats
from unpad.checkpoint import open_checkpoint
from unpad.errors import UnpadError, UnsupportedError
from unpad.models import load_model
from unpad.models.vision.loading import ImageOptions, with_vision

TOWERS = ("idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "gemma4_moe")
TWO = asking("Is ", picture(70, 40), " like ", picture(33, 90), "?")
# An mmproj file does not record Gemma 4's budget.
AS_IN_THE_FOLDER = {name: {"image_tokens": 70} for name in FAMILIES if "gemma4" in name}


@cache
def answer(name):
    return seeing(name).answer(TWO, 4)


def check_answer(llm, ids, logits):
    result = llm.chat(TWO, max_new_tokens=4, logprobs=True)
    assert result.token_ids == ids
    expected = logits.max(1) - np.logaddexp.reduce(logits, 1)
    np.testing.assert_allclose(result.outputs[0].logprobs, expected, atol=2e-4)


def with_files(name, **files):
    """A copy of the model's folder, with these JSON files in place of its own."""
    folder = shutil.copytree(seeing(name).folder, scratch_folder(), dirs_exist_ok=True)
    for stem, values in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", TOWERS)
def test_features_match_transformers(name, backend):
    check_tower(name, vision_of(seeing(name).folder), backend=backend)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_answers_match_transformers(name, backend):
    with seeing(name).llm(backend=backend, step_tokens=23) as llm:
        check_answer(llm, *answer(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_gguf_files_match_transformers(name):
    options = AS_IN_THE_FOLDER.get(name, {})
    check_tower(name, vision_of(gguf_pair(name), **options))
    with unpad.LLM(gguf_pair(name), kv_dtype="float32", threads=1, **options) as llm:
        check_answer(llm, *answer(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_text_has_the_same_bits_with_or_without_the_tower(name):
    config, ids = seeing(name).config, random_ids(70)
    blind = with_files(name, config={**config, "vision_config": None})
    with seeing(name).llm() as llm, replace(seeing(name), folder=blind).llm() as plain:
        assert (llm._client.vision is None, plain._client.vision is None) == (False, True)
        np.testing.assert_array_equal(llm.logits(ids), plain.logits(ids))


@pytest.mark.parametrize("quant", [None, "q8_0"])
@pytest.mark.parametrize("name", TOWERS)
def test_features_are_the_same_bits_alone_or_in_a_batch(name, quant):
    vision, images = vision_of(seeing(name).folder), [picture(70, 40), picture(9, 60)]
    alone = np.concatenate([encoder(vision, quant=quant)(image) for image in images])
    np.testing.assert_array_equal(encoder(vision, quant=quant, threads=2)(*images), alone)
    error = np.linalg.norm(alone - encoder(vision)(*images)) / np.linalg.norm(alone)
    assert 0 < error < 0.2 if quant else error == 0


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_an_mlp_of_any_width_can_be_quantised(name):
    sources = vision_of(seeing(name).folder).tower.weights
    second = [it for weight, it in sources.items() if weight.name.endswith("fc2.weight")]
    assert second
    assert all(source.is_quantisable for source in second)


@pytest.mark.parametrize("name", TOWERS)
def test_only_the_embeddings_are_left_unquantised(name):
    tower = vision_of(seeing(name).folder).tower
    for weight, kind in choose_formats(tower.graph, tower.weights, "q8_0", "portable").items():
        if tower.weights[weight].is_quantisable:
            assert kind == ("f32" if re.search("patch|position", weight.name) else "q8_0")


@pytest.mark.parametrize("limit", [None, 1, 9, 30])
@pytest.mark.parametrize("name", TOWERS)
def test_any_shape_has_a_layout_within_the_limits(name, limit):
    vision = vision_of(seeing(name).folder, image_tokens=limit)
    least = {"idefics3": 4, "gemma3": 16}.get(name, 1)
    assert limit is None or vision.max_rows <= max(limit, least)
    sides = np.exp(np.random.default_rng(0).uniform(0, 6.5, (25, 2))).astype(int).tolist()
    for size in [(1, 1), (1, 20000), (20000, 1), (3, 700), *sides]:
        layout, tiles = vision.layout(*size), vision.tiles(Image.new("RGB", size))
        assert 0 < sum(layout.tile_rows) <= vision.max_rows
        assert 0 < min(layout.patches) <= max(layout.patches) <= vision.tower.context
        assert layout.patches == tuple(it.size // 3 // vision.pixels.patch**2 for it in tiles)
    assert np.isfinite(encoder(vision)(picture(1, 3000))).all()


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4"])
def test_random_shapes_get_the_prompt_that_transformers_writes(name):
    tiny, vision = seeing(name), vision_of(seeing(name).folder)
    for size in np.exp(np.random.default_rng(1).uniform(1, 6.2, (60, 2))).astype(int).tolist():
        expected = tiny.process(vision.placeholder, [Image.new("RGB", size, "red")])
        assert tiny.tokenizer.encode(vision.layout(*size).text) == expected["input_ids"][0].tolist()


def test_the_processors_settings_are_read_from_either_file():
    settings = FAMILIES["idefics3"].processor | {"do_image_splitting": False}
    for files in (
        {"preprocessor_config": settings},
        {"processor_config": {"image_processor": settings}},
    ):
        assert vision_of(with_files("idefics3", **files)).layout(300, 200).tile_rows == (4,)


def test_smolvlm_is_idefics3_under_another_name():
    config = seeing().config | {"model_type": "smolvlm"}
    check_tower("idefics3", vision_of(with_files("idefics3", config=config)))


def test_tiles_need_not_hold_whole_patches():
    """As the larger SmolVLMs, whose 384 pixels hold 27 patches of 14."""
    plain, sizes = FAMILIES["idefics3"], {"max_image_size": {"longest_edge": 37}}
    config = plain.config | {"vision_config": SIGLIP | {"image_size": 37}}
    tiny = build(replace(plain, config=config, processor=plain.processor | sizes))
    with tiny.llm() as llm:
        check_answer(llm, *tiny.answer(TWO, 4))


def test_qwen3_vl_experts_load_either_way_round():
    def transpose(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = np.ascontiguousarray(tensors[key].swapaxes(1, 2))

    tiny, ids = seeing("qwen3_vl_moe"), random_ids(20)
    with tiny.llm() as llm, tiny.edited(tensors=transpose).llm() as other:
        np.testing.assert_array_equal(llm.logits(ids), other.logits(ids))


def test_a_damaged_tower_fails_only_a_call_with_an_image():
    def drop(tensors):
        del tensors["model.connector.modality_projection.proj.weight"]

    folder = with_files("idefics3")
    shutil.copy(seeing().edited(tensors=drop).folder / "model.safetensors", folder)
    with unpad.LLM(folder, threads=1) as llm:
        assert len(llm.chat(asking("Hi"), max_new_tokens=2).token_ids) == 2
        with pytest.raises(UnpadError, match=r"lacks the tensor model.connector"):
            llm.chat(TWO)


@pytest.mark.parametrize("name", TOWERS[:-1])
def test_a_wrong_or_absurd_setting_leaves_the_text_model_usable(name):
    checkpoint, processor = open_checkpoint(with_files(name)), FAMILIES[name].processor
    config, faults, text = checkpoint.config, 0, load_model(checkpoint, images=None)

    def loaded(changes):
        changed = replace(checkpoint, config=config | changes)
        return with_vision(text, changed, ImageOptions(), random_weights=False)

    for value in (0, 2**24, float("nan"), [[]], {"a": 1}):
        own = [key for key in config if key.startswith(("image", "scale", "mm_", "vision_config"))]
        changes = [{key: value} for key in own] + [
            {"vision_config": config["vision_config"] | {key: value}}
            for key in config["vision_config"]
        ]
        models = [loaded(it) for it in changes]
        for key in processor:
            path = checkpoint.path / "preprocessor_config.json"
            path.write_text(json.dumps(processor | {key: value}))
            models.append(loaded({}))
            path.write_text(json.dumps(processor))
        faults += sum(model.vision is None for model in models)
        for vision in (model.vision for model in models if model.vision):
            assert 0 < sum(vision.layout(50, 30).tile_rows) <= vision.max_rows
    assert faults


def test_training_takes_the_text_model_alone_and_says_so(caplog):
    model = load_model(open_checkpoint(seeing("qwen3_vl").folder), for_saving=True)
    assert model.config["model_type"] == "qwen3"
    assert "trains its text model alone" in caplog.text
    with pytest.raises(UnsupportedError, match="takes no images"):
        model.require_vision()


def test_the_fingerprint_follows_the_weights_and_the_settings():
    def retrain(tensors):
        tensors["model.connector.modality_projection.proj.weight"] += np.float32(1e-3)

    other = with_files("idefics3")
    shutil.copy(seeing().edited(tensors=retrain).folder / "model.safetensors", other)
    own = vision_of(seeing().folder).fingerprint
    assert own == vision_of(with_files("idefics3")).fingerprint
    assert own != vision_of(other).fingerprint
    assert own != vision_of(seeing().folder, image_tokens=20).fingerprint
