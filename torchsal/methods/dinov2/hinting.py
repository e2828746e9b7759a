"""Tell the head of clicks and a box, and keep only what was clicked."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.methods.dinov2.patches import CENTRING
from torchsal.ops.constants import constant
from torchsal.ops.graph import as_grid, patch_affinity, patch_distances
from torchsal.ops.hints import connected_to, hinted_box
from torchsal.ops.ranking import Ranker, share_of_best
from torchsal.ops.resample import inside, resize

HINT_CUES = 10
_REACHES = 1.0, 4.0
"""The distances, in twentieths of the side, over which a click's two cues of nearness fall by a factor of e."""
_CLICK_ALPHA, _CLICK_STEEPNESS = 0.95, 6.0
_SAME_OBJECT = 0.22
"""The share of the best ranking from a click below which a patch is of another object."""
_ZOOMED_LENIENCE = 4.0
"""In logits. An object that fills its window spans more patches, so its far parts rank lower."""
_AT_A_CLICK = 7.0
"""All logits are raised until each click has this one, so a click on what the head rejects still gives an object."""
_NEUTRAL_RANK, _MOST_AGAINST = 3.0, 6.0
"""In logits: the ranking that neither raises nor lowers a cell, and the most that it lowers one."""
_ALIKE = 4.0
"""In logits: two rankings this close do not tell which object a cell is of."""
_SALIENT = 0.5
_RIM = 2


def hint_cues(features: Tensor, hints: Tensor) -> Tensor:
    """Describe each patch by the hints. With none, all is zero.

    Args:
        features: (B, N, blocks, 384), standardised.
        hints: (B, 2, H, W), for the object and for the background.

    Returns:
        (B, N, HINT_CUES): for each kind of click, its nearness and likeness; whether there is a click on the object;
        and the patch's share outside the box.
    """
    side = math.isqrt(features.shape[1])
    boxed = _boxed(hints)
    marks = F.adaptive_max_pool2d(hints * boxed, side).flatten(2)
    given = marks.amax(2)
    distances = _to_nearest(marks)
    nearness = [(distances / -reach).clamp(min=-30).exp() * given[:, None] for reach in _REACHES]
    spaces = F.normalize(features[:, :, 1::2].float(), dim=-1).transpose(1, 2)
    likeness = (spaces @ F.normalize(marks[:, None] @ spaces, dim=-1).mT).transpose(1, 2).flatten(2)
    outside = 1 - F.adaptive_avg_pool2d(boxed, side).flatten(2).mT
    return 3 * torch.cat([*nearness, likeness, given[:, None, :1].expand_as(outside), outside], dim=-1)


def rank_from_clicks(logits: Tensor, features: Tensor, hints: Tensor, zoomed: bool) -> Tensor:
    """Keep what ranks close to the clicks on the object, and drop what ranks close to one off it and is joined to that.

    The head has learned that what an object rests on is often part of it, and a click says otherwise.
    """
    size, clicks = (logits.shape[2], logits.shape[3]), hints * _boxed(hints)
    clicked = F.adaptive_max_pool2d(clicks, math.isqrt(features.shape[1])).flatten(2).mT
    things = features[:, :, -1]
    ranker = Ranker(patch_affinity(things - CENTRING * things.mean(1, keepdim=True)), _CLICK_ALPHA)
    # A click reaches only the part under it. Ranking again from that part reaches the whole object.
    part = torch.maximum(share_of_best(ranker.average(clicked) * (1 - clicked)), clicked)
    whole = resize(as_grid(share_of_best(ranker.average(part.clamp(max=0.5)))).float(), size)
    on, off = (_CLICK_STEEPNESS * (whole.clamp(min=1e-6) / _SAME_OBJECT).log()).split(1, dim=1)
    at_on, at_off = (F.adaptive_max_pool2d(clicks, size) > 0).split(1, dim=1)
    lift = ((_AT_A_CLICK - logits) * at_on).amax((2, 3), keepdim=True)
    # The more the head doubted a click, the more its ranking decides.
    share = (lift / _AT_A_CLICK).clamp(max=1)
    chosen = logits + lift + share * (on - _NEUTRAL_RANK).clamp(min=-_MOST_AGAINST)
    logits = torch.where(has_click(hints), torch.minimum(chosen, on + _ZOOMED_LENIENCE * zoomed), logits)
    # Like objects rank alike from both kinds of click, so the nearer click decides between them.
    to_on, to_off = resize(as_grid(_to_nearest(clicked.mT)), size).split(1, dim=1)
    between = (to_off < to_on) & (off > (on - _ALIKE).clamp(min=0))
    # With no click on an object, the others that are like the refused one must stay.
    unwanted = torch.where(has_click(hints), between, connected_to((logits > -2) & (off > 0), at_off))
    return torch.where(unwanted, torch.minimum(logits, -off - 2), logits)


def for_the_head(hints: Tensor, zoomed: bool) -> Tensor:
    """Drop the clicks off the object where they make the head refuse all that is alike: alone, or in a close look."""
    kept = (_boxed(hints) == 0) | has_click(hints) & (not zoomed)
    return torch.cat([hints[:, :1], hints[:, 1:] * kept], dim=1)


def refusals(hints: Tensor, size: torch.Size) -> Tensor:
    """Give the clicks off the object as (B, 1, *size), without what only lies outside a box."""
    return F.adaptive_max_pool2d(hints[:, 1:] * _boxed(hints), size)


def has_click(hints: Tensor) -> Tensor:
    """Say, as (B, 1, 1, 1), which images have a click on the object."""
    return hints[:, :1].amax((2, 3), keepdim=True) > 0


def keep_clicked(scores: Tensor, hints: Tensor) -> Tensor:
    """Where an image has clicks on the object, keep only the regions of its (B, 1, h, w) scores that hold one."""
    size = 2 * _RIM + 1
    clicks = F.adaptive_max_pool2d(hints[:, :1], scores.shape[2:])
    # A click just beside its object still counts.
    kept = connected_to(scores > _SALIENT, F.max_pool2d(clicks, size, 1, _RIM) > 0)
    # The soft rim stays, but no part of a neighbour that lies in it.
    kept = kept | (F.max_pool2d(kept.float(), size, 1, _RIM) > 0) & (scores <= _SALIENT)
    return scores * (kept | ~has_click(hints))


def _to_nearest(marks: Tensor) -> Tensor:
    """Turn (B, 2, N) clicks into (B, N, 2) distances to the nearest. With none, that is far beyond the frame."""
    side = math.isqrt(marks.shape[2])
    return (constant(marks, patch_distances, side) * (20 / side) + 1000 * (1 - marks[:, :, None])).amin(3).mT


def _boxed(hints: Tensor) -> Tensor:
    return inside(hinted_box(-hints[:, 1:]), (hints.shape[2], hints.shape[3]))
