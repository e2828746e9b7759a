"""Estimate a map's IoU with the truth, from how decided it is."""

from collections.abc import Sequence

import torch
from torch import Tensor


def decidedness(chance: Tensor) -> Tensor:
    """Describe (B, 1, h, w) chances in [0, 1] by (B, 4) logarithms."""
    values = chance.flatten(1)[:, None]
    cuts = torch.linspace(0.1, 0.9, 3, device=chance.device)[:, None]
    # Ramps in place of thresholds, so that rounding cannot make an estimate jump.
    possible, likely, sure = (((values - cuts) * 10 + 0.5).clamp(0, 1).mean(-1) + 1e-4).log().unbind(1)
    doubt = ((values * (1 - values)).mean((1, 2)) + 1e-4).log()
    return torch.stack([sure - likely, likely - possible, doubt - likely, likely], dim=1)


def estimate_iou(chance: Tensor, weights: Sequence[float]) -> Tensor:
    """Give (B,) estimates in [0, 1]: a logistic function of `decidedness`, with a bias and then a weight for each."""
    bias, *slopes = weights
    logits = chance.new_full(chance.shape[:1], bias)
    for measure, slope in zip(decidedness(chance).unbind(1), slopes, strict=True):
        logits = logits.add(measure, alpha=slope)
    return logits.sigmoid()
