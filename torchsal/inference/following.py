"""Carry the choice of an object from one frame of a clip to the next ones."""

import math
from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.graph import as_grid, patch_distances
from torchsal.ops.resample import resize
from torchsal.ops.temporal import Links

# These were tuned on ten clips of DAVIS 2016.
STEPS = 1, 2, 4
"""A frame takes its shares from those this many before it, and from the chosen one."""
TEMPERATURE, LEAST_LIKENESS = 0.08, 0.35
MOVING_COST = 0.5
"""In cosine, for a move across the whole frame from one frame to the next. It keeps like objects apart."""
SURELY_NOT, SURELY, STEEPNESS = 0.2, 0.7, 30.0
"""Below the first share a patch is not the object, and over the second it is. Between them, the head decides."""
SUPPORT_WINDOW, FULL_SUPPORT = 3, 0.5
"""A share counts in full only beside one of this part of the highest. A look-alike gets a little all over."""
FEEDBACK = 0.3
"""The result's part in the shares that are passed on. Ranking alone would blur them more with every frame."""


class Follower:
    """Starts from the chosen frame's (N, C) unit features and (1, 1, h, w) mask, in either direction of time."""

    def __init__(self, units: Tensor, mask: Tensor) -> None:
        self.side = math.isqrt(len(units))
        self.chosen = units, resize(mask, (self.side, self.side)).flatten()
        self.recent = deque([self.chosen], maxlen=max(STEPS))

    def follow(self, units: Tensor, logits: Tensor) -> Tensor:
        """Give the next frame's (N,) shares of the object, from its features and the head's (1, 1, h, w) logits."""
        distances = constant(units, patch_distances, self.side) * (MOVING_COST / self.side)
        links = [(Links.of(units @ self.chosen[0].T), self.chosen[1])]
        for step in (step for step in STEPS if step <= len(self.recent)):
            earlier, shares = self.recent[-step]
            links.append((Links.of(units @ earlier.T - distances / step), shares))
        likeness = F.pad(torch.cat([link.likeness for link, _ in links], dim=1), (0, 1), value=LEAST_LIKENESS)
        values = F.pad(torch.cat([shares[link.patches] for link, shares in links], dim=1), (0, 1))
        shares = ((likeness / TEMPERATURE).softmax(-1) * values).sum(-1)
        found = resize(restricted(logits, shares).sigmoid(), (self.side, self.side)).flatten()
        self.recent.append((units, shares.lerp(found, FEEDBACK)))
        return shares


def restricted(logits: Tensor, shares: Tensor) -> Tensor:
    """Hold the head's (1, 1, h, w) logits to the object that has some (N,) shares of the patches."""
    grid = as_grid(shares[None, :, None])
    support = F.max_pool2d(grid, SUPPORT_WINDOW, 1, SUPPORT_WINDOW // 2) / grid.amax().clamp(min=1e-6)
    enlarged = resize(grid * (support / FULL_SUPPORT).clamp(max=1), (logits.shape[2], logits.shape[3]))
    return logits.clamp(STEEPNESS * (enlarged - SURELY), STEEPNESS * (enlarged - SURELY_NOT))
