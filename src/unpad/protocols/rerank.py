"""/v1/rerank, in the shape of Cohere and Jina that vLLM and llama.cpp also serve."""

import secrets
from typing import Annotated, Any

from pydantic import SkipValidation

from unpad.arrays import Floats
from unpad.frontend.embeddings import Rerank
from unpad.frontend.encoding import max_characters
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.base import Body, Json, whole
from unpad.protocols.pooling import Pooled, Pooling

_FEW_CHARACTERS = 1 << 18  # are formatted in a moment


class Document(Body):
    text: str


class RerankBody(Body):
    query: str
    documents: list[SkipValidation[str | Document]]
    model: str | None = None
    top_n: Annotated[int, whole(0)] = 0  # all
    return_documents: bool = True


class RankedDocument(Body):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Pooled):
    id: str
    results: list[RankedDocument]


class Reranking(Pooling):
    body_type, response_type = RerankBody, Ranking
    call = "rerank"

    def may_be_slow(self, body: object) -> bool:
        return True  # the query is tokenized again with each document

    def parse(self, body: object) -> list[Request[Floats]]:
        limits.check_fields(body, self.client.plan.context)
        given = self._given = RerankBody.parse(body)
        self.ignored = given.unknown_fields(body, "user")
        query = min(len(given.query), max_characters(self.client.max_pooled_tokens))
        what = "characters in its query times its documents"
        limits.require(query * len(given.documents), limits.MAX_QUERY_CHARACTERS, what, "query")
        documents: list[Any] = given.documents
        self._texts = [it.get("text", it) if isinstance(it, dict) else it for it in documents]
        requests = self._prepare(Rerank(self.client, given.query), self._texts, "documents")
        if given.return_documents:
            characters = sum(map(len, self._texts))
            self.response_bytes, self.may_be_large = 4 * characters, characters > _FEW_CHARACTERS
        return requests

    def response(self, results: list[Floats]) -> Json:
        given, scores = self._given, [float(it[0]) for it in results]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        ranked = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._texts[index]}} if given.return_documents else {})
            for index in order[: given.top_n or None]
        ]
        name = f"rerank-{secrets.token_hex(12)}"
        return {"id": name, "results": ranked, **self._summary(given.model)}
