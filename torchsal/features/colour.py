"""CIELab, and its histograms."""

import torch
from torch import Tensor

from torchsal.ops.constants import numbers
from torchsal.ops.precision import full_precision
from torchsal.ops.superpixels import tally

# sRGB to XYZ, and the D65 white.
_XYZ_ROWS = (0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227)
_WHITE = 0.95047, 1.0, 1.08883
_TO_XYZ = tuple(tuple(share / white for share in row) for row, white in zip(_XYZ_ROWS, _WHITE, strict=True))
# For L, a and b: the bins in a unit, the bin of 0, the last bin, and the first's place among all 32.
# Greys lie on a bin's edge at a = b = 0, where rounding alone would decide their bin.
_BINS = (0.16, 1 / 32, 1 / 32), (0, 4.001, 4.001), (15, 7, 7), (0, 16, 24)
_MOST_STRETCH = 6.0


def stretch_contrast(images: Tensor) -> Tensor:
    """Spread each image over the whole range of 0..1, within a limit, so that a dull photo acts like a vivid one."""
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    span = (high - low).clamp(min=1 / _MOST_STRETCH)
    return numbers(images, (0.5,)).addcdiv(images - low.lerp(high, 0.5), span)


@full_precision
def to_lab(images: Tensor) -> Tensor:
    """Convert (B, 3, H, W) sRGB in [0, 1] to CIELab, with L in 0..100.

    Example:
        >>> to_lab(torch.ones(1, 3, 1, 1))[0, 0].round()
        tensor([[100.]])
    """
    from kornia.color import rgb_to_linear_rgb  # slow to import, and the default does not need it

    red, green, blue = rgb_to_linear_rgb(images).split(1, dim=1)
    from_red, from_green, from_blue = numbers(red, _TO_XYZ, 2).unbind(1)
    xyz = (red * from_red).addcmul_(green, from_green).addcmul_(blue, from_blue)
    # Below the knee the curve is the cube root's tangent.
    curved = xyz.clamp(min=0.008856)
    curved = torch.add(curved.pow(1 / 3), xyz - curved, alpha=7.787)
    offsets, scales = numbers(xyz, ((-16, 0, 0), (116, 500, 200)), 2)
    return offsets.addcmul(scales, torch.cat([curved[:, 1:2], curved[:, :2] - curved[:, 1:]], dim=1))


@full_precision
def lab_histograms(lab: Tensor, labels: Tensor, count: int) -> Tensor:
    """Count each superpixel's L in 16 bins over 0..100, and its a and b in 8 bins each over -128..128.

    Args:
        lab: (B, 3, H, W).
        labels: (B, H, W) int64 below `count`.
        count: The number of superpixels.

    Returns:
        (B, count, 32). Each of the three histograms sums to 1, or to 0 for an empty superpixel.
    """
    scale, zero, last, first = numbers(lab, _BINS, 2)
    bins = torch.minimum(zero.addcmul(lab, scale).floor_().clamp_(min=0), last).add_(first)
    counts = tally(bins.long().add_(labels[:, None], alpha=32).flatten(1), count * 32).unflatten(1, (count, 32))
    return counts / counts[..., :16].sum(-1, keepdim=True).clamp(min=1)
