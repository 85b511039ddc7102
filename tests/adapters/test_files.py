"""Which folders load as adapters, and what is said of the others."""

import shutil

import numpy as np
import peft
import pytest
import torch

import unpad
from tests.support import hub as fake_hub
from tests.support import vision_zoo
from tests.support.adapters import CONFIG, WEIGHTS, adapt, adapters_of, linear_layers
from tests.support.zoo import random_ids, tiny, variant
from unpad.errors import CheckpointError, OptionError, UnsupportedError

IDS = random_ids(9)
Q = "base_model.model.model.layers.1.self_attn.q_proj"


def whole():
    return adapters_of("llama")["all"]


def load(folder):
    return tiny("llama").llm(adapters={"a": folder})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(use_dora=True), "DoRA"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(lora_bias=True), "lora_bias"),
        (dict(bias="all"), "trained biases"),
        (dict(trainable_token_indices=[1]), "trainable_token_indices"),
        (dict(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (dict(init_lora_weights="pissa"), "changes its base model.*pissa"),
        (dict(target_modules=["embed_tokens"]), "embed_tokens.lora_embedding_A"),
        (dict(target_modules=["lm_head"]), "lm_head"),
    ],
)
def test_other_kinds_of_lora_are_refused_by_name(settings, named):
    adapter = adapt(tiny("qwen2").model, **{"target_modules": ["q_proj"], **settings})
    with pytest.raises(UnsupportedError, match=named):
        tiny("qwen2").llm(adapter=adapter.folder)


@pytest.mark.parametrize(
    "settings",
    [
        dict(bias="all", modules_to_save=["score"]),  # a Llama has neither
        dict(velora_config={"num_groups": 4}),
    ],
)
def test_settings_that_leave_plain_lora_are_no_obstacle(settings):
    adapter = adapt(tiny("llama").model, target_modules=["q_proj"], **settings)
    with load(adapter.folder) as llm:
        np.testing.assert_allclose(llm.logits(IDS, adapter="a"), adapter.logits(IDS), atol=2e-4)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "base_model.model." * 2),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        (".weight", ".default.weight"),
    ],
)
def test_names_may_show_how_the_trainer_wrapped_the_model(old, new):
    def rename(stored):
        stored.update({name.replace(old, new): stored.pop(name) for name in list(stored)})

    with load(whole().edited(rename)) as llm:
        np.testing.assert_allclose(llm.logits(IDS, adapter="a"), whole().logits(IDS), atol=2e-4)


def test_other_methods_and_later_variants_are_refused_by_name(tmp_path):
    peft.IA3Config().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="IA3"):
        load(tmp_path)
    with pytest.raises(UnsupportedError, match="use_novelty"):
        load(whole().edited(use_novelty=True))
    (tmp_path / CONFIG).write_text('{"fine_tune_type": "lora"}')  # MLX's
    with pytest.raises(UnsupportedError, match="not in PEFT's format"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(intermediate_size=160), r"layers.0.mlp.\w+.lora_B.weight has shape \[160, 5\], not"),
        (dict(num_hidden_layers=3), r"no layer for its tensor \S+layers.2.mlp"),
        (dict(num_hidden_layers=1), "lacks the tensor model.layers.1.self_attn.q_proj.lora_A"),
    ],
)
def test_an_adapter_of_another_model_is_refused_with_the_tensor(changes, cause):
    targets = ["q_proj", "up_proj"]
    with pytest.raises(CheckpointError, match=f"does not fit.*{cause}"):
        load(adapt(variant("llama", **changes).model, target_modules=targets).folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (dict(tensors=lambda it: it.pop(f"{Q}.lora_B.weight")), f"lacks the tensor {Q}.lora_B"),
        (dict(tensors=lambda it: it[f"{Q}.lora_A.weight"].fill_(torch.nan)), f"{Q}.lora_A.* NaN"),
        (dict(tensors=dict.clear), "has no tensors"),
        (dict(r=8), r"lora_A.weight .* has shape \[5, \d+\], but .* rank 8"),
        (dict(r=0), "a rank must be a whole number"),
        (dict(lora_alpha="7"), "lora_alpha must be a number, not '7'"),
        (dict(use_rslora="false"), "use_rslora must be true or false"),
        (dict(rank_pattern={"(": 1}), "a key of rank_pattern must be a regex"),
    ],
)
def test_damage_is_named(edit, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(whole().edited(**edit))


def test_the_wrong_path_is_explained(tmp_path):
    folder = whole().edited()
    with pytest.raises(CheckpointError, match=f"lacks {CONFIG}. Did you mean {folder}"):
        load(folder.parent)
    shutil.copytree(folder, folder.parent / "checkpoint-9")
    with pytest.raises(CheckpointError, match=f"no model. Did you mean {folder} or .*checkpoint-9"):
        unpad.LLM(folder.parent)
    with pytest.raises(CheckpointError, match="is a file; an adapter is a folder"):
        load(folder / WEIGHTS)
    with pytest.raises(CheckpointError, match="is no PEFT adapter"):
        load(tiny("llama").folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(UnsupportedError, match="pickled"):
        load(folder)
    with pytest.raises(OptionError, match="adapters must map names"):
        tiny("llama").llm(adapters=[folder])


def test_an_adapter_alone_loads_its_base_model_or_says_why_not(tmp_path):
    folder = whole().edited(base_model_name_or_path=str(tiny("llama").folder))
    with unpad.LLM(folder, kv_dtype="float32", threads=1) as llm:
        shutil.rmtree(folder)  # all of it has been read
        np.testing.assert_allclose(llm.logits(IDS), whole().logits(IDS), atol=2e-4)
    with pytest.raises(CheckpointError, match="base_model_name_or_path names no model"):
        unpad.LLM(whole().edited(base_model_name_or_path=None))
    with pytest.raises(CheckpointError, match=r"whose base model does not open: .*gone"):
        unpad.LLM(whole().edited(base_model_name_or_path=str(tmp_path / "gone")))


def test_an_adapter_beside_a_model_is_not_left_off_in_silence(caplog):
    folder = shutil.copytree(tiny("llama").folder, whole().edited(), dirs_exist_ok=True)
    with unpad.LLM(folder, adapter=folder, kv_dtype="float32", threads=1) as llm:
        np.testing.assert_allclose(llm.logits(IDS), whole().logits(IDS), atol=2e-4)
    assert not caplog.text
    tiny("llama").check(folder, length=9)
    assert caplog.text.count("both a model and an adapter, which is left off") == 1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    yield from fake_hub.serve(tmp_path, monkeypatch)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_on_the_hub_is_checked_before_it_is_downloaded(hub, alone):
    folder = whole().edited(base_model_name_or_path=str(tiny("llama").folder))
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    (hub.folder / "optimizer.pt").write_text("unused")
    with pytest.raises(CheckpointError, match="does not fit"):
        tiny("gpt2").llm(adapter=fake_hub.REPO)
    assert WEIGHTS not in hub.sent
    arguments = {} if alone else {"adapter": fake_hub.REPO}
    source = fake_hub.REPO if alone else tiny("llama").folder
    with unpad.LLM(source, kv_dtype="float32", threads=1, **arguments) as llm:
        np.testing.assert_allclose(llm.logits(IDS), whole().logits(IDS), atol=2e-4)
    assert sorted(hub.sent) == [CONFIG, WEIGHTS]


def test_another_revision_of_the_base_model_gets_a_warning(hub, caplog):
    shutil.copytree(tiny("llama").folder, hub.folder, dirs_exist_ok=True)
    for revision in ("main", fake_hub.COMMIT, "step100"):
        assert not caplog.text
        folder = whole().edited(base_model_name_or_path=fake_hub.REPO, revision=revision)
        unpad.LLM(folder, threads=1).close()
    assert "the revision 'step100' of its base model, but runs over the main" in caplog.text


def test_a_vision_towers_part_may_be_there_only_if_it_is_untrained():
    def untrain(stored):
        for name, tensor in stored.items():
            if ".lora_B." in name and ".text_model." not in name:
                tensor.zero_()

    base = vision_zoo.seeing()
    adapter = adapt(base.model, target_modules=linear_layers(base.model))
    with pytest.raises(UnsupportedError, match=r"connector|vision_model"):
        unpad.LLM(base.folder, adapter=adapter.folder)
    with unpad.LLM(base.folder, adapter=adapter.edited(untrain), kv_dtype="float32") as llm:
        ids = list(range(50, 60))
        np.testing.assert_allclose(llm.logits(ids), adapter.logits(ids), atol=2e-4)
