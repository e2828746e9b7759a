"""Encode pictures, with their stamps."""

import io
import struct
import zlib
from typing import Literal

from PIL import Image, PngImagePlugin

from torchsal.io.stamps import KEY, Stamp

Format = Literal["png", "webp", "jpg"]

_QUALITY = 95


def encode(picture: Image.Image, form: Format, stamp: Stamp) -> bytes:
    """Encode a picture with its colour profile and no other metadata. Grey ones stay exact in PNG and WebP."""
    buffer, profile, text = io.BytesIO(), picture.info.get("icc_profile"), str(stamp)
    if form == "png":
        fields = PngImagePlugin.PngInfo()
        fields.add_text(KEY, text)
        # Run-length coding is the fastest of zlib's strategies, and suits maps.
        picture.save(buffer, "PNG", pnginfo=fields, icc_profile=profile, compress_level=1, compress_type=zlib.Z_RLE)
    elif form == "webp":
        packet = f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{text}"/>'.encode()
        lossless = picture.mode == "L"
        quality = 0 if lossless else _QUALITY
        picture.save(buffer, "WEBP", lossless=lossless, quality=quality, method=1, xmp=packet, icc_profile=profile)
    else:
        picture.save(buffer, "JPEG", quality=_QUALITY, subsampling=0, icc_profile=profile)
        # Pillow would put a comment after the profile, which can be of any length. This follows the JFIF header.
        content = buffer.getvalue()
        return content[:20] + struct.pack(">HH", 0xFFFE, len(text) + 3) + text.encode() + b"\0" + content[20:]
    return buffer.getvalue()
