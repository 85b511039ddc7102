"""The audio routes. Whisper's tokenizer over small random weights makes words of any sound."""

import io
import json
import shutil
import threading
import wave
from contextlib import closing

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download

import unpad
from tests.support.servers import metrics, serving, until
from unpad.frontend.subtitles import as_srt, as_vtt
from unpad.frontend.transcription import Recording
from unpad.protocols import limits

PATH = "/v1/audio/transcriptions"
FORM = {"content_type": "multipart/form-data; boundary=edge"}
SMALL = dict(
    d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=1,
    decoder_attention_heads=1, encoder_ffn_dim=32, decoder_ffn_dim=32,
)  # fmt: skip


def wav(seconds, level=8000):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes((level * np.sin(np.arange(seconds * 8000) / 3)).astype("<i2").tobytes())
    return file.getvalue()


def form(*parts):
    """Each part is a name and a value, which is a file if it is bytes."""
    body = b""
    for name, value in parts:
        is_file = isinstance(value, bytes)
        head = f'--edge\r\nContent-Disposition: form-data; name="{name}"'
        body += f"{head}{'; filename=a' * is_file}\r\n\r\n".encode()
        body += (value if is_file else value.encode()) + b"\r\n"
    return body + b"--edge--\r\n"


SHORT, LONG = wav(2), wav(65)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    changes = {"config.json": SMALL, "generation_config.json": {"max_length": 9}}
    for name in (*changes, "tokenizer.json", "tokenizer_config.json"):
        path = shutil.copyfile(hf_hub_download("openai/whisper-tiny", name), folder / name)
        if name in changes:
            path.write_text(json.dumps(json.loads(path.read_text()) | changes[name]))
    llm = unpad.LLM(folder, random_weights=True, threads=1, memory="512MiB")
    with llm, serving(llm) as live:
        yield live


def transcribe(live, audio=SHORT, **fields):
    return live.client.audio.transcriptions.create(model="whisper-1", file=audio, **fields)


def test_each_format_holds_what_transcribe_gives(whisper):
    plain, timed = (whisper.llm.transcribe(SHORT, timestamps=it) for it in (False, True))
    answer = transcribe(whisper)
    assert plain.text and (answer.text, answer.usage.seconds) == (plain.text, 2)
    assert timed.segments and transcribe(whisper, response_format="text") == plain.text
    assert transcribe(whisper, response_format="srt") == as_srt(timed)
    assert transcribe(whisper, response_format="vtt") == as_vtt(timed)


def test_long_audio_has_segments_and_streams_window_by_window(whisper):
    expected = whisper.llm.transcribe(LONG, language="de")
    fields = dict(response_format="verbose_json", timestamp_granularities=["segment"])
    answer = transcribe(whisper, LONG, language="de", **fields)
    assert (answer.text, answer.language, answer.duration) == (expected.text, "german", 65)
    found = [(it.start, it.end, it.text.strip(), it.tokens) for it in answer.segments]
    assert found == [(it.start, it.end, it.text, it.token_ids) for it in expected.segments]
    assert answer.segments[0].seek == 0 < answer.segments[-1].seek <= 100 * found[-1][0]
    *deltas, done = transcribe(whisper, LONG, language="de", stream=True)
    assert len(deltas) > 1 and "".join(it.delta for it in deltas) == done.text == expected.text


def test_options_reach_the_model(whisper):
    options = dict(prompt="Ada", temperature=0.7)
    answer = whisper.client.audio.translations.create(
        model="any", file=SHORT, response_format="verbose_json", extra_body={"seed": 3}, **options
    )
    expected = whisper.llm.transcribe(SHORT, task="translate", timestamps=True, seed=3, **options)
    assert (answer.text, answer.language) == (expected.text, "english")
    assert answer.text != whisper.llm.transcribe(SHORT, timestamps=True).text


@pytest.mark.parametrize("audio", [wav(2, level=0), wav(0)], ids=["silent", "no samples"])
def test_silence_has_no_text(whisper, audio):
    answer = transcribe(whisper, audio, response_format="verbose_json")
    assert (answer.text, answer.segments) == ("", [])
    assert [it.text for it in transcribe(whisper, audio, stream=True)] == [""]


REFUSED = {
    "0 bytes": form(("file", b"")),
    "is not audio": form(("file", b"words" * 99)),
    "file is required": form(("model", "any")),
    "one uploaded file": form(("file", SHORT), ("file", SHORT)),
    "word timestamps": form(("file", SHORT), ("timestamp_granularities[]", "word")),
    "this model knows": form(("file", SHORT), ("language", "xx")),
    "finite number": form(("file", SHORT), ("temperature", "nan")),
    "'verbose_json'": form(("file", SHORT), ("response_format", "xml")),
    "stream needs": form(("file", SHORT), ("response_format", "srt"), ("stream", "true")),
    "closing boundary": form(("file", SHORT))[:-40],
    "not a valid form": b"--edge\r\n\0\0\r\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_names_the_cause(whisper, cause):
    status, answer = whisper.json(PATH, REFUSED[cause], **FORM)
    assert status == 400 and cause in answer["error"]["message"]


def test_no_path_is_opened_even_through_a_playlist(whisper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "a.wav").write_bytes(SHORT)
    status, answer = whisper.json(PATH, form(("file", str(path))), **FORM)
    assert status == 400 and "opens no path" in answer["error"]["message"]
    status, answer = whisper.json(PATH, {"file": str(path)})
    assert status == 400 and "multipart/form-data" in answer["error"]["message"]
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path}\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile a.wav\n", hls):
        with pytest.raises(openai.BadRequestError, match="not audio"):
            transcribe(whisper, ("a.m3u8", playlist.encode()))


def test_the_size_the_length_and_the_fields_have_limits(whisper, monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIO_SECONDS", 40)
    bodies = {
        "2,000,000 bytes": form(("file", LONG * 2)),
        "40 seconds": form(("file", LONG)),
        "64 fields": form(*[("a", "b")] * 65),
    }
    with serving(whisper.llm, max_body_bytes=2_000_000) as live:
        for limit, body in bodies.items():
            status, answer = live.json(PATH, body, **FORM)
            assert status == 413 and limit in answer["error"]["message"]


def test_without_the_extra_the_error_gives_the_command(whisper, monkeypatch):
    monkeypatch.setattr("unpad.extras.find_spec", lambda name: None)
    with pytest.raises(openai.BadRequestError, match=r"python_multipart.*unpad\[media\]"):
        transcribe(whisper)


def test_between_windows_a_stream_keeps_alive_and_ends_with_its_client(whisper, monkeypatch):
    calls, may_go, next_request = [], threading.Event(), Recording.next_request

    def slow(recording):
        calls.append(recording)
        if len(calls) > 1:
            may_go.wait(30)
        return next_request(recording)

    monkeypatch.setattr(Recording, "next_request", slow)
    with serving(whisper.llm, keep_alive_seconds=0.02) as live:
        with closing(live.send(PATH, form(("file", LONG), ("stream", "true")), **FORM)) as client:
            lines = iter(client.getresponse().readline, b"")
            assert any(b"transcript.text.delta" in line for line in lines)
            assert any(b"keep-alive" in line for line in lines)
        until(lambda: metrics(live).get(("unpad_requests_total", "499")) == 1)
        steps = whisper.llm.stats.steps
        may_go.set()
        until(lambda: not metrics(live)[("unpad_requests_preparing",)])
        assert len(calls) == 2 and whisper.llm.stats.steps == steps
        assert metrics(live)[("unpad_requests_held_bytes",)] == 0


def test_the_schema_has_the_form_and_the_text_formats(whisper):
    post = whisper.json("/openapi.json")[1]["paths"][PATH]["post"]
    assert post["requestBody"]["content"]["multipart/form-data"]["schema"]["required"] == ["file"]
    assert {"text/vtt", "text/event-stream"} < post["responses"]["200"]["content"].keys()
