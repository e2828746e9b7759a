"""The one rule for which of a ground-truth mask's values are the object."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from torchsal.errors import UsageError, require

MaskKind = Literal["auto", "ids", "graded"]
Mask = NDArray[np.bool_]

_CUT = 128
_MOST_VIEWERS = 12
"""PASCAL-S grades an object by the share of 12 viewers who chose it, so a value under 255 / 12 is no grade."""


def object_of(values: NDArray[Any], kind: MaskKind = "auto") -> Mask:
    """Find the object in an (H, W) mask.

    Args:
        values: Bool, floats in [0, 1], or whole numbers.
        kind: With "ids", 0 is the background, 255 beside smaller values is void, and any other value is an object.
            With "graded", what is over 128 of 255 is the object. "auto" tells which, and raises if it cannot.
    """
    require(kind in get_args(MaskKind), f"the mask kind must be one of {get_args(MaskKind)}, not {kind!r}")
    top = values.max()
    if top <= 1:
        return np.asarray(values > 0.5)
    # The largest value of 8 or 16 bits is white in a graded mask, and void among ids.
    white = 255 if top <= 255 else 65535
    lower = (values > 0) & (values < top)
    if values.min() <= 0 and not lower.any():
        return np.asarray(values > 0)
    if (_kind_of(values, lower, white) if kind == "auto" else kind) == "graded":
        return np.asarray(values > _CUT * (white // 255))
    return np.asarray((values > 0) & (values != white))


def _kind_of(values: NDArray[Any], lower: Mask, white: int) -> MaskKind:
    top = values == values.max()
    brightest = int(values.max())
    if not lower.any() or values.min() > 0:
        return "graded"
    if brightest == white and _is_outline(top, around=lower):
        return "ids"
    # Soft edges have many values, but no flat region of one.
    flat = [int(value) for value in np.unique(values[lower & _flat(values)])]
    if white > 255 and brightest <= white // 2:
        return "ids"
    if brightest < white:
        present = np.unique(values)
        if brightest < 255 // _MOST_VIEWERS or (len(present) == brightest + 1 and len(flat) > brightest / 2):
            return "ids"
    scale = white // 255
    if brightest > _CUT * scale:
        faint = lower & (values < white // _MOST_VIEWERS) & _flat(values)
        if brightest == white and faint.sum() < max(0.2 * top.sum(), 1):
            return "graded"
        if brightest < white and (not flat or _are_shares([value / scale for value in (*flat, brightest)])):
            return "graded"
        if brightest == white and (len(np.unique(values)) > 64 or _is_shaded(values, lower)):
            return "graded"
    shown = ", ".join(map(str, [0, *flat[:6], *["..."] * (len(flat) > 6), brightest]))
    raise UsageError(
        f"its values ({shown}) could be one for each object, or grades to cut at {_CUT}: "
        "say which with --mask-kind ids or graded (mask_kind= in Python)"
    )


def _is_shaded(values: NDArray[Any], lower: Mask) -> bool:
    """Say whether the lower values often rise and fall by one level, as a dim picture's do and no ids would."""
    steps = np.diff(values.astype(np.int32))[lower[:, 1:] & lower[:, :-1]]
    return bool(min(np.count_nonzero(steps == 1), np.count_nonzero(steps == -1)) > 0.025 * lower.sum())


def _flat(values: NDArray[Any]) -> Mask:
    """Mark the pixels that start a 3 x 3 block of one value."""
    across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 1:-1] == values[:, 2:])
    down = (values[:-2, :-2] == values[1:-1, :-2]) & (values[1:-1, :-2] == values[2:, :-2])
    flat = np.zeros(values.shape, bool)
    flat[:-2, :-2] = across[:-2] & across[1:-1] & across[2:] & down
    return flat


def _is_outline(band: Mask, around: Mask) -> bool:
    """Say whether a band parts some regions from the background, as PASCAL VOC's void does."""
    background = ~(band | around)

    def contact(first: Mask, second: Mask) -> int:
        pairs = (first[1:], second[:-1]), (first[:-1], second[1:]), (first.T[1:], second.T[:-1])
        return sum(int(np.count_nonzero(a & b)) for a, b in (*pairs, (first.T[:-1], second.T[1:])))

    inner, outer = contact(around, band), contact(band, background)
    return inner > 3 * contact(around, background) and inner < 3 * outer and outer < 3 * inner


def _are_shares(values: list[float]) -> bool:
    """Say whether all values are shares of one number of viewers."""
    counts = range(2, _MOST_VIEWERS + 1)
    return any(all(abs(value - round(value * n / 255) * 255 / n) <= 1 for value in values) for n in counts)
