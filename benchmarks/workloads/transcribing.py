"""Transcribing clips with beams, and the word error rate against their transcripts."""

from pathlib import Path

import unpad
from benchmarks.engines.encoders import Job, Peer, Race
from benchmarks.models import download
from benchmarks.quality import as_spoken, word_error_percent
from benchmarks.workload import Setup, Target
from benchmarks.workspace import BenchmarkError

BEAMS, CLIPS, WINDOW_SECONDS = 5, 8, 30


def transcripts(folder: Path) -> dict[str, str]:
    """By the clip's path, for the first lines of `metadata.csv`: `id|transcript|in words`."""
    metadata = folder / "metadata.csv"
    if not metadata.is_file():
        raise BenchmarkError(f"--clips: {metadata} is missing")
    rows = [line.split("|") for line in metadata.read_text(encoding="utf-8").splitlines()[:CLIPS]]
    if len(rows) < CLIPS or any(len(row) < 2 for row in rows):
        raise BenchmarkError(f"--clips: {metadata} needs {CLIPS} lines of id|transcript")
    return {str(folder / f"{row[0]}.flac"): row[1] for row in rows}


def _seconds(path: str) -> float:
    import av

    try:
        with av.open(path) as clip:
            seconds = sum(frame.samples / frame.sample_rate for frame in clip.decode(audio=0))
    except av.FFmpegError as error:
        raise BenchmarkError(f"--clips: cannot read {path}: {error.strerror}") from error
    if seconds > WINDOW_SECONDS:
        raise BenchmarkError(f"--clips: {path} is longer than {WINDOW_SECONDS} seconds")
    return seconds


def _job(setup: Setup) -> Job:
    assert setup.clips
    by_path = transcripts(setup.clips)
    seconds, checkpoint = sum(map(_seconds, by_path)), download(RACE.hub_id)
    references = as_spoken([*by_path.values()], checkpoint)
    return Job(
        [*by_path],
        seconds,
        lambda answers: [word_error_percent(references, as_spoken(answers, checkpoint))],
    )


def _ours(llm: "unpad.LLM", paths: list[str]) -> list[str]:
    return [result.text for result in llm.transcribe(paths, language="en", num_beams=BEAMS)]


RACE = Race(
    "transcribe-whisper",
    "openai/whisper-small",
    "transcribing",
    arguments=(BEAMS,),
    ours=_ours,
    peers={
        "CTranslate2": Peer("ctranslate2", [("int8", 8)], [("int8", 2), ("int8", 4)]),
        "faster-whisper": Peer("ctranslate2", [("int8", 1)], [("int8", 1)]),
        "onnxruntime": Peer("onnx_whisper", [("int8", 1)], [("int8", 1)]),
        "OpenVINO": Peer("openvino_whisper", [("static", 1)], [("static", 1), ("dynamic", 1)]),
        "PyTorch": Peer(None, [("int8", 4)], [("int8", 1)]),
    },
    job=_job,
    scores={"word-errors": "%"},
    warm_up=2,
)
WORKLOADS = [RACE.workload("audio s/s", Target("ratio", 2), "clips")]
