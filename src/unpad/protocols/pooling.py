"""What /v1/embeddings and /v1/rerank share: many inputs, each cut to length and pooled."""

import logging
from collections.abc import Sequence
from typing import Any

from unpad.arrays import Floats
from unpad.errors import PromptError
from unpad.frontend.embeddings import Embed, Rerank
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.base import Body, Endpoint, Json
from unpad.protocols.errors import RequestError

logger = logging.getLogger("unpad")


class PoolingUsage(Body):
    prompt_tokens: int
    total_tokens: int


class Pooled(Body):
    model: str
    usage: PoolingUsage
    truncated: list[int] | None = None  # the inputs that were too long
    ignored_fields: list[str] | None = None


class Pooling(Endpoint[Floats]):
    def _prepare(
        self, task: Embed | Rerank, inputs: Sequence[Any], param: str
    ) -> list[Request[Floats]]:
        limits.require(len(inputs), limits.MAX_SEQUENCES, f"items in {param}", param)
        most = max(limits.MAX_PROMPT_TOKENS, task.max_tokens)
        requests: list[Request[Floats]] = []
        self._truncated: list[int] = []
        self._tokens = 0
        # One at a time, since a text is tokenized far beyond where it is cut.
        for index, given in enumerate(inputs):
            try:
                requests += task.requests([given])
            except PromptError as error:
                raise RequestError(f"{param}.{index}: {error}", param) from None
            if task.cut > len(self._truncated):
                self._truncated.append(index)
            self._tokens += len(requests[-1].prompt.ids)
            limits.require(self._tokens, most, f"tokens in {param} so far", param)
        if self._truncated:
            logger.warning(f"Texts of over {task.max_tokens:,} tokens are cut to that length.")
        return requests

    def _summary(self, model: str | None) -> Json:
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        truncated = {"truncated": self._truncated} if self._truncated else {}
        return {"model": model or self.model, "usage": usage, **truncated, **self.ignored_fields()}
