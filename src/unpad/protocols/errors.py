"""Refusals, and errors in OpenAI's shape, which is every endpoint's default."""

from typing import Any

from unpad.errors import (
    ContextLengthError,
    EngineClosedError,
    NumericalError,
    OptionError,
    UnpadError,
)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RequestError(OptionError):
    """A refused request. `param` is the field at fault, if there is one."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def error_response(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The HTTP status and body."""
    status, message, param, code = 400, str(error), None, None
    if isinstance(error, RequestError):
        status, param, code = error.status, error.param, error.code
    elif isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    elif isinstance(error, EngineClosedError):
        status = 503
    elif isinstance(error, NumericalError):
        status = 500
    elif not isinstance(error, UnpadError):
        status, message = 500, f"the server failed with {type(error).__name__}"
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
