"""Workloads that share a prompt's KV cache: beams, samples, choices, chats."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import unpad
from benchmarks.engines import race
from benchmarks.engines.ours import GREEDY, random_prompts, seconds_to_generate, warm_llm
from benchmarks.models import checkpoint_folder
from benchmarks.tasks import Beams, Work
from benchmarks.workload import Contender, Sampler, Setup, Target, Workload
from unpad.ragged import PAGE_TOKENS

MODEL = "135m-q8_0"
TASK = Beams(MODEL)
SAMPLES, SAMPLED_PROMPT, SAMPLED_TOKENS = 32, 4096, 16
CHOICES, CHOICE_BEAMS = 100_000, 256
CHAT_TOKENS, REPLY_WORDS, QUESTION_WORDS = 2000, 48, 16
# The sizes of Mamba-130M.
MAMBA = {"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 49152}

Loader = Callable[..., AbstractContextManager["unpad.LLM"]]


@contextmanager
def mamba(setup: Setup, **arguments: Any) -> Iterator["unpad.LLM"]:
    arguments |= {"tokenizer": checkpoint_folder(setup.workspace, "135m"), "quant": "q8_0"}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MAMBA))
        with unpad.LLM(
            folder, random_weights=True, draft=None, threads=setup.threads, **arguments
        ) as llm:
            llm.generate(list(range(16)), max_new_tokens=2, **GREEDY)
            yield llm


llama: Loader = partial(warm_llm, MODEL)


def _seconds(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def _search(llm: "unpad.LLM", work: Work) -> float:
    return seconds_to_generate(llm, work.prompts, work.new_tokens, num_beams=work.beams)


@contextmanager
def searching(task: Beams, setup: Setup) -> Iterator[Sampler]:
    with warm_llm(task.model, setup) as llm:
        rounds = task.rounds(setup)
        _search(llm, Work([list(range(100, 116))], 4, 4, task.beams))
        yield Sampler(lambda: _search(llm, next(rounds)), llm.description if task.beams > 1 else "")


@contextmanager
def peak_units(load: Loader, per: int, setup: Setup) -> Iterator[Sampler]:
    with load(setup, prefix_cache=False) as llm:
        _search(llm, next(TASK.rounds(setup)))
        # A pool reuses freed pages and slots first, so the count that it has touched is its peak.
        yield Sampler(lambda: llm._client._engine._scheduler.store.pools[-1]._touched / per)


@contextmanager
def sampling(share_pages: bool, setup: Setup) -> Iterator[Sampler]:
    from unpad.backends.cpu import backend

    switched = partial(backend.NativeBackend, share_pages=share_pages)
    with (
        mock.patch.object(backend, "NativeBackend", switched),
        llama(setup, prefix_cache=True) as llm,
    ):
        [prompt] = random_prompts(llm, 1, SAMPLED_PROMPT)
        options = {"num_return_sequences": SAMPLES, "temperature": 1.0, "ignore_eos": True}

        def sample() -> float:
            # The clock starts at the first tokens, so the prefix cache saves untimed work.
            pieces = llm.stream(prompt, max_new_tokens=SAMPLED_TOKENS + 1, seed=0, **options)
            next(pieces)
            return SAMPLES * SAMPLED_TOKENS / _seconds(list, pieces)

        yield Sampler(sample)


def _words(llm: "unpad.LLM") -> list[str]:
    """Words that are one token each, with the leading space."""
    assert llm.tokenizer
    pieces = (llm.tokenizer.decode([token]) for token in range(1000, 20000))
    return [piece for piece in pieces if piece[0] == " " and piece[1:].isalpha()]


@contextmanager
def choosing(setup: Setup) -> Iterator[Sampler]:
    with llama(setup) as llm:
        words, rng, choices = _words(llm), random.Random(0), set[str]()
        while len(choices) < CHOICES:  # as in product names, beginnings are shared
            tail = rng.choices(words, k=rng.randint(1, 3))
            choices.add("".join([rng.choice(words[:1000]), rng.choice(words[:50]), *tail]))
        options: dict[str, Any] = {"choices": sorted(choices), "do_sample": False}
        llm.generate([100], **options)  # builds the trie
        options |= {"num_beams": CHOICE_BEAMS, "num_return_sequences": CHOICE_BEAMS}
        rounds = TASK.rounds(setup)

        def sample() -> float:
            before = llm.stats.backend_seconds
            seconds = _seconds(llm.generate, next(rounds).prompts[0], **options)
            return 100 * (1 - (llm.stats.backend_seconds - before) / seconds)

        yield Sampler(sample, llm.description)


@contextmanager
def second_turn(load: Loader, cached: bool, setup: Setup) -> Iterator[Sampler]:
    """The reply is not the one that was generated, as if a template had rewritten it."""
    with load(setup, prefix_cache=cached) as llm:
        words, rng, turns = _words(llm), random.Random(0), count()

        def says(role: str, length: int, first: str = "") -> dict[str, str]:
            return {"role": role, "content": first + "".join(rng.choices(words, k=length))}

        opening = says("user", CHAT_TOKENS)
        if cached:
            llm.chat([opening], max_new_tokens=8, **GREEDY)

        def sample() -> float:
            reply = says("assistant", REPLY_WORDS - 1, words[next(turns)])
            chat = [opening, reply, says("user", QUESTION_WORDS)]
            return _seconds(llm.chat, chat, max_new_tokens=1, **GREEDY)

        yield Sampler(sample)


def _against_greedy(name: str, task: Beams, bound: float) -> Workload:
    greedy = {"unpad, greedy": partial(searching, replace(task, beams=1))}
    targets = (Target("ratio", bound, at_most=True),)
    return Workload(name, "s", partial(searching, task), greedy, targets, lower_is_better=True)


def _under(name: str, unit: str, ours: Contender, bound: float, timed: bool) -> Workload:
    targets = (Target("value", bound, at_most=True),)
    return Workload(name, unit, ours, {}, targets, lower_is_better=True, timed=timed)


def _second_turn(model: str, load: Loader) -> Workload:
    ours, cold = (
        partial(second_turn, load, True),
        {"unpad, cold": partial(second_turn, load, False)},
    )
    targets = (Target("ratio", 0.1, at_most=True),)
    return Workload(f"second-turn-{model}", "s", ours, cold, targets, lower_is_better=True)


_PAGES = (TASK.prompt_tokens + TASK.beams * TASK.new_tokens) / PAGE_TOKENS

WORKLOADS = [
    _against_greedy(f"beams-first-token-{MODEL}", replace(TASK, new_tokens=1), 1.05),
    _against_greedy(f"beams-greedy-{MODEL}", TASK, 1.6),
    race(f"beams-{MODEL}", TASK, Target("ratio", 4.5)),
    race("beams-135m-bf16", Beams("135m-bf16"), Target("ratio", 10, peer="transformers")),
    _under(f"beams-pages-{MODEL}", "pages", partial(peak_units, llama, 1), _PAGES, False),
    _under("beams-slots-mamba", "slots a beam", partial(peak_units, mamba, TASK.beams), 2, False),
    Workload(
        f"samples-{MODEL}",
        "tok/s",
        partial(sampling, True),
        {"unpad, no shared reads": partial(sampling, False)},
        (Target("ratio", 1.3),),
    ),
    _under(f"choices-{MODEL}", "%", choosing, 15, True),
    _second_turn(MODEL, llama),
    _second_turn("mamba", mamba),
]
