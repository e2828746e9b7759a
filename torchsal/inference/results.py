"""What was found in one photo, and the last step to it, which only resizes bytes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from torchsal.inference.hints import Box, Points
from torchsal.inference.predictor import Predictor, Prepared
from torchsal.io.depth import Pixels
from torchsal.io.images import Photo
from torchsal.methods.dinov2.refiner import Refiner
from torchsal.ops.resample import resize, to_bytes

_SPARSE_FROM = 4
"""Enlarging by more than this many times the pixels, it pays to leave the empty margins out."""


class Part(NamedTuple):
    """The map of one of several objects that were asked for apart."""

    box: Box
    levels: Pixels
    """Within that box."""
    confidence: float
    anchors: Points
    """Its positive clicks, or else its box's centre."""
    is_clicked: bool


@dataclass(frozen=True)
class Result:
    """What was found in one photo."""

    levels: Image.Image
    """The map, in 8-bit grey."""
    confidence: float
    """An estimate of the map's IoU with the truth. It is 0 if nothing was found."""
    photo: Photo | None = None
    """Only if it was asked for."""
    clicks: Points = ()
    """Those on an object, which is therefore no speck."""
    refiner: Refiner | None = None
    """The one that made the map, if one did."""
    parts: tuple[Part, ...] | None = None
    """If objects were asked for apart. They do not overlap."""


def as_picture(pixels: Tensor, size: tuple[int, int] | None = None) -> Image.Image:
    """Give a photo's pixels as an RGB image, at their own height and width or at others."""
    pixels = pixels if size is None else resize(pixels[None], size)[0]
    return Image.fromarray(pixels.permute(1, 2, 0).numpy()).convert("RGB")


def enlarge_bytes(predictor: Predictor, prepared: Prepared, details: Tensor) -> Image.Image:
    """Do as `Predictor.enlarge` for one photo's (1, h, w) details as bytes, to within a few levels."""
    small, (height, width) = Image.fromarray(details.numpy()[0]), prepared.size
    curve = None if predictor.sharpens_first(prepared.seen) else _curve(predictor.network.sharpen)
    window = prepared.window if isinstance(prepared.window, tuple) else (0, 0, width, height)
    x_scale, y_scale = prepared.seen[1] / small.width, prepared.seen[0] / small.height
    left, top, right, bottom = prepared.box or window
    if x_scale * y_scale > _SPARSE_FROM:
        x0, y0, x1, y1 = (small.point(curve) if curve else small).getbbox() or (0, 0, 0, 0)
        left, top = max(left, window[0] + int((x0 - 1) * x_scale)), max(top, window[1] + int((y0 - 1) * y_scale))
        right = min(right, window[0] + math.ceil((x1 + 1) * x_scale))
        bottom = min(bottom, window[1] + math.ceil((y1 + 1) * y_scale))
    if left >= right or top >= bottom:
        return Image.new("L", (width, height))
    source = (
        (left - window[0]) / x_scale,
        (top - window[1]) / y_scale,
        min((right - window[0]) / x_scale, small.width),
        min((bottom - window[1]) / y_scale, small.height),
    )
    part = small.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
    part = part.point(curve) if curve else part
    # A crop beyond an image's edges is filled with zeros.
    return part if part.size == (width, height) else part.crop((-left, -top, width - left, height - top))


@functools.cache
def _curve(sharpen: Callable[[Tensor], Tensor]) -> list[int] | None:
    """Give a network's `sharpen` as a table, or None if it changes nothing."""
    table = to_bytes(sharpen(torch.linspace(0, 1, 256, device="cpu"))).tolist()
    return None if table == list(range(256)) else table
