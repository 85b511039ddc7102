import json
import wave
from pathlib import Path

import numpy as np
import pytest

import unpad
from unpad.cli.transcribe import _DECODING
from unpad.cli.transcripts import Format, output_paths, render
from unpad.decoding.results import Segment, Transcription
from unpad.errors import OptionError
from unpad.frontend.transcription import TranscribeKwargs

WHISPER = "openai/whisper-tiny"
QUICK = ["--num-beams", 1, "--max-new-tokens", 6, "--language", "German"]


def write_wav(path, pitch=0):
    """A second of a tone, or of silence."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        tone = 8000 * np.sin(2 * np.pi * pitch * np.arange(16000) / 16000)
        file.writeframes(tone.astype("<i2").tobytes())
    return path


def test_it_prints_what_the_library_gives_in_the_order_of_the_files(
    unpad_command, tmp_path, monkeypatch
):
    monkeypatch.setattr("unpad.decoding.whisper._NO_SPEECH_CHANCE", 2)  # a tone then gets words
    tone, silence = write_wav(tmp_path / "tone.wav", 440), write_wav(tmp_path / "silence.wav")
    flags = [*QUICK, "--task", "translate", "--prompt", "Beep.", "--format", "json"]
    outcome = unpad_command("transcribe", WHISPER, "-", silence, *flags, stdin=tone.read_bytes())
    options = dict(num_beams=1, max_new_tokens=6, language="de", task="translate", prompt="Beep.")
    with unpad.LLM(WHISPER, threads=1, kv_dtype="float32") as llm:
        expected = llm.transcribe(tone, **options)
    first, second = outcome.json_lines()
    assert expected.text and (first["file"], first["text"]) == ("-", expected.text)
    assert first["segments"] == list(map(vars, expected.segments))
    assert (second["file"], second["text"], second["duration"]) == (str(silence), "", 1)
    assert "silence.wav has no speech" in outcome.err


def test_a_damaged_file_fails_alone_and_no_transcript_is_replaced_unasked(unpad_command, tmp_path):
    files = [tmp_path / "page.mp3", write_wav(tmp_path / "a.wav"), write_wav(tmp_path / "a.b.wav")]
    files[0].write_text("<html>Not found</html>")
    out = tmp_path / "new" / "subtitles"
    command = ["transcribe", WHISPER, *files, "--out", out, "--format", "vtt"]
    outcome = unpad_command(*command)
    assert outcome.status == 3 and "page.mp3 is damaged" in outcome.err
    assert "1 of 3 recordings failed" in outcome.err
    assert outcome.out.split() == [str(out / "a.vtt"), str(out / "a.b.vtt")]
    assert {it.name: it.read_text() for it in out.iterdir()} == dict.fromkeys(
        ["a.vtt", "a.b.vtt"], "WEBVTT\n\n"
    )
    (out / "a.vtt").write_text("corrected")
    outcome = unpad_command(*command)
    assert outcome.status == 1 and "a.vtt exists" in outcome.err
    write_wav(files[0])
    assert unpad_command(*command, "--skip-existing").out == f"{out / 'page.vtt'}\n"
    assert (out / "a.vtt").read_text() == "corrected"
    assert unpad_command(*command, "--overwrite").status == 0
    assert (out / "a.vtt").read_text() == "WEBVTT\n\n"


def test_mistakes_are_refused_before_the_model_is_loaded(unpad_command, tmp_path, monkeypatch):
    monkeypatch.delattr("unpad.frontend.client.start_engine")
    audio, unknown = write_wav(tmp_path / "a.wav"), tmp_path / "no-model"
    for cause, arguments in {
        "b.wav does not exist": [unknown, audio, tmp_path / "b.wav"],
        "is a folder": [unknown, tmp_path],
        "takes a folder": [unknown, audio, "--out", audio / "below"],
        "this model knows af": [WHISPER, audio, "--language", "Klingon"],
        "standard input is empty": [WHISPER, "-"],
    }.items():
        outcome = unpad_command("transcribe", *arguments)
        assert outcome.status == 1 and cause in outcome.err


def test_recordings_of_one_stem_get_different_files():
    def chosen(*names):
        return [str(it) for it in output_paths(names, Path(), Format.SRT)]

    assert chosen("in/a.wav", "in/A.mp3", "in/b.wav", "-") == [
        "a.wav.srt", "A.mp3.srt", "b.srt", "stdin.srt",
    ]  # fmt: skip
    assert chosen("x/1/a.wav", "x/2/a.wav", "x/2/b.wav") == ["1/a.wav.srt", "2/a.wav.srt", "b.srt"]
    with pytest.raises(OptionError, match="rename one"):
        chosen("a.wav", "A.wav")


def test_each_format():
    segments = [Segment(0, 1.5, "Grüß dich.", [7]), Segment(61, 62.25, "Tschüss.", [8])]
    result = Transcription("Grüß dich. Tschüss.", "de", segments, 63)
    assert render("a", result, Format.TXT, False) == "Grüß dich. Tschüss.\n"
    assert render("a", result, Format.TXT, True).endswith("dich.\n[61.00 - 62.25] Tschüss.\n")
    assert "2\n00:01:01,000 --> 00:01:02,250\nTschüss." in render("a", result, Format.SRT, False)
    assert "00:01:01.000 --> 00:01:02.250\nTschüss." in render("a", result, Format.VTT, False)
    assert json.loads(render("a", result, Format.JSON, False))["segments"][1]["end"] == 62.25


def test_every_option_of_transcribe_is_a_flag():
    own = {"language", "task", "timestamps", "prompt", "num_beams", "adapter"}
    assert own.union(_DECODING) == TranscribeKwargs.__annotations__.keys()
