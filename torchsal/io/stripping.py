"""Copy a photo without its private metadata, such as where and when it was taken, and with every pixel intact."""

import io
import re
import struct

from PIL import ExifTags, Image

from torchsal.io.decoding import Encoded, open_image, turn_of
from torchsal.io.images import read_image

_JPEG_SEGMENTS = {0xE0: b"JFIF\0", 0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
"""The only application segments that affect the colours, by marker and name."""
# Within a scan, 0xFF is followed by 0 or by a restart marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_END_OF_IMAGE, _START_OF_SCAN, _COMMENT = 0xD9, 0xDA, 0xFE
_PNG_CHUNKS = b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP sBIT pHYs".split()
_WEBP_CHUNKS = b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP"
_WEBP_EXIF_AND_XMP = 0b1100


def stripped(photo: Encoded) -> tuple[bytes, str]:
    """Give the copy, and its suffix. What is not a plain JPEG, PNG or WebP becomes a PNG of the photo as displayed."""
    with open_image(photo) as image:
        is_turned = turn_of(image) is not None
        if image.format in ("JPEG", "MPO"):
            return _jpeg(photo.content, image.getexif()[ExifTags.Base.Orientation] if is_turned else None), ".jpg"
        # Loaders agree on the orientation of JPEGs alone, and scale 16 bits each in its own way.
        if not is_turned and not getattr(image, "is_animated", False):
            if image.format == "PNG" and photo.content[24] <= 8:
                return _png(photo.content), ".png"
            if image.format == "WEBP":
                return _webp(photo.content), ".webp"
    Image.fromarray(read_image(photo).permute(1, 2, 0).numpy()).save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue(), ".png"


def _jpeg(content: bytes, orientation: int | None) -> bytes:
    """Keep the first picture alone: phones append a second one, or a clip, with metadata of its own."""
    segments, position = [], 2
    while (match := _JPEG_MARKER.search(content, position)) and (marker := match[0][1]) != _END_OF_IMAGE:
        position = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        if marker == _START_OF_SCAN:
            position = end.start() if (end := _JPEG_MARKER.search(content, position)) else len(content)
        is_metadata = 0xE0 <= marker <= 0xEF or marker == _COMMENT
        if not is_metadata or (
            marker in _JPEG_SEGMENTS and content.startswith(_JPEG_SEGMENTS[marker], match.end() + 2)
        ):
            segments.append(content[match.start() : position])
    if orientation is not None:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        packed = exif.tobytes()
        # A JFIF header must stay first.
        segments.insert(segments[0][1] == 0xE0, struct.pack(">HH", 0xFFE1, len(packed) + 2) + packed)
    return b"".join([b"\xff\xd8", *segments, b"\xff\xd9"])


def _png(content: bytes) -> bytes:
    chunks, position, kind = [content[:8]], 8, b""
    while kind != b"IEND" and position + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        if kind in _PNG_CHUNKS:
            chunks.append(content[position : position + length + 12])
        position += length + 12
    return b"".join(chunks)


def _webp(content: bytes) -> bytes:
    chunks, position = bytearray(), 12
    while position + 8 <= len(content):
        kind, length = struct.unpack_from("<4sI", content, position)
        end = position + 8 + length + length % 2
        if kind in _WEBP_CHUNKS:
            chunks += content[position:end]
        position = end
    if chunks.startswith(b"VP8X"):
        chunks[8] &= ~_WEBP_EXIF_AND_XMP
    return b"RIFF" + struct.pack("<I", len(chunks) + 4) + b"WEBP" + chunks
