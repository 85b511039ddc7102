"""The tasks that pool hidden states: Embed and Rerank. Texts that are too long are cut."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.cancellation import raise_if_cancelled
from unpad.decoding.pooler import Pooler
from unpad.engine import EngineRequest, Outcome, Source
from unpad.errors import NumericalError, OptionError, PromptError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.encoding import max_characters
from unpad.frontend.handle import for_prompt
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request
from unpad.models.pooling import normalise
from unpad.options import one_of, show, whole_number
from unpad.text.truncation import Truncated, encode_truncated

_BATCH_TEXTS = 256  # tokenized together

logger = logging.getLogger("unpad")


class _Pooling:
    def __init__(self, client: Client, call: str) -> None:
        client.require(call)
        assert client.pooling
        self._client, self._head = client, client.pooling
        self.max_tokens = client.max_pooled_tokens
        self.width = self._head.width
        self.cut = 0  # how many texts were too long, so far
        self._first_pooled = 0
        self._first_segment = np.eye(1, client.segments, dtype=np.float32)

    def warn_of_cuts(self, total: int) -> None:
        if self.cut:
            some = (
                "The text is"
                if total == 1
                else f"{self.cut:,} of {total:,} texts {'are' if self.cut > 1 else 'is'}"
            )
            logger.warning(
                f"{some} longer than {self.max_tokens:,} tokens, and cut to that length."
            )

    def stack(self, vectors: Sequence[Floats]) -> Floats:
        return np.array(vectors, np.float32).reshape(-1, self.width)

    def _encode(self, texts: Sequence[str], pair_with: str | None = None) -> list[Truncated]:
        raise_if_cancelled()
        tokenizer, longest = (
            self._client.inputs.need_tokenizer("text"),
            max_characters(self.max_tokens),
        )

        def prepared(text: str) -> str:
            return text[:longest].lower() if self._head.lower_case else text[:longest]

        first = None if pair_with is None else prepared(pair_with)
        encoded = encode_truncated(tokenizer, [*map(prepared, texts)], self.max_tokens, first)
        return [
            it._replace(was_cut=it.was_cut or len(text) > longest)
            for it, text in zip(encoded, texts, strict=True)
        ]

    def _request(self, text: Truncated) -> Request[Floats]:
        client, ids = self._client, text.ids
        if not ids:
            raise PromptError("the text has no tokens, and the model adds none of its own")
        self.cut += text.was_cut
        pooler = Pooler(self._head.modes, min(self._first_pooled, len(ids) - 1), len(ids))
        spec = EngineRequest(ids, None, pooler=pooler)
        if segments := client.segments:
            one_hot = np.broadcast_to(self._first_segment, (len(ids), segments))
            if text.segments and segments > 1:
                one_hot = np.eye(2, segments, dtype=np.float32)[np.minimum(text.segments, 1)]
            spec = EngineRequest([], None, source=Source(ids, {"segments": one_hot}), pooler=pooler)

        def result(_: Outcome) -> Floats:
            if not np.isfinite(pooled := pooler.result()).all():
                raise NumericalError(
                    "the model's hidden states hold NaN or infinity: its weights are damaged, or "
                    'its keys and values overflow 16 bits, which kv_dtype="float32" avoids'
                )
            return self._finish(self._head(pooled))

        return client.adapted(Request(TokenizedPrompt(ids), spec, result))

    def _finish(self, vector: Floats) -> Floats:
        return vector

    def _requests(self, inputs: Sequence[Any]) -> list[Request[Floats]]:
        raise NotImplementedError

    def requests(self, inputs: Sequence[Any]) -> list[Request[Floats]]:
        """An error names the input that caused it."""
        requests: list[Request[Floats]] = []
        for start in range(0, len(inputs), _BATCH_TEXTS):
            batch = inputs[start : start + _BATCH_TEXTS]
            try:
                requests += self._requests(batch)
            except UnpadError:
                for index, one in enumerate(batch, start):
                    try:
                        self._requests([one])
                    except UnpadError as error:
                        raise for_prompt(error, index, len(inputs)) from None
                raise
        return requests


class Embed(_Pooling):
    """Inputs are texts, or token ids, which get no prompt and no special tokens."""

    def __init__(
        self, client: Client, prompt: Any = None, prompt_name: Any = None, dimensions: Any = None
    ) -> None:
        super().__init__(client, "embed")
        head = self._head
        if prompt_name is not None:
            if prompt is not None:
                raise OptionError("prompt and prompt_name cannot go together")
            if not head.prompts:
                raise OptionError("the checkpoint names no prompts; give the text itself as prompt")
            prompt = head.prompts[one_of("prompt_name", prompt_name, tuple(head.prompts))]
        if not isinstance(prompt, str | None):
            raise OptionError(f"prompt must be a string, not {show(prompt)}")
        self._prompt = head.default_prompt if prompt is None else prompt
        if self._prompt and not head.pools_prompt:
            ids = self._encode([self._prompt])[0].ids
            special = client.inputs.need_tokenizer("prompt").special
            self._first_pooled = len(ids) - (bool(ids) and ids[-1] in special)
        if dimensions is not None:
            self.width = whole_number("dimensions", dimensions, 1, head.width)

    def _requests(self, inputs: Sequence[Any]) -> list[Request[Floats]]:
        texts = [self._prompt + it for it in inputs if isinstance(it, str)]
        encoded = iter(self._encode(texts) if texts else ())
        return [
            self._request(next(encoded) if isinstance(it, str) else self._ids(it)) for it in inputs
        ]

    def _ids(self, given: Any) -> Truncated:
        if not isinstance(given, list):
            raise PromptError(
                f"a text is a string or a list of token ids, not {type(given).__name__}"
            )
        ids = self._client.inputs.tokenize(given[: self.max_tokens]).ids if given else []
        return Truncated(ids, None, len(given) > self.max_tokens)

    def _finish(self, vector: Floats) -> Floats:
        if self.width == len(vector):
            return vector
        kept = vector[: self.width]
        return normalise(kept) if normalise in self._head.layers[-1:] else kept


class Rerank(_Pooling):
    """Inputs are documents. Each one's result is its score, as a vector of one."""

    def __init__(self, client: Client, query: Any) -> None:
        super().__init__(client, "rerank")
        if not isinstance(query, str):
            raise PromptError(f"the query must be a string, not {type(query).__name__}")
        self._query = self._head.default_prompt + query
        self._encode([self._query])

    def _requests(self, inputs: Sequence[Any]) -> list[Request[Floats]]:
        for document in inputs:
            if not isinstance(document, str):
                raise PromptError(f"a document must be a string, not {type(document).__name__}")
        return list(map(self._request, self._encode(inputs, self._query)))
