"""A small decoder that corrects a head's logits by clicks.

It sees how alike patches are, and never their tokens, so one decoder serves any backbone and head. The clicks' order
does not matter to it, and a further click costs no more than the first.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.methods.dinov2.refiner import MAX_LOGIT, conv_relu
from torchsal.ops.constants import constant, numbers
from torchsal.ops.graph import as_grid, patch_distances
from torchsal.ops.hints import spread_clicks
from torchsal.ops.ranking import propagate
from torchsal.ops.resample import pool_to, resize

CELLS = 4
"""It works on this many cells along a patch's side."""
_WIDTHS = 16, 32, 64
_RADII = 0.02, 0.06, 0.2
"""Those of each click's Gaussians, as shares of the side."""
_CELL_CUES, _PATCH_CUES = 17, 14
_NO_CLICK = 4.0
"""The squared distance to a click where there is none: beyond the frame."""
_TEMPERATURE, _REACH, _ALPHA = 0.1, 0.75, 0.9
"""The graph on which clicks are ranked: w = exp(cos / temperature - distance / reach), with distance in sides."""
_LOGIT_SCALE = 4.0
_AT_A_CLICK, _CLICK_RADIUS = 4.0, 0.015
"""Whatever it has learned, a click's own logit is at least this, and it decides the sign as far as this radius."""


class Scene(NamedTuple):
    """What the decoder needs of an image, whatever the clicks."""

    likeness: Tensor
    """(B, 3, N, N) cosines between patches, in the head's last three blocks."""
    transitions: Tensor
    """(B, N, N), of the graph."""
    colours: Tensor
    """(B, 3, h, w), one for each cell."""
    logits: Tensor
    """(B, 1, h, w): the head's, with no clicks."""

    @classmethod
    def of(cls, tokens: Tensor, images: Tensor, logits: Tensor) -> Scene:
        """Take (B, N, blocks, C) standardised tokens, (B, 3, S, S) RGB in [0, 1], and the head's logits."""
        side, blocks = math.isqrt(tokens.shape[1]), tokens[:, :, -3:].transpose(1, 2)
        units = F.normalize(blocks - blocks.mean(2, keepdim=True) / 2, dim=-1)
        likeness, size = units @ units.mT, (CELLS * side, CELLS * side)
        distances = constant(tokens, patch_distances, side) / side
        weights = likeness[:, 1:].mean(1) / _TEMPERATURE - distances / _REACH
        transitions = weights.masked_fill(distances == 0, -math.inf).softmax(-1)
        return cls(likeness, transitions, resize(images, size), resize(logits, size))


class ClickDecoder(nn.Module):
    """A U-Net whose middle also passes messages along the graph."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.stem, self.to_middle = conv_relu(_CELL_CUES, fine), conv_relu(fine, middle, 2)
        self.to_patches, self.with_cues = conv_relu(middle, coarse, 2), conv_relu(coarse + _PATCH_CUES, coarse)
        self.context = nn.Sequential(conv_relu(coarse, coarse, 2), conv_relu(coarse, coarse))
        self.messages, self.whole = nn.Conv2d(coarse, coarse, 1), nn.Conv2d(coarse, coarse, 1)
        self.mixed = conv_relu(coarse, coarse)
        self.from_patches, self.middle = nn.Conv2d(coarse, middle, 1), conv_relu(middle, middle)
        self.from_middle, self.fine = nn.Conv2d(middle, fine, 1), conv_relu(fine, fine)
        # For each cell: a share of each of the head's two answers, and a residual.
        self.out = nn.Conv2d(fine, 3, 1)

    def forward(self, scene: Scene, chosen: Tensor, clicks: Tensor) -> Tensor:
        """Give (B, 1, h, w) logits.

        Args:
            scene: The image.
            chosen: The head's logits once it is told of the positive clicks. They choose among its objects.
            clicks: (B, 2, H, W), the positive and the negative ones.
        """
        size = scene.logits.shape[2], scene.logits.shape[3]
        clicks = (pool_to(clicks, size) > 0).float()
        answers = torch.cat([scene.logits, resize(chosen, size)], dim=1).clamp(-MAX_LOGIT, MAX_LOGIT)
        squares = _squared_distances(clicks)
        fine = self.stem(_cell_cues(scene, answers, clicks, squares).contiguous(memory_format=torch.channels_last))
        middle = self.to_middle(fine)
        patches = self.with_cues(torch.cat([self.to_patches(middle), _patch_cues(scene, clicks)], dim=1))

        context = self.context(patches)
        context = _enlarged(context + self.whole(context.mean((2, 3), keepdim=True)), patches)
        messages = as_grid(scene.transitions @ self.messages(patches).flatten(2).mT)
        patches = self.mixed(patches + context + messages)
        middle = self.middle(middle + _enlarged(self.from_patches(patches), middle))
        shares, residual = self.out(self.fine(fine + _enlarged(self.from_middle(middle), fine))).split([2, 1], dim=1)

        logits = (answers * (shares + 0.5)).sum(1, keepdim=True) + _LOGIT_SCALE * residual
        least, most = (_AT_A_CLICK * (1 - squares / _CLICK_RADIUS**2)).split(1, dim=1)
        return torch.maximum(torch.minimum(logits, -most), least)


def _cell_cues(scene: Scene, answers: Tensor, clicks: Tensor, squares: Tensor) -> Tensor:
    nearness = (squares[:, :, None] / (-2 * numbers(squares, _RADII, 2).square())).clamp(min=-30).exp().flatten(1, 2)
    to_positive, to_negative = (squares + 1e-4).sqrt().split(1, dim=1)
    # Each cell's colour is compared with that of the clicks nearest to it.
    steps = torch.arange(clicks.shape[-1], device=clicks.device) / clicks.shape[-1]
    falloff = ((steps[:, None] - steps).abs() / -_RADII[1]).exp()
    weighted = clicks[:, :, None] * F.pad(scene.colours, (0, 0, 0, 0, 0, 1), value=1.0)[:, None]
    sums, counts = (falloff @ weighted @ falloff).split([3, 1], dim=2)
    differences = (sums / counts.clamp(min=1e-20) - scene.colours[:, None]).abs().sum(2)
    cues = (
        answers / _LOGIT_SCALE,
        2 * answers.sigmoid() - 1,
        2 * nearness,
        (to_negative - to_positive) / (to_negative + to_positive),
        (differences / -0.25).exp() * clicks.amax((2, 3), keepdim=True),
        4 * (scene.colours - 0.5),
        clicks[:, :1].amax((2, 3), keepdim=True).expand_as(to_positive),
    )
    return torch.cat(cues, dim=1)


def _patch_cues(scene: Scene, clicks: Tensor) -> Tensor:
    """For each kind of click: the likeness to the most alike in each block, the same for near ones, and a ranking."""
    seeds = F.max_pool2d(clicks, CELLS).flatten(2)
    side = math.isqrt(seeds.shape[2])
    nearness = (constant(seeds, patch_distances, side) / (-side * _RADII[2])).exp()
    likeness = torch.cat([scene.likeness, (scene.likeness[:, 1] * nearness)[:, None]], dim=1)
    best = torch.cat([(likeness * kind[:, None, None]).amax(-1) for kind in seeds.unbind(1)], dim=1)
    ranks = spread_clicks(lambda values: propagate(scene.transitions, values, _ALPHA), seeds.mT).mT
    # How unlike its neighbours a patch is tells where a part ends.
    right, below = (F.pad(scene.likeness[:, 1].diagonal(step, 1, 2), (0, step)) for step in (1, side))
    cues = 3 * best, 2 * ranks, (ranks + 0.01).log() / 3 + 1, 3 * (1 - torch.stack([right, below], dim=1))
    return torch.cat(cues, dim=1).unflatten(2, (side, side))


def _squared_distances(clicks: Tensor) -> Tensor:
    """Give each cell's squared distance, in sides, to the nearest click of each kind: by rows, then by columns."""
    steps = torch.arange(clicks.shape[-1], device=clicks.device) / clicks.shape[-1]
    apart, squares = (steps[:, None] - steps).square(), _NO_CLICK * (1 - clicks)
    for _ in range(2):
        squares = (squares[..., None, :] + apart).amin(-1).mT.contiguous()
    return squares


def _enlarged(features: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(features, like.shape[2:], mode="bilinear")
