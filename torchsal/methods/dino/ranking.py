"""The two-stage ranking on DINO's patches, and the step from patches to pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import to_lab
from torchsal.methods.base import Stages
from torchsal.methods.dino.head import WIDTH, Head
from torchsal.ops.constants import constant
from torchsal.ops.graph import as_grid, patch_affinity, patch_borders, patch_distances
from torchsal.ops.hints import keep_hinted, steer
from torchsal.ops.ranking import Ranker, border_prior, rescale, share_of_best
from torchsal.ops.refine import diffuse

ALPHA = 0.9
CENTRING = 0.6
TEMPERATURE = 0.13
SEED_RAMP = 0.45, 0.1
"""Where seeds start, and over how much they rise. A ramp in place of a threshold, so that rounding flips none."""
SEED_REACH = 3
PRIOR_SHARE = 0.25
DIFFUSION_ROUNDS, DIFFUSION_DISTANCES = 8, (1, 3, 7)


def rank_patches(
    keys: Tensor,
    head: Head,
    prior: Tensor,
    border_power: Tensor | float,
    hints: Tensor | None = None,
    spare_objects: bool = True,
    found: Tensor | None = None,
) -> Stages:
    """Rank a square grid of patches from the prior and the borders, and then from the seeds that those give.

    Args:
        keys: (B, N, C). The first block's keys make the graph.
        head: Knows the mean of such keys.
        prior: (B, N, 1) in [0, 1].
        border_power: How much likeness to the borders counts against a patch.
        hints: (B, 2, H, W), for the object and for the background.
        spare_objects: Whether a border patch stops counting as background where the prior is sure of it.
        found: (B, 1, √N, √N) in [0, 1], what an earlier pass was sure of. It seeds where no other seed is near.

    Returns:
        Each step as (B, K, √N, √N). The last is "nodes", in [0, 1].
    """
    side = math.isqrt(keys.shape[1])
    # All keys share a large common part. Without much of it, an object's parts hold together better.
    ranker = Ranker(patch_affinity(keys[..., :WIDTH] - CENTRING * head.mean_key, temperature=TEMPERATURE), ALPHA)
    on_border = constant(keys, patch_borders, side)
    from_borders = ranker.average(on_border * (1 - prior**3) if spare_objects else on_border)
    inside = border_prior(from_borders)
    marks = None if hints is None else F.adaptive_avg_pool2d(hints, side).flatten(2).mT
    start = prior if marks is None else steer(ranker, prior, marks)
    product = share_of_best(ranker.average(start) * inside**border_power)
    seeds = ((product - SEED_RAMP[0]) / SEED_RAMP[1]).clamp(0, 1)
    if found is not None:
        # Seeds are measured against the best object, so a weaker one can get none at all.
        alone = 1 - F.max_pool2d(as_grid(seeds), 2 * SEED_REACH + 1, 1, SEED_REACH)
        seeds = torch.maximum(seeds, (found * alone).flatten(2).mT)
    nodes = (1 - PRIOR_SHARE) * rescale(ranker.average(seeds)) + PRIOR_SHARE * start
    if marks is not None:
        nodes = keep_hinted(nodes, patch_distances(side, keys.device) < 1.5, marks)
    stages = {"prior": prior, "border ranks": from_borders, "product": product, "seeds": seeds, "nodes": nodes}
    return {name: as_grid(stage).float() for name, stage in stages.items()}


def refine(nodes: Tensor, images: Tensor) -> Tensor:
    """Turn (B, 1, h, w) scores of patches into a map at half the images' size, with the object's edge at 0.5."""
    lab = to_lab(F.avg_pool2d(images, 2))
    return diffuse(F.interpolate(nodes, lab.shape[2:], mode="bicubic"), lab, DIFFUSION_ROUNDS, DIFFUSION_DISTANCES)
