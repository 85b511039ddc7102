"""Transcribes recordings of any length. Each has one window in the engine at a time, since a
window's last timestamp says where the next one starts. Windows of many recordings share steps."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import Any, Literal, TypedDict

from unpad.arrays import Floats
from unpad.decoding.beams import BeamSearch
from unpad.decoding.options import resolve_options
from unpad.decoding.output_processor import OutputProcessor
from unpad.decoding.results import Segment, Transcription
from unpad.decoding.sampling import Sampling
from unpad.decoding.whisper import (
    TimestampProcessor,
    WhisperTokens,
    WindowPolicy,
    split_at_timestamps,
)
from unpad.engine import EngineRequest, Source
from unpad.errors import EngineClosedError, OptionError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.encoding import max_characters
from unpad.frontend.events import End, Event
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request
from unpad.media.audio import SAMPLE_RATE, Audio
from unpad.media.languages import language_code
from unpad.media.mel import FRAMES_PER_SECOND, Spectrogram, encoder_inputs
from unpad.options import boolean, one_of, show

DEFAULT_BEAMS = 5
_OPEN_RECORDINGS = 16
_FRAMES_PER_TIMESTAMP = 2


class TranscribeKwargs(TypedDict, total=False):
    """None means the default."""

    language: str | None
    task: Literal["transcribe", "translate"] | None
    timestamps: bool | None
    prompt: str | None
    adapter: str | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    temperature: float | None
    seed: int | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    suppress_tokens: int | Iterable[int] | None


class Transcribe:
    """The options of one call, checked."""

    def __init__(self, client: Client, given: Mapping[str, Any]) -> None:
        client.require("transcribe")
        if unknown := given.keys() - TranscribeKwargs.__annotations__.keys():
            raise OptionError(f"{min(unknown)} is not an option of transcribe")
        own = {name: value for name, value in given.items() if value is not None}
        client = client.using(own.pop("adapter", None))
        defaults, vocab_size = client.generation_defaults, client.inputs.vocab_size
        self.client, self.tokenizer = client, client.inputs.need_tokenizer("transcribe")
        self.tokens = WhisperTokens.of(self.tokenizer, defaults, vocab_size)
        self.timestamps = boolean("timestamps", own.pop("timestamps", False))
        self.language = self._language(own.pop("language", defaults.get("language")))
        task = one_of("task", own.pop("task", "transcribe"), tuple(self.tokens.tasks))
        if task == "translate" and not self.tokens.languages:
            raise OptionError("this model knows only English, so it cannot translate")
        self._task_tokens = [self.tokens.tasks[task]] if self.tokens.languages else []
        self._prompt = [*self._earlier_text(own.pop("prompt", "")), self.tokens.start]
        beams = {"num_beams": 1 if own.get("temperature") else DEFAULT_BEAMS}
        self._options = resolve_options(own | {"logprobs": 0}, {**defaults, **beams}, vocab_size)
        self._token_limit(3)

    def request(
        self, window: Floats, language: str | None, timestamps: bool
    ) -> Request[WindowPolicy]:
        def search(forced: list[int]) -> BeamSearch | Sampling:
            options = self._options
            prompt, limit = self._prompt + forced, self._token_limit(len(forced))
            processor = (
                TimestampProcessor(self.tokens, prompt, options, limit)
                if timestamps
                else OutputProcessor(prompt, options, limit, None, None)
            )
            return BeamSearch(processor) if options.num_beams > 1 else Sampling(processor)

        task_tokens = self._task_tokens + [self.tokens.no_timestamps] * (not timestamps)
        policy = WindowPolicy(self.tokens, language, task_tokens, search)
        source = Source([0] * (len(window) // 2), encoder_inputs(window))
        spec = EngineRequest(self._prompt, policy, width=self._options.width, source=source)
        return self.client.adapted(Request(TokenizedPrompt(source.tokens), spec, lambda _: policy))

    def text(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token < self.tokens.end]).strip()

    def _token_limit(self, forced: int) -> int:
        options, capacity = self._options, self.client.capacity
        limit = capacity.token_limit(
            len(self._prompt) + forced, options.width, options.max_new_tokens
        )
        if limit < 1:
            raise OptionError("max_new_tokens must be at least 1, to transcribe")
        # After preemption, the beams share only the pages of the prompt.
        capacity.require(len(self._prompt), forced + limit, options.width)
        return limit

    def _language(self, given: Any) -> str | None:
        known = self.tokens.languages or ("en",)
        if given is None:
            return None if self.tokens.languages else "en"
        if not isinstance(given, str) or language_code(given) not in known:
            raise OptionError(
                f"language is {show(given)}; this model knows {', '.join(sorted(known))}"
            )
        return language_code(given)

    def _earlier_text(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str):
            raise OptionError(f"prompt must be a string, not {show(prompt)}")
        most = max(self.client.plan.context // 2 - 1, 1)  # as in the model's training
        text = prompt.strip()[-max_characters(most) :]
        ids = [it for it in self.tokenizer.encode(f" {text}", False) if it < self.tokens.end]
        return [self.tokens.previous, *ids[-most:]] if text else []


class Recording:
    """One recording's progress."""

    def __init__(self, task: Transcribe, audio: Audio) -> None:
        assert task.client.audio_window
        self._task, (self._window, mels) = task, task.client.audio_window
        self._spectrogram = Spectrogram(audio, mels, self._window)
        self._language, self._position = task.language, 0  # in frames
        self._segments: list[Segment] = []
        self.duration = self._spectrogram.samples / SAMPLE_RATE

    @property
    def seconds_done(self) -> float:
        return min(self._position / FRAMES_PER_SECOND, self.duration)

    def next_request(self) -> Request[WindowPolicy] | None:
        """None at the end."""
        spectrogram = self._spectrogram
        while self._position < spectrogram.frames:
            if (window := spectrogram.window_at(self._position)) is not None:
                # Without timestamps, a window's edge would cut a word in two.
                timestamps = self._task.timestamps or spectrogram.is_long
                return self._task.request(window, self._language, timestamps)
            self._position += self._window
        return None

    def add(self, window: WindowPolicy) -> None:
        def seconds(timestamp: int | None) -> float:
            frames = self._window if timestamp is None else timestamp * _FRAMES_PER_TIMESTAMP
            return min((self._position + frames) / FRAMES_PER_SECOND, self.duration)

        spoken = window.spoken_tokens(self._task.text, self._spectrogram.is_steady())
        spans, resume = split_at_timestamps(spoken, self._task.tokens.first_timestamp)
        for start, end, ids in spans:
            if text := self._task.text(ids):
                scores = window.avg_logprob, window.no_speech_prob
                self._segments.append(Segment(seconds(start), seconds(end), text, ids, *scores))
                self._language = window.language
        self._position += resume * _FRAMES_PER_TIMESTAMP if resume else self._window

    def result(self) -> Transcription:
        text = self._task.text(token for it in self._segments for token in it.token_ids)
        return Transcription(text, self._language, self._segments, self.duration)


Finished = tuple[int, Transcription | UnpadError]  # a recording's index, and how it ended
Progress = Callable[[int, float, float], object]  # its index, the seconds done, and its duration


class Transcriber:
    """Feeds one handle with the windows of several recordings. One that fails ends alone."""

    def __init__(
        self, task: Transcribe, audios: Iterable[Audio], progress: Progress | None = None
    ) -> None:
        self._task, self._progress = task, progress
        self._unopened = enumerate(audios)
        self._ready: list[tuple[int, Recording]] = []
        self._running: dict[Request[WindowPolicy], tuple[int, Recording]] = {}
        self._finished: list[Finished] = []

    def run(self) -> Generator[Finished, None, None]:
        """Yields each recording as it ends."""
        with self._task.client.submit(list[Request[WindowPolicy]]()) as handle:
            while True:
                if request := self._next_request():
                    handle.add([request])
                elif handle.pending and not self._finished:
                    self._accept(handle.events())
                elif not self._finished:
                    return
                yield from self._take_finished()

    async def arun(self) -> AsyncGenerator[Finished, None]:
        client = self._task.client
        with client.submit(list[Request[WindowPolicy]]()) as handle:
            while True:
                if request := await client.in_thread(self._next_request):
                    handle.add([request])
                elif handle.pending and not self._finished:
                    self._accept(await handle.aevents())
                elif not self._finished:
                    return
                for finished in self._take_finished():
                    yield finished

    def _next_request(self) -> Request[WindowPolicy] | None:
        """Decodes audio, which can take seconds. None if no window is ready, or one has ended."""
        while not self._finished:
            try:
                if self._ready:
                    index, recording = self._ready.pop(0)
                elif len(self._running) < _OPEN_RECORDINGS and (
                    opened := next(self._unopened, None)
                ):
                    index = opened[0]
                    recording = Recording(self._task, opened[1])
                else:
                    break
                request = recording.next_request()
            except UnpadError as error:
                self._finished.append((index, error))
                break
            if self._progress:
                self._progress(
                    index,
                    recording.seconds_done if request else recording.duration,
                    recording.duration,
                )
            if request:
                self._running[request] = index, recording
                return request
            self._finished.append((index, recording.result()))
        return None

    def _accept(self, events: list[Event[WindowPolicy]]) -> None:
        for end in (event for event in events if isinstance(event, End)):
            index, recording = self._running.pop(end.request)
            if (error := end.outcome.error) is None:
                recording.add(end.result())
                self._ready.append((index, recording))
            elif isinstance(error, UnpadError) and not isinstance(error, EngineClosedError):
                self._finished.append((index, error))
            else:
                raise error

    def _take_finished(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        return finished


def checked_audios(recordings: list[Any]) -> list[Audio]:
    """Opens each, so that a wrong path is reported before any work is done."""
    names = (
        ["the audio"] if len(recordings) == 1 else map("audio {}".format, range(len(recordings)))
    )
    audios = list(map(Audio, recordings, names))
    for audio in audios:
        audio.check()
    return audios


def or_raise(finished: Finished) -> tuple[int, Transcription]:
    if isinstance(result := finished[1], UnpadError):
        raise result
    return finished[0], result
