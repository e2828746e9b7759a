"""The weighted F-measure (Margolin et al., 2014), and the distance transforms that it needs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import numbers
from torchsal.ops.precision import full_precision
from torchsal.ops.refine import separable_filter

# Beyond this distance from the object, an error's weight is within 0.0002 of its limit.
_REACH = 64
# The 7 x 7 blur at an object's pixel reaches no pixel whose nearest object pixel is further than this along an axis.
_NEAR = 4
_SPAN = 2 * _NEAR + 1
_GAUSSIAN = [math.exp(-(offset**2) / (2 * 5**2)) for offset in range(-3, 4)]
_TAPS = tuple(tap / sum(_GAUSSIAN) for tap in _GAUSSIAN)


@full_precision
def weighted_f(maps: Tensor, masks: Tensor) -> Tensor:
    """Score (B, H, W) maps in [0, 1] against bool masks. Returns (B,) float64, which is 0 for an empty mask."""
    truth = masks.to(torch.uint8)
    rows, columns = truth.amax((0, 2)).nonzero(), truth.amax((0, 1)).nonzero()
    if len(rows) == 0:
        return maps.new_zeros(len(maps), dtype=torch.float64)
    top, bottom, left, right = int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1

    def around(images: Tensor, margin: int) -> Tensor:
        return images[:, max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]

    inside = around(truth, 3).float()
    errors = 1 - around(maps, 3)
    nearest = errors.flatten(1).gather(1, _nearest_object_pixel(around(truth, 3))).view_as(errors)
    spread = separable_filter(nearest, numbers(nearest, _TAPS), (-2, -1), "constant")
    missed = (torch.minimum(errors, spread) * inside).sum((1, 2)).double()

    # A false alarm weighs 2 - 0.5^(distance / 5); the object's own pixels, at distance 0, are taken out again.
    closeness = _squared_distances(around(truth, _REACH)).float().sqrt_().mul_(math.log(0.5) / 5).exp_()
    discount = (around(maps, _REACH) * closeness).sum((1, 2)).double() + (around(maps, 3) * inside).sum((1, 2))
    false = (2 * maps.sum((1, 2)).double() - discount).clamp(min=0)

    area = inside.sum((1, 2)).double()
    recall, precision = (area - missed) / area.clamp(min=1), (area - missed) / (area - missed + false).clamp(min=1e-12)
    return 2 * recall * precision / (recall + precision).clamp(min=1e-12)


def _squared_distances(truth: Tensor) -> Tensor:
    """Give each pixel's squared distance to the object: exact up to `_REACH`, and at least that beyond."""
    height, width = truth.shape[1:]
    along_rows = F.pad((1 - truth) * 120, (_REACH, _REACH), value=120)
    step = 1
    while step <= _REACH:
        # Doubling steps reach every distance below twice the last.
        torch.minimum(along_rows[..., step:], along_rows[..., :-step] + step, out=along_rows[..., step:])
        torch.minimum(along_rows[..., :-step], along_rows[..., step:] + step, out=along_rows[..., :-step])
        step *= 2
    squares = along_rows[..., _REACH : _REACH + width].short().square()
    shifted = F.pad(squares, (0, 0, _REACH, _REACH), value=120**2).unfold(1, height, 1).mT.unbind(1)
    scratch = torch.empty_like(squares)
    for offset in range(1, min(_REACH, height - 1) + 1):
        torch.minimum(shifted[_REACH - offset], shifted[_REACH + offset], out=scratch)
        torch.minimum(squares, scratch.add_(offset**2), out=squares)
    return squares


def _nearest_object_pixel(truth: Tensor) -> Tensor:
    """Give the flat index of each pixel's nearest object pixel, where there is one within `_NEAR`.

    The offset rides in a key's low digits. Ties go to the left and then to the top, as SciPy's do.
    """
    height, width = truth.shape[1:]
    keys = (1 - truth).short() * 16384
    for dim, digit, padding in (1, 1, (0, 0, _NEAR, _NEAR)), (2, _SPAN, (_NEAR, _NEAR)):
        padded = F.pad(keys, padding, value=16384)
        keys = torch.full_like(keys, 16384)
        for place in range(_SPAN):
            cost = (place - _NEAR) ** 2 * 128 + place * digit
            torch.minimum(keys, padded.narrow(dim, place, keys.shape[dim]) + cost, out=keys)
    codes = torch.arange(128, device=truth.device)
    offsets = (codes % _SPAN - _NEAR) * width + codes // _SPAN - _NEAR
    moves = offsets.index_select(0, (keys & 127).flatten().int()).view(len(truth), -1)
    return moves.add_(torch.arange(height * width, device=truth.device)).clamp_(0, height * width - 1)
