"""CIELab, and its histograms."""

import torch
from kornia.color import rgb_to_linear_rgb
from torch import Tensor

from torchsal.ops.precision import full_precision
from torchsal.ops.superpixels import tally

# sRGB to XYZ, and the D65 white. As numbers, not a tensor, they need no copy to the device.
_XYZ_ROWS = (0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227)
_WHITE = 0.95047, 1.0, 1.08883
_MOST_STRETCH = 6.0


def stretch_contrast(images: Tensor) -> Tensor:
    """Spread each image over the whole range of 0..1, within a limit, so that a dull photo acts like a vivid one."""
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    span = (high - low).clamp(min=1 / _MOST_STRETCH)
    return (images - (low + high - span) / 2) / span


@full_precision
def to_lab(images: Tensor) -> Tensor:
    """Convert (B, 3, H, W) sRGB in [0, 1] to CIELab, with L in 0..100.

    Example:
        >>> to_lab(torch.ones(1, 3, 1, 1))[0, 0].round()
        tensor([[100.]])
    """
    red, green, blue = rgb_to_linear_rgb(images).unbind(1)
    xyz = torch.stack(
        [
            (red * (r / white)).add_(green, alpha=g / white).add_(blue, alpha=b / white)
            for (r, g, b), white in zip(_XYZ_ROWS, _WHITE, strict=True)
        ]
    )
    # Below the knee the curve is the cube root's tangent.
    curved = xyz.clamp(min=0.008856)
    x, y, z = torch.add(curved.pow(1 / 3), xyz - curved, alpha=7.787)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], dim=1)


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
    lightness, a, b = lab.unbind(1)
    histograms = []
    # Greys lie on a bin's edge at a = b = 0, where rounding alone would decide their bin.
    for scaled, bins in (lightness * 0.16, 16), (a / 32 + 4.001, 8), (b / 32 + 4.001, 8):
        cells = torch.add(scaled.clamp(0, bins - 1).long(), labels, alpha=bins)
        histograms.append(tally(cells.flatten(1), count * bins).unflatten(1, (count, bins)))
    return torch.cat(histograms, dim=-1) / histograms[0].sum(-1, keepdim=True).clamp(min=1)
