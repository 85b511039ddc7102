"""Whisper against transformers. Sounds are made here, so the published model mostly hears words
that are not there; its ids must still be the same."""

import asyncio
import json
import shutil
import tracemalloc
import wave

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import unpad
from tests.support import encoder_zoo
from tests.support.adapters import adapt
from tests.support.decoding import assert_nothing_leaked
from tests.support.engines import before_each_step, engine_of
from unpad.decoding import whisper
from unpad.decoding.results import Segment, Transcription
from unpad.errors import DataError, OptionError, UnsupportedError
from unpad.frontend.subtitles import as_srt, as_vtt
from unpad.media.audio import Audio
from unpad.media.languages import NAMES, language_code
from unpad.media.mel import Spectrogram

TINY = "openai/whisper-tiny"


def babble(seconds, seed=0):
    """Syllables of a voice's harmonics, at changing pitches and levels."""
    chance, time = np.random.default_rng(seed), np.arange(int(16000 * seconds)) / 16000
    syllable = (time * 4).astype(int)
    pitch, level, formant = (
        chance.uniform(*it, int(seconds * 4) + 1)[syllable]
        for it in ((90, 220), (0, 0.2), (400, 2000))
    )
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    voice = sum(
        np.sin(n * phase) * np.exp(-(((n * pitch - formant) / 500) ** 2)) for n in range(1, 12)
    )
    return (voice * level * np.sin(4 * np.pi * time) ** 2).astype(np.float32)


def features(samples, mels=80):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels)
    whole = dict(truncation=False, padding="longest") if len(samples) > 480_000 else {}
    return extractor(
        samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole
    )


def ids_of(result):
    return [token for segment in result.segments for token in segment.token_ids]


@pytest.fixture
def hears_everything(monkeypatch):
    """By default transformers drops no window."""
    monkeypatch.setattr(whisper, "_NO_SPEECH_CHANCE", 2)


@pytest.fixture(scope="module")
def llm():
    with unpad.LLM(TINY, kv_dtype="float32", threads=1) as llm:
        yield llm


def random_whisper(**generation):
    files = snapshot_download(TINY, allow_patterns=["tokenizer*.json", "generation_config.json"])
    with open(f"{files}/generation_config.json") as file:
        generation = json.load(file) | generation
    ids = {
        key: generation[key]
        for key in ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")
    }
    auto = transformers.AutoModelForSpeechSeq2Seq
    model = encoder_zoo.build(auto, *encoder_zoo.WHISPER, vocab_size=51865, **ids)
    model.model.generation_config = transformers.GenerationConfig(
        **{key: it for key, it in generation.items() if it is not None}
    )
    model.model.generation_config.save_pretrained(model.folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{files}/{name}", model.folder)
    return model


@pytest.fixture(scope="module")
def turbo():
    return random_whisper()


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("seconds", [0.013, 7.3, 30, 71.337])
def test_the_spectrogram_is_transformers(seconds, mels):
    samples = babble(seconds) + np.random.default_rng(0).normal(
        0, 1e-3, int(16000 * seconds)
    ).astype("f")
    expected = features(samples, mels).input_features[0].T.numpy()
    spectrogram = Spectrogram(Audio(samples), mels, 3000)
    for start in range(0, spectrogram.frames, 2345):
        part = expected[start : start + 3000]
        padded = np.pad(part, ((0, 3000 - len(part)), (0, 0)))
        np.testing.assert_allclose(spectrogram.window_at(start), padded, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        dict(num_beams=3),
        dict(num_beams=1, timestamps=True, language="de", task="translate"),
        dict(num_beams=2, language="french", prompt="Doctor Livesey"),
    ],
)
def test_published_weights_give_transformers_ids(options, llm, hears_everything):
    model, samples = transformers.WhisperForConditionalGeneration.from_pretrained(TINY), babble(6)
    theirs = {
        "return_timestamps" if key == "timestamps" else key: it for key, it in options.items()
    }
    if prompt := theirs.pop("prompt", None):
        tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
        theirs["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    expected = model.generate(**features(samples), **theirs, max_new_tokens=8)[0].tolist()
    found = ids_of(llm.transcribe(samples, **options, max_new_tokens=8))
    assert found and found == expected[: len(found)]


def test_a_segments_scores_are_the_models(llm, hears_everything):
    model, samples = transformers.WhisperForConditionalGeneration.from_pretrained(TINY), babble(6)
    [segment] = llm.transcribe(samples, language="en", min_new_tokens=4, max_new_tokens=4).segments
    ids = torch.tensor([[50258, 50259, 50359, 50363, *segment.token_ids]])
    with torch.no_grad():
        logits = model(features(samples).input_features, decoder_input_ids=ids).logits[0]
    assert segment.no_speech_prob == pytest.approx(logits[0].softmax(0)[50362].item(), abs=1e-3)
    expected = logits[3:-1].log_softmax(1).gather(1, ids[0, 4:, None]).mean().item()
    assert segment.avg_logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_long_audio_moves_from_window_to_window_as_in_transformers(backend, turbo):
    samples, options = babble(75), dict(num_beams=2, max_new_tokens=9)
    theirs = dict(return_timestamps=True, return_segments=True)
    [segments] = turbo.model.generate(**features(samples, 128), **options, **theirs)["segments"]
    with turbo.llm(backend=backend) as llm:
        result = llm.transcribe(samples, **options)
    expected = [
        it
        for it in segments
        if llm.tokenizer.decode([n for n in it["tokens"].tolist() if n < 50257]).strip()
    ]
    assert len(result.segments) == len(expected) >= 3
    for ours, other in zip(result.segments, expected, strict=True):
        assert ours.token_ids == other["tokens"].tolist()[: len(ours.token_ids)]
        times = [min(float(other[it]), 75) for it in ("start", "end")]
        assert [ours.start, ours.end] == pytest.approx(times)
    detected = turbo.model.detect_language(features(samples, 128).input_features).item()
    assert llm.tokenizer.special[detected] == f"<|{result.language}|>"


def test_an_adapter_gives_pefts_transcript(turbo):
    adapter, samples = adapt(turbo.model), babble(3)
    options = dict(num_beams=1, max_new_tokens=5, language="en")
    expected = adapter.model.generate(**features(samples, 128), **options)[0].tolist()
    with turbo.llm(adapters={"a": adapter.folder}) as llm:
        found = [ids_of(llm.transcribe(samples, adapter=it, **options)) for it in ("a", None)]
    assert found[0] == expected != found[1]


@pytest.mark.parametrize("timestamps", [False, True])
def test_an_english_model_gets_no_language_or_task(timestamps):
    model = random_whisper(
        is_multilingual=False, lang_to_id=None, task_to_id=None, forced_decoder_ids=None
    )
    samples, options = babble(29.9), dict(num_beams=2, max_new_tokens=5)
    expected = model.model.generate(
        **features(samples, 128), **options, return_timestamps=timestamps
    )
    with model.llm() as llm:
        result = llm.transcribe(samples, **options, timestamps=timestamps)
        assert result.language == "en"
        assert (
            result.segments[0].token_ids
            == expected[0].tolist()[: len(result.segments[0].token_ids)]
        )
        for option, message in [
            (dict(task="translate"), "only English"),
            (dict(language="de"), "knows en"),
        ]:
            with pytest.raises(OptionError, match=message):
                llm.transcribe(samples, **option)


def test_recordings_share_steps_and_keep_their_results(turbo):
    recordings, options = [babble(seconds, 1) for seconds in (2, 40, 9)], dict(max_new_tokens=40)
    with turbo.llm(kv_dtype="float16", quant="q8_0") as llm:
        alone, steps = [llm.transcribe(it, **options) for it in recordings], llm.stats.steps
    with turbo.llm(kv_dtype="float16", quant="q8_0", threads=2) as llm:
        assert llm.transcribe(recordings, **options) == alone
        assert llm.stats.steps < steps
        assert asyncio.run(llm.atranscribe(recordings, **options)) == alone
        assert_nothing_leaked(llm)


def test_silence_is_no_text_and_takes_no_step(llm):
    steps = llm.stats.steps
    for seconds in (0, 0.001, 3, 70):
        expected = Transcription("", None, [], seconds)
        assert llm.transcribe(np.zeros(int(16000 * seconds), np.float32)) == expected
    assert llm.stats.steps == steps and llm.transcribe([]) == []
    hiss = np.random.default_rng(0).normal(0, 0.001, 48000)
    hum = hiss + 0.02 * np.sin(np.arange(48000) * 2 * np.pi * 50 / 16000)
    assert [it.text for it in llm.transcribe([hiss, hum], max_new_tokens=20)] == ["", ""]


def test_memory_does_not_grow_with_the_audio(llm, tmp_path):
    def peak(minutes):
        with wave.open(str(path := tmp_path / "long.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(bytes(2 * 16000 * 60 * minutes))
        tracemalloc.start()
        try:
            assert llm.transcribe(path).duration == 60 * minutes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10) < peak(2) + (2 << 20)


def test_bad_input_is_refused_before_any_work(llm, tmp_path):
    (tmp_path / "notes.mp3").write_text("not audio")
    steps = llm.stats.steps
    for bad, message in [
        (tmp_path / "absent.wav", "absent.wav: No such file"),
        (tmp_path / "notes.mp3", "notes.mp3 is damaged"),
        (b"", "audio 1 is empty"),
        (np.zeros((2, 100)), "channels"),
        (np.zeros(100, np.int16), "int16"),
        (np.array([0, np.nan]), "NaN"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(DataError, match=message):
            llm.transcribe([babble(1), bad])
    for options, message in [
        (dict(language="klingon"), "this model knows af, am"),
        (dict(task="summarise"), "translate"),
        (dict(regex="a"), "regex is not an option"),
        (dict(max_new_tokens=0), "at least 1"),
    ]:
        with pytest.raises(OptionError, match=message):
            llm.transcribe(babble(1), **options)
    with pytest.raises(UnsupportedError, match="it has only transcribe"):
        llm.generate("Hi")
    assert llm.stats.steps == steps


def test_cancelling_interrupts_the_encoder(llm):
    async def cancelled():
        started = asyncio.Event()
        loop = asyncio.get_running_loop()
        before_each_step(engine_of(llm)._backend, lambda _: loop.call_soon_threadsafe(started.set))
        task = asyncio.ensure_future(llm.atranscribe([torch.tensor(babble(5))] * 3))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    steps = llm.stats.steps
    asyncio.run(cancelled())
    assert_nothing_leaked(llm)
    del engine_of(llm)._backend.launch
    assert llm.stats.steps <= steps + 1


def test_languages_go_by_transformers_names():
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    assert NAMES == LANGUAGES
    assert {language_code(it) for it in ("pt", " Portuguese", "pt-BR", "pt_PT", "<|pt|>")} == {"pt"}


def test_subtitles():
    segments = [Segment(0, 1.9996, "a <b> &\n\nc", []), Segment(3599.5, 36000.02, "x --> y", [])]
    result = Transcription("", "en", segments, 4e4)
    assert as_srt(result) == (
        "1\n00:00:00,000 --> 00:00:02,000\na <b> & c\n\n"
        "2\n00:59:59,500 --> 10:00:00,020\nx -> y\n\n"
    )
    assert as_vtt(result) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\na &lt;b&gt; &amp; c\n\n"
        "00:59:59.500 --> 10:00:00.020\nx --&gt; y\n\n"
    )
