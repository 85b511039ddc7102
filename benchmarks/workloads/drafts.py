"""Speculative decoding against plain decoding. Both must give the same tokens."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import unpad
from benchmarks.engines.ours import random_prompts, warm_llm
from benchmarks.models import gguf_file
from benchmarks.quotations import EDITS, EXTRACTIONS
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError, note

SMALL, GPT2, DISTILGPT2 = "135m-q8_0", "gpt2-q8_0", "distilbert/distilgpt2"
DEPTH = 128
GREEDY: dict[str, Any] = {"do_sample": False}
SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
NO_SLOWER = Target("ratio", 0.97)

Source = str | Callable[[Setup], str]
"""A model or draft argument of LLM, or a function that makes one."""


@contextmanager
def step_time(model: str, rows: int, setup: Setup) -> Iterator[Sampler]:
    """Times a step that verifies `rows` rows of one sequence and rolls back all but the first."""
    from unpad.backends.base import SampleParams
    from unpad.engine.step import Chunk, launch_step
    from unpad.ragged import RaggedBatch, Replay

    with warm_llm(model, setup, draft="ngram") as llm:
        engine = llm._client._engine
        backend, store = engine._backend, engine._scheduler.store
        [tokens], state = random_prompts(llm, 1, DEPTH + rows), store.new()
        store.reserve(state, DEPTH)
        launch_step(backend, store, [Chunk(state, 0, tokens[:DEPTH], [])])()
        store.commit(state, DEPTH)

        def step() -> float:
            start = time.perf_counter()
            store.reserve(state, rows)
            batch = RaggedBatch.of([tokens[DEPTH:]], [state.length])
            backend.launch(
                "main", batch, store.map([state], range(rows - 1)), [SampleParams()] * rows
            )()
            if store.slots and rows > 1:
                backend.replay([Replay(0, 1, state.slot, state.next_slot)])
            store.commit(state, 1)
            store.trim(state, state.length)
            return 1000 * (time.perf_counter() - start)

        step()
        yield Sampler(lambda: median(step() for _ in range(3)), llm.description)


def mt_bench(setup: Setup) -> list[str]:
    """MT-Bench's questions, in an order that changes the category with each question."""
    if not setup.chats:
        raise BenchmarkError("this workload needs --chats FILE, MT-Bench's question.jsonl")
    questions = [json.loads(line)["turns"][0] for line in setup.chats.read_text().splitlines()]
    return [question for first in range(10) for question in questions[first::10]]


@dataclass(frozen=True)
class Answering:
    """Each pair answers the next question, or with a batch the first ones under the next seed."""

    model: Source
    questions: Callable[[Setup], Sequence[str]]
    new_tokens: int
    options: dict[str, Any]
    batch: int = 1
    quant: str | None = "q8_0"
    answers: dict[int, list[list[int]]] = field(default_factory=dict)  # by pair

    @contextmanager
    def contender(self, draft: Source | None, setup: Setup) -> Iterator[Sampler]:
        questions, path = self.questions(setup), _path(self.model, setup)
        draft = draft and _path(draft, setup)
        arguments = {"quant": self.quant, "prefix_cache": self.batch > 1, "threads": setup.threads}
        with unpad.LLM(path, draft=draft, **arguments) as llm:
            prompts = [_prompt(llm, question) for question in questions]
            # A batch's prompts are then in the prefix cache, so that its time is that of decoding.
            llm.generate(prompts[: self.batch] if self.batch > 1 else [[0]], max_new_tokens=2)
            pairs, totals = count(), [0.0, 0.0]

            def sample() -> float:
                pair = next(pairs)
                options = {**self.options, "seed": pair, "max_new_tokens": self.new_tokens}
                if self.batch > 1:
                    answers, seconds = _together(llm, prompts[: self.batch], options)
                else:
                    answers, seconds = _alone(llm, prompts[pair % len(prompts)], options)
                if self.answers.setdefault(pair, answers) != answers:
                    raise BenchmarkError("drafts changed an answer")
                tokens = sum(map(len, answers))
                totals[0], totals[1] = totals[0] + tokens, totals[1] + seconds
                return tokens / seconds

            yield Sampler(sample, llm.description)
            # A median would hide a cost that is rare.
            note(
                f"  draft={draft}: {totals[0]:.0f} tokens at {totals[0] / totals[1]:.1f} a second "
                f"in all; {llm.stats.accepted} of {llm.stats.drafted} drafted tokens accepted"
            )

    def against_plain(self, name: str, draft: Source, *targets: Target) -> Workload:
        peers = {"no drafts": partial(self.contender, None)}
        return Workload(f"draft-{name}", "tokens/s", partial(self.contender, draft), peers, targets)


def _path(source: Source, setup: Setup) -> str:
    return source if isinstance(source, str) else source(setup)


def _gguf(name: str) -> Source:
    return lambda setup: str(gguf_file(setup.workspace, name))


def _prompt(llm: "unpad.LLM", question: str) -> list[int]:
    assert llm.tokenizer
    if llm.tokenizer.chat_template:
        return llm.tokenizer.encode_chat([{"role": "user", "content": question}])
    return llm.tokenizer.encode(question + "\n\n")


def _alone(
    llm: "unpad.LLM", prompt: list[int], options: dict[str, Any]
) -> tuple[list[list[int]], float]:
    """The clock starts at the first token."""
    pieces = llm.stream(prompt, min_new_tokens=8, **options)
    next(pieces)
    start = time.perf_counter()
    tokens = [token for piece in pieces for token in piece.token_ids]
    return [tokens], time.perf_counter() - start


def _together(
    llm: "unpad.LLM", prompts: list[list[int]], options: dict[str, Any]
) -> tuple[list[list[int]], float]:
    start = time.perf_counter()
    results = llm.generate(prompts, ignore_eos=True, **options)
    return [result.token_ids for result in results], time.perf_counter() - start


def _verifying(model: str, *targets: Target) -> Workload:
    ours, peers = partial(step_time, model, 4), {"one row": partial(step_time, model, 1)}
    return Workload(f"draft-verify-{model}", "ms", ours, peers, targets, lower_is_better=True)


def _open_ended(name: str, model: Source, draft: Source) -> list[Workload]:
    kinds = {
        "greedy": Answering(model, mt_bench, 64, GREEDY),
        "sampled": Answering(model, mt_bench, 64, SAMPLED),
        "batch16": Answering(model, mt_bench, 32, SAMPLED, batch=16),
    }
    return [it.against_plain(f"{name}-{kind}", draft, NO_SLOWER) for kind, it in kinds.items()]


def _quoting(name: str, questions: Sequence[str]) -> Workload:
    answering = Answering(_gguf(SMALL), lambda setup: questions, 160, GREEDY)
    return answering.against_plain(f"ngram-{name}", "ngram", Target("ratio", 2))


WORKLOADS = [
    _verifying(SMALL, Target("ratio", 1.5, at_most=True)),
    _verifying("1.7b-q8_0", Target("ratio", 1.5, at_most=True)),
    _verifying("mamba-q8_0"),
    _verifying("hybrid-q4_k_m"),
    _quoting("edits", EDITS),
    _quoting("extraction", EXTRACTIONS),
    *_open_ended("ngram", _gguf(SMALL), "ngram"),
    *_open_ended("model", _gguf(GPT2), DISTILGPT2),
    Answering(_gguf("1.7b-bf16"), mt_bench, 64, GREEDY, quant=None).against_plain(
        "self", "self", Target("ratio", 1.5)
    ),
    Answering(_gguf("1.7b-bf16"), mt_bench, 64, GREEDY, quant=None).against_plain(
        "model-135m-for-1.7b", _gguf("135m-q8_0"), Target("ratio", 1.5)
    ),
    # distilgpt2 is too large to pay. This draft model reads a third of its model's bytes.
    Answering(_gguf("135m-bf16"), mt_bench, 64, GREEDY, quant=None).against_plain(
        "model-q4_0-for-bf16", _gguf("135m-q4_0"), NO_SLOWER
    ),
]
