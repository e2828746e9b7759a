"""Turn a photo and its map into a finished cutout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor

from torchsal.errors import UsageError, require
from torchsal.inference.alpha import alpha_logits
from torchsal.inference.hints import with_margin
from torchsal.inference.masks import mask_predictor, refine_mask
from torchsal.inference.matting import matte
from torchsal.inference.objects import box_of
from torchsal.inference.results import Result
from torchsal.ops.precision import full_precision

Colour = str | Sequence[int]
RGB = tuple[int, int, int]

MARGIN = 0.05
_FAINTEST = 32
"""A lower alpha does not widen a crop."""


def as_colour(colour: Colour | None) -> RGB | None:
    """Check a colour's name, code or three numbers."""
    if colour is None:
        return None
    try:
        parts: Any = colour.split(",") if isinstance(colour, str) and colour.replace(",", "").isdigit() else colour
        red, green, blue = map(int, ImageColor.getrgb(parts) if isinstance(parts, str) else parts)
        if min(red, green, blue) < 0 or max(red, green, blue) > 255:
            raise ValueError
    except TypeError, ValueError:
        raise UsageError(f"{colour!r} is not a colour: give a name, #rrggbb, or R,G,B from 0 to 255") from None
    return red, green, blue


@full_precision
def cut_out(result: Result, threshold: float, background: RGB | None, margin: float | None) -> Image.Image:
    """Give the object with nothing of its old background: transparent around it, or on a colour.

    Args:
        result: It must have kept its photo.
        threshold: Where the object's edge lies in the map.
        background: An sRGB colour to lay it on.
        margin: If given, the frame is cut down to the object and this share of its extent on each side.
    """
    require(margin is None or margin >= 0, f"the margin must not be negative, and is {margin}")
    photo = result.photo
    assert photo is not None
    # A background is in sRGB, so the object must be too.
    as_stored = background is None or photo.profile is None
    pixels = photo.own if as_stored and photo.own is not None else photo.pixels
    if result.refiner is None:
        # This method has no refiner, so its map is refined as a user's mask would be.
        mask = torch.from_numpy(np.asarray(result.levels) > int(threshold * 255))
        result = refine_mask(mask_predictor("label-free", torch.device("cpu")), photo, mask, result.clicks)
        threshold = 0.5
    assert result.refiner is not None
    logits = alpha_logits(result.refiner, photo.pixels, result.levels, threshold, result.clicks)
    rgba = matte(pixels.cpu(), logits, photo.alpha, result.clicks)
    if margin is not None and (box := box_of(rgba[..., 3] > _FAINTEST)):
        left, top, right, bottom = with_margin(box, margin, *rgba.shape[:2])
        rgba = np.ascontiguousarray(rgba[top:bottom, left:right])
    picture = Image.fromarray(rgba)
    if background is not None:
        ground = Image.new("RGB", picture.size, background)
        ground.paste(picture, mask=picture)
        picture = ground
    elif photo.profile:
        picture.info["icc_profile"] = photo.profile
    if photo.dpi:
        picture.info["dpi"] = photo.dpi
    return picture
