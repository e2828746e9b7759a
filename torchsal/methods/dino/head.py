"""The head of the `dino` methods: one small network for each pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.vit import DINO
from torchsal.ops.graph import as_grid

DEPTHS = {"glance": [10, 12], "look": [10, 8]}
"""The blocks whose keys the global and the crop pass take, as a prior's file names them. The first makes the graph."""
WIDTH = DINO.width
_HIDDEN = 128
_KEY_SCALE = 14
"""It brings the entries of unit vectors near to a deviation of 1."""


class Head(nn.Module):
    """A network with one hidden layer, from a patch's keys to whether it shows an object."""

    def __init__(self) -> None:
        super().__init__()
        hidden, output = nn.Linear(2 * WIDTH, _HIDDEN), nn.Linear(_HIDDEN, 1)
        self.hidden_weight, self.hidden_bias = hidden.weight, hidden.bias
        self.output_weight, self.output_bias = output.weight, output.bias
        self.mean_key = nn.Buffer(torch.zeros(WIDTH))

    def forward(self, keys: Tensor) -> Tensor:
        """Turn (..., 768) keys into (..., 1) logits."""
        hidden = F.gelu(F.linear(keys * _KEY_SCALE, self.hidden_weight, self.hidden_bias))
        return F.linear(hidden, self.output_weight, self.output_bias)


class Heads(nn.Module):
    """The `Head` of each pass, which `fit` trains side by side."""

    cells, takes_prompts = 1, False
    iou_weight = 0.0
    """The ranking needs honest probabilities, which a loss on the IoU would push to 0 and 1."""
    inputs = 3, 1
    """The numbers of blocks and of other cues."""

    def __init__(self) -> None:
        super().__init__()
        self.glance, self.look = Head(), Head()

    def measure(self, keys: Tensor) -> None:
        """Take the graph's mean key from some photos' (B, N, 3, C) keys, of blocks 10, 12 and 8."""
        for head in self.glance, self.look:
            head.mean_key.copy_(keys[:, :, 0].mean((0, 1)))

    def standardise(self, keys: Tensor) -> Tensor:
        """Leave keys as they are, since they have unit length."""
        return keys

    def forward(self, keys: Tensor, *_: Tensor | None) -> Tensor:
        """Give both heads' logits, as (B, 2, √N, √N)."""
        logits = self.glance(keys[:, :, :2].flatten(2)), self.look(keys[:, :, ::2].flatten(2))
        return as_grid(torch.cat(logits, dim=-1)).float()
