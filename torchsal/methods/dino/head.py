"""The prior of the `dino` methods: one small network for each pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.vit import DINO

DEPTHS = {"glance": (10, 12), "look": (10, 8)}
"""The blocks whose keys each pass takes. The first makes its graph."""
LAYOUT = {"blocks": DEPTHS}
WIDTH = DINO.width
HIDDEN = 128
# It brings the entries of unit vectors near to a deviation of 1.
_KEY_SCALE = 14


class Head(nn.Module):
    """A network with one hidden layer, from a patch's keys to whether it shows an object.

    Args:
        generator: Draws the starting weights. Without it they are zero, to be loaded.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        super().__init__()

        def parameter(*shape: int, spread: float = 0) -> nn.Parameter:
            values = torch.zeros(shape) if generator is None else torch.randn(shape, generator=generator) * spread
            return nn.Parameter(values, requires_grad=False)

        self.hidden_weight, self.hidden_bias = parameter(HIDDEN, 2 * WIDTH, spread=0.02), parameter(HIDDEN)
        self.output_weight, self.output_bias = parameter(1, HIDDEN, spread=0.05), parameter(1)
        self.mean_key = parameter(WIDTH)

    def forward(self, keys: Tensor) -> Tensor:
        """Turn (..., 768) keys into (..., 1) logits."""
        hidden = F.gelu(F.linear(keys * _KEY_SCALE, self.hidden_weight, self.hidden_bias))
        return F.linear(hidden, self.output_weight, self.output_bias)


class Heads(nn.Module):
    """One `Head` for the glance at the whole photo, and one for the closer look."""

    def __init__(self, glance: Head, look: Head) -> None:
        super().__init__()
        self.glance, self.look = glance, look
