"""One output as an entry of `choices`: whole, or piece by piece."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unpad.decoding.options import GenerationOptions
from unpad.decoding.results import Piece
from unpad.protocols.base import Json
from unpad.text import Tokenizer
from unpad.text.replies import ReplyFormat

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top_logprobs: dict[int, float]


@dataclass(frozen=True)
class TokenFormatter:
    tokenizer: Tokenizer | None
    end_ids: Collection[int]

    def data(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer else b""

    def is_silent(self, token: int) -> bool:
        """Whether the token is left out of the text."""
        return token in self.end_ids or bool(self.tokenizer and token in self.tokenizer.special)

    def loses_space(self, token: int) -> bool:
        """Whether decoding drops the token's leading space at the start of a text."""
        if not self.tokenizer or not self.data(token).startswith(b" "):
            return False
        return not self.tokenizer.decode([token]).startswith(" ")

    def name(self, token: int, data: bytes | None = None) -> str:
        data = self.data(token) if data is None else data
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice:
    def __init__(
        self,
        index: int,
        tokens: TokenFormatter,
        reply: ReplyFormat | None,
        options: GenerationOptions,
    ) -> None:
        self._index = index
        self._tokens = tokens
        # Whether logprobs cover only the text that is sent, which a stop string may cut.
        self._clips = bool(options.stop) and (reply is None or reply.is_plain)
        self._calls_tools = False
        self._unlisted: list[TokenLogprob] = []
        self._unlisted_bytes = 0  # of text that has been sent

    def opening(self) -> Json | None:
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def delta(self, piece: Piece) -> Json | None:
        delta: Json = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = piece.tool_calls
        choice = self._choice(piece, "delta", delta)
        has_logprobs = choice["logprobs"] and choice["logprobs"]["content"]
        return choice if delta or piece.finish_reason or has_logprobs else None

    def whole(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["content"] = piece.text or None
            message["tool_calls"] = [
                {key: value for key, value in call.items() if key != "index"}
                for call in piece.tool_calls
            ]
        return self._choice(piece, "message", message)

    def _choice(self, piece: Piece, key: str, message: Json) -> Json:
        self._calls_tools |= bool(piece.tool_calls)
        called = self._calls_tools and piece.finish_reason == "stop"
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": list(self.logprobs(piece)), "refusal": None}
        return {
            "index": self._index,
            key: message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else piece.finish_reason,
        }

    def logprobs(self, piece: Piece) -> Iterator[Json]:
        tokens = self._tokens
        waiting = self._unlisted + [s for s in _scored(piece) if not tokens.is_silent(s.token)]
        self._unlisted = []
        self._unlisted_bytes += len(piece.text.encode())
        for index, (token, logprob, top_logprobs) in enumerate(waiting):
            data = tokens.data(token)
            if self._clips and len(data) > self._unlisted_bytes:
                if not piece.finish_reason or not self._unlisted_bytes:
                    self._unlisted = waiting[index:]
                    return
                data = data[: self._unlisted_bytes]
            self._unlisted_bytes -= len(data)
            others = [self._entry(t, tokens.data(t), value) for t, value in top_logprobs.items()]
            yield self._entry(token, data, logprob or 0.0) | {"top_logprobs": others}

    def _entry(self, token: int, data: bytes, logprob: float) -> Json:
        name = self._tokens.name(token, data)
        return {"token": name, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}


class TextChoice:
    def __init__(
        self,
        index: int,
        tokens: TokenFormatter,
        echo: tuple[str, list[TokenLogprob]] | None,
        *,
        opens_text: bool = False,
    ) -> None:
        """With `opens_text`, the output continues no prompt, and may lose its first space."""
        self._opens_text = opens_text
        self._index = index
        self._tokens = tokens
        self._echo = echo
        # With echo, evaluation harnesses drop the last entry, so it must be there even if EOS.
        self._lists_silent = echo is not None
        self._offset = 0

    def opening(self) -> Json | None:
        return None

    def delta(self, piece: Piece) -> Json | None:
        worth_sending = piece.text or piece.finish_reason or piece.logprobs or self._echo
        return self.whole(piece) if worth_sending else None

    def whole(self, piece: Piece) -> Json:
        (text, scored), self._echo = self._echo or ("", []), None
        return {
            "index": self._index,
            "text": text + piece.text,
            "logprobs": None if piece.logprobs is None else self._table(scored + _scored(piece)),
            "finish_reason": piece.finish_reason,
        }

    def _table(self, scored: list[TokenLogprob]) -> Json:
        tokens = self._tokens
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top_logprobs in scored:
            if tokens.is_silent(token) and not self._lists_silent:
                continue
            top: dict[str, float] | None = None
            if logprob is not None:
                top, logprob = {}, max(logprob, _MIN_LOGPROB)
                for other, value in (*top_logprobs.items(), (token, logprob)):
                    top.setdefault(tokens.name(other), max(value, _MIN_LOGPROB))
            table["tokens"].append(tokens.name(token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offset)
            if not tokens.is_silent(token):  # a character counts at its first byte
                self._offset += sum(byte & 0xC0 != 0x80 for byte in tokens.data(token))
                if self._opens_text:
                    self._offset -= tokens.loses_space(token)
                    self._opens_text = False
        return table


def _scored(piece: Piece) -> list[TokenLogprob]:
    return list(map(TokenLogprob, piece.token_ids, piece.logprobs or (), piece.top_logprobs or ()))
