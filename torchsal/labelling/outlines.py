"""Trace an object's edges as polygons."""

from typing import Any

import numpy as np
import scipy
from contourpy import contour_generator
from matplotlib.path import Path as Curve
from numpy.typing import NDArray
from PIL import Image

from torchsal.io.run_lengths import Mask, from_run_lengths

Ring = NDArray[np.float64]
"""(P, 2) x and y."""

_POLYGON_TOLERANCE = 0.001
"""As a share of the photo's longer side, and at least half a pixel."""


def outlines(found: dict[str, Any], tolerance: float) -> list[Ring]:
    """Trace the edges of a record's object, to within some pixels. The widest ring comes first."""
    return trace(*from_run_lengths(found["segmentation"]), tolerance)


def trace(mask: Mask, corner: tuple[int, int], tolerance: float) -> list[Ring]:
    """Do as `outlines` for a mask whose left and top lie at a corner."""
    # Tracing is slow, so blocks within the tolerance serve as pixels. Any part of the object marks one.
    step = max(int(tolerance / 2), 1)
    inside = np.pad(np.asarray(Image.fromarray(mask.T * np.uint8(255)).reduce(step)).T > 0, 1)
    # Just under a half, pixels that touch at a corner stay joined.
    rings: Any = contour_generator(z=inside).lines(0.49)
    simplified = []
    for ring in sorted(rings, key=lambda ring: -np.ptp(ring, axis=0).prod()):
        curve = Curve((ring - 0.5) * step + np.array(corner))
        curve.should_simplify, curve.simplify_threshold = True, tolerance
        # The last two points close the ring and end the curve.
        points = np.asarray(curve.cleaned(simplify=True).vertices)[:-2]
        simplified.append(points if len(points) > 2 else np.asarray(curve.vertices)[:-1])
    return simplified


def polygon(found: dict[str, Any], frame: tuple[int, int], holes: bool) -> Ring:
    """Give an object as one ring, within a width and height.

    Its other parts, and its holes if they are wanted, hang on it by cuts of no width.
    """
    joined, *others = outlines(found, max(_POLYGON_TOLERANCE * max(frame), 0.5))
    turn = _turn(joined)
    for ring in (ring for ring in others if holes or _turn(ring) == turn):
        distances, nearest = scipy.spatial.KDTree(joined).query(ring)
        start = int(distances.argmin())
        place = int(nearest[start])
        joined = np.concatenate([joined[: place + 1], ring[start:], ring[: start + 1], joined[place:]])
    return joined.clip(0, frame)


def _turn(ring: Ring) -> bool:
    """Tell outer rings from holes, which run the other way round."""
    return bool((ring[:, 0] * np.roll(ring[:, 1], 1) - ring[:, 1] * np.roll(ring[:, 0], 1)).sum() > 0)
