"""The audio reader, on files as recorders, phones and interrupted downloads leave them."""

import io
import os
import threading
import tracemalloc

import av
import numpy as np
import pytest

from unpad.errors import DataError
from unpad.media.audio import SAMPLE_RATE, Audio

PITCH, SECONDS = 440, 4


def write_tone(path, codec, rate=44100, layout="stereo", *, video=False, start=0, **options):
    with av.open(str(path), "w", options=options) as container:
        picture = container.add_stream("mpeg4", rate=2) if video else None
        sound = codec and container.add_stream(codec, rate=rate, layout=layout)
        if picture:
            picture.width = picture.height = 32
            for _ in range(2 * (start + SECONDS)):
                black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
                container.mux(picture.encode(black))
            container.mux(picture.encode(None))
        if sound:
            tone = 0.5 * np.sin(2 * np.pi * PITCH * np.arange(SECONDS * rate) / rate, dtype="f4")
            for at in range(0, len(tone), rate // 10):
                part = tone[None, at : at + rate // 10]
                frame = av.AudioFrame.from_ndarray(part, format="fltp", layout="mono")
                frame.sample_rate, frame.pts = rate, start * rate + at
                container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return path


def samples(audio):
    return np.concatenate([*(audio if isinstance(audio, Audio) else Audio(audio)).blocks()])


def assert_tone(heard, seconds=SECONDS, within=0.1):
    assert heard.dtype == np.float32 and heard.ndim == 1
    assert len(heard) / SAMPLE_RATE == pytest.approx(seconds, abs=within)
    strongest = np.abs(np.fft.rfft(heard)).argmax() * SAMPLE_RATE / len(heard)
    assert strongest == pytest.approx(PITCH, abs=2)
    assert 0.05 < heard.std() < 0.4


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.mp3", "libmp3lame", 44100, "stereo"),
        ("a.m4a", "aac", 44100, "stereo"),
        ("a.ogg", "libopus", 48000, "stereo"),
        ("a.webm", "libopus", 48000, "mono"),
        ("a.flac", "flac", 22050, "mono"),
        ("phone.wav", "pcm_mulaw", 8000, "mono"),
        ("studio.wav", "pcm_s24le", 96000, "stereo"),
        ("float.wav", "pcm_f32le", 48000, "mono"),
        ("film.wav", "pcm_s16le", 48000, "5.1"),
        ("film.mp4", "aac", 48000, "stereo"),
    ],
)
def test_any_format_becomes_mono_at_16_khz(tmp_path, caplog, name, codec, rate, layout):
    audio = Audio(write_tone(tmp_path / name, codec, rate, layout, video=name.endswith("mp4")))
    assert_tone(samples(audio))
    assert audio.estimated_seconds() == pytest.approx(SECONDS, abs=0.1)
    assert caplog.messages == []


def test_a_browsers_recording_has_no_length_in_its_header(tmp_path):
    path = write_tone(tmp_path / "a.webm", "libopus", 48000, "mono", live="1")
    assert Audio(path).estimated_seconds() == pytest.approx(SECONDS, abs=0.1)


def test_sound_that_starts_after_the_picture_keeps_its_time(tmp_path):
    heard = samples(write_tone(tmp_path / "a.mkv", "pcm_s16le", video=True, start=1))
    assert not heard[:SAMPLE_RATE].any()
    assert_tone(heard[SAMPLE_RATE:])


@pytest.mark.parametrize("name", ["mp3.wav", "bare", "a b:c%d é 日本.MP3", "concat:a.mp3"])
def test_a_files_name_does_not_matter(tmp_path, name):
    path = write_tone(tmp_path / "a.mp3", "libmp3lame", 16000, "mono").rename(tmp_path / name)
    assert_tone(samples(path))


def test_bytes_streams_and_pipes_read_as_the_file_does_and_more_than_once(tmp_path):
    path = write_tone(tmp_path / "a.m4a", "aac", 16000, "mono")  # its index is at its end
    content, expected = path.read_bytes(), samples(path)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(content,), daemon=True).start()
    for audio in map(Audio, (content, io.BytesIO(content), pipe)):
        audio.check()
        assert np.array_equal(samples(audio), expected)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp3", "libmp3lame"), ("a.flac", "flac"), ("a.aac", "aac"), ("a.mka", "pcm_s16le")],
)
def test_a_file_that_is_cut_off_gives_what_it_has_with_one_warning(tmp_path, caplog, name, codec):
    path = write_tone(tmp_path / name, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    audio = Audio(path)
    for _ in range(2):
        assert_tone(samples(audio), SECONDS / 2, within=0.5)
    [warning] = caplog.messages
    assert name in warning and "cut off" in warning


def test_what_cannot_be_heard_is_refused_by_name(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "page.mp3").write_text("<html>Not found</html>\n" * 50)
    write_tone(tmp_path / "mute.mp4", None, video=True)
    no_index = write_tone(tmp_path / "cut.m4a", "aac")
    no_index.write_bytes(no_index.read_bytes()[:5000])
    causes = {
        "empty.wav": "0 bytes",
        "page.mp3": "not audio",
        "mute.mp4": "no audio track",
        "cut.m4a": "damaged",
        "missing.wav": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=f"{name}.*{cause}"):
            Audio(tmp_path / name).check()


def test_a_playlist_cannot_name_another_file(tmp_path):
    write_tone(tmp_path / "a.wav", "pcm_s16le")
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(DataError):
        Audio(tmp_path / "list.ffconcat").check()


def test_memory_does_not_grow_with_the_recording(tmp_path):
    part = write_tone(tmp_path / "a.mp2", "mp2", 16000, "mono").read_bytes()
    (tmp_path / "long.mp2").write_bytes(part * 60)
    tracemalloc.start()
    try:
        with (tmp_path / "long.mp2").open("rb") as stream:
            count = sum(map(len, Audio(stream).blocks()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count / SAMPLE_RATE == pytest.approx(60 * SECONDS, rel=0.02)
    assert peak < count  # a quarter of the samples' size
