"""The prior of the `dinov2` methods: a small transformer from each patch's features and rankings to its pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.vit import DINOV2, attend
from torchsal.methods.dinov2.hinting import HINT_CUES
from torchsal.methods.dinov2.patches import ATTENDING, BLOCKS, CUES

WIDTH, LAYERS, HEADS = 128, 2, 2
CELLS = 4
"""Each patch gets this many logits along a side."""
LAYOUT = {"blocks": BLOCKS, "attending": ATTENDING, "width": WIDTH, "layers": LAYERS, "cells": CELLS}
_PLACES = 5


class Layer(nn.Module):
    """Attention over the whole grid, pooled 2 x 2, a depthwise convolution over neighbours, and a two-layer network."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.local = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Update (B, N, WIDTH) tokens."""
        normed = self.norm(tokens)
        pooled = F.avg_pool2d(_as_image(normed), 2, ceil_mode=True).flatten(2).mT
        key, value = self.key_value(pooled).unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query = self.query(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        tokens = tokens + self.mix(attend(query, key, value).transpose(1, 2).flatten(2))
        tokens = tokens + self.local(_as_image(tokens)).flatten(2).mT
        return tokens + self.mlp(tokens)


class Head(nn.Module):
    """Fuses features, rankings and any hints. One head serves every size of grid."""

    def __init__(self) -> None:
        super().__init__()
        shape = len(BLOCKS), DINOV2.width
        self.mean, self.deviation = (nn.Parameter(torch.ones(shape), requires_grad=False) for _ in range(2))
        self.from_features = nn.Linear(math.prod(shape), WIDTH)
        self.from_cues = nn.Sequential(nn.Linear(CUES, WIDTH // 2), nn.ReLU(), nn.Linear(WIDTH // 2, WIDTH))
        # With no bias, empty hints add nothing.
        self.from_hints = nn.Sequential(
            nn.Linear(HINT_CUES, WIDTH // 2, bias=False), nn.ReLU(), nn.Linear(WIDTH // 2, WIDTH, bias=False)
        )
        self.places = nn.Parameter(torch.zeros(1, WIDTH, _PLACES, _PLACES))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.to_cells = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, CELLS**2)
        )

    def standardise(self, features: Tensor) -> Tensor:
        """Give each channel the mean 0 and deviation 1 that it had over the first photos that the head saw."""
        return (features - self.mean) / self.deviation

    def forward(self, features: Tensor, cues: Tensor, hint_cues: Tensor | None = None) -> Tensor:
        """Turn standardised features and cues into (B, 1, CELLS √N, CELLS √N) logits."""
        side = math.isqrt(cues.shape[1])
        # Left and right are alike.
        places = F.interpolate(self.places + self.places.flip(-1), (side, side), mode="bilinear").flatten(2).mT
        tokens = self.from_features(features.flatten(2)) + self.from_cues(cues)
        tokens = tokens + places.to(tokens.dtype)
        if hint_cues is not None:
            tokens = tokens + self.from_hints(hint_cues)
        return F.pixel_shuffle(_as_image(self.to_cells(self.layers(tokens))), CELLS).float()


def _as_image(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (math.isqrt(tokens.shape[1]), -1)).permute(0, 3, 1, 2)
