import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.__main__ import _only_against
from benchmarks.engines import encoders
from benchmarks.engines.encoders import Job, Peer, Race
from benchmarks.engines.processes import worker
from benchmarks.measure import measure
from benchmarks.quality import as_spoken, cosines, word_error_percent
from benchmarks.workers.batching import BatchingPeer
from benchmarks.workload import Setup, Target
from benchmarks.workloads.summarising import passages, summaries
from benchmarks.workspace import BenchmarkError, Workspace


@pytest.mark.parametrize("workers", [1, 2])
def test_batches_are_sorted_by_length_and_answers_keep_the_inputs_order(workers):
    batches = []

    class Upper(BatchingPeer):
        def load(self):
            return [lambda rows: batches.append(rows) or [r.upper() for r in rows]] * workers

    peer = Upper("", 2, f"int8, batch 2, workers {workers}")
    assert peer.in_batches(["bb", "dddd", "a", "ccc", "e"]) == ["BB", "DDDD", "A", "CCC", "E"]
    assert sorted(batches) == [["bb", "a"], ["dddd", "ccc"], ["e"]]
    assert peer.threads_each * workers == 2


def test_scores_are_those_of_the_timed_samples_and_may_be_zero(tmp_path, monkeypatch):
    @contextmanager
    def fake_llm(*arguments, **options):
        yield type("LLM", (), {"description": ""})

    @contextmanager
    def fake_worker(python, kind, folder, threads, settings):
        yield lambda *request: (1, 0) if "workers 2" in settings else (10, 50)

    monkeypatch.setattr(encoders.unpad, "LLM", fake_llm)
    monkeypatch.setattr(encoders, "worker", fake_worker)
    monkeypatch.setattr(encoders, "peers_python", lambda workspace: None)
    monkeypatch.setattr(encoders, "download", lambda *names: tmp_path)
    peers = dict.fromkeys(["PyTorch", "OpenVINO"], Peer(None, [("int8", 4)], [("int8", 1)]))
    job = Job(["text"], 1, lambda errors: [errors])
    race = Race("w", "", "", (), lambda *_: 3, peers, lambda setup: job, {"errors": "%"}, 1)
    workload = _only_against(["PyTorch"], race.workload("texts/s", Target("ratio", 2), "text"))

    result = measure(workload, Setup(Workspace(tmp_path), threads=2, pairs=2))
    assert result.settings["PyTorch"] == "int8, batch 1, workers 2"
    (errors,) = result.beside
    assert json.loads(json.dumps(report.record(errors)))["samples"] == {
        "unpad": [3, 3],
        "PyTorch": [0, 0],
    }
    assert "0 % PyTorch" in report.table([result, errors])


def test_a_worker_that_ends_is_reported_with_its_reason():
    with (
        pytest.raises(BenchmarkError, match="Missing"),
        worker(sys.executable, "batching.Missing", Path(), 1, "") as call,
    ):
        call("run")


def test_passages_follow_one_another():
    cut = [passage.split() for passage in passages(" ".join(map(str, range(2000))))]
    assert [(len(words), int(words[0])) for words in cut] == [
        (120, 0),
        (200, 120),
        (320, 320),
        (500, 640),
    ]


def test_a_summary_of_fewer_steps_is_refused():
    with pytest.raises(BenchmarkError, match="63 tokens"):
        summaries([("whole", 64), ("short", 63)])


def test_cosines_ignore_length():
    assert cosines([[1, 0], [1, 0]], [[5, 0], [3, 4]]) == pytest.approx((0.8, 0.6))


def test_word_errors_are_pooled_and_ignore_how_speech_is_written(tmp_path):
    pytest.importorskip("jiwer")
    (tmp_path / "normalizer.json").write_text("{}")
    references = as_spoken(['The "forty-two line Bible"', "modern."], tmp_path)
    answers = as_spoken([" the 42 line bible,", "model"], tmp_path)
    assert word_error_percent(references, answers) == pytest.approx(20)
