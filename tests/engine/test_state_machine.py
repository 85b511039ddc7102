"""Seeded walks through submissions, cancellations and steps, in a pool that is too small.

The test takes the place of the engine's thread, so a seed gives the same walk every time. No
published family has a window, global attention and recurrent state at once, so one is made here.
"""

import itertools
import json
import random
import shutil
import threading
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.released.surface import MODEL
from tests.support.decoding import assert_nothing_leaked
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of
from tests.support.vision_zoo import picture, seeing
from tests.support.zoo import Tiny
from unpad.engine import PromptImage
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.tasks import Classify, Generate, Score
from unpad.media.images import read_picture
from unpad.models import blocks, rope
from unpad.models.families import ARCHITECTURES, llama, mamba2

CONTEXT, LONGEST_PROMPT, MOST_NEW, WIDEST = 200, 130, 70, 3
LABELS = ["ab", "abc", "b"]
CONFIG = dict(
    model_type="hybrid",
    vocab_size=257,
    hidden_size=32,
    intermediate_size=32,
    num_attention_heads=2,
    num_heads=4,
    head_dim=16,
    n_groups=1,
    state_size=8,
)
OPTIONS = {
    "greedy": {},
    "sample": dict(temperature=1.0, seed=5, repetition_penalty=1.2),
    "samples": dict(temperature=1.0, seed=1, num_return_sequences=WIDEST),
    "beams": dict(num_beams=WIDEST, num_return_sequences=2),
    "regex": dict(regex="(abc)+"),  # what n-grams draft well
    "stream": dict(logit_bias={5: 9.0, 6: 9.0}),
}
KINDS = [*OPTIONS, "classify", "score"]


def build(c):
    g, x = blocks.embedding(c)
    heads = blocks.Heads.of(c)
    attention = blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size))
    mixers = replace(attention, window=37), lambda g, x: mamba2.mixer(g, c, x), attention
    for index, mixer in enumerate(mixers):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, mixer, blocks.dense(c))
    return blocks.head(g, c, x)


@pytest.fixture
def hybrid(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "hybrid", replace(llama.ARCHITECTURE, build=build))
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return Tiny(tmp_path, None)


@dataclass(frozen=True)
class Call:
    kind: str
    prompt: list
    new: int
    images: tuple = ()

    def request(self, llm):
        client, prompt = llm._client, TokenizedPrompt(self.prompt, (len(self.prompt) // 2,))
        prompt = replace(prompt, images=self.images)
        if self.kind == "score":
            return Score().request(prompt)
        if self.kind == "classify":
            return Classify(client, LABELS).request(prompt)
        options = dict(OPTIONS[self.kind], max_new_tokens=self.new, logprobs=True)
        return Generate.of(client, options, stream=self.kind == "stream").request(prompt)


def comparable(result):
    if isinstance(result, np.ndarray):
        return result.tolist()
    return replace(result, usage=replace(result.usage, cached_tokens=0))


class Caller:
    def __init__(self, walk):
        self.on_step, self.on_end = walk.on_step, walk.on_end


class Walk:
    def __init__(self, llm, solo, seed, callers):
        self.callers = [Caller(self) for _ in range(callers)]
        self.llm, self.solo, self.engine = llm, solo, engine_of(llm)
        self.chance, self.seen = random.Random(seed), Counter()
        self.open = {}  # each engine request's call and request, oldest first
        self.texts = [[1]]  # that later prompts may continue
        self.oldest_for = 0  # steps

    def shrink(self, pools):
        """Leaves each just enough for the largest request, and admits more than is prudent."""
        scheduler, has_room = self.engine._scheduler, self.engine._scheduler._has_room
        scheduler._has_room = lambda *asked: self.chance.random() < 0.1 or has_room(*asked)
        least = self.llm._client.capacity.sizer.of(LONGEST_PROMPT, MOST_NEW, WIDEST)
        for index in pools:
            scheduler.store.pools[index].capacity = least[index]

    def new_call(self):
        chance = self.chance
        stem = chance.choice(self.texts[-6:])
        stem = stem[: chance.choice([0, 0, 20, 31, 32, 33, 64, 128])]
        prompt = stem + chance.choices(range(4, 9), k=chance.choice([1, 2, 31]))
        call = Call(chance.choice(KINDS), [1, *prompt[1:], 4], chance.randint(1, MOST_NEW))
        return replace(call, prompt=call.prompt[:LONGEST_PROMPT])

    def remember(self, call, output=()):
        self.texts.append([*call.prompt, *output])

    def submit(self):
        request = (call := self.new_call()).request(self.llm)
        self.open[request.spec] = call, request
        self.remember(call)
        self.engine._thread = threading.current_thread()
        self.engine.submit([request.spec], self.chance.choice(self.callers))

    def on_step(self, request):
        pass

    def on_end(self, request, outcome):
        self.ended.append((*self.forget(request), outcome))

    def forget(self, request):
        if request is next(iter(self.open)):
            self.oldest_for = 0
        return self.open.pop(request)

    def cancel(self, requests):
        for request in requests:
            state = self.engine._scheduler.requests.get(request)
            self.seen["cancelled running" if state and state.running else "cancelled waiting"] += 1
            self.forget(request)
        self.engine.cancel(requests)

    def cancel_one(self):
        self.cancel(self.chance.sample(list(self.open), min(len(self.open), 1)))

    def interrupt(self):
        """Cancels all that a step holds once it is assembled, as Ctrl-C does."""
        backend = self.engine._backend

        def cancel(batch):
            self.cancel(list(dict.fromkeys(it.request.spec for it in self.engine._launching)))
            self.seen["interrupted"] += 1

        before_each_step(backend, cancel)
        self.step()
        del backend.launch

    def step(self):
        self.ended = []
        if self.engine._take_arrivals():
            self.engine._step()
            self.oldest_for += 1
        for call, request, outcome in self.ended:
            assert outcome.error is None, call
            result, [alone] = (
                request.result(outcome),
                self.solo._client.run([call.request(self.solo)]),
            )
            assert comparable(result) == comparable(alone)
            self.seen[call.kind] += 1
            if call.kind in OPTIONS:
                self.remember(call, result.token_ids)
        # At worst the oldest computes one token a step, and once again after preemption.
        assert self.oldest_for <= 2 * (LONGEST_PROMPT + WIDEST * MOST_NEW), "a request starves"
        for pool in self.engine._scheduler.store.pools:
            assert pool.free + len(pool.live.keys() | pool.cached.keys()) == pool.capacity

    def run(self, length):
        moves = {self.step: 160, self.submit: 30, self.cancel_one: 3, self.interrupt: 1}
        for move in self.chance.choices(list(moves), list(moves.values()), k=length):
            if move != self.submit or len(self.open) < 10:
                move()
        while self.open:
            self.step()
        self.step()


@pytest.mark.parametrize(
    ("scarce", "step_tokens", "draft", "callers"),
    [
        ([0], 64, None, 1),
        ([0], 64, "ngram", 3),
        ([1], 19, None, 8),
        ([1], 19, "ngram", 1),
        ([2], 7, None, 2),
        ([2], 7, "ngram", 1),
        ([0, 1, 2], 33, None, 1),
        ([0, 1, 2], 33, "ngram", 4),
    ],
)
def test_every_result_equals_its_solo_run_and_nothing_leaks_or_starves(
    hybrid, scarce, step_tokens, draft, callers
):
    settings = dict(step_tokens=step_tokens, random_weights=True, draft=draft)
    with (
        hybrid.llm(context=CONTEXT, **settings) as llm,
        hybrid.llm(random_weights=True, prefix_cache=False, draft=None) as solo,
    ):
        if draft:
            eager(llm)  # or else the clock would decide how much is drafted
        walk = Walk(llm, solo, seed=step_tokens, callers=callers)
        walk.engine._scheduler.fair_share.short_step = 4
        walk.engine._scheduler.fair_share.host_cost = lambda seconds: 0
        walk.shrink(scarce)
        try:
            walk.run(700)
        finally:
            walk.engine._thread = None
        stats, store = llm.stats, walk.engine._scheduler.store
        assert_nothing_leaked(llm)
    assert len(store.pools) == 3 and stats.preemptions and stats.cached_tokens
    assert walk.seen.keys() >= {"beams", "samples", "cancelled running", "interrupted"}
    assert draft is None or 0 < stats.accepted < stats.drafted


class PictureWalk(Walk):
    """Prompts have a few pictures, some of one size, and the tower has room for only one."""

    SIZES = (20, 100), (20, 100), (70, 40), (70, 40), (64, 64), (100, 15)

    def __init__(self, llm, *arguments, **named):
        super().__init__(llm, *arguments, **named)
        self.vision, self.tower = llm._client.vision, self.engine._tower
        self.pictures = [read_picture(picture(*it, seed)) for seed, it in enumerate(self.SIZES)]
        layouts = [self.vision.layout(*it.size) for it in self.pictures]
        self.tower.features.capacity = max(sum(it.tile_rows) for it in layouts)
        self.held = max(sum(it.patches) for it in layouts)
        self.tower._limits = replace(self.tower._limits, held_patches=self.held)
        self.tower.clock = itertools.count().__next__
        self.texts = [([1], ())]

    def new_call(self):
        chance = self.chance
        prompt, images = chance.choice(self.texts[-6:])
        kept = chance.choice([1, 1, 20, 33, 64, 128])
        while images and images[-1].rows[-1] >= kept:
            kept, images = min(kept, images[-1].rows[0]), images[:-1]
        prompt = prompt[:kept]
        for found in chance.choices(self.pictures, k=chance.choice([0, 1, 1, 2])):
            layout = self.vision.layout(*found.size)
            ids = np.array(self.llm._client.inputs.tokenizer.encode(layout.text))
            if len(prompt) + len(ids) <= LONGEST_PROMPT:
                rows = np.flatnonzero(ids == self.vision.image_token_id).astype(np.int32)
                ids[rows] = self.vision.row_id
                images += (PromptImage(found, layout, len(prompt) + rows),)
                prompt = prompt + ids.tolist()[: chance.choice([rows[-1] + 1, None])]
        prompt = prompt + chance.choices(range(70, 75), k=chance.choice([0, 1, 2, 31]))
        kind = chance.choice(list(OPTIONS))
        return Call(kind, prompt[:LONGEST_PROMPT], chance.randint(1, MOST_NEW // 2), images)

    def remember(self, call, output=()):
        self.texts.append(([*call.prompt, *output], call.images))

    def step(self):
        super().step()
        features = self.tower.features
        assert sum(map(len, features._tiles.values())) == features.rows <= features.capacity
        assert sum(self.tower._held[it] for it in self.tower._pixels) <= self.held


@pytest.mark.parametrize(
    ("name", "step_tokens", "draft", "callers"),
    [
        ("idefics3", 19, "ngram", 3),
        ("qwen3_vl", 64, None, 1),
        ("qwen3_5", 7, "ngram", 4),
        ("gemma3", 3, None, 8),
        ("gemma4_moe", 33, "ngram", 2),
    ],
)
def test_pictures_too(name, step_tokens, draft, callers):
    with (
        seeing(name).llm(context=CONTEXT, step_tokens=step_tokens, draft=draft) as llm,
        seeing(name).llm(prefix_cache=False, draft=None) as solo,
    ):
        if draft:
            eager(llm)
        walk = PictureWalk(llm, solo, seed=step_tokens, callers=callers)
        walk.engine._scheduler.fair_share.short_step = 4
        walk.engine._scheduler.fair_share.host_cost = lambda seconds: 0
        walk.shrink(range(len(walk.engine._scheduler.store.pools)))
        try:
            with walk.engine._turn:  # so that the model's steps run in the middle of the tower's
                walk.run(500)
        finally:
            walk.engine._thread = None
        stats = llm.stats
        assert_nothing_leaked(llm)
    assert stats.preemptions and stats.cached_tokens and stats.patches_computed
    assert callers == 1 or walk.engine._seconds_in_tower
