"""The two-stage ranking on DINO's patches, and the step from patches to pixels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import to_lab
from torchsal.methods.base import Stages
from torchsal.methods.dino.head import WIDTH, Head
from torchsal.ops.constants import constant
from torchsal.ops.graph import as_grid, patch_affinity, patch_borders
from torchsal.ops.hints import impose, steer
from torchsal.ops.ranking import Ranker, border_prior, rescale, share_of_best
from torchsal.ops.refine import diffuse

# These were tuned on the tuning set.
ALPHA = 0.9
CENTRING = 0.6
TEMPERATURE = 0.13
SEED_RAMP = 0.45, 0.1
"""Where seeds start, and over how much they rise. A ramp in place of a threshold, so that rounding flips none."""
SEED_REACH = 3
"""In patches: an earlier pass seeds only where no other seed is this near."""
HEAD_SHARE = 0.25
"""The head's part in the scores. The ranking has the rest."""
DIFFUSION_ROUNDS, DIFFUSION_DISTANCES = 8, (1, 3, 7)


class Ranking(NamedTuple):
    """The steps of one pass, each as (B, K, √N, √N)."""

    probability: Tensor
    border_ranks: Tensor
    product: Tensor
    seeds: Tensor
    nodes: Tensor

    def named(self, prefix: str) -> Stages:
        """Name the steps for `explain`."""
        return {f"{prefix}: {name.replace('_', ' ')}": step for name, step in zip(self._fields, self, strict=True)}


def rank_patches(
    keys: Tensor,
    head: Head,
    probs: Tensor,
    border_power: Tensor | float,
    hints: Tensor | None = None,
    found: Tensor | None = None,
) -> Ranking:
    """Rank a square grid of patches from the head and the borders, and then from the seeds that those give.

    Args:
        keys: (B, N, C). The first block's keys make the graph.
        head: Knows the mean of such keys.
        probs: (B, N, 1), the head's.
        border_power: How much likeness to the borders counts against a patch.
        hints: (B, 2, H, W), for the object and for the background.
        found: (B, 1, √N, √N) in [0, 1], what an earlier pass was sure of. It seeds where no other seed is near.
    """
    side = math.isqrt(keys.shape[1])
    # All keys share a large common part. Without much of it, an object's parts hold together better.
    ranker = Ranker(patch_affinity(keys[..., :WIDTH] - CENTRING * head.mean_key, temperature=TEMPERATURE), ALPHA)
    on_border = constant(keys, patch_borders, side)
    # A border patch stops counting as background where the head is sure of it.
    from_borders = ranker.average(on_border * (1 - probs**3))
    inside = border_prior(from_borders)
    marks = None if hints is None else F.adaptive_avg_pool2d(hints, side).flatten(2).mT
    start = probs if marks is None else steer(ranker, probs, marks)
    product = share_of_best(ranker.average(start) * inside**border_power)
    seeds = ((product - SEED_RAMP[0]) / SEED_RAMP[1]).clamp(0, 1)
    if found is not None:
        # Seeds are measured against the best object, so a weaker one can get none at all.
        alone = 1 - F.max_pool2d(as_grid(seeds), 2 * SEED_REACH + 1, 1, SEED_REACH)
        seeds = torch.maximum(seeds, (found * alone).flatten(2).mT)
    nodes = (1 - HEAD_SHARE) * rescale(ranker.average(seeds)) + HEAD_SHARE * start
    if marks is not None:
        nodes = impose(nodes, marks)
    return Ranking(*(as_grid(step).float() for step in (probs, from_borders, product, seeds, nodes)))


def rank_from_attention(keys: Tensor, attention: Tensor) -> Tensor:
    """Rank with no head, for a fit's first labels: from the class token's attention, and twice from the result."""
    weights = patch_affinity(keys, reach=50)
    near, far = Ranker(weights, ALPHA), Ranker(weights, 0.97)
    inside = border_prior(near.average(patch_borders(math.isqrt(keys.shape[1]), keys.device)))
    scores = rescale(near.average(rescale(attention.sqrt()))) * inside.square()
    scores = rescale(far.average(scores > 0.8 * scores.mean(1, keepdim=True)))
    return as_grid(rescale(far.average(scores > SEED_RAMP[0]))).float()


def refine(nodes: Tensor, images: Tensor) -> Tensor:
    """Turn (B, 1, h, w) scores of patches into a map at half the images' size, with the object's edge at 0.5."""
    lab = to_lab(F.avg_pool2d(images, 2))
    return diffuse(F.interpolate(nodes, lab.shape[2:], mode="bicubic"), lab, DIFFUSION_ROUNDS, DIFFUSION_DISTANCES)
