"""Trace an object's edges as polygons."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def outlines(found: dict[str, Any], tolerance: float) -> list[NDArray[np.float64]]:
    """Trace an object's edges as (P, 2) rings of x and y, to within some pixels. The outer ring comes first."""
    from contourpy import contour_generator
    from matplotlib.path import Path as Curve
    from pycocotools.mask import decode

    left, top, right, bottom = found["box"]
    # Tracing is slow, so blocks within the tolerance serve as pixels. Any part of the object marks one.
    step, columns = max(int(tolerance / 2), 1), decode(found["segmentation"]).T[left:right, top:bottom]
    inside = np.pad(np.asarray(Image.fromarray(columns * 255).reduce(step)).T > 0, 1)
    # Just under a half, pixels that touch at a corner stay joined.
    rings: Any = contour_generator(z=inside).lines(0.49)
    simplified = []
    for ring in sorted(rings, key=lambda ring: -np.ptp(ring, axis=0).prod()):
        curve = Curve((ring - 0.5) * step + np.array([left, top]))
        curve.should_simplify, curve.simplify_threshold = True, tolerance
        # The last two points close the ring and end the curve.
        points = np.asarray(curve.cleaned(simplify=True).vertices)[:-2]
        simplified.append(points if len(points) > 2 else np.asarray(curve.vertices)[:-1])
    return simplified
