"""Summarising with beams, and the summaries' word error rate against float32 ones."""

from itertools import accumulate, pairwise

import unpad
from benchmarks.engines.encoders import Job, Peer, Race
from benchmarks.quality import word_error_percent
from benchmarks.workload import Setup, Target
from benchmarks.workspace import BenchmarkError
from unpad.cli.text_input import read_text_file

BEAMS, NEW_TOKENS = 4, 64
PASSAGE_WORDS = (120, 200, 320, 500)


def passages(text: str) -> list[str]:
    """One after another, from the start of `text`."""
    words, ends = text.split(), [0, *accumulate(PASSAGE_WORDS)]
    if len(words) < ends[-1]:
        raise BenchmarkError(f"--text: summaries need {ends[-1]} words")
    return [" ".join(words[start:end]) for start, end in pairwise(ends)]


def summaries(answers: list[tuple[str, int]]) -> list[str]:
    if wrong := [steps for _, steps in answers if steps != NEW_TOKENS]:
        raise BenchmarkError(f"a summary has {wrong[0]} tokens, not {NEW_TOKENS}")
    return [text for text, _ in answers]


def _job(setup: Setup) -> Job:
    assert setup.text
    inputs = passages(read_text_file(setup.text))
    references = summaries(RACE.float32_answers(inputs, setup))
    return Job(
        inputs,
        len(inputs) * NEW_TOKENS,
        lambda answers: [word_error_percent(references, summaries(answers))],
    )


def _ours(llm: "unpad.LLM", inputs: list[str]) -> list[tuple[str, int]]:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    results = llm.generate(inputs, num_beams=BEAMS, **lengths)
    return [(result.text, len(result.token_ids)) for result in results]


RACE = Race(
    "summarise-bart",
    "facebook/bart-large-cnn",
    "summarising",
    arguments=(BEAMS, NEW_TOKENS),
    ours=_ours,
    peers={
        "CTranslate2": Peer("ctranslate2", [("int8", 4)], [("int8", 1), ("int8", 2)]),
        "OpenVINO": Peer("openvino_bart", [("dynamic", 4)], [("dynamic", 2), ("static", 2)]),
        "PyTorch": Peer(None, [("int8", 4)], [("int8", 1), ("int8", 2)]),
    },
    job=_job,
    scores={"word-errors": "%"},
    warm_up=2,
)
WORKLOADS = [RACE.workload("tok/s", Target("ratio", 2), "text")]
