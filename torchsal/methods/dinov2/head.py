"""The head of the `dinov2` methods: a small transformer from each patch's tokens and cues to its pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.vit import attend
from torchsal.methods.dinov2.layout import Layout
from torchsal.methods.dinov2.prompts import PROMPT_CUES
from torchsal.ops.graph import as_grid

_HEADS = 2
_POSITIONS = 5
"""The position embedding has this many cells along a side: enough to tell the centre from the borders."""
_LEAST_DEVIATION = 1e-3


class Layer(nn.Module):
    """Attention over the whole grid, pooled 2 x 2, a depthwise convolution over neighbours, and a two-layer network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = _mlp(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Update (B, N, width) tokens."""
        normed = self.norm(tokens)
        pooled = F.avg_pool2d(as_grid(normed), 2, ceil_mode=True).flatten(2).mT
        key, value = self.key_value(pooled).unflatten(-1, (2, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        query = self.query(normed).unflatten(-1, (_HEADS, -1)).transpose(1, 2)
        tokens = tokens + self.mix(attend(query, key, value).transpose(1, 2).flatten(2))
        tokens = tokens + self.local(as_grid(tokens)).flatten(2).mT
        return tokens + self.mlp(tokens)


class Head(nn.Module):
    """Fuses tokens, cues and any prompts. One head serves every size of grid."""

    takes_prompts, iou_weight = True, 1.0

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.cells, width, shape = layout.cells, layout.width, (len(layout.blocks), layout.architecture.width)
        self.inputs = len(layout.blocks), layout.cues
        self.mean, self.deviation = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.from_features = nn.Linear(math.prod(shape), width)
        self.from_cues = nn.Sequential(nn.Linear(layout.cues, width // 2), nn.ReLU(), nn.Linear(width // 2, width))
        # With no bias, empty prompts add nothing.
        self.from_hints = nn.Sequential(
            nn.Linear(PROMPT_CUES, width // 2, bias=False), nn.ReLU(), nn.Linear(width // 2, width, bias=False)
        )
        self.places = nn.Parameter(torch.zeros(1, width, _POSITIONS, _POSITIONS))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layout.layers)))
        self.to_cells = _mlp(width, layout.cells**2)

    def measure(self, tokens: Tensor) -> None:
        """Take each channel's mean and deviation from some photos' tokens, before training starts."""
        self.mean.copy_(tokens.mean((0, 1)))
        self.deviation.copy_(tokens.std((0, 1)).clamp(min=_LEAST_DEVIATION))

    def standardise(self, tokens: Tensor) -> Tensor:
        """Give each channel the mean 0 and deviation 1 over the photos that were measured."""
        return (tokens - self.mean) / self.deviation

    def forward(self, tokens: Tensor, cues: Tensor, prompt_cues: Tensor | None = None) -> Tensor:
        """Turn standardised tokens and cues into (B, 1, cells √N, cells √N) logits."""
        side = math.isqrt(cues.shape[1])
        # The sum with its mirror image treats left and right alike.
        positions = F.interpolate(self.places + self.places.flip(-1), (side, side), mode="bilinear").flatten(2).mT
        hidden = self.from_features(tokens.flatten(2)) + self.from_cues(cues)
        hidden = hidden + positions.to(hidden.dtype)
        if prompt_cues is not None:
            hidden = hidden + self.from_hints(prompt_cues)
        return F.pixel_shuffle(as_grid(self.to_cells(self.layers(hidden))), self.cells).float()


def _mlp(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))
