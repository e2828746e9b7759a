"""Split a map into its separate objects."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsal.inference.hints import Box, Points
from torchsal.inference.results import Part, Result
from torchsal.io.run_lengths import to_run_lengths

SPECK = 0.04
"""A region is a speck if it has less than this share of the largest one's area."""
_CLICK_REACH = 0.02
"""A click that misses its object by this share of the photo's longer side still counts."""


@dataclass(frozen=True, eq=False)
class Object:
    """One connected region of a map, or all that one object's hints chose."""

    box: Box
    """Left, top, right and bottom, in whole pixels, as in a slice."""
    area: int
    score: float
    """The photo's confidence, less for a region that is fainter or smaller than the others."""
    frame: tuple[int, int]
    """The photo's height and width."""
    within_box: NDArray[np.bool_]

    @property
    def mask(self) -> Tensor:
        """(H, W) bool. It is drawn when asked for, so that many objects of a large photo take little memory."""
        left, top, right, bottom = self.box
        mask = torch.zeros(self.frame, dtype=torch.bool, device="cpu")
        mask[top:bottom, left:right] = torch.from_numpy(self.within_box)
        return mask

    @property
    def segmentation(self) -> dict[str, Any]:
        """The mask in COCO's run-length code."""
        return to_run_lengths(self.within_box, self.box[:2], self.frame)

    def __repr__(self) -> str:
        return f"Object(box={self.box}, area={self.area}, score={self.score:.3f})"


class Objects(NamedTuple):
    """What a photo holds."""

    confidence: float
    """An estimate of the IoU of all its objects together with the truth. It is 0 where there are none."""
    objects: list[Object]


def objects_in(result: Result, threshold: float = 0.5) -> Objects:
    """List the regions of a map that are over a threshold, best first; or its parts, in the order asked for."""
    frame = result.levels.height, result.levels.width
    if result.parts is not None:
        return Objects(result.confidence, [_as_object(part, threshold, frame) for part in result.parts])
    # Only what lies around the object and the clicks is copied out of a large map.
    corners = [(int(x), int(y), int(x) + 1, int(y) + 1) for x, y in result.clicks]
    corners += filter(None, [result.levels.getbbox()])
    left, top, right, bottom = _around(corners or [(0, 0, 1, 1)])
    levels = np.asarray(result.levels.crop((left, top, right, bottom)))
    regions = separate(levels > int(threshold * 255), tuple((x - left, y - top) for x, y in result.clicks), max(frame))
    largest, objects = max((int(mask.sum()) for _, mask in regions), default=0), []
    for (rows, columns), mask in regions:
        area = int(mask.sum())
        score = result.confidence * float(levels[rows, columns].mean(where=mask)) / 255 * (area / largest) ** 0.5
        box = left + columns.start, top + rows.start, left + columns.stop, top + rows.stop
        objects.append(Object(box, area, score, frame, mask))
    return Objects(result.confidence if objects else 0.0, sorted(objects, key=lambda found: -found.score))


def _as_object(part: Part, threshold: float, frame: tuple[int, int]) -> Object:
    left, top = part.box[:2]
    clicks, mask = tuple((x - left, y - top) for x, y in part.anchors), np.zeros(part.levels.shape, bool)
    found = part.levels > int(threshold * 255)
    # A box's centre need not lie on its object, so it stands for a click only where there is nothing else.
    for place, region in separate(found, clicks if part.is_clicked or not found.any() else (), max(frame)):
        mask[place] |= region
    x0, y0, x1, y1 = box_of(mask) or (0, 0, 1, 1)
    return Object(
        (left + x0, top + y0, left + x1, top + y1), int(mask.sum()), part.confidence, frame, mask[y0:y1, x0:x1]
    )


def _around(boxes: list[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def separate(mask: NDArray[np.bool_], clicks: Points, side: int) -> list[tuple[tuple[slice, slice], NDArray[np.bool_]]]:
    """Give each 8-connected region's rows and columns, and its mask within them. Specks count only if clicked.

    The mask may be a part of its frame, whose longer side is `side`.
    """
    reach = math.ceil(_CLICK_REACH * side)
    for x, y in clicks:
        # Enlarging can wear away an object of a single cell, and a click always gives one.
        if not _nearest_id(mask, int(x), int(y), reach):
            mask = mask.copy()
            mask[np.clip(int(y), 0, mask.shape[0] - 1), np.clip(int(x), 0, mask.shape[1] - 1)] = True
    if (box := box_of(mask)) is None:
        return []
    left, top, right, bottom = box
    ids, _ = scipy.ndimage.label(mask[top:bottom, left:right], np.ones((3, 3)))
    places = scipy.ndimage.find_objects(ids)
    areas = [np.count_nonzero(ids[place] == number) for number, place in enumerate(places, start=1)]
    least = SPECK * max(areas)
    clicked = {_nearest_id(ids, int(x) - left, int(y) - top, reach) for x, y in clicks}
    return [
        ((slice(y.start + top, y.stop + top), slice(x.start + left, x.stop + left)), ids[y, x] == number)
        for number, ((y, x), area) in enumerate(zip(places, areas, strict=True), start=1)
        if area >= least or number in clicked
    ]


def _nearest_id(ids: NDArray[Any], x: int, y: int, reach: int) -> int:
    """Give the id that is nearest to a pixel, or 0 if none is within reach."""
    left, top = max(x - reach, 0), max(y - reach, 0)
    near = ids[top : max(y + reach + 1, 0), left : max(x + reach + 1, 0)]
    rows, columns = near.nonzero()
    return int(near[rows, columns][np.hypot(rows + top - y, columns + left - x).argmin()]) if len(rows) else 0


def box_of(mask: NDArray[Any]) -> Box | None:
    """Box a mask's non-zero values, if it has any."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else None
