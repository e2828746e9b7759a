"""Estimate a map's IoU with the truth, from how decided it is."""

import torch
from torch import Tensor

from torchsal.ops.constants import numbers

WEIGHTS = 5
_CUTS = 0.1, 0.5, 0.9
"""Over these probabilities, a pixel is possibly, likely and surely of the object."""
_STEEPNESS = 10
_RIDGE = 1.0
"""How strongly a calibration holds to its start. A handful of photos then moves it little."""
# Sure over likely, likely over possible, doubt over likely, and the likely area itself.
_RATIOS = (0, -1, 1, 0), (-1, 1, 0, 0), (0, -1, 0, 1), (0, 1, 0, 0)


def decidedness(probs: Tensor) -> Tensor:
    """Describe (B, 1, h, w) probabilities in [0, 1] by (B, 4) logarithms."""
    values = probs.flatten(1)[:, None]
    # Ramps in place of thresholds, so that rounding cannot make an estimate jump.
    starts = numbers(values, tuple(0.5 - _STEEPNESS * cut for cut in _CUTS), 1)
    areas, doubt = starts.add(values, alpha=_STEEPNESS).clamp_(0, 1), values.addcmul(values, values, value=-1)
    return (torch.cat([areas, doubt], dim=1).mean(-1) + 1e-4).log() @ numbers(values, _RATIOS).T


def estimate_iou(probs: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Give (B,) estimates in [0, 1]: a logistic function of `decidedness`, with a bias and then a weight for each."""
    table = numbers(probs, weights)
    return torch.addmv(table[:1], decidedness(probs), table[1:]).sigmoid()


def calibrate(measures: Tensor, ious: Tensor, start: tuple[float, ...]) -> tuple[float, ...]:
    """Fit the weights of `estimate_iou` to (N, 4) `decidedness` and (N,) true IoUs, by logistic regression."""
    design, origin = torch.cat([torch.ones_like(measures[:, :1]), measures], dim=1), measures.new_tensor(start)
    # The loss never curves more than this, so each step of this size lowers it (Böhning's bound).
    step = torch.linalg.inv(design.T @ design / 4 + _RIDGE * torch.eye(WEIGHTS))
    weights = origin.clone()
    for _ in range(200):
        weights -= step @ (design.T @ ((design @ weights).sigmoid() - ious) + _RIDGE * (weights - origin))
    return tuple(round(weight, 3) for weight in weights.tolist())
