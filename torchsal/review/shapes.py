"""Describe objects to the page: their outlines, and the hints from which an edit starts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.ndimage

from torchsal.batch.records import Record
from torchsal.inference.hints import Hints
from torchsal.io.run_lengths import Mask, from_run_lengths
from torchsal.labelling.outlines import Ring, trace

_TOLERANCE = 0.0004
"""Of an outline, as a share of the photo's longer side, and at least half a pixel."""
_ANCHORS, _ANCHOR_GRID = 6, 128


def shapes_of(record: Record) -> list[dict[str, Any]]:
    """Give each object's outline and own hints. One that has no click yet also gets places where one could stand."""
    fields = record.hints or {}
    hints, shapes = Hints.of(fields.get("clicks"), fields.get("box"), fields.get("objects")) or Hints(), []
    for index, found in enumerate(record.objects):
        mask, (left, top) = from_run_lengths(found["segmentation"])
        if hints.objects is not None:
            own, anchors = hints.objects[index], []
        else:
            clicks = tuple(c for c in hints.clicks if not c[2] or _holds(mask, c[0] - left, c[1] - top))
            own = Hints(clicks, hints.box)
            anchors = [] if own.positive_clicks else [(x + left, y + top, depth) for x, y, depth in _anchors(mask)]
        rings = trace(mask, (left, top), max(_TOLERANCE * max(record.width, record.height), 0.5))
        shapes.append({"outline": as_path(rings), "hints": own.as_json(), "anchors": anchors})
    return shapes


def as_path(rings: Iterable[Ring]) -> str:
    """Give rings as an SVG path."""
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in ring.tolist()) + "Z" for ring in rings)


def _holds(mask: Mask, x: float, y: float) -> bool:
    return 0 <= x < mask.shape[1] and 0 <= y < mask.shape[0] and bool(mask[int(y), int(x)])


def _anchors(mask: Mask) -> list[tuple[int, int, float]]:
    """Give a few points deep within a mask and far from each other, with their depths. The deepest comes first."""
    step = max(max(mask.shape) // _ANCHOR_GRID, 1)
    step = step if mask[::step, ::step].any() else 1
    depths = scipy.ndimage.distance_transform_edt(np.pad(mask[::step, ::step], 1))[1:-1, 1:-1]
    (rows, columns), merit = np.indices(depths.shape), depths
    anchors: list[tuple[int, int, float]] = []
    while len(anchors) < _ANCHORS and merit.any():
        y, x = map(int, np.unravel_index(merit.argmax(), merit.shape))
        anchors.append((x * step, y * step, round(float(depths[y, x]) * step, 1)))
        merit = np.minimum(merit, depths * np.hypot(rows - y, columns - x) / max(depths.shape))
    return anchors
