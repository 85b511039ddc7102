"""The gain from an MTP head that predicts well, and the cost of one that does not."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import unpad
from benchmarks import mtp_model
from benchmarks.engines.ours import random_prompts, seconds_to_generate
from benchmarks.models import checkpoint_folder
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workloads.drafts import GREEDY, NO_SLOWER, SAMPLED, Answering
from unpad.engine.speculative.cost_model import CPU_KNEE, DraftCostModel

Rate = Callable[["unpad.LLM"], float]


def held_out_questions(setup: Setup) -> list[str]:
    lines = (mtp_model.trained(setup.workspace) / mtp_model.HELD_OUT).read_text().splitlines()
    return [json.loads(line)["text"].partition("\n")[0] for line in lines]


class _Always(DraftCostModel):
    """Drafts this many tokens at every step, so that unlikely drafts count in the rate too."""

    def __init__(self, tokens: int) -> None:
        super().__init__(CPU_KNEE)
        self._tokens = tokens

    def may_draft(self, load: int, *, decode_only: bool) -> bool:
        return True

    def plain_seconds(self, load: int) -> None:
        return None

    def best(self, load: int, chances: Sequence[float], spent: float = 0) -> tuple[int, float]:
        return (rows := min(len(chances), self._tokens)), rows


@contextmanager
def acceptance(tokens: int, options: dict[str, Any], setup: Setup) -> Iterator[Sampler]:

    folder = mtp_model.trained(setup.workspace)
    with unpad.LLM(folder, draft="mtp", quant="q8_0", threads=1) as llm:
        speculator = llm._client._engine._speculator
        assert speculator
        speculator.costs = _Always(tokens)

        def sample() -> float:
            for seed, question in enumerate(held_out_questions(setup)[:50]):
                llm.generate(question + "\n", max_new_tokens=64, seed=seed, **options)
            return 100 * llm.stats.accepted / llm.stats.drafted

        yield Sampler(sample, llm.description)


def _random_head(draft: str | None, setup: Setup, **arguments: Any) -> "unpad.LLM":
    folder = checkpoint_folder(setup.workspace, "hybrid")
    settings = {"quant": "q8_0", "prefix_cache": False, "threads": setup.threads, **arguments}
    return unpad.LLM(folder, draft=draft, random_weights=True, **settings)


@contextmanager
def with_random_head(rate: Rate, draft: str | None, setup: Setup) -> Iterator[Sampler]:
    with _random_head(draft, setup) as llm:
        _decode_rate(llm)  # lets the speculator learn that the head does not pay
        yield Sampler(partial(rate, llm), llm.description)


def _decode_rate(llm: "unpad.LLM") -> float:
    start = time.perf_counter()
    llm.generate([1], max_new_tokens=16, temperature=1.0, seed=llm.stats.steps, ignore_eos=True)
    return 16 / (time.perf_counter() - start)


def _prompt_rate(llm: "unpad.LLM") -> float:
    return 128 / seconds_to_generate(llm, random_prompts(llm, 1, 128), 1)


@contextmanager
def compute_memory(draft: str | None, setup: Setup) -> Iterator[Sampler]:
    with _random_head(draft, setup, context=32768) as llm:
        yield Sampler(lambda: llm.plan.compute / 2**20)


def _answering(name: str, model: Callable[[Setup], str]) -> list[Workload]:
    kinds = {
        "greedy": Answering(model, held_out_questions, 64, GREEDY),
        "sampled": Answering(model, held_out_questions, 64, SAMPLED),
        "batch16": Answering(model, held_out_questions, 32, SAMPLED, batch=16),
    }
    return [it.against_plain(f"mtp-{name}-{kind}", "mtp", NO_SLOWER) for kind, it in kinds.items()]


def _overhead(name: str, rate: Rate, *targets: Target) -> Workload:
    ours, plain = (partial(with_random_head, rate, draft) for draft in ("mtp", None))
    return Workload(f"draft-mtp-random-{name}", "tokens/s", ours, {"no drafts": plain}, targets)


WORKLOADS = [
    *(
        Workload(
            f"draft-mtp-acceptance-{name}-{tokens}",
            "%",
            partial(acceptance, tokens, options),
            {},
            timed=False,
        )
        for name, options in (("greedy", GREEDY), ("sampled", SAMPLED))
        for tokens in (1, 3)
    ),
    *_answering("small", lambda setup: str(mtp_model.trained(setup.workspace))),
    *_answering("wide", lambda setup: str(mtp_model.widened(setup.workspace))),
    _overhead("decode", _decode_rate, NO_SLOWER),
    _overhead("prompt", _prompt_rate),
    Workload(
        "draft-mtp-compute-memory",
        "MiB",
        partial(compute_memory, "mtp"),
        {"no drafts": partial(compute_memory, None)},
        (Target("ratio", 1.1, at_most=True),),
        lower_is_better=True,
        timed=False,
    ),
]
