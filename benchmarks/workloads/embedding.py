"""Embedding many short texts, and the cosine of the embeddings to float32 ones."""

import json
from functools import partial

from benchmarks.engines.encoders import Job, Peer, Race
from benchmarks.quality import cosines
from benchmarks.workload import Setup, Target
from benchmarks.workspace import BenchmarkError

TEXTS = 1000


def _job(setup: Setup) -> Job:
    assert setup.questions
    try:
        lines = setup.questions.read_text(encoding="utf-8").splitlines()[:TEXTS]
        texts = [json.loads(line)["question"] for line in lines]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError('--questions: each line must be JSON with a "question"') from error
    if len(texts) < TEXTS:
        raise BenchmarkError(f"--questions: {setup.questions} has fewer than {TEXTS} lines")
    return Job(texts, TEXTS, partial(cosines, RACE.float32_answers(texts, setup)))


RACE = Race(
    "embed-minilm",
    "sentence-transformers/all-MiniLM-L6-v2",
    "embedding",
    arguments=(),
    ours=lambda llm, texts: llm.embed(texts),
    peers={
        "CTranslate2": Peer("ctranslate2", [("int8", 32)], [("int8", 4), ("int8", 16)]),
        "onnxruntime": Peer("onnx_bert", [("fused", 8)], [("fused", 1), ("fused", 4)]),
        "OpenVINO": Peer("openvino_bert", [("static", 16)], [("static", 4), ("dynamic", 4)]),
        "PyTorch": Peer(None, [("int8", 16)], [("int8", 8)]),
    },
    job=_job,
    scores={"mean-cosine": "", "least-cosine": ""},
    warm_up=TEXTS,  # OpenVINO and oneDNN compile kernels for each shape that they meet
)
WORKLOADS = [RACE.workload("texts/s", Target("ratio", 1.5), "questions")]
