"""COCO's run-length code, at the cost of an object's box. pycocotools would draw the whole frame for each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def to_run_lengths(mask: Mask, corner: tuple[int, int], frame: tuple[int, int]) -> dict[str, Any]:
    """Code a mask whose left and top lie at a corner, in a frame of some height and width."""
    from pycocotools.mask import frPyObjects

    (left, top), (height, width) = corner, frame
    # The code runs down the columns.
    columns, rows = np.diff(mask.T, prepend=False, append=False).nonzero()
    changes, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
    # A run that goes on at the top of the next column neither ends nor starts there.
    runs = np.trim_zeros(np.diff(changes[counts == 1], prepend=0, append=height * width), "b")
    code: Any = frPyObjects({"size": [height, width], "counts": runs.tolist()}, height, width)
    return {"size": [height, width], "counts": code["counts"].decode()}


def from_run_lengths(code: dict[str, Any]) -> tuple[Mask, tuple[int, int]]:
    """Give a code's mask within its box, and that box's left and top."""
    height, edges = code["size"][0], _runs(code["counts"]).cumsum()
    starts, lasts = edges[:-1:2], edges[1::2] - 1
    if not len(starts):
        return np.zeros((1, 1), bool), (0, 0)
    wraps = (starts // height != lasts // height).any()
    top, bottom = (0, height) if wraps else (int((starts % height).min()), int((lasts % height).max()) + 1)
    left, right = int(starts[0] // height), int(lasts[-1] // height) + 1
    starts, lasts = ((places // height - left) * (bottom - top) + places % height - top for places in (starts, lasts))
    lengths = np.diff(np.stack([starts, lasts + 1], axis=1).ravel(), prepend=0, append=(right - left) * (bottom - top))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(right - left, -1).T, (left, top)


def _runs(text: str) -> NDArray[np.int64]:
    """Each character holds five bits of a signed number, and a sixth if more follow."""
    digits = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(digits < 32)
    sizes = np.diff(ends, prepend=-1)
    shifts = 5 * (np.arange(len(digits)) - np.repeat(ends - sizes + 1, sizes))
    numbers = np.add.reduceat((digits & 31) << shifts, ends - sizes + 1) - (digits[ends] >= 16) * 32**sizes
    # From the fourth on, each is the difference from the one two before.
    for first in 1, 2:
        numbers[first::2] = numbers[first::2].cumsum()
    return numbers
