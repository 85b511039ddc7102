"""A transcription as SubRip or WebVTT subtitles."""

from html import escape

from unpad.decoding.results import Segment, Transcription


def as_srt(result: Transcription) -> str:
    cues = (_cue(it, ",", it.text.replace("-->", "->")) for it in result.segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def as_vtt(result: Transcription) -> str:
    cues = (_cue(it, ".", escape(it.text, quote=False)) for it in result.segments)
    return "WEBVTT\n\n" + "".join(cues)


def _cue(segment: Segment, decimal_mark: str, text: str) -> str:
    start, end = (_clock(seconds, decimal_mark) for seconds in (segment.start, segment.end))
    return f"{start} --> {end}\n{' '.join(text.split())}\n\n"  # a blank line would end the cue


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, rest = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{decimal_mark}{rest:03}"
