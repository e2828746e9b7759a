"""Encode pictures, with their stamps."""

import io
import struct
import zlib
from typing import Literal

from PIL import ExifTags, Image, PngImagePlugin

from torchsal.errors import UsageError
from torchsal.io.stamps import KEY, Stamp

Format = Literal["png", "webp", "jpg"]

_QUALITY = 95
_LONGEST_SIDES = {"webp": 16_383, "jpg": 65_500}


def encode(picture: Image.Image, form: Format, stamp: Stamp) -> bytes:
    """Encode a picture with its colour profile and resolution, and no other metadata. Only JPEG loses anything."""
    if form in _LONGEST_SIDES and max(picture.size) > _LONGEST_SIDES[form]:
        raise UsageError(
            f"{form} holds at most {_LONGEST_SIDES[form]:,} pixels a side, not {max(picture.size):,}: use png"
        )
    buffer, text = io.BytesIO(), str(stamp)
    kept = {key: picture.info[key] for key in ("icc_profile", "dpi") if picture.info.get(key)}
    if form == "png":
        fields = PngImagePlugin.PngInfo()
        fields.add_text(KEY, text)
        # Run-length coding is the fastest of zlib's strategies, and suits maps.
        picture.save(buffer, "PNG", pnginfo=fields, compress_level=1, compress_type=zlib.Z_RLE, **kept)
    elif form == "webp":
        packet = f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{text}"/>'.encode()
        if dpi := kept.pop("dpi", None):
            # WebP has no field of its own for the resolution.
            kept["exif"] = exif = Image.Exif()
            exif[ExifTags.Base.XResolution], exif[ExifTags.Base.YResolution] = dpi
        picture.save(buffer, "WEBP", lossless=True, exact=True, quality=0, method=1, xmp=packet, **kept)
    else:
        picture.save(buffer, "JPEG", quality=_QUALITY, subsampling=0, **kept)
        # Pillow would put a comment after the profile, which can be of any length. This follows the JFIF header.
        content = buffer.getvalue()
        return content[:20] + struct.pack(">HH", 0xFFFE, len(text) + 3) + text.encode() + b"\0" + content[20:]
    return buffer.getvalue()
