"""What the server and batch jobs need of an API's endpoint, and checked request bodies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import pydantic

from unpad.decoding.results import Piece
from unpad.frontend.client import Client
from unpad.frontend.request import Request
from unpad.options import whole_number
from unpad.protocols.errors import RequestError, error_response
from unpad.protocols.store import Store

T = TypeVar("T")
Json = dict[str, Any]

_GRAMMAR_FIELDS = (
    *("json_schema", "regex", "response_format", "tools", "functions"),
    *("guided_json", "guided_regex", "structured_outputs"),
)


class Body(pydantic.BaseModel):
    """A JSON object. Values are never converted to another type, and null means absent."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, Mapping)
        return {k: v for k, v in given.items() if v is not None} if is_object else given

    @classmethod
    def parse(cls, given: object, within: str = "") -> Self:
        """Raises a RequestError that names the first field at fault. A part's path is `within`."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as invalid:
            error = invalid.errors()[0]
        path = ".".join(map(str, [within, *error["loc"]] if within else error["loc"]))
        if error["type"] == "value_error":  # one of our own checks, which names the field
            raise RequestError(str(error["ctx"]["error"]), str(error["loc"][0]))
        rule = error["msg"].replace("Input should be", "must be").replace("a valid ", "a ")
        if error["type"] in ("model_type", "dict_type"):
            rule = "must be a JSON object"
        cause = (
            "is required" if error["type"] == "missing" else f"{rule}, not {error['input']!r:.60}"
        )
        raise RequestError(f"{path or 'the body'} {cause}", path or None)

    def unknown_fields(self, given: object, *inert: str) -> list[str]:
        """`given` is what was parsed. The `inert` fields cannot change an answer."""
        known = {*type(self).model_fields, *inert}
        fields = cast(Json, given)
        return [name for name, it in fields.items() if name not in known and it is not None]


class Form(Body):
    """A multipart/form-data body. Files are bytes, and other values are converted from text."""

    model_config = pydantic.ConfigDict(strict=False)


def whole(low: int, high: int | None = None) -> pydantic.GetPydanticSchema:
    """For Annotated[int, ...]: a range, with the message that LLM's options give."""

    def check(value: object, info: pydantic.ValidationInfo) -> int:
        return whole_number(str(info.field_name), value, low, high)

    checked = Annotated[int, pydantic.Field(ge=low, le=high), pydantic.BeforeValidator(check)]
    return pydantic.GetPydanticSchema(lambda _, handler: handler.generate_schema(checked))


class ServerSentEvent(NamedTuple):
    data: Json | str
    name: str | None = None


class TextResponse(NamedTuple):
    text: str
    media_type: str


class Endpoint(ABC, Generic[T]):
    """An instance serves one HTTP request, or one line of a batch file.

    After `parse`, the caller runs the requests and calls `response`; or, if `streams` is set, the
    `stream_*` methods as events come. Any method may take long, or raise an UnpadError.
    """

    body_type: ClassVar[type[Body]]  # JSON, unless it is a Form
    # For the OpenAPI document.
    response_type: ClassVar[type[Body]]
    error_type: ClassVar[type[Body] | None] = None  # if it is not OpenAI's
    text_types: ClassVar[Sequence[str]] = ()  # the media types of its TextResponses

    call: ClassVar[str | None] = None  # the method of LLM that the model must support
    has_rounds: ClassVar[bool] = False  # see `next_round`

    streams = False
    streams_large_events = False  # so large that formatting one would block the event loop
    ignored: Sequence[str] = ()  # the body's unknown fields
    warnings: Sequence[str] = ()  # for the log, which shows each once
    response_bytes = 0  # an estimate of the memory that the response takes, besides new tokens
    may_be_large = False  # the response could take long to format

    def __init__(
        self, client: Client, model: str, *, may_stream: bool = True, store: Store | None = None
    ) -> None:
        self.client, self.model = client, model
        self.store = store  # the server's, for all its models
        # A batch file's line neither streams, nor has other clients for limits to protect.
        self.on_server = may_stream

    @classmethod
    def unavailable(cls, client: Client) -> str | None:
        """Why the model cannot serve this endpoint, if that is so."""
        return f"it cannot {cls.call}" if cls.call and cls.call not in client.calls else None

    def may_be_slow(self, body: object) -> bool:
        """Whether `parse` can take seconds however short the body, as compiling a grammar can."""
        return isinstance(body, Mapping) and any(body.get(name) for name in _GRAMMAR_FIELDS)

    @abstractmethod
    def parse(self, body: object) -> list[Request[T]]: ...

    @abstractmethod
    def response(self, results: list[T]) -> Json | TextResponse: ...

    def next_round(self) -> list[Request[T]]:
        """With `has_rounds`, once every request so far has ended: those that follow, if any."""
        return []

    def ignored_fields(self, more: Sequence[str] = ()) -> Json:
        """For a response, since the client cannot see the log."""
        names = [name[:64] for name in [*self.ignored[:16], *more[:16]]]
        return {"ignored_fields": names} if names else {}

    def stream_start(self) -> list[ServerSentEvent]:
        """The requests have been submitted, and may wait in the queue."""
        return []

    def stream_idle(self) -> list[ServerSentEvent]:
        """Nothing has been sent for a while. With no event, the server sends a comment."""
        return []

    def stream_piece(self, index: int, piece: Piece) -> list[ServerSentEvent]:
        """Request `index` has generated a piece."""
        return []

    def stream_result(self, index: int, result: T) -> list[ServerSentEvent]:
        """Request `index` has ended."""
        return []

    def stream_end(self, results: list[T]) -> list[ServerSentEvent]:
        return []

    def stream_error(self, error: BaseException) -> list[ServerSentEvent]:
        return [ServerSentEvent(self.error(error)[1])]

    @staticmethod
    def error(error: BaseException) -> tuple[int, Json]:
        """The HTTP status and body."""
        return error_response(error)
