"""Which mmproj file a GGUF model gets, and when it is downloaded."""

import re
import shutil

import numpy as np
import pytest

import unpad
from tests.support.hub import REPO
from tests.support.mmproj_files import gguf_pair, write_mmproj, write_text_model
from tests.support.towers import check_tower, encoder, vision_of
from tests.support.vision_zoo import asking, picture, seeing
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, OptionError, UnpadError, UnsupportedError
from unpad.models import load_model
from unpad.models.preview import previews
from unpad.models.vision.loading import ImageOptions, with_vision

QUESTION = asking(picture(70, 40), "What?")


def lay_out(folder, *names, family="idefics3"):
    model = gguf_pair(family)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(
            model.with_name("mmproj-F32.gguf") if "mmproj" in name else model, folder / name
        )
    return folder / names[0]


def chosen(source, **options):
    return vision_of(source, **options).stored.checkpoint.path.name


@pytest.mark.parametrize(
    ("model", "wanted", "others"),
    [
        ("a-4b-Q4_K_M", "mmproj-F16", "mmproj-BF16 mmproj-F32 a-4b-UD-Q2_K_XL"),
        ("a-4b-BF16", "mmproj-BF16", "mmproj-F16 mmproj-F32"),
        ("a-4b-Q4_0", "mmproj-model-f16", ""),
        ("A-2B-Q4_K_M", "mmproj-A-2B-Q8_0", "mmproj-A-2B-f16 mmproj-A-2B-x-Q8_0 A-2B-x-Q4_0"),
        ("A-2B-f16", "mmproj-A-2B-f16", "mmproj-A-2B-Q8_0"),
        ("a.i1-IQ4_XS", "a.mmproj-Q8_0", "a.mmproj-f16 b.mmproj-Q8_0 b.Q8_0"),
        ("model", "mmproj-a-f16", ""),
        ("Q8_0/a-Q8_0", "mmproj-F16", ""),
    ],
)
def test_the_file_is_chosen_by_name_and_type(tmp_path, model, wanted, others):
    path = lay_out(tmp_path, *(f"{name}.gguf" for name in (model, wanted, *others.split())))
    assert chosen(path) == f"{wanted}.gguf"


@pytest.mark.parametrize(
    "names",
    [
        "gem-4b-Q4_0 mmproj-medgem-4b-f16",
        "gem-4b-Q4_0 mmproj-gem-4b-med-f16",
        "gem-4b-Q4_0 med-4b-Q4_0 mmproj-F16",
        "gem-4b-Q4_0 gem-4b-med-Q4_0 mmproj-gem-4b-med-f16",
        "model mmproj-a-f16 mmproj-b-f16",
    ],
)
def test_a_file_that_may_be_another_models_must_be_named(tmp_path, names):
    names = [f"{name}.gguf" for name in names.split()]
    path = lay_out(tmp_path, *names)
    with pytest.raises(UnsupportedError, match=r"not clear .* mmproj="):
        vision_of(path)
    assert chosen(path, mmproj=tmp_path / names[-1]) == chosen(path, mmproj=names[-1]) == names[-1]


def test_the_names_inside_the_files_pair_them_too(tmp_path):
    lay_out(tmp_path, "other-Q4_0.gguf")
    path = shutil.copy(write_text_model("idefics3", title="Mine"), tmp_path / "mine-Q4_0.gguf")
    write_mmproj("idefics3", tmp_path / "mmproj-F16.gguf", title="Other")
    write_mmproj("idefics3", tmp_path / "mmproj-F16 (1).gguf", title="Mine")
    assert chosen(path) == "mmproj-F16 (1).gguf"


@pytest.mark.parametrize(
    ("model", "tower", "edit", "cause"),
    [
        ("gemma3", "idefics3", None, "projector is 'idefics3'"),
        ("qwen3_5", "qwen3_vl", None, "2 deep-stack layers, and the model takes 0"),
        ("idefics3", "idefics3", lambda m, _: m.update(projection_dim=7), "width 7, not 96"),
        ("idefics3", "idefics3", lambda _, t: t.pop("v.post_ln.bias"), "lacks .* v.post_ln.bias"),
        ("idefics3", "idefics3", lambda _, t: t.update({"v.x": t["v.post_ln.bias"]}), "v.x"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_its_cause(tmp_path, model, tower, edit, cause):
    path = lay_out(tmp_path, "m.gguf", family=model)
    file = write_mmproj(tower, tmp_path / "mmproj.gguf", edit=edit)
    assert re.search(cause, load_model(open_checkpoint(path)).vision_fault)
    with pytest.raises(CheckpointError, match=cause):
        unpad.LLM(path, mmproj=file)


def test_a_cut_off_file_gives_way_to_a_whole_one(tmp_path):
    path = lay_out(tmp_path, "m.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes((tmp_path / "mmproj-F16.gguf").read_bytes()[:-99])
    assert chosen(path) == "mmproj-F32.gguf"
    (tmp_path / "mmproj-F32.gguf").unlink()
    assert "cut off" in load_model(open_checkpoint(path)).vision_fault


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_a_damaged_header_never_stops_the_text_model(name, tmp_path):
    checkpoint = open_checkpoint(lay_out(tmp_path, "m.gguf", "mmproj.gguf", family=name))
    text, file = load_model(checkpoint, images=None), tmp_path / "mmproj.gguf"
    sound, generator, faults = file.read_bytes(), np.random.default_rng(0), 0
    for at in generator.integers(1200, size=40):
        file.write_bytes(sound[:at] + generator.choice([b"\1", b"\6", b"\xff"]) + sound[at + 1 :])
        model = with_vision(text, checkpoint, ImageOptions(), random_weights=False)
        assert (model.vision is None) != (model.vision_fault is None)
        faults += model.vision is None
    assert faults


def test_a_model_without_image_tokens_takes_no_tower(tmp_path):
    """As SmolLM2, which has SmolVLM's type and width."""
    path = lay_out(tmp_path, "m.gguf", "mmproj-F16.gguf")
    path.write_bytes(path.read_bytes().replace(b"<fake_token", b"<some_token"))
    model = load_model(open_checkpoint(path))
    assert (model.vision, model.vision_fault) == (None, None)
    for source in (path, seeing().folder):
        with pytest.raises(OptionError, match="mmproj"):
            vision_of(source, mmproj=tmp_path / "mmproj-F16.gguf")


def test_a_name_that_fits_no_file_lists_those_there(tmp_path):
    with pytest.raises(CheckpointError, match=r"'Q8_0' is no file.* mmproj-F16.gguf"):
        unpad.LLM(lay_out(tmp_path, "m.gguf", "mmproj-F16.gguf"), mmproj="Q8_0")


def test_old_files_have_up_and_down_swapped_and_new_ones_may_hold_audio(tmp_path):
    def edit(metadata, tensors):
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        swapped = {".".join(swap.get(w, w) for w in n.split(".")): t for n, t in tensors.items()}
        tensors.update(swapped, **{"a.blk.0.ln1.weight": np.ones(3, np.float32)})

    write_mmproj("gemma3", tmp_path / "mmproj.gguf", edit=edit)
    check_tower("gemma3", vision_of(lay_out(tmp_path, "m.gguf", family="gemma3")))


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_a_quantised_file_is_close(name, tmp_path):
    file = write_mmproj(name, tmp_path / "mmproj.gguf", quantise="q8_0")
    exact, rounded = (
        encoder(vision_of(gguf_pair(name), mmproj=it, image_tokens=20))(picture(70, 40))
        for it in (None, file)
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.2 * np.linalg.norm(exact)


def test_gemma_3_works_without_its_image_token(tmp_path):
    path = lay_out(tmp_path, "m.gguf", "mmproj.gguf", family="gemma3")
    path.write_bytes(path.read_bytes().replace(b"<image_soft", b"<other_soft"))
    with unpad.LLM(path, kv_dtype="float32", threads=1) as llm:
        ids = llm.chat(QUESTION, max_new_tokens=3).token_ids
    assert ids == seeing("gemma3").answer(QUESTION, 3)[0]


def test_a_hub_models_file_is_downloaded_for_the_first_image(hub):
    lay_out(hub.folder, "m-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf")
    with previews(will_download=False) as preview:
        assert load_model(preview(REPO)).vision
    assert hub.sent == []
    with unpad.LLM(REPO, kv_dtype="float32", threads=1) as llm:
        llm.chat(asking("Hi"), max_new_tokens=1)
    assert hub.sent == ["m-Q8_0.gguf"]

    requests = hub.requests
    with unpad.LLM(REPO, kv_dtype="float32", threads=1) as llm:
        before = llm._client.vision.fingerprint
        assert hub.requests == requests
        hub.refusals["mmproj-F16.gguf"] = ""
        with pytest.raises(UnpadError, match=r"could not download mmproj-F16.gguf"):
            llm.chat(QUESTION)
        hub.refusals.clear()
        assert llm.chat(QUESTION, max_new_tokens=3).token_ids == seeing().answer(QUESTION, 3)[0]
    assert hub.sent == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert vision_of(REPO).fingerprint == before
    assert chosen(REPO, mmproj="f32") == "mmproj-F32.gguf"


def test_the_models_of_a_repository_share_a_plain_file(hub):
    lay_out(hub.folder, "m-Q8_0.gguf", "m-1M-Q4_0.gguf", "mmproj-F16.gguf", "mmproj-n-Q8_0.gguf")
    assert chosen(f"{REPO}:Q4_0") == "mmproj-F16.gguf"


def test_a_cached_model_loads_while_the_hub_is_down(hub):
    lay_out(hub.folder, "m-Q8_0.gguf", "mmproj-F16.gguf")
    open_checkpoint(REPO)
    hub.failure = 500, b""
    assert "hub cannot be reached" in load_model(open_checkpoint(REPO)).vision_fault
    hub.failure = None
    assert chosen(REPO) == "mmproj-F16.gguf"


def test_a_mirror_without_ranges_still_gives_the_tower(hub):
    lay_out(hub.folder, "m-Q8_0.gguf", "mmproj-F16.gguf")
    hub.has_ranges = None
    assert "mmproj=" in load_model(open_checkpoint(REPO)).vision_fault
    assert hub.sent == ["m-Q8_0.gguf"]
    assert chosen(REPO, mmproj="F16") == "mmproj-F16.gguf"


def test_the_processors_settings_are_downloaded_with_a_folder(hub):
    shutil.copytree(seeing().folder, hub.folder, dirs_exist_ok=True)
    assert vision_of(REPO).max_rows == vision_of(seeing().folder).max_rows == 40
