"""Turn files, bytes, PIL images and arrays into pixels as displayed."""

import functools
import io
import os
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFile
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.io.decoding import Encoded, File, Metadata, SpareScale, metadata_of, open_image, reading
from torchsal.io.depth import Decoded, Pixels, decode, in_eight_bits, quantise, quantise_integers

ImageLike = File | bytes | bytearray | memoryview | IO[bytes] | Image.Image | NDArray[Any] | Tensor

_BACKDROP = 128, 128, 128
_PIXELS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Photo:
    """A picture as displayed."""

    pixels: Tensor
    """(3, H, W) uint8 sRGB, laid on mid grey where it is transparent. A fourth channel, if any, is padding of 255."""
    alpha: Tensor | None = None
    """(H, W) uint8, if any pixel is less than opaque."""
    own: Tensor | None = None
    """The colours as stored, if it was asked for and differs from `pixels`."""
    profile: bytes | None = None
    """That of the colours as stored, if they were asked for."""
    dpi: tuple[float, float] | None = None
    size: tuple[int, int] | None = None
    """The picture's own height and width, if its pixels were decoded at a smaller scale."""


class _Colours(NamedTuple):
    """A `Photo`, as Pillow holds it."""

    colours: Image.Image
    alpha: Image.Image | None
    own: Image.Image
    profile: bytes | None
    dpi: tuple[float, float] | None
    size: tuple[int, int] | None


def read_image(image: ImageLike) -> Tensor:
    """Read a path, bytes, file object, PIL image, HWC array or CHW tensor as (3, H, W) uint8 sRGB, as displayed.

    Example:
        >>> read_image("samples/cat.jpg").shape
        torch.Size([3, 300, 451])
    """
    return _to_tensor(_read_colours(image, False, None).colours)


def read_photo(image: ImageLike, own_colours: bool = False, spare_scale: SpareScale | None = None) -> Photo:
    """Do as `read_image`, with padding, and keep the transparency and, if asked, the colours as stored."""
    colours, alpha, own, profile, dpi, size = _read_colours(image, own_colours, spare_scale)
    return Photo(
        _to_padded(colours),
        None if alpha is None else torch.from_numpy(np.array(alpha)),
        _to_padded(own) if own_colours and own is not colours else None,
        profile if profile and profile[16:20] == b"RGB " else None,
        dpi,
        size,
    )


def _read_colours(image: ImageLike, own_colours: bool, spare_scale: SpareScale | None) -> _Colours:
    picture, (profile, dpi), size = _read_upright(as_file(image), spare_scale)
    alpha = picture.getchannel("A") if picture.mode in ("LA", "RGBA") else None
    stored = picture if alpha is None else picture.convert(picture.mode[:-1])
    transform = _transform_to_srgb(profile, stored.mode) if profile else None
    colours = transform.apply(stored) if transform else stored if stored.mode == "RGB" else stored.convert("RGB")
    # An RGBA file can carry neither a CMYK profile nor a grey one.
    own, profile = (stored, profile) if stored.mode == "RGB" and own_colours else (colours, None)
    if alpha is not None and alpha.getextrema()[0] != 255:
        colours = Image.composite(colours, Image.new("RGB", colours.size, _BACKDROP), alpha)
    else:
        alpha = None
    return _Colours(colours, alpha, own, profile, dpi, size)


def as_file(image: Any) -> Any:
    """Take the content of bytes or a file object now, and leave any other image as it is."""
    if isinstance(image, bytes | bytearray | memoryview):
        return Encoded("the given bytes", bytes(image))
    if not hasattr(image, "read") or isinstance(image, os.PathLike):
        return image
    name = str(getattr(image, "name", "the given file object"))
    require(not isinstance(image, io.TextIOBase), f"{name} is open as text: open it with 'rb'")
    with reading(name):
        # As Pillow does: a buffer that was just written to stands at its end.
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)
        return Encoded(name, image.read())


def snapshot(image: ImageLike) -> Any:
    """Take an image as it is now, since whoever gave it may close it or draw the next frame in it."""
    if isinstance(image, Image.Image):
        picture, (profile, dpi), _ = _read_upright(image)
        picture = picture.copy()
        picture.info = {"icc_profile": profile, "dpi": dpi}
        return picture
    if isinstance(image, Tensor):
        return image.detach().clone()
    return image.copy() if isinstance(image, np.ndarray) else as_file(image)


def bytes_in_memory(image: object) -> int:
    """Give the size of an image that is not a path."""
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return len(image.content) if isinstance(image, Encoded) else int(getattr(image, "nbytes", 0))


def count_pixels(image: Any) -> int:
    """Count an image's pixels, without decoding it."""
    if isinstance(image, str | os.PathLike | Encoded):
        with open_image(image) as opened:
            return opened.width * opened.height
    if isinstance(image, Image.Image):
        return image.width * image.height
    return int(np.prod(sorted(getattr(image, "shape", ()))[-2:]))


class _WithoutDescriptor(io.IOBase):
    """Makes Pillow measure a stream by seeking. A tar's member has no descriptor, and a gzip's is of other bytes."""

    def __init__(self, stream: IO[bytes]) -> None:
        vars(self).update(read=stream.read, readline=stream.readline, seek=stream.seek, tell=stream.tell)


def _read_upright(image: Any, spare_scale: SpareScale | None = None) -> Decoded:
    if isinstance(image, str | os.PathLike | Encoded):
        return decode(image, spare_scale)
    if isinstance(image, Image.Image):
        with reading(getattr(image, "filename", "") or "the given PIL image"):
            if isinstance(image, ImageFile.ImageFile) and image.fp and not image.filename:
                image.fp = cast(IO[bytes], _WithoutDescriptor(image.fp))
            return Decoded(in_eight_bits(image), metadata_of(image))
    return Decoded(_from_array(image), Metadata())


def _to_tensor(picture: Image.Image) -> Tensor:
    if (rows := max(_PIXELS_AT_ONCE // picture.width, 1)) >= picture.height:
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    # In strips, because Pillow would hold two more copies of the whole picture, and the GIL with them.
    pixels: Pixels = np.empty((picture.height, picture.width, 3), np.uint8)
    for top in range(0, picture.height, rows):
        strip = pixels[top : top + rows]
        strip[:] = np.asarray(picture.crop((0, top, picture.width, top + len(strip))))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _to_padded(picture: Image.Image) -> Tensor:
    """Pillow keeps RGB in four bytes a pixel. Copied as such, it needs neither repacking nor the GIL."""
    pixels: Pixels = np.empty((picture.height, picture.width, 4), np.uint8)
    # This image shares the array's memory.
    shared = Image.fromarray(pixels)
    shared.readonly = 0
    if (rows := max(_PIXELS_AT_ONCE // picture.width, 1)) >= picture.height:
        shared.paste(picture)
    else:
        for top in range(0, picture.height, rows):
            shared.paste(picture.crop((0, top, picture.width, min(top + rows, picture.height))), (0, top))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _from_array(image: object) -> Image.Image:
    if not isinstance(image, Tensor | np.ndarray):
        raise UsageError(
            f"expected a path, bytes, a file object, a PIL image, an array or a tensor, got {type(image).__name__}"
        )
    expected = "a (C, H, W) tensor" if isinstance(image, Tensor) else "an (H, W, C) array"
    shape = tuple(image.shape)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 else image
    if image.ndim not in (2, 3) or image.size == 0 or (image.ndim == 3 and image.shape[2] > 4):
        raise UsageError(f"expected {expected} with 1 to 4 channels, got shape {shape}")
    if image.dtype.kind == "u" and image.dtype.itemsize == 2:
        colours = 1 if image.ndim == 3 and image.shape[2] == 2 else 3
        parts = np.split(np.atleast_3d(image), [colours], axis=2)
        image = np.concatenate([quantise_integers(part) for part in parts if part.size], axis=2)
    if image.dtype.kind in "fb":
        low, high = float(image.min()), float(image.max())
        if not -0.5 <= low <= high <= 1.5:
            raise UsageError(f"expected floats in [0, 1], got {low:.3g} to {high:.3g}: divide 0..255 values by 255")
        image = quantise(image.astype(np.float32))
    if image.dtype != np.uint8:
        raise UsageError(f"expected pixels of uint8, uint16, or floats in [0, 1], got {image.dtype}")
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


@functools.lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Give None for a profile that changes nothing, or that viewers ignore as damaged or meant for other channels."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
