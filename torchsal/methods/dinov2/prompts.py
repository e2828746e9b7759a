"""Tell the head of clicks and a box, and correct its logits by ranking from the clicks.

The constants were tuned with one click on each of the tuning sets' failures.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.graph import DISTANCE_UNITS, as_grid, patch_distances, patch_log_affinity
from torchsal.ops.hints import Prompts, connected_to, spread_clicks
from torchsal.ops.ranking import propagate
from torchsal.ops.resample import pool_to, resize

PROMPT_CUES = 10
_CUE_SCALE = 3
"""It brings the cues to the spread of the head's other inputs."""
_REACHES = 1.0, 4.0
"""The distances over which a click's two cues of nearness fall by a factor of e."""
_NO_CLICK = 1000
"""The distance to a click where there is none: far beyond the frame."""
_ALPHA = 0.95
_SAME_OBJECT, _STEEPNESS = 0.22, 6.0
"""A ranking becomes a logit, which is 0 at this share of the best one and grows with its logarithm."""
_CROP_LENIENCE = 4.0
"""Added to that logit in a crop pass, where an object spans more patches and so its far parts rank lower."""
_AT_A_CLICK = 7.0
"""All logits are raised until each click has this one, so a click on what the head rejects still gives an object."""
_NEUTRAL_RANK, _MOST_AGAINST = 3.0, 6.0
"""The ranking's logit that neither raises nor lowers a cell, and the most that it lowers one."""
_ALIKE = 4.0
"""Two rankings whose logits are this close do not tell which object a cell is of."""
_UNLIKELY = -2.0
"""A negative click removes a region down to this logit, and leaves it below that."""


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


def for_the_head(prompts: Prompts, is_crop: bool) -> Prompts:
    """Drop the negative clicks where the head would reject all that is like them: alone, or in a crop pass."""
    positive, negative = prompts.clicks.split(1, dim=1)
    return prompts._replace(clicks=torch.cat([positive, negative * prompts.has_click * (not is_crop)], dim=1))


def rank_from_clicks(logits: Tensor, tokens: Tensor, prompts: Prompts, is_crop: bool) -> Tensor:
    """Keep what ranks close to the positive clicks, and drop what ranks close to a negative one.

    The head has learned that what an object rests on is often part of it, and a click says otherwise.

    Args:
        logits: (B, 1, h, w), from the head.
        tokens: (B, N, C), which make the graph.
        prompts: Over the same frame.
        is_crop: Whether this is a crop pass.
    """
    size = logits.shape[2], logits.shape[3]
    seeds = pool_to(prompts.clicks, (math.isqrt(tokens.shape[1]),) * 2).flatten(2).mT
    transitions = patch_log_affinity(tokens).softmax(-1)
    ranks = resize(as_grid(spread_clicks(lambda values: propagate(transitions, values, _ALPHA), seeds)), size)
    positive, negative = (_STEEPNESS * (ranks.clamp(min=1e-6) / _SAME_OBJECT).log()).split(1, dim=1)
    at_positive, at_negative = (pool_to(prompts.clicks, size) > 0).split(1, dim=1)

    lift = ((_AT_A_CLICK - logits) * at_positive).amax((2, 3), keepdim=True)
    # The more the head doubted a click, the more its ranking decides.
    lifted = logits + lift + (lift / _AT_A_CLICK).clamp(max=1) * (positive - _NEUTRAL_RANK).clamp(min=-_MOST_AGAINST)
    logits = torch.where(prompts.has_click, torch.minimum(lifted, positive + _CROP_LENIENCE * is_crop), logits)

    # Like objects rank alike from both kinds of click, so the nearer click decides between them.
    to_positive, to_negative = resize(as_grid(_to_nearest(seeds.mT)), size).split(1, dim=1)
    is_nearer = (to_negative < to_positive) & (negative > (positive - _ALIKE).clamp(min=0))
    # With negative clicks alone, only their own regions go, and other objects like them stay.
    is_joined = connected_to((logits > _UNLIKELY) & (negative > 0), at_negative)
    is_unwanted = torch.where(prompts.has_click, is_nearer, is_joined)
    return torch.where(is_unwanted, torch.minimum(logits, _UNLIKELY - negative), logits)


def _to_nearest(clicks: Tensor) -> Tensor:
    """Turn (B, 2, N) clicks into (B, N, 2) distances to the nearest."""
    side = math.isqrt(clicks.shape[2])
    distances = constant(clicks, patch_distances, side) * (DISTANCE_UNITS / side)
    return (distances + _NO_CLICK * (1 - clicks[:, :, None])).amin(3).mT
