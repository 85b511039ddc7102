"""/v1/embeddings."""

import base64
import logging
from typing import Annotated, Any, Literal

from pydantic import SkipValidation

from unpad.arrays import Floats
from unpad.cancellation import raise_if_cancelled
from unpad.frontend.embeddings import Embed
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.base import Body, Json, whole
from unpad.protocols.errors import RequestError
from unpad.protocols.pooling import Pooled, Pooling

_FEW_VALUES = 1 << 15  # are formatted in a moment
_VALUE_BYTES = {"float": 80, "base64": 20}  # as Python objects, and then as JSON
_SEND_TEXT = (
    "LangChain's OpenAIEmbeddings sends ids of OpenAI's tokenizer unless it is given "
    "check_embedding_ctx_length=False"
)

logger = logging.getLogger("unpad")


class EmbeddingsBody(Body):
    input: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, whole(1)] | None = None
    prompt_name: str | None = None

    def inputs(self) -> list[Any]:
        if self.input == []:
            raise RequestError("input is an empty list", "input")
        if isinstance(self.input, list) and isinstance(self.input[0], str | list):
            return self.input
        return [self.input]


class Embedding(Body):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(Pooled):
    object: Literal["list"]
    data: list[Embedding]


class Embeddings(Pooling):
    body_type, response_type = EmbeddingsBody, EmbeddingList
    call = "embed"

    def parse(self, body: object) -> list[Request[Floats]]:
        limits.check_fields(body, self.client.plan.context)
        given = EmbeddingsBody.parse(body)
        self.ignored = given.unknown_fields(body, "user")
        self._name, self._format = given.model, given.encoding_format
        task, inputs = Embed(self.client, None, given.prompt_name, given.dimensions), given.inputs()
        values = len(inputs) * task.width
        self.may_be_large = self._format == "float" and values > _FEW_VALUES
        self.response_bytes = values * _VALUE_BYTES[self._format]
        if not isinstance(inputs[0], list):
            return self._prepare(task, inputs, "input")
        try:
            requests = self._prepare(task, inputs, "input")
        except RequestError as error:
            raise RequestError(f"{error}. {_SEND_TEXT}", "input") from None
        self._check_tokenizer(inputs[0])
        return requests

    def response(self, results: list[Floats]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(results)
        ]
        return {"object": "list", "data": data, **self._summary(self._name)}

    def _encoded(self, vector: Floats) -> object:
        raise_if_cancelled()
        if self._format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def _check_tokenizer(self, ids: list[Any]) -> None:
        """Another tokenizer's ids give meaningless vectors. They lack our special tokens."""
        tokenizer = self.client.inputs.tokenizer
        special = tokenizer.encode("") if tokenizer else []
        if special and (ids[0] == special[0] or ids[-1] == special[-1]):
            return
        if (self._name or "").startswith("text-embedding-") and self._name != self.model:
            raise RequestError(
                f"token ids for {self._name:.60} mean nothing to {self.model}: send text, or this "
                f"model's name and ids. {_SEND_TEXT}",
                "input",
            )
        if special:
            logger.warning(f"Token ids to embed lack the model's special tokens. {_SEND_TEXT}.")
