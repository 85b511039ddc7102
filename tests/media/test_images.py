"""Pictures as people have them."""

import base64
import io
import os
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.vision_zoo import picture
from unpad import extras
from unpad.errors import MissingExtraError, PromptError
from unpad.media.images import FORMATS, read_inline_picture, read_picture

PHOTO = picture(40, 24)
GREY = np.asarray(PHOTO.convert("L"))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(given):
    found = read_picture(given)
    image = found.rgb()
    assert (image.mode, image.size) == ("RGB", found.size)
    return np.asarray(image).astype(int)


def claiming(width, height):
    """A PNG file whose header has this size, and whose pixels are missing."""
    data, header = saved(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:60]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format(kind):
    assert np.abs(pixels(saved(PHOTO, kind)) - np.asarray(PHOTO)).mean() < 15


def test_the_same_pixels_have_one_digest_however_they_come(tmp_path):
    (path := tmp_path / "a b.jpg").write_bytes(data := saved(PHOTO))
    text, file = base64.encodebytes(data).decode(), io.BytesIO(data)
    urls = f"data:image/png;base64,{text}", f"DATA:;base64,{text.strip().rstrip('=')}"
    ways = path, str(path), path.as_uri(), data, saved(PHOTO, "BMP"), file, file, np.asarray(PHOTO)
    assert {read_picture(it).digest for it in (*ways, *urls)} == {read_picture(PHOTO).digest}
    others = picture(40, 24, seed=1), Image.frombytes("RGB", (24, 40), PHOTO.tobytes()), PHOTO
    assert len({read_picture(it).digest for it in others}) == 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape[:2] == ((24, 40) if orientation < 5 else (40, 24))
    assert np.array_equal(pixels(data), upright)
    assert np.array_equal(pixels(Image.open(io.BytesIO(data))), upright)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_exif_data_is_ignored(exif):
    assert np.array_equal(pixels(saved(PHOTO, "JPEG", exif=exif)), pixels(saved(PHOTO, "JPEG")))


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *[("RGBA", "PNG", {}), ("LA", "PNG", {}), ("RGBA", "WebP", {"lossless": True})],
        *[(mode, "PNG", {"transparency": 0}) for mode in ("P", "L", "I;16")],
        *[("P", "GIF", {"transparency": 0}), ("RGB", "PNG", {"transparency": (0, 0, 0)})],
    ],
)
def test_what_is_transparent_is_white(mode, kind, options):
    assert pixels(saved(Image.new(mode, (3, 2)), kind, **options)).min() == 255


def test_half_transparent_is_blended():
    assert pixels(saved(Image.new("RGBA", (1, 1), (255, 0, 0, 128)))).tolist() == [
        [[255, 127, 127]]
    ]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GREY, "PNG"),
        (GREY.astype(np.uint16) * 257, "PNG"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_greyscale_of_any_depth(values, kind):
    assert np.array_equal(pixels(saved(Image.fromarray(values), kind)), np.dstack([GREY] * 3))


def test_cmyk_and_the_first_frame_of_an_animation():
    assert np.abs(pixels(saved(PHOTO.convert("CMYK"), "JPEG", quality=98)) - PHOTO).mean() < 3
    red, blue = (Image.new("RGB", (1, 1), it) for it in ("red", "blue"))
    for kind in ("GIF", "PNG"):
        data = saved(red, kind, save_all=True, append_images=[blue])
        assert pixels(data).tolist() == [[[255, 0, 0]]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (b"%PDF-1.7", "PDF"),
        (b"<?xml version='1.0'?>\n<svg/>", "SVG"),
        (b"<!DOCTYPE html>", "web page"),
        (saved(PHOTO, "EPS"), "is not a JPEG"),
        (saved(PHOTO, "JPEG")[:-200], "cut short"),
        (saved(PHOTO, "JPEG")[:30], "cut short"),
        (saved(PHOTO, "WebP")[:-50], "cut short"),
        (saved(PHOTO)[:-200], "cut short"),
        *[(claiming(side, side), "limit .*80,000,000 pixels") for side in (9000, 10**4, 10**5)],
        (Image.new("RGB", (0, 3)), "0 x 3 pixels"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:text/plain,hello", "data URL"),
        ("https://example.invalid/a.png", "does not fetch"),
        ("no such file.png", "'no such file.png' cannot be read: No such file"),
        (".", "Is a directory"),
        ("a\0b", "cannot be read"),
        (np.zeros((3, 8, 8), np.float32), "uint8"),
        (5, "not int"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_refusals_name_the_cause(given, words):
    with pytest.raises(PromptError, match=words):
        read_picture(given)


def test_the_callers_check_comes_before_decoding():
    def refuse(width, height):
        raise PromptError(f"{width} by {height}")

    with pytest.raises(PromptError, match="5000 by 4000"):
        read_picture(claiming(5000, 4000), check=refuse)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_with_wrong_bytes_is_read_or_refused(kind):
    def small(width, height):
        if width * height > 10**5:
            raise PromptError("large")

    generator, whole, refused = random.Random(0), saved(PHOTO, kind), 0
    for _ in range(60):
        data = bytearray(whole[: generator.choice([len(whole), generator.randrange(200, 2000)])])
        data[generator.randrange(200)] = generator.randrange(256)
        try:
            found = read_picture(data, check=small)
        except PromptError:
            refused += 1
        else:
            assert found.rgb().size == found.size
    assert refused


def test_the_inline_reader_opens_no_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(PHOTO))
    for given in (path, str(path), path.as_uri()):
        with pytest.raises(PromptError, match="opens no path"):
            read_inline_picture(given)


def test_pixels_never_differ_from_the_digest(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(PHOTO))
    image = PHOTO.copy()
    waiting, kept, drawn_on = read_picture(path), read_picture(path, keep=True), read_picture(image)
    path.write_bytes(saved(picture(40, 24, seed=1)))
    image.paste("red", (0, 0, 9, 9))
    assert kept.rgb().tobytes() == drawn_on.rgb().tobytes() == PHOTO.tobytes()
    with pytest.raises(PromptError, match="changed"):
        waiting.rgb()
    assert read_picture(path).digest != waiting.digest


def test_the_digest_covers_every_strip_of_a_large_picture():
    image = Image.new("RGB", (2100, 2001))
    digests = {read_picture(saved(image, "BMP")).digest}
    for corner in ((0, 0), (2099, 2000)):
        image.putpixel(corner, (0, 0, 1))
        digests.add(read_picture(image).digest)
    assert len(digests) == 3 and read_picture(saved(image, "BMP")).digest in digests


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, saved(PHOTO))
    os.close(writing)
    assert np.array_equal(pixels(f"/dev/fd/{reading}"), PHOTO)
    os.close(reading)


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    for given in ("a.png", b"bytes"):
        with pytest.raises(MissingExtraError, match=r"unpad\[media\]"):
            read_picture(given)
