"""All that the head is told of each patch: DINOv2's features, and how it ranks from the borders on three graphs."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import to_lab
from torchsal.features.dino import DinoV2Tokens
from torchsal.features.vit import DINOV2
from torchsal.ops.constants import constant
from torchsal.ops.graph import colour_affinity, patch_affinity, patch_borders
from torchsal.ops.ranking import Ranker, border_prior

BLOCKS = 3, 6, 9, 12
ATTENDING = 10, 11, 12
GRAPHS = "parts", "things", "colour"
"""The first two are on the features of blocks 6 and 12."""
CUES = 2 * len(GRAPHS) + 1 + DINOV2.heads * len(ATTENDING)
ALPHA = 0.9
CENTRING = 0.5
FEATURE_REACH, TEMPERATURE = 30.0, 0.12
COLOUR_REACH, COLOUR_SOFTNESS = 15.0, 6.0


class Patches(NamedTuple):
    """A batch of images, as the head takes it."""

    features: Tensor
    """(B, N, len(BLOCKS), 384)."""
    cues: Tensor
    """(B, N, CUES), which say nothing of what kind of thing a patch shows. Each graph's two come first."""
    lab: Tensor
    """(B, 3, S / 2, S / 2)."""


def describe(network: DinoV2Tokens, images: Tensor) -> tuple[Patches, Tensor]:
    """Describe (B, 3, S, S) RGB in [0, 1]. Also give the (B, len(GRAPHS), N, 4) rankings from the borders."""
    features, class_token, attention = network.forward(images, BLOCKS, ATTENDING)
    pixels = F.avg_pool2d(images, 2)
    # The pixels and the patches' means share one conversion, which is many small kernels.
    colours = torch.cat([pixels.flatten(2), F.avg_pool2d(pixels, DINOV2.patch // 2).flatten(2)], dim=2)
    lab, patch_lab = to_lab(colours[..., None])[..., 0].split(
        [colours.shape[2] - features.shape[1], features.shape[1]], 2
    )
    ranks = rank_from_borders(features, patch_lab.mT)
    # Eq. 5 tells the order of the patches, and the logarithm how far the best is from any border at all.
    reached = 1 + (ranks.sum(-1, keepdim=True) + 0.001).log() / 3
    by_graph = torch.cat([border_prior(ranks), reached], dim=-1).float().unflatten(0, (len(GRAPHS), -1))
    last = features[:, :, -1]
    likeness = last @ class_token.mT / last.norm(dim=-1, keepdim=True) / class_token.norm(dim=-1, keepdim=True)
    attended = (attention * features.shape[1] + 0.02).log() / 2
    cues = torch.cat([*by_graph.unbind(), 3 * likeness, attended], dim=-1)
    by_image = ranks.unflatten(0, (len(GRAPHS), -1)).transpose(0, 1)
    return Patches(features, cues, lab.unflatten(2, pixels.shape[2:])), by_image


def rank_from_borders(features: Tensor, lab: Tensor) -> Tensor:
    """Rank on all the graphs at once, and give (len(GRAPHS) x B, N, 4) weighted means of the four borders."""
    spaces = features[:, :, 1::2].permute(2, 0, 1, 3).flatten(0, 1)
    # All features share a large common part. Without half of it, an object's parts hold together better.
    spaces = torch.sub(spaces, spaces.mean(1, keepdim=True), alpha=CENTRING)
    weights = patch_affinity(spaces, FEATURE_REACH, TEMPERATURE), colour_affinity(lab, COLOUR_REACH, COLOUR_SOFTNESS)
    return Ranker(torch.cat(weights), ALPHA).average(constant(lab, patch_borders, math.isqrt(lab.shape[1])))
