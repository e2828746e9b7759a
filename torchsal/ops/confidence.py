"""Estimate a map's IoU with the truth, from how decided it is, and how well the ranking agrees with it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import numbers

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


def plausibility(probs: Tensor, border_prior: Tensor) -> Tensor:
    """Add two measures to `decidedness`: the length of the outline, and the object's mean (B, N) border prior."""
    outline = probs.diff(dim=2).abs().mean((1, 2, 3)) + probs.diff(dim=3).abs().mean((1, 2, 3))
    shares = F.avg_pool2d(probs, probs.shape[-1] // math.isqrt(border_prior.shape[1])).flatten(1)
    agreement = (shares * border_prior).sum(1) / (shares.sum(1) + 1e-3)
    return torch.cat([decidedness(probs), torch.stack([(outline + 1e-3).log(), agreement], dim=1)], dim=1)


def estimate_iou(measures: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Give (B,) estimates in [0, 1]: a logistic function of (B, K) measures, with a bias and then a weight for each."""
    table = numbers(measures, weights)
    return torch.addmv(table[:1], measures, table[1:]).sigmoid()


def calibrate(measures: Tensor, ious: Tensor, start: tuple[float, ...]) -> tuple[float, ...]:
    """Fit the weights of `estimate_iou` to (N, K) measures and (N,) true IoUs, by logistic regression."""
    design, origin = torch.cat([torch.ones_like(measures[:, :1]), measures], dim=1), measures.new_tensor(start)
    # The loss never curves more than this, so each step of this size lowers it (Böhning's bound).
    step = torch.linalg.inv(design.T @ design / 4 + _RIDGE * torch.eye(len(start)))
    weights = origin.clone()
    for _ in range(200):
        weights -= step @ (design.T @ ((design @ weights).sigmoid() - ious) + _RIDGE * (weights - origin))
    return tuple(round(weight, 3) for weight in weights.tolist())
