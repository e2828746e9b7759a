"""Estimate a map's IoU with the truth, from how decided it is."""

import torch
from torch import Tensor

from torchsal.ops.constants import numbers

_CUTS = 0.1, 0.5, 0.9
"""Over these probabilities, a pixel is possibly, likely and surely of the object."""
_STEEPNESS = 10
_USUAL_DOUBT = 0.14
"""A refiner's mean p (1 - p) over the outline's length. It is assumed until the refiner has run."""
_TOLD_APART = 0.1, 0.99
"""Beyond these, one IoU is as bad or as good as another."""
_RIDGE = 3.0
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


def with_outline(probs: Tensor, refined: Tensor | None = None) -> Tensor:
    """Add two measures to `decidedness`: the outline's length, and the doubt along it in a refiner's probabilities."""
    steps = torch.cat([probs.diff(dim=axis).flatten(1) for axis in (2, 3)], dim=1)
    length = torch.add(numbers(probs, (1e-3,)), steps.abs().mean(1), alpha=2).log()
    if refined is None:
        doubt = torch.zeros_like(length)
    else:
        doubt = ((refined.addcmul(refined, refined, value=-1).mean((1, 2, 3)) + 1e-3) / _USUAL_DOUBT).log() - length
    return torch.cat([decidedness(probs), length[:, None], doubt[:, None]], dim=1)


def estimate_iou(measures: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Give (B,) estimates in [0, 1]: a logistic function of (B, K) measures, with a bias and then a weight for each."""
    table = numbers(measures, weights)
    return torch.addmv(table[:1], measures, table[1:]).sigmoid()


def calibrate(measures: Tensor, ious: Tensor, start: tuple[float, ...]) -> tuple[float, ...]:
    """Fit the weights of `estimate_iou` to (N, K) measures and (N,) true IoUs, by least squares on the logits.

    Logistic regression would spend itself on the few failures, and order the good maps less well.
    """
    design, origin = torch.cat([torch.ones_like(measures[:, :1]), measures], dim=1), measures.new_tensor(start)
    errors = ious.clamp(*_TOLD_APART).logit() - design @ origin
    weights = origin + torch.linalg.solve(design.T @ design + _RIDGE * torch.eye(len(start)), design.T @ errors)
    return tuple(round(weight, 3) for weight in weights.tolist())
