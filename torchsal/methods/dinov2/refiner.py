"""A small U-Net that moves a coarse outline on to the photo's own, and finds its soft alpha."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.ops.resample import resize

WIDTHS = 16, 32, 64, 96
"""Its channels at 1/2, 1/4, 1/8 and 1/16 of the image's size."""
STRIDE = 2 ** len(WIDTHS)
"""An image's sides must be multiples of this."""
MAX_LOGIT = 8.0
"""Inputs are clipped here, where a probability already rounds to 0 or 255."""
WORKING_SIZE = 400
"""The side of the square on which it learned to correct a head."""
GUIDE_SCALE = 2
"""A large photo's second pass is at this many times the working size."""
_CELL, _WINDOW = 8, 5
"""Local means are taken over a window of 5 x 5 cells, each of 8 x 8 pixels."""
_GATE_SLOPE, _GATE_FLOOR = 25.0, 0.02
"""The gate opens fully once 4% of the window is of the other side, and stays shut where all of it is sure."""
_INPUTS = 24
_LOGIT_SCALE = 4.0
"""Logits are divided by this on their way in, and residuals multiplied, so that both are about 1."""


class Refiner(nn.Module):
    """Adds a residual to coarse logits, only near their outline. It is convolutional, so it serves tiles too."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(itertools.pairwise(WIDTHS))
        self.stem = conv_relu(_INPUTS, WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(conv_relu(fine, coarse, 2), conv_relu(coarse, coarse)) for fine, coarse in steps
        )
        self.lateral = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(conv_relu(fine, fine) for fine, _ in steps)
        # For each 2 x 2 block: four residuals, and a direction in RGB that parts its pixels.
        self.out = nn.Conv2d(WIDTHS[0], 4 + 3, 3, padding=1)
        self.head_gain = nn.Buffer(torch.ones(()))
        """A head's logits are scaled by this first. Below 1, the refiner trusts their outline less."""

    def forward(self, images: Tensor, logits: Tensor, later_pass: bool | Tensor = False) -> Tensor:
        """Refine an outline.

        Args:
            images: (B, 3, H, W) RGB in [0, 1].
            logits: (B, 1, H, W).
            later_pass: Whether the logits are its own, enlarged, and so already close. It may be (B, 1, 1, 1).

        Returns:
            (B, 1, H, W) float32 logits of alpha.
        """
        logits = logits.clamp(-MAX_LOGIT, MAX_LOGIT)
        blocks, probs = F.pixel_unshuffle(images, 2), F.pixel_unshuffle(logits, 2).sigmoid()
        colour, block_logits = F.avg_pool2d(images, 2), F.avg_pool2d(logits, 2)
        foreground, background, gate = _local_statistics(colour, block_logits.sigmoid()).split([3, 3, 1], dim=1)
        detail = 4 * (blocks.unflatten(1, (3, 4)) - colour[:, :, None])
        inputs = (
            (detail + 2 * (colour[:, :, None] - 0.5)).flatten(1, 2),
            4 * (colour - foreground),
            4 * (colour - background),
            2 * probs - 1,
            block_logits / _LOGIT_SCALE,
            torch.zeros_like(gate) + later_pass,
        )
        outputs = self._unet(torch.cat(inputs, dim=1).to(self.out.weight.dtype, memory_format=torch.channels_last))
        offsets, direction = outputs.to(torch.float32, memory_format=torch.contiguous_format).split([4, 3], dim=1)
        residual = offsets + (direction[:, :, None] * detail).sum(1)
        return logits + F.pixel_shuffle(residual * (gate * _LOGIT_SCALE), 2)

    def at_any_size(self, images: Tensor, logits: Tensor, later_pass: bool = False) -> Tensor:
        """Do as a call does, for logits of any size, at the next size from the images' that the network can take."""
        height, width = (-(-side // STRIDE) * STRIDE for side in images.shape[2:])
        return self(resize(images, (height, width)), resize(logits, (height, width)), later_pass)

    def _unet(self, inputs: Tensor) -> Tensor:
        skips = [self.stem(inputs)]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for level in reversed(range(len(skips))):
            features = self.up[level](skips[level] + F.interpolate(self.lateral[level](features), scale_factor=2.0))
        return self.out(features)


def _local_statistics(colour: Tensor, probs: Tensor) -> Tensor:
    """Give (B, 7, h, w): the local mean colour of the object, that of the background, and the gate."""
    cells = F.avg_pool2d(torch.cat([colour * probs, colour, probs], dim=1), _CELL // 2)
    weighted, mean, share = F.avg_pool2d(cells, _WINDOW, 1, _WINDOW // 2, count_include_pad=False).split([3, 3, 1], 1)
    gate = (_GATE_SLOPE * share * (1 - share) - _GATE_FLOOR).clamp(0, 1)
    statistics = torch.cat([weighted / share, (mean - weighted) / (1 - share), gate], dim=1)
    return F.interpolate(statistics, scale_factor=_CELL / 2, mode="bilinear")


def conv_relu(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    """Give a 3 x 3 convolution and its ReLU."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(inplace=True))
