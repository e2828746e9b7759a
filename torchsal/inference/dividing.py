"""Settle the pixels that several objects claim."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from torchsal.inference.objects import separate
from torchsal.inference.results import Part
from torchsal.ops.resample import resize

Rank = Callable[[Tensor], Tensor | None]
"""Does as `SaliencyNetwork.divide` for one photo, or gives None if the method cannot."""

HALF = 127
_SIDE = 400
_RIM = 0.02
"""Objects that share less than this much of the smaller one only touch."""
_ANCHOR_RADIUS = 0.02
"""Within this share of the frame, a click's pixels stay with its object."""
_RANKINGS_AN_OBJECT = 4
"""Past so many, as where a hundred objects claim the same pixels, the nearer hint decides."""


def divide(parts: Sequence[Part], size: tuple[int, int], rank: Rank) -> None:
    """Give each shared pixel, in place, to the surer object. Where both are sure, it goes to the one it ranks with."""
    (height, width), rankings = size, 0
    for pair in itertools.combinations(parts, 2):
        left, top = (max(part.box[side] for part in pair) for side in (0, 1))
        right, bottom = (min(part.box[side] for part in pair) for side in (2, 3))
        if left >= right or top >= bottom:
            continue
        one, other = (p.levels[top - p.box[1] : bottom - p.box[1], left - p.box[0] : right - p.box[0]] for p in pair)
        is_first, is_contested = one >= other, np.minimum(one, other) > HALF
        if is_contested.sum() > _RIM * min(np.count_nonzero(part.levels) for part in pair):
            rankings += 1
            scores = _leaning(pair, size, rank if rankings <= _RANKINGS_AN_OBJECT * len(parts) else lambda _: None)
            source = left * _SIDE / width, top * _SIDE / height, right * _SIDE / width, bottom * _SIDE / height
            leaning = Image.fromarray(scores).resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
            is_first = np.where(is_contested, np.asarray(leaning) > 0.5, is_first)
        one *= is_first
        other *= ~is_first


def covers(part: Part, x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """Say whether an object is sure of some pixels of the frame."""
    (left, top, _, _), (height, width) = part.box, part.levels.shape
    rows, columns = np.asarray(y, int) - top, np.asarray(x, int) - left
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return is_inside & (part.levels[rows.clip(0, height - 1), columns.clip(0, width - 1)] > HALF)


def _leaning(pair: Sequence[Part], size: tuple[int, int], rank: Rank) -> np.ndarray:
    """Give scores over the whole frame, which are over 0.5 where a pixel goes with the first of two objects."""
    rows, columns = ((np.arange(_SIDE, dtype=np.float32) + 0.5) * (side / _SIDE) for side in size)
    is_sure = np.stack([covers(part, columns, rows[:, None]) for part in pair])
    distances = np.stack(
        [np.min([np.hypot(columns - x, rows[:, None] - y) for x, y in part.anchors], axis=0) for part in pair]
    ) / max(size)
    nearness, is_near = 0.5 + distances[1] - distances[0], distances < _ANCHOR_RADIUS
    if (ranked := rank(torch.from_numpy(is_sure & ~is_sure[::-1] | is_near)[None].float())) is None:
        return nearness
    scores = np.where(is_near.any(0), nearness, resize(ranked, (_SIDE, _SIDE))[0, 0].numpy(force=True))
    # A speck would be dropped from the object that wins it, and so leave a hole in the other.
    for own, other, to_other in (0, 1, 0.0), (1, 0, 1.0):
        specks = is_sure[own] & ~(is_sure[other] & ((scores > 0.5) == to_other))
        for place, region in separate(specks, (), _SIDE):
            specks[place] &= ~region
        scores[specks & ~is_near[own]] = to_other
    return scores
