"""Read ground-truth masks and saliency maps. Their values are data, so no colour profile applies."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchsal.errors import FileError, UsageError
from torchsal.io.decoding import Encoded, File, open_image, upright
from torchsal.io.depth import Pixels, decode, in_eight_bits
from torchsal.io.truth import Mask, MaskKind, object_of

_VOC_VOID = 224, 224, 192
_NOISE = 24
"""What JPEG coding moves a flat value by."""
_MOST_LEVELS = 64


def read_mask(path: File, mask_kind: MaskKind = "auto") -> Mask:
    """Read a mask as (H, W) bool, whether it marks its objects by brightness, ids, colours or transparency.

    Args:
        path: The file.
        mask_kind: "ids" or "graded", for files that could be either. docs/evaluation.md gives the rule.
    """
    with open_image(path) as image:
        try:
            return mask_in(image, mask_kind)
        except UsageError as error:
            raise FileError(
                f"cannot use {path.name if isinstance(path, Encoded) else path} as a mask: {error}"
            ) from None


def mask_in(image: Image.Image, mask_kind: MaskKind = "auto") -> Mask:
    """Do as `read_mask` for an open image."""
    picture = upright(image) if image.mode[0] in "IF" else in_eight_bits(image)
    if mask_kind == "auto" and picture.mode[0] not in "IF" and looks_like_photo(picture):
        raise UsageError("it looks like a photo. Masks come first, and --mask-kind graded takes very soft ones")
    values = _values(picture, mask_kind)
    if image.format in ("JPEG", "MPO") and mask_kind == "auto" and values.dtype != bool:
        # No id survives JPEG's noise, and the object may be dim.
        brightest = int(values.max())
        return object_of(values, "graded") if brightest > 128 + 3 * _NOISE else values > max(brightest // 2, _NOISE)
    return object_of(values, mask_kind)


def read_map(path: str | os.PathLike[str]) -> Pixels:
    """Read a saliency map as (H, W), in which transparent means 0."""
    picture = decode(path).picture
    if picture.mode in ("RGB", "CMYK") and _is_coloured(_glimpse(picture)):
        raise FileError(f"cannot use {path} as a map: it is in colour, and a map is grey")
    if picture.mode.endswith("A"):
        grey, alpha = picture.convert("L"), picture.getchannel("A")
        # A cutout's map is its alpha.
        is_cutout = alpha.getextrema()[0] == 0 and (_is_coloured(_glimpse(picture)) or not grey.getbbox())
        picture = alpha if is_cutout else Image.composite(grey, Image.new("L", picture.size), alpha)
    return np.array(picture if picture.mode == "L" else picture.convert("L"))


def looks_like_photo(picture: Image.Image) -> bool:
    """Say whether much of an opaque picture lies off its few commonest levels, as no mask's does."""
    if picture.mode.endswith("A") and picture.getchannel("A").getextrema()[0] == 0:
        return False
    glimpse = _glimpse(picture)
    grey = glimpse.mean(-1).astype(np.uint8).ravel()
    counts = np.bincount(grey, minlength=256)
    if np.count_nonzero(counts) <= _MOST_LEVELS:
        return False
    # Some of DUTS's masks have a dim copy of their photo behind the white object.
    white, light = counts[255], counts[129 : 255 - _NOISE].sum()
    if not _is_coloured(glimpse) and white > max(0.05 * len(grey), 4 * int(light)):
        return False
    # What is neither black nor white, nor in a flat region.
    varying = np.diff(grey, append=0) != 0
    return bool(np.mean(varying & (grey > _NOISE // 2) & (grey < 255 - _NOISE // 2)) > 0.2)


def _glimpse(picture: Image.Image) -> NDArray[Any]:
    size = min(picture.width, 128), min(picture.height, 128)
    return np.asarray(picture.resize(size, Image.Resampling.NEAREST).convert("RGB"))


def _is_coloured(pixels: NDArray[Any]) -> bool:
    return bool(np.mean(np.ptp(pixels, axis=-1) > _NOISE) > 0.01)


def _values(picture: Image.Image, kind: MaskKind) -> NDArray[Any]:
    """Give one number for each pixel."""
    if len(picture.getbands()) == 1:
        return np.asarray(picture)
    colours = np.asarray(picture.convert("RGB"))
    red, green, blue = np.moveaxis(colours, -1, 0)
    brightest = np.maximum(np.maximum(red, green), blue)
    if picture.mode.endswith("A") and (alpha := np.asarray(picture.getchannel("A"))).min() < 255:
        shown = brightest[alpha == 255]
        # Unless it is a white-on-black mask with transparent parts, what is opaque is the object.
        painted = shown.any() and not shown.all() and np.isin(shown, (0, 255)).mean() > 0.9
        return np.minimum(brightest, alpha) if painted else alpha
    tints = brightest - np.minimum(np.minimum(red, green), blue)
    if np.count_nonzero(tints > _NOISE) == 0 and (tints.max() == 0 or brightest.max() > _NOISE):
        return brightest
    if kind == "auto" and np.mean(brightest <= _NOISE) < 0.01:
        raise UsageError("it is in colour, with no black background")
    if picture.getcolors(256 + _MOST_LEVELS) is None:  # soft edges, or JPEG's noise
        return brightest > brightest.max() // 3
    # Palettes paint each id in a colour of its own.
    return (brightest > 0) & ~((red == _VOC_VOID[0]) & (green == _VOC_VOID[1]) & (blue == _VOC_VOID[2]))
