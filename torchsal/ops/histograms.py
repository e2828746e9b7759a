"""Weigh a doubtful cell's colour against those of the sure object and the sure background, as GrabCut does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import numbers
from torchsal.ops.resample import resize

# These were tuned on tuning-wide and tuning-things.
BINS = 8
"""Along each of red, green and blue."""
SURE = 3.0
"""From about this logit on, a cell counts towards its side's histogram."""
RAREST = 1e-3
"""No colour counts as rarer than this on either side."""
WINDOW = 5
MOST_EVIDENCE = 2.0
"""The log ratio is clipped here, so that a sure cell stays."""


def lowered_by_colour(logits: Tensor, images: Tensor, weight: float) -> Tensor:
    """Lower (B, 1, h, w) logits where (B, 3, H, W) RGB in [0, 1] is likelier of the background than of the object.

    A patch that shows spokes and the road behind them is all wheel to a transformer, and colour tells them apart.
    Raising the others would take in whatever has the object's colours.
    """
    colours = resize(images, (logits.shape[2], logits.shape[3])).flatten(2)[:, :, None]
    distances = torch.sub(numbers(colours, tuple(range(BINS)), 1), colours, alpha=BINS - 1).abs()
    red, green, blue = (1 - distances).clamp(min=0).unbind(1)
    sides = torch.addcmul(numbers(logits, (-SURE,)), logits.flatten(2), numbers(logits, (1, -1), 1)).sigmoid().square()
    # A cell's share of each bin is a product of three, so matrix products both fill and read the histograms.
    rest, red = (green[:, :, None] * blue[:, None]).flatten(1, 2), red[:, None]
    weighted = ((sides / (sides.sum(2, keepdim=True) + 1))[:, :, None] * red).flatten(1, 2)
    histograms = torch.baddbmm(numbers(logits, (RAREST,)), weighted, rest.mT)
    likelihoods = ((histograms @ rest).unflatten(1, (2, BINS)) * red).sum(2)
    evidence = torch.div(*likelihoods.unbind(1)).log().clamp(-MOST_EVIDENCE, MOST_EVIDENCE).view_as(logits)
    # The object's cells around it have half of the say, so that a striped tail keeps its dark stripes.
    probs = logits.clamp(min=-30).sigmoid()
    around = torch.div(
        *F.avg_pool2d(torch.cat([evidence * probs, probs], dim=1), WINDOW, 1, WINDOW // 2).chunk(2, dim=1)
    )
    return logits.add((evidence + around).clamp(max=0), alpha=weight / 2)
