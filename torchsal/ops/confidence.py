"""Estimate a map's IoU with the truth, from how decided it is."""

import torch
from torch import Tensor

from torchsal.ops.constants import numbers

_CUTS = 0.1, 0.5, 0.9
_STEEPNESS = 10
# Sure over likely, likely over possible, doubt over likely, and the likely area itself.
_RATIOS = (0, -1, 1, 0), (-1, 1, 0, 0), (0, -1, 0, 1), (0, 1, 0, 0)


def decidedness(chance: Tensor) -> Tensor:
    """Describe (B, 1, h, w) chances in [0, 1] by (B, 4) logarithms."""
    values = chance.flatten(1)[:, None]
    # Ramps in place of thresholds, so that rounding cannot make an estimate jump.
    starts = numbers(values, tuple(0.5 - _STEEPNESS * cut for cut in _CUTS), 1)
    areas, doubt = starts.add(values, alpha=_STEEPNESS).clamp_(0, 1), values.addcmul(values, values, value=-1)
    return (torch.cat([areas, doubt], dim=1).mean(-1) + 1e-4).log() @ numbers(values, _RATIOS).T


def estimate_iou(chance: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Give (B,) estimates in [0, 1]: a logistic function of `decidedness`, with a bias and then a weight for each."""
    table = numbers(chance, weights)
    return torch.addmv(table[:1], decidedness(chance), table[1:]).sigmoid()
