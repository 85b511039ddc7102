"""Pictures in the engine: each is computed once, in ragged steps, and changes no other result."""

import itertools
import re
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.decoding import assert_nothing_leaked
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of
from tests.support.mtp import headed
from tests.support.vision_zoo import asking, picture, seeing
from unpad import errors
from unpad.engine import PromptImage
from unpad.engine.images import PromptImages
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.frontend.tasks import Generate
from unpad.media.images import read_picture
from unpad.models.vision import Layout
from unpad.ragged import indices
from unpad.state import PrefixKey

CAT, DOG, THIN = picture(120, 90), picture(120, 90, seed=1), picture(20, 100)
OPTIONS = dict(max_new_tokens=6, logprobs=0)
CHATS = [
    asking(CAT, "What is this?"),
    asking("No picture, only some text."),
    asking("Compare ", THIN, " with ", DOG, " please"),
    asking(picture(33, 33), picture(64, 20)),
]


def bits(results):
    return [(it.token_ids, it.outputs[0].logprobs) for it in results]


def alone(name, chats):
    with seeing(name).llm(prefix_cache=False, draft=None) as llm:
        return bits(llm.chat(chat, **OPTIONS) for chat in chats)


def request_for(llm, chat, stream=False, **options):
    task = Generate.of(llm._client, OPTIONS | options, stream=stream)
    return llm._client.prepare(Chat(chat, ChatSettings()), task)


def patches(llm, *images):
    return sum(sum(llm._client.vision.layout(*it.size).patches) for it in images)


def tower_of(llm):
    return engine_of(llm)._tower


def before_each_tower_step(llm, callback):
    tower = tower_of(llm)
    tower.backend = tower.backend or tower._load_backend()

    def on_launch(batch):
        if batch.inputs.keys() == llm._client.vision.tower.graph.inputs.keys():
            callback(batch)

    before_each_step(tower.backend, on_launch)


def forget_features(llm):
    features = tower_of(llm).features
    features._tiles.clear()
    features.rows = 0


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
def test_another_question_starts_after_the_picture_and_another_picture_never_hits(name):
    chats = [asking(CAT, "What is in this picture?"), asking(CAT, "Its colour?"), asking(DOG, "?")]
    with seeing(name).llm() as llm:
        rows = request_for(llm, chats[0]).spec.images[0].rows
        results = []
        for chat in chats:
            results.append(llm.chat(chat, **OPTIONS))
            forget_features(llm)
        assert results[1].usage.cached_tokens > rows[-1]
        assert results[2].usage.cached_tokens <= rows[0]
        assert llm.stats.patches_computed == patches(llm, CAT, DOG)
    assert bits(results) == alone(name, chats)


def test_features_serve_a_batch_and_another_system_prompt():
    system = [{"role": "system", "content": "Be brief."}]
    chats = [asking(CAT, "One"), asking("Two", CAT, CAT.copy()), system + asking(CAT, "Three")]
    with seeing().llm(prefix_cache=False) as llm:
        results = [*llm.chat(chats[:2], **OPTIONS), llm.chat(chats[2], **OPTIONS)]
        assert llm.stats.patches_computed == patches(llm, CAT)
    assert bits(results) == alone("idefics3", chats)


def test_the_tower_skips_the_tiles_that_the_prefix_cache_has():
    with seeing().llm() as llm:
        first = llm.chat(chat := asking(CAT, "Hi"), **OPTIONS)
        wait_until_idle(llm)
        rows, prefixes = request_for(llm, chat).spec.images[0].rows, engine_of(llm)._scheduler.cache
        while max(key.length for key in prefixes.prefixes._keys) > rows[-1] - 8:
            prefixes.prefixes.evict()
        forget_features(llm)
        again = llm.chat(chat, **OPTIONS)
        lacking = len({at // 4 for at in np.flatnonzero(rows >= again.usage.cached_tokens)})
        assert 0 < lacking < len(rows) // 4
        assert llm.stats.patches_computed == patches(llm, CAT) + 16 * lacking
    assert bits([again]) == bits([first])


def wait_until_idle(llm):
    if thread := engine_of(llm)._thread:
        thread.join()


def test_a_hit_inside_a_picture_needs_all_the_bits_of_its_hash():
    def keyed(image, rows):
        placed = PromptImage(
            read_picture(image), Layout("", (rows,), (1,)), indices(range(2, 2 + rows))
        )
        images = PromptImages([placed], bidirectional=False)
        return images, images.keyed(PrefixKey.of([7] * 20))

    (images, cat), (_, dog) = keyed(CAT, 12), keyed(DOG, 12)
    assert cat == keyed(CAT.copy(), 12)[1] and cat.common_length(dog) == 2
    words = np.frombuffer(cat.tokens, np.int32)
    assert len(set(words[2:14])) == 12 and (words[2:14] < 0).all() and (words[14:] == 7).all()
    assert [images.reusable(n) for n in (1, 2, 3, 10, 11, 20)] == [1, 2, 2, 2, 11, 20]
    assert keyed(CAT, 1)[1].namespace != keyed(DOG, 1)[1].namespace


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_moe"])
def test_the_same_bits_alone_in_a_batch_and_at_any_step_tokens(name):
    expected = alone(name, CHATS)
    for step_tokens in (1, 3, 512):
        with seeing(name).llm(step_tokens=step_tokens) as llm:
            steps = []
            before_each_tower_step(llm, steps.append)
            assert bits(llm.chat(CHATS, **OPTIONS)) == expected
            assert sum(len(it.tokens) for it in steps) == llm.stats.patches_computed
            assert_nothing_leaked(llm)


def test_a_tower_step_is_one_ragged_batch_of_several_pictures():
    with seeing("qwen3_vl").llm() as llm:
        before_each_tower_step(llm, (steps := []).append)
        llm.chat(CHATS, **OPTIONS)
        images = [it for chat in CHATS for it in request_for(llm, chat).spec.images]
    [lengths] = (np.diff(it.offsets).tolist() for it in steps)
    assert sorted(lengths) == sorted(it.layout.patches[0] for it in images)
    assert len(set(lengths)) > 2


def edited(name, config, tensors=None):
    """With the tokenizer and the processor's settings, which Tiny.edited leaves behind."""
    model = seeing(name).edited(config, tensors)
    for file in seeing(name).folder.iterdir():
        if not (model.folder / file.name).exists():
            shutil.copy(file, model.folder)
    return model


@pytest.mark.parametrize("draft", ["ngram", "self", "mtp", "model"])
def test_drafts_go_on_from_a_pictures_rotary_positions(draft):
    model, options = seeing("qwen3_5"), dict(max_new_tokens=24, logprobs=0, logit_bias={70: 2.0})
    if draft == "mtp":
        head = {f"mtp.{key}": it.numpy() for key, it in headed("qwen3_5").head.state_dict().items()}
        model = edited(
            "qwen3_5",
            lambda config: config["text_config"].update(mtp_num_hidden_layers=1),
            lambda tensors: tensors.update(head),
        )
    with model.llm(draft=None) as plain:
        expected = plain.chat(CHATS, **options)
    with eager(model.llm(draft=model.folder if draft == "model" else draft)) as llm:
        assert bits(llm.chat(CHATS, **options)) == bits(expected)
        assert llm.stats.accepted
        before_each_step(engine_of(llm)._backend, (steps := []).append)
        llm.chat(CHATS[0], **options)
    # Wrong positions in a draft graph's steps would show in no result.
    assert len({int(x) for it in steps[2:] for x in (it.rotary.T - it.positions).ravel()}) == 1


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_5", 1), ("gemma3", 1), ("qwen3_vl", 2)])
def test_the_torch_back_end_with_overlapped_steps(name, ranks):
    settings = dict(backend="torch", device="cpu", context=256, step_tokens=16)
    with seeing(name).llm(tensor_parallel=ranks, **settings) as llm:
        engine_of(llm)._backend.overlaps = True
        found = bits(llm.chat(CHATS, **OPTIONS))
    for (ids, logprobs), expected in zip(found, alone(name, CHATS), strict=True):
        assert ids == expected[0]
        np.testing.assert_allclose(logprobs, expected[1], atol=2e-4)


def test_the_plan_shows_the_tower_and_text_does_not_load_it():
    with seeing().llm(memory="512MiB") as llm:
        plan = llm.plan
        assert plan.total == plan.weights + plan.cache + plan.compute + plan.runtime + plan.vision
        assert plan.vision and plan.total <= 512 << 20
        llm.chat(CHATS[1], **OPTIONS)
        assert tower_of(llm).backend is None
        llm.chat(CHATS[0], **OPTIONS)
        footprint = tower_of(llm).backend.footprint
        assert plan.vision > footprint.weights + footprint.compute


@pytest.mark.parametrize(("name", "draft"), [("idefics3", True), ("qwen3_5", False)])
def test_text_keeps_its_context_where_the_tower_does_not_fit(name, draft):
    model = edited(name, lambda it: it["text_config"].update(max_position_embeddings=1 << 24))
    blind = model.edited(lambda it: it.pop("vision_config"))
    settings = dict(memory="400MiB", draft=model.folder if draft else "auto")
    with (
        model.llm(**settings) as llm,
        blind.llm(**settings | {"draft": blind.folder if draft else "auto"}) as text,
    ):
        assert llm.context == text.context < 1 << 24 and not llm.plan.vision
        with pytest.raises(errors.MemoryBudgetError, match="vision tower") as refusal:
            llm.chat(CHATS[0], **OPTIONS)
        assert llm.chat(CHATS[1], **OPTIONS).token_ids
    shorter, same, more = re.findall(r"(?:context|memory)=(\d\w*)", str(refusal.value))
    for advice in dict(context=int(shorter)), dict(context=int(same), memory=more):
        with model.llm(**settings | advice) as llm:
            assert llm.chat(CHATS[0], **OPTIONS).token_ids


def ends_of(llm, requests):
    ends = {}
    with llm._client.submit(requests) as handle:
        while handle.pending:
            ends |= {event.index: event for event in handle.events()}
    return [ends[index] for index in range(len(requests))]


def test_a_picture_that_cannot_be_decoded_again_fails_its_own_request():
    def gone():
        raise errors.PromptError("the file is gone")

    with seeing().llm() as llm:
        requests = [request_for(llm, chat) for chat in [CHATS[0], *CHATS]]
        [image] = (spec := requests[0].spec).images
        image = replace(image, picture=replace(image.picture, _decode=gone))
        requests[0] = replace(requests[0], spec=replace(spec, images=(image,)))
        failed, *others = ends_of(llm, requests)
        assert "gone" in str(failed.outcome.error)
        assert bits(it.result() for it in others) == alone("idefics3", CHATS)
        assert_nothing_leaked(llm)


def test_a_tower_that_fails_to_load_fails_only_pictures_and_is_tried_again():
    def unreadable():
        raise errors.CheckpointError("the tower is cut short")

    with seeing().llm() as llm:
        tower = tower_of(llm)
        load, tower._load_backend = tower._load_backend, unreadable
        failed, text = ends_of(llm, [request_for(llm, chat) for chat in CHATS[:2]])
        assert "cut short" in str(failed.outcome.error) and text.result().token_ids
        tower._load_backend = load
        assert bits(llm.chat(CHATS, **OPTIONS)) == alone("idefics3", CHATS)


def test_features_that_are_not_finite_are_not_kept():
    with seeing().llm() as llm:
        before_each_tower_step(llm, lambda batch: [it.fill(np.nan) for it in batch.inputs.values()])
        with pytest.raises(errors.NumericalError, match="vision tower"):
            llm.chat(CHATS[0], **OPTIONS)
        del tower_of(llm).backend.launch
        assert bits(llm.chat(CHATS[:1], **OPTIONS)) == alone("idefics3", CHATS[:1])


def test_cancelling_ends_the_towers_step():
    with seeing().llm() as llm:
        request, cancelled = request_for(llm, CHATS[0]), threading.Event()

        def cancel(batch):
            engine_of(llm).cancel([request.spec])
            cancelled.set()

        before_each_tower_step(llm, cancel)
        with llm._client.submit([request]):
            assert cancelled.wait(20)
        assert_nothing_leaked(llm)
        assert llm.stats.patches_computed == 0 and not tower_of(llm)._pixels
        del tower_of(llm).backend.launch
        assert bits(llm.chat(CHATS[:1], **OPTIONS)) == alone("idefics3", CHATS[:1])


class Ticks:
    """Stands in for the engine's thread and its clock: a tower step takes ten of the model's."""

    def __init__(self, llm):
        self.engine, self.now, self.log = engine_of(llm), 0, []
        tower_of(llm).clock = lambda: self.now
        before_each_step(self.engine._backend, lambda batch: self.tick("model", 1))
        before_each_tower_step(llm, lambda batch: self.tick("tower", 10))

    def tick(self, what, seconds):
        self.now += seconds
        self.log.append(what)

    def run(self, until=lambda: False):
        while not until() and self.engine._take_arrivals():
            self.engine._step()

    def submit(self, llm, requests):
        self.engine._thread = threading.current_thread()
        return llm._client.submit(requests).__enter__()


def test_a_stream_and_a_small_picture_do_not_wait_for_a_job_of_pictures():
    with seeing().llm(step_tokens=8, draft=None) as llm:
        ticks = Ticks(llm)
        job = [request_for(llm, asking(picture(96, 96, seed))) for seed in range(6)]
        job = ticks.submit(llm, job)
        ticks.run(lambda: "tower" in ticks.log)
        stream = ticks.submit(llm, [request_for(llm, CHATS[1], True, max_new_tokens=200)])
        small = request_for(llm, asking(THIN))
        ticks.submit(llm, [small])
        scheduler = ticks.engine._scheduler
        ticks.run(lambda: small.spec.admission.cached_tokens is not None)
        ticks.run(lambda: small.spec not in scheduler.requests)
        assert llm.stats.patches_computed <= 3 * patches(llm, THIN)
        between = "".join(it[0] for it in ticks.log).split("t")[2:-1]
        assert between and min(map(len, between)) >= 10
        ticks.run()
        assert len(job.results()) == 6 and stream.results()


def test_text_is_answered_in_the_middle_of_a_towers_step():
    with seeing().llm() as llm:
        tower_of(llm).clock = itertools.count().__next__  # every instruction fills a slice
        text, seen = request_for(llm, CHATS[1]), []

        def submit_text(batch):
            seen.append(llm._client.submit([text]).__enter__())
            before_each_step(engine_of(llm)._backend, lambda _: seen.append(llm.stats))

        before_each_tower_step(llm, submit_text)
        results = [llm.chat(CHATS[0], **OPTIONS), *seen[0].results()]
        assert sum(not it.patches_computed for it in seen[1:]) >= 2
        assert_nothing_leaked(llm)
    assert bits(results) == alone("idefics3", CHATS[:2])


def test_a_step_that_fails_in_the_middle_of_the_towers_leaves_the_engine_usable():
    with seeing().llm() as llm:
        engine, text = engine_of(llm), request_for(llm, CHATS[1])
        tower_of(llm).clock = itertools.count().__next__

        def submit_text(batch):
            llm._client.submit([text]).__enter__()
            before_each_step(engine._backend, lambda _: 1 / 0)

        before_each_tower_step(llm, submit_text)
        with pytest.raises(ZeroDivisionError):
            llm.chat(CHATS[0], **OPTIONS)
        assert_nothing_leaked(llm)
        assert not llm.stats.patches_computed
        del engine._backend.launch, tower_of(llm).backend.launch
        assert bits(llm.chat(CHATS, **OPTIONS)) == alone("idefics3", CHATS)


def test_a_queue_of_pictures_holds_few_pixels_and_features():
    chats = [asking(picture(40, 40 + seed % 50, seed)) for seed in range(100)]
    with seeing().llm(step_tokens=64) as llm:
        tower, held = tower_of(llm), []
        tower.features.capacity = 2 * llm._client.vision.max_rows
        before_each_tower_step(
            llm, lambda _: held.append((len(tower._pixels), tower.features.rows))
        )
        llm.chat(chats, max_new_tokens=2)
        assert max(it[0] for it in held) <= 3 and max(it[1] for it in held) <= 80
        assert llm.stats.patches_computed == patches(
            llm, *(it[0]["content"][0]["image"] for it in chats)
        )
