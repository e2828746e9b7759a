"""Make up the clicks and boxes that a user might give, and the label that each then means."""

from random import Random
from typing import Any

import numpy as np
import scipy.ndimage
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsal.inference.objects import box_of
from torchsal.ops.hints import draw_hints

_SMALLEST_OBJECT = 4
_BOX_SLACK = 0.06


def simulate(label: Tensor, ids: Tensor | None, rng: Random, box_share: float) -> tuple[Tensor, Tensor]:
    """Choose some of a (1, h, w) label's objects.

    Args:
        label: Each cell's share of object.
        ids: A number for each object. Without any, the label's separate regions are the objects.
        rng: The source of randomness.
        box_share: How often the hint is a box.

    Returns:
        (2, h, w) hints for the object and for the background, and the label of what they choose.
    """
    salient = label[0].numpy() > 0.5
    numbers = ids[0].numpy() if ids is not None and ids.any() else scipy.ndimage.label(salient, np.ones((3, 3)))[0]
    areas = np.bincount(numbers.ravel())
    objects = [number for number in range(1, len(areas)) if areas[number] >= _SMALLEST_OBJECT]
    if not objects:
        return torch.zeros(2, *salient.shape), label
    chosen = set(rng.choices(objects, np.sqrt(areas[objects]).tolist(), k=rng.choice([1, 1, 1, 1, 2])))
    on, off, box = [_point(numbers == number, rng) for number in sorted(chosen)], [], None
    if (kind := rng.random()) < box_share:
        chosen, on = set(objects) if rng.random() < 0.6 else chosen, on if rng.random() < 0.15 else []
        box = _loose_box(np.isin(numbers, list(chosen)), rng)
    elif kind > 0.88:
        # Clicks off some objects leave all the others.
        chosen, on, off = set(objects) - chosen, [], on
    wanted = np.isin(numbers, list(chosen))
    if rng.random() < 0.25 and not wanted.all():
        others, beside = (numbers > 0) & ~wanted, scipy.ndimage.maximum_filter(wanted, 15) & ~wanted
        off.append(_point(next(region for region in (others, beside, ~wanted) if region.any()), rng))
    signed = draw_hints(salient.shape, on, off, box)[0]
    # A soft rim belongs to the object that it touches.
    kept = wanted | (scipy.ndimage.maximum_filter(wanted, 3) & (numbers == 0))
    return torch.cat([signed, -signed]).clamp(min=0), label * torch.from_numpy(kept)


def _point(region: NDArray[Any], rng: Random) -> tuple[int, int]:
    """Pick an x and y in a region, more often deep within it."""
    depths = scipy.ndimage.distance_transform_cdt(region).ravel().cumsum()
    y, x = divmod(int(np.searchsorted(depths, rng.random() * depths[-1], side="right")), region.shape[1])
    return x, min(y, region.shape[0] - 1)


def _loose_box(region: NDArray[Any], rng: Random) -> list[float]:
    left, top, right, bottom = box_of(region) or (0, 0, 1, 1)
    extents = left - right, top - bottom, right - left, bottom - top
    slack = rng.choice([0, 1, 1, 3]) * _BOX_SLACK
    return [
        side + extent * rng.uniform(0, slack) for side, extent in zip((left, top, right, bottom), extents, strict=True)
    ]
