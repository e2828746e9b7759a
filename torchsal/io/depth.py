"""Bring samples of any depth to 8 bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFile, PngImagePlugin, TiffImagePlugin

from torchsal.io.decoding import File, Metadata, SpareScale, metadata_of, open_image, reduce_scale, upright

Pixels = NDArray[np.uint8]

_WHITES = 255, 1023, 4095, 16383, 65535
"""Cameras for science write 8 to 14 bits of data into 16."""
_NO_DATA_GAP = 10
"""An extreme value stands for no data if it lies this many times the range of the others away from them."""


class Decoded(NamedTuple):
    """A picture as `in_eight_bits` gives it."""

    picture: Image.Image
    metadata: Metadata
    size: tuple[int, int] | None = None
    """The file's own height and width, if the picture is smaller."""


def decode(file: File, spare_scale: SpareScale | None = None) -> Decoded:
    """Decode a file."""
    with open_image(file) as image:
        size = spare_scale and reduce_scale(image, spare_scale((image.height, image.width)))
        deep_colour = image.mode == "RGB" and isinstance(image, ImageFile.ImageFile) and ";16" in _layout(image)
        deep_colour &= image.format in ("PNG", "TIFF")
        picture, metadata = in_eight_bits(image), metadata_of(image)
    # Pillow keeps only the high bytes of colours, where 8 to 14 bits of data leave next to nothing.
    if deep_colour and picture.mode == "RGB" and (high := np.asarray(picture)).max() < 64:
        picture = Image.fromarray(quantise_integers(high.astype(np.uint16) << 8 | _low_bytes(file)))
    return Decoded(picture, metadata, size)


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Give the first frame, upright and in its own colours, as L, LA, RGB, RGBA or CMYK."""
    tags: Any = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))[0]
    planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    if planar and bits > 8 and tags.get(TiffImagePlugin.COMPRESSION, 1) == 1:
        raise OSError(f"this TIFF layout, planar with {bits}-bit planes, is not supported: save it as a PNG")
    _scale_transparent_key(image)
    image = upright(image)
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        levels = quantise_integers(samples) if samples.dtype.kind != "f" else _quantise_floats(samples)
        grey = Image.fromarray(~levels if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 else levels)
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(samples != image.info["transparency"]).convert("L"))
        return grey
    if image.mode == "LAB":
        lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(lab, srgb, "LAB", "RGB").apply(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return image if image.mode == mode else image.convert(mode)


def quantise(values: NDArray[Any]) -> Pixels:
    """Round floats in [0, 1] to bytes."""
    pixels: Pixels = np.rint(values * 255).clip(0, 255).astype(np.uint8)
    return pixels


def quantise_integers(samples: NDArray[Any]) -> Pixels:
    """Scale by the fewest bits that hold every sample."""
    brightest = int(samples.max())
    if samples.min() < 0 or not 1 < brightest <= _WHITES[-1]:
        return _quantise_floats(samples.astype(np.float32))
    return quantise(samples / np.float32(next(white for white in _WHITES if white >= brightest)))


def _quantise_floats(samples: NDArray[Any]) -> Pixels:
    """Take 0 as black and 1 as white. Any other range has no agreed white, so its own ends serve."""
    known = np.isfinite(samples)
    low, high = _ends(samples, known)
    if low < -0.5 or high > 1.5:
        for extreme in low, high:
            others = known & (samples != extreme)
            start, end = _ends(samples, others)
            if 0 < _NO_DATA_GAP * (end - start) < max(start - extreme, extreme - end):
                known = others
        low, high = _ends(samples, known)
        # A few hot pixels must not darken all the rest.
        start, end = (float(value) for value in np.quantile(samples[known], (0.001, 0.999)))
        low, high = (start, end) if 0 < _NO_DATA_GAP * (end - start) < high - low else (low, high)
    low, high = (0, 1) if low >= -0.5 and high <= 1.5 else (min(low, 0), high)
    return quantise((np.where(known, samples, low).clip(low, high) - low) / ((high - low) or 1))


def _ends(samples: NDArray[Any], chosen: NDArray[np.bool_]) -> tuple[float, float]:
    return float(samples.min(where=chosen, initial=np.inf)), float(samples.max(where=chosen, initial=-np.inf))


def _layout(image: ImageFile.ImageFile) -> str:
    """Give Pillow's name for how the samples are stored, as long as they are not decoded."""
    stored = image.tile[0].args if image.tile else ""
    return str(stored[0] if isinstance(stored, tuple) and stored else stored)


def _low_bytes(file: File) -> Pixels:
    image: Any
    with open_image(file) as image:
        layout = _layout(image)
        swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
        image.tile = [t._replace(args=swapped if t.args == layout else (swapped, *t.args[1:])) for t in image.tile]
        return np.asarray(upright(image))


def _scale_transparent_key(image: Image.Image) -> None:
    """Pillow keeps the high bytes of a PNG's 16-bit colours, but compares them with the low bytes of its key."""
    if isinstance(image, PngImagePlugin.PngImageFile) and "transparency" in image.info and _layout(image) == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in image.info["transparency"])
