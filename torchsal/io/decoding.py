"""Open image files of any origin, within limits, and turn every failure into one line."""

import contextlib
import functools
import io
import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from torchsal.errors import FileError, reason

MAX_PIXELS = 256_000_000
_MOST_TEXT = 64 * 2**20
_LIMITS_LOCK = threading.Lock()
_SAVED_LIMITS: list[tuple[int | None, int]] = []
_HEIF_BRANDS = b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = {turn for orientation, turn in _TURNS.items() if orientation >= 5}


class Encoded(NamedTuple):
    """An image file in memory."""

    name: str
    content: bytes


class Metadata(NamedTuple):
    """All of a file's metadata that its cutout keeps."""

    profile: bytes | None = None
    dpi: tuple[float, float] | None = None


SpareScale = Callable[[tuple[int, int]], float]
"""Given an image's height and width, it says how many times smaller it may be decoded."""


File = str | os.PathLike[str] | Encoded


@contextlib.contextmanager
def open_image(file: File) -> Iterator[Image.Image]:
    """Open a file without decoding it. Any failure, here or in decoding, becomes a `FileError` with its cause."""
    with reading(file), _open_bytes(file) as stream, _limits_raised():
        try:
            image = Image.open(stream, formats=_formats())
        except UnidentifiedImageError:
            raise OSError(_why_unidentified(stream)) from None
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        try:
            yield image
        except OSError as error:
            if image.format in ("JPEG", "MPO") and "truncated" in str(error):
                raise OSError("the JPEG has no end marker: it is truncated, or was never finished") from None
            raise


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    """Turn any failure into a `FileError` that names the file and the cause."""
    name = file.name if isinstance(file, Encoded) else os.fspath(file)
    try:
        yield
    except FileError:
        raise
    except Image.DecompressionBombError:
        raise FileError(f"cannot read {name}: it is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged data
        raise FileError(f"cannot read {name}: {reason(error)}") from None


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """Say how to turn an image upright. Viewers ignore EXIF that they cannot parse, and so does this."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many kinds too
        return None


def metadata_of(image: Image.Image) -> Metadata:
    """Give an image's colour profile, and its upright resolution if that is a sensible one."""
    dpi = None
    with contextlib.suppress(Exception):  # as in `turn_of`
        if (stated := image.info.get("dpi")) is None:
            exif = image.getexif()
            per_inch = 2.54 if exif.get(ExifTags.Base.ResolutionUnit) == 3 else 1
            stated = exif[ExifTags.Base.XResolution] * per_inch, exif[ExifTags.Base.YResolution] * per_inch
        x, y = map(float, stated[::-1] if turn_of(image) in SIDEWAYS else stated)
        # A TIFF that states none reads as 1, and JPEG has 16 bits for it.
        dpi = (x, y) if 1 < x < 2**16 and 1 < y < 2**16 else None
    return Metadata(image.info.get("icc_profile"), dpi)


def upright(image: Image.Image) -> Image.Image:
    """Decode an image and apply its orientation. `exif_transpose` would also rewrite the EXIF, which can fail."""
    # Loading a TIFF turns it already.
    image.load()
    return image if (turn := turn_of(image)) is None else image.transpose(turn)


def reduce_scale(image: Image.Image, most: float) -> tuple[int, int] | None:
    """Have a JPEG decoded up to so many times smaller. If it will be, give its own upright height and width."""
    width, height = image.size
    # A side is rounded up to whole blocks, which must not move the far edge by more than a pixel.
    scale = next((s for s in (8, 4, 2) if s <= most and -width % s <= 1 and -height % s <= 1), 1)
    if scale == 1 or not image.draft(None, (width // scale, height // scale)):
        return None
    return (width, height) if turn_of(image) in SIDEWAYS else (height, width)


def displayed_size(file: File) -> tuple[int, int]:
    """Give an image's upright height and width, from its header."""
    with open_image(file) as image:
        # Pillow gives a TIFF's size as turned already.
        return image.size if image.format != "TIFF" and turn_of(image) in SIDEWAYS else (image.height, image.width)


def is_common_image(path: str) -> bool:
    """Say whether a file is a JPEG, PNG or WebP, whatever its name."""
    try:
        with _open_bytes(path) as stream:
            start = stream.read(12)
    except OSError:
        return False
    return start.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n")) or start[:4] + start[8:] == b"RIFFWEBP"


def _open_bytes(file: File) -> IO[bytes]:
    # Always a stream: from a path, Pillow maps some rotated TIFFs into memory at the wrong size.
    if isinstance(file, Encoded):
        return io.BytesIO(file.content)
    if os.path.exists(file) and not os.path.isfile(file):
        raise OSError("it is a folder" if os.path.isdir(file) else "it is not a regular file")
    return open(file, "rb")


@contextlib.contextmanager
def _limits_raised() -> Iterator[None]:
    """Pillow's limits are global, and below what phones and editors write. They are ours while any thread reads."""
    with _LIMITS_LOCK:
        _SAVED_LIMITS.append((Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK))
        Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
        PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_TEXT)
    try:
        yield
    finally:
        # Whichever thread ends first, the caller's own limits lie at the bottom of the stack.
        with _LIMITS_LOCK:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _SAVED_LIMITS.pop()


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _formats() -> list[str]:
    Image.preinit()
    Image.init()
    _register_heif()
    # Reading PostScript would run it.
    return ["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]


def _why_unidentified(stream: IO[bytes]) -> str:
    stream.seek(0)
    start = stream.read(12)
    if not start:
        return "the file is empty"
    if start[8:] in _HEIF_BRANDS and not _register_heif():
        return "HEIC needs the extra [heic]: pip install pillow-heif"
    if start[:4] in (b"II*\0", b"MM\0*"):
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[:8])
        stream.seek(tags.next)
        tags.load(stream)
        if bits := tags.get(TiffImagePlugin.BITSPERSAMPLE):
            kind = "floats" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "integers"
            channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            return f"this TIFF layout, {channels} channels of {bits[0]}-bit {kind}, is not supported: save it as a PNG"
    return "it is not an image, or its header is damaged"
