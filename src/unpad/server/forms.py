"""Reads a multipart/form-data body, in memory."""

import io
import math
from typing import Any

from unpad.cancellation import raise_if_cancelled
from unpad.extras import require_extra
from unpad.protocols.errors import RequestError

MAX_PARTS = 64
_CHUNK_BYTES = 1 << 16


def decode(body: bytearray, content_type: bytes) -> dict[str, Any]:
    """A file is bytes, and any other field text, or absent if blank. A name that is repeated, or
    ends in [], has a list."""
    require_extra("media", "uploads", "python_multipart")
    parts: dict[str, list[str | bytes]] = {}
    for name, value in _parts(body, content_type):
        if value != "":
            parts.setdefault(name, []).append(value)
    return {
        name.removesuffix("[]"): values if name.endswith("[]") or values[1:] else values[0]
        for name, values in parts.items()
    }


def _parts(body: bytearray, content_type: bytes) -> list[tuple[str, str | bytes]]:
    from python_multipart.multipart import Field, File, FormParser, parse_options_header

    parts: list[tuple[str, str | bytes]] = []
    ended: list[bool] = []

    def add(part: Field | File) -> None:
        if len(parts) == MAX_PARTS:
            raise RequestError(f"the form is over the limit of {MAX_PARTS} fields", status=413)
        name = (part.field_name or b"").decode(errors="replace")
        if isinstance(part, Field):
            parts.append((name, (part.value or b"").decode()))
        else:
            assert isinstance(part.file_object, io.BytesIO)
            parts.append((name, part.file_object.getvalue()))

    try:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError(
                "the body must be multipart/form-data with a boundary, as curl sends with "
                "-F file=@talk.mp3"
            )
        config = {"MAX_MEMORY_FILE_SIZE": math.inf, "UPLOAD_ERROR_ON_BAD_CTE": True}
        parser = FormParser(
            "multipart/form-data",
            add,
            add,
            lambda: ended.append(True),
            options[b"boundary"],
            config=config,
        )
        for start in range(0, len(body), _CHUNK_BYTES):
            raise_if_cancelled()
            parser.write(bytes(body[start : start + _CHUNK_BYTES]))
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not a valid form: {error!s:.200}") from None
    if not ended:
        raise RequestError("the body is not a valid form: it ends before its closing boundary")
    return parts
