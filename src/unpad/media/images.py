"""A user's picture as upright RGB pixels. Pillow decodes files."""

import base64
import hashlib
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from unpad.errors import PromptError, UnpadError
from unpad.extras import require_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 << 20
FORMATS = ("JPEG", "PNG", "WebP", "GIF", "AVIF", "BMP", "TIFF")

_REMEMBERED_FILES = 4096
_LARGE_PIXELS = 1 << 22
_STRIP_PIXELS = 1 << 18
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# What a file that Pillow does not open is, by its first bytes.
_OTHER_FILES = {
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftypavi": "is damaged or cut short",
    rb"II\*\0|MM\0\*": "is a damaged TIFF file, or of a kind that Pillow cannot decode",
    rb"....ftyp(hei|hev|m[is]f1)": "is a HEIC file, which Pillow cannot decode; save it as JPEG",
    rb"%PDF": "is a PDF file; save its pages as PNG",
    rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<svg": "is an SVG drawing; save it as PNG",
    rb"(?i)\s*<(!doctype html|html)": "is a web page, not a picture",
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`",
    rb"\Z": "is empty",
}

Size = tuple[int, int]  # width and height
SizeCheck = Callable[[int, int], object]

# By a file's hash, so that a conversation's pictures are not decoded again on every turn.
_decoded_files: dict[bytes, tuple[Size, bytes]] = {}
# A small file can hold a gigabyte of pixels, so a server's threads decode large ones in turn.
_large_decode = threading.Lock()


def _renew_lock() -> None:
    global _large_decode
    _large_decode = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True, eq=False)
class Picture:
    """A picture that has been decoded once. One from a file holds no pixels."""

    name: str  # for messages
    size: Size  # upright
    digest: bytes  # of the size and the RGB pixels
    _decode: Callable[[], "Image"] = field(repr=False)

    def rgb(self) -> "Image":
        """Do not change the result. PromptError if the picture's file has changed since."""
        with _as_prompt_errors(self.name):
            return self._decode()


def read_picture(
    given: Any, name: str = "the picture", check: SizeCheck | None = None, *, keep: bool = False
) -> Picture:
    """Takes a path, a binary file, or what `read_inline_picture` takes. A path is read again for
    its pixels, so that a long queue holds no files, unless `keep` is set."""
    if isinstance(given, str) and re.match(r"(?i)https?://", given):
        raise PromptError(
            f"{name} is a URL, which unpad does not fetch; download it, and give its path or bytes"
        )
    if isinstance(given, io.BufferedIOBase | io.RawIOBase):
        with _as_prompt_errors(name):
            if given.seekable():  # an earlier turn may have read it
                given.seek(0)
            given = given.read(MAX_FILE_BYTES + 1)
    if not isinstance(given, str | os.PathLike) or _is_data_url(given):
        return read_inline_picture(given, name, check)
    path = os.fsdecode(given)
    path = os.path.expanduser(unquote(path[7:]) if path.startswith("file://") else path)
    name = f"the picture {path!r:.300}"
    require_extra("media", "pictures", "PIL")
    if "\0" in path:
        raise PromptError(f"{name} cannot be read: a path holds no NUL character")
    with _as_prompt_errors(name):
        data = _file_bytes(path)
        if keep or not stat.S_ISREG(os.stat(path).st_mode):  # a pipe can be read only once
            return _from_file(data, name, check)
        return _from_file(data, name, check, os.path.abspath(path))


def read_inline_picture(
    given: Any, name: str = "the picture", check: SizeCheck | None = None
) -> Picture:
    """Takes a data URL, a file's bytes, a PIL image or an array of pixels, and opens nothing.
    `check` gets the width and height in the header, and may raise before anything is decoded."""
    if isinstance(given, Picture):
        _check_size(given.size, given.name, check)
        return given
    if isinstance(given, str | os.PathLike) and not _is_data_url(given):
        raise PromptError(
            f"{name} must be inside the request, as a URL such as data:image/jpeg;base64,...; "
            "the server opens no path and fetches no URL"
        )
    require_extra("media", "pictures", "PIL")
    from PIL import Image

    with _as_prompt_errors(name):
        if isinstance(given, str):
            given = _data_url_bytes(given, name)
        if isinstance(given, bytes | bytearray | memoryview):
            return _from_file(bytes(given), name, check)
        if isinstance(given, np.ndarray):
            if given.dtype != np.uint8 or given.shape[2:] not in ((), (3,), (4,)) or given.ndim < 2:
                raise PromptError(
                    f"{name} is an array of {given.dtype} and shape {given.shape}; "
                    "pixels must be uint8, as [height, width, 3]"
                )
            given = Image.fromarray(given)
        if not isinstance(given, Image.Image):
            raise PromptError(f"{name} must be an image file or pixels, not {type(given).__name__}")
        _check_size(given.size, name, check)
        image = _upright_rgb(given)
        image = image.copy() if image is given else image  # the caller may draw on it, or close it
        return Picture(name, image.size, _digest(image), lambda: image)


def _from_file(data: bytes, name: str, check: SizeCheck | None, path: str | None = None) -> Picture:
    if len(data) > MAX_FILE_BYTES:
        raise PromptError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    key = hashlib.sha256(data).digest()
    if known := _decoded_files.get(key):
        _check_size(known[0], name, check)
    else:
        image = _open(data, name, check)
        with _large_decode if image.width * image.height > _LARGE_PIXELS else nullcontext():
            image = _upright_rgb(image)
            known = image.size, _digest(image)
            del image
        if len(_decoded_files) >= _REMEMBERED_FILES:
            _decoded_files.clear()
        _decoded_files[key] = known
    again = partial(_decode_path, path, key, name) if path else partial(_decode, data, name)
    return Picture(name, *known, again)


def _decode_path(path: str, key: bytes, name: str) -> "Image":
    if hashlib.sha256(data := _file_bytes(path)).digest() != key:
        raise PromptError(f"{name} changed while its prompt was waiting")
    return _decode(data, name)


def _decode(data: bytes, name: str) -> "Image":
    return _upright_rgb(_open(data, name))


def _open(data: bytes, name: str, check: SizeCheck | None = None) -> "Image":
    """Reads the header alone."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        causes = (it for start, it in _OTHER_FILES.items() if re.match(start, data[:512], re.S))
        other = f"is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file"
        raise PromptError(f"{name} {next(causes, other)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PromptError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    _check_size(image.size, name, check)
    return image


def _check_size(size: Size, name: str, check: SizeCheck | None) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS:
        raise PromptError(
            f"{name} has {width:,} x {height:,} pixels; the limit is 1 to {MAX_PIXELS:,} pixels"
        )
    if check:
        check(width, height)


def _upright_rgb(image: "Image") -> "Image":
    """As a viewer shows it: turned as its EXIF data says, and on white where it is transparent."""
    from PIL import Image

    image.load()
    try:  # ImageOps.exif_transpose also rewrites the other tags, and fails on damaged ones
        turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:
        turn = None
    if image.mode.startswith(("I", "F")):
        image = _with_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(Image.Transpose[turn]) if turn else image


def _with_8_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    from PIL import Image

    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = values >> 8
    else:  # 32-bit samples have no fixed range
        values = np.nan_to_num(values, posinf=0).clip(0)
        top = values.max()
        white = next((it for it in (1, 255, 65535) if top <= it), top)
        grey = np.rint(values * np.float32(255 / white))
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _digest(image: "Image") -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    width, height = image.size
    step = max(_STRIP_PIXELS // width, 1)  # the whole at once would be copied twice
    for top in range(0, height, step):
        digest.update(image.crop((0, top, width, min(top + step, height))).tobytes())
    return digest.digest()


def _file_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def _is_data_url(given: object) -> bool:
    return isinstance(given, str) and given[:5].lower() == "data:"


def _data_url_bytes(url: str, name: str) -> bytes:
    """The media type is ignored: clients often name the wrong one."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise PromptError(f"{name} is a data URL that does not start as data:image/jpeg;base64,")
    text = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise PromptError(f"{name} is not valid base64: {error}") from None


@contextmanager
def _as_prompt_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (UnpadError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types
        if isinstance(error, OSError) and error.strerror:
            raise PromptError(f"{name} cannot be read: {error.strerror}") from None
        raise PromptError(f"{name} is damaged or cut short: {error}") from error
