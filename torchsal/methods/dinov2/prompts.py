"""Tell the head of clicks and a box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.graph import DISTANCE_UNITS, patch_distances
from torchsal.ops.hints import Prompts
from torchsal.ops.resample import pool_to

PROMPT_CUES = 10
_CUE_SCALE = 3
"""It brings the cues to the spread of the head's other inputs."""
_REACHES = 1.0, 4.0
"""The distances over which a click's two cues of nearness fall by a factor of e."""
_NO_CLICK = 1000
"""The distance to a click where there is none: far beyond the frame."""


def prompt_cues(tokens: Tensor, prompts: Prompts) -> Tensor:
    """Describe each patch of (B, N, blocks, C) standardised tokens by the prompts. With none, all is zero.

    Returns:
        (B, N, PROMPT_CUES): for each kind of click, its nearness and its likeness in two blocks; whether there is a
        positive click; and the patch's share outside the box.
    """
    size = (math.isqrt(tokens.shape[1]),) * 2
    clicks = pool_to(prompts.clicks, size).flatten(2)
    given, distances = clicks.amax(2), _to_nearest(clicks)
    nearness = [(distances / -reach).clamp(min=-30).exp() * given[:, None] for reach in _REACHES]
    spaces = F.normalize(tokens[:, :, -3::2].float(), dim=-1).transpose(1, 2)
    likeness = (spaces @ F.normalize(clicks[:, None] @ spaces, dim=-1).mT).transpose(1, 2).flatten(2)
    outside = 1 - pool_to(prompts.in_box, size, F.avg_pool2d).flatten(2).mT
    return _CUE_SCALE * torch.cat([*nearness, likeness, given[:, None, :1].expand_as(outside), outside], dim=-1)


def _to_nearest(clicks: Tensor) -> Tensor:
    """Turn (B, 2, N) clicks into (B, N, 2) distances to the nearest."""
    side = math.isqrt(clicks.shape[2])
    distances = constant(clicks, patch_distances, side) * (DISTANCE_UNITS / side)
    return (distances + _NO_CLICK * (1 - clicks[:, :, None])).amin(3).mT
