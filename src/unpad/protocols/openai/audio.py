"""/v1/audio/transcriptions and /v1/audio/translations. Each window of audio is one round."""

import zlib
from bisect import bisect_right
from collections.abc import Generator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, WithJsonSchema, field_validator

from unpad.arrays import Floats
from unpad.decoding.results import Segment, Transcription
from unpad.frontend.request import Request
from unpad.frontend.subtitles import as_srt, as_vtt
from unpad.frontend.transcription import Recording, Transcribe
from unpad.media.audio import SAMPLE_RATE, Audio
from unpad.media.languages import NAMES
from unpad.media.mel import FRAMES_PER_SECOND
from unpad.protocols import limits
from unpad.protocols.base import Body, Endpoint, Form, Json, ServerSentEvent, TextResponse
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.bodies import MAX_OUTPUTS

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_WINDOW_BYTES = 4 << 20  # its spectrogram and the encoder's inputs


class AudioForm(Form):
    file: Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment"]] | None = None
    stream: bool = False
    num_beams: Annotated[int, Field(ge=1, le=MAX_OUTPUTS)] | None = None
    seed: int | None = None

    @field_validator("file", mode="before")
    @classmethod
    def _is_upload(cls, given: object) -> object:
        if not isinstance(given, bytes):
            raise ValueError(
                "file must be one uploaded file, as curl sends with -F file=@talk.mp3; "
                "the server opens no path and fetches no URL"
            )
        return given

    @field_validator("timestamp_granularities", mode="before")
    @classmethod
    def _without_words(cls, given: object) -> object:
        listed = given if isinstance(given, list) else [given]
        if "word" in listed:
            raise ValueError("word timestamps are not supported: use the granularity segment")
        return listed


class AudioUsage(Body):
    type: Literal["duration"]
    seconds: float


class TranscriptSegment(Body):
    id: int
    seek: int  # the frame at which its window starts
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    compression_ratio: float
    avg_logprob: float
    no_speech_prob: float


class Transcript(Body):
    text: str
    usage: AudioUsage
    task: Literal["transcribe", "translate"] | None = None  # these four with verbose_json
    language: str | None = None
    duration: float | None = None
    segments: list[TranscriptSegment] | None = None
    ignored_fields: list[str] | None = None


class _Upload(Audio):
    """Counts as it decodes: a header can lie, and days of silence compress into a small file."""

    def blocks(self, *size: int) -> Generator[Floats, None, None]:
        samples = 0
        for block in super().blocks(*size):
            if (samples := samples + len(block)) > limits.MAX_AUDIO_SECONDS * SAMPLE_RATE:
                most = f"{limits.MAX_AUDIO_SECONDS:,} seconds"
                raise RequestError(f"the audio is over the limit of {most}", "file", status=413)
            yield block


class Transcriptions(Endpoint[None]):
    body_type, response_type = AudioForm, Transcript
    call, text_types = "transcribe", ("text/plain", "text/vtt")
    has_rounds = True
    _task: ClassVar[str] = "transcribe"

    def parse(self, body: object) -> list[Request[None]]:
        limits.check_fields(body, self.client.plan.context)
        given = self._given = AudioForm.parse(body)
        self.ignored, self.streams = given.unknown_fields(body, "user"), given.stream
        timestamps = given.response_format in _TIMED_FORMATS
        if given.stream and timestamps:
            raise RequestError("stream needs the response_format json or text", "stream")
        options = {
            **given.model_dump(include={"prompt", "temperature", "num_beams", "seed"}),
            "language": None if given.language == "auto" else given.language,
            "task": self._task,
            "timestamps": timestamps,
        }
        task = Transcribe(self.client, options)
        self._recording = Recording(task, _Upload(given.file, "the file"))
        self._windows: list[float] = []  # the second at which each starts
        self._sent = 0  # characters of the text
        self.streams_large_events = True
        self.response_bytes = _WINDOW_BYTES
        return self.next_round()

    def next_round(self) -> list[Request[None]]:
        if (window := self._recording.next_request()) is None:
            return []
        self._windows.append(self._recording.seconds_done)
        return [
            Request(window.prompt, window.spec, lambda it: self._recording.add(window.result(it)))
        ]

    def response(self, results: list[None]) -> Json | TextResponse:
        result, kind = self._recording.result(), self._given.response_format
        if kind == "text":
            return TextResponse(result.text, "text/plain")
        if kind == "srt":
            return TextResponse(as_srt(result), "text/plain")
        if kind == "vtt":
            return TextResponse(as_vtt(result), "text/vtt")
        usage = {"type": "duration", "seconds": result.duration}
        details = self._details(result) if kind == "verbose_json" else {}
        return {"text": result.text, **details, "usage": usage, **self.ignored_fields()}

    def stream_result(self, index: int, result: None) -> list[ServerSentEvent]:
        # The next window may complete a character.
        return self._delta(self._recording.result().text.rstrip("\ufffd"))

    def stream_end(self, results: list[None]) -> list[ServerSentEvent]:
        text = self._recording.result().text
        return [*self._delta(text), ServerSentEvent({"type": "transcript.text.done", "text": text})]

    def _delta(self, text: str) -> list[ServerSentEvent]:
        delta = text[self._sent :]
        self._sent += len(delta)
        return [ServerSentEvent({"type": "transcript.text.delta", "delta": delta})] if delta else []

    def _details(self, result: Transcription) -> Json:
        code = "en" if self._task == "translate" else result.language or "unknown"
        return {
            "task": self._task,
            "language": NAMES.get(code, code),
            "duration": result.duration,
            "segments": [self._segment(*numbered) for numbered in enumerate(result.segments)],
        }

    def _segment(self, number: int, segment: Segment) -> Json:
        text = segment.text.encode()
        window = self._windows[bisect_right(self._windows, segment.start) - 1]
        return {
            "id": number,
            "seek": round(window * FRAMES_PER_SECOND),
            "start": segment.start,
            "end": segment.end,
            "text": f" {segment.text}",  # as OpenAI's, which clients join with nothing between
            "tokens": segment.token_ids,
            "temperature": self._given.temperature,
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "avg_logprob": segment.avg_logprob,
            "no_speech_prob": segment.no_speech_prob,
        }


class Translations(Transcriptions):
    _task = "translate"
