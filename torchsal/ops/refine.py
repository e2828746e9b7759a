"""Move a coarse map's edges on to the image's own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant, numbers
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import resize


def blur(images: Tensor, sigma: float, dims: tuple[int, ...] = (-2, -1)) -> Tensor:
    """Blur (B, C, H, W) with a Gaussian cut at three sigmas, mirrored at the borders."""
    return separable_filter(images, constant(images, _gaussian, sigma, images.dtype), dims, "reflect")


def separable_filter(images: Tensor, taps: Tensor, dims: tuple[int, ...], padding: str) -> Tensor:
    """Filter along some of the last two dimensions with the same taps, and one of `F.pad`'s modes."""
    blurred = F.pad(
        images, [(len(taps) - odd) // 2 * (dim in dims) for dim in (-1, -2) for odd in (1, 0)], mode=padding
    )
    # Shifted sums beat a convolution over so few channels, and TF32 does not touch them.
    for dim in dims:
        first, *others = blurred.unfold(dim, len(taps), 1).unbind(-1)
        blurred = first * taps[0]
        for shifted, tap in zip(others, taps[1:], strict=True):
            blurred.addcmul_(shifted, tap)
    return blurred


def box_blur(images: Tensor, radius: int) -> Tensor:
    """Average (B, C, H, W) over squares, with the borders repeated."""
    return separable_filter(images, numbers(images, (1 / (2 * radius + 1),) * (2 * radius + 1)), (-2, -1), "replicate")


def dilate(images: Tensor, radius: int) -> Tensor:
    """Take the maxima of (..., H, W) non-negative values over squares, in steps that double."""
    for dim, padding in (-2, (0, 0, radius, radius)), (-1, (radius, radius)):
        images, covered = F.pad(images, padding), 1
        while covered < 2 * radius + 1:
            step = min(covered, 2 * radius + 1 - covered)
            length, covered = images.shape[dim] - step, covered + step
            images = torch.maximum(images.narrow(dim, 0, length), images.narrow(dim, step, length))
    return images


def solve_3x3(matrices: Tensor, vectors: Tensor, dim: int) -> Tensor:
    """Solve symmetric systems by Cramer's rule, since the batched solver synchronises on CUDA, and MPS lacks it.

    The vectors' three values lie along `dim`, where the matrices have two dimensions of three.
    """
    dim %= vectors.ndim
    adjugate = torch.linalg.cross(matrices.roll(-1, dim), matrices.roll(-2, dim), dim=dim + 1)
    determinant = (matrices.select(dim, 0) * adjugate.select(dim, 0)).sum(dim, keepdim=True)
    return (adjugate * vectors.unsqueeze(dim)).sum(dim + 1) / determinant


def _gaussian(sigma: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    radius = math.ceil(3 * sigma)
    return (torch.arange(-radius, radius + 1, dtype=dtype, device=device).square() / (-2 * sigma**2)).softmax(0)


@full_precision
def diffuse(
    maps: Tensor, lab: Tensor, rounds: int = 10, distances: tuple[int, ...] = (1, 3, 6), temperature: float = 3.0
) -> Tensor:
    """Average each pixel with its neighbours of like colour, again and again.

    Args:
        maps: (B, 1, h, w), enlarged first to the size of `lab`.
        lab: (B, 3, H, W) CIELab.
        rounds: How often to average.
        distances: A pixel has eight neighbours at each of these distances.
        temperature: Neighbours weigh softmax(-ΔE / temperature).

    Returns:
        (B, 1, H, W), within the range of `maps`.

    Example:
        >>> diffuse(torch.ones(1, 1, 2, 2), torch.rand(1, 3, 16, 16)).mean().round()
        tensor(1.)
    """
    height, width = lab.shape[-2:]
    margin = max(distances)

    def neighbours(planes: Tensor) -> list[Tensor]:
        """View, for each distance, the 3 x 3 shifts of the planes as (B, C, 3, 3, H, W)."""
        padded = F.pad(planes, (margin,) * 4, mode="replicate")
        return [
            padded[..., margin - d :, margin - d :].unfold(2, height, d).unfold(3, width, d)[:, :, :3, :3]
            for d in distances
        ]

    # The shifts overlap in memory, and a plain copy of them is much faster to work on.
    apart = lab.new_empty(lab.shape[0], len(distances), 3, 3, 3, height, width)
    for index, shifts in enumerate(neighbours(lab)):
        apart[:, index] = shifts
    differences = apart.sub_(lab[:, None, :, None, None]).square_().sum(2, keepdim=True).sqrt_().transpose(0, 1)
    # A pixel is not its own neighbour.
    differences[:, :, :, 1, 1].fill_(1e4)
    nearest = differences.amin((0, 3, 4), keepdim=True)
    # The floor keeps the weights clear of subnormal numbers, which are slow on CPUs.
    weights = differences.sub_(nearest).div_(-temperature).clamp_(min=-30).exp_()
    weights.div_(weights.sum((0, 3, 4), keepdim=True))
    maps = resize(maps, (height, width))
    for _ in range(rounds):
        first, *others = neighbours(maps)
        weighted = weights[0] * first
        for weight, shifts in zip(weights[1:], others, strict=True):
            weighted.addcmul_(weight, shifts)
        maps = weighted.sum((2, 3))
    return maps


@full_precision
def guided_upsample(maps: Tensor, photos: Tensor, window: int = 3, epsilon: float = 1e-4) -> Tensor:
    """Enlarge maps so that their edges follow the photos': the fast guided filter (He and Sun, 2015), in colour.

    In each window of the small map, a linear function of RGB is fitted to it, then applied to the large photo.

    Args:
        maps: (B, 1, h, w).
        photos: (B, 3, H, W) uint8.
        window: The window's side, in the map's pixels.
        epsilon: Colour variance (of RGB in 0..1) below which a window counts as flat.

    Returns:
        (B, 1, H, W). It can overshoot the range of `maps`.
    """
    small = resize(photos, (maps.shape[2], maps.shape[3])).contiguous() / 255

    def mean(planes: Tensor) -> Tensor:
        return separable_filter(planes, numbers(planes, (1 / window,) * window), (-2, -1), "replicate")

    colour, level = mean(small), mean(maps)
    covariance = (mean((small[:, :, None] * small[:, None]).flatten(1, 2))).unflatten(1, (3, 3))
    covariance = covariance - colour[:, :, None] * colour[:, None]
    covariance = covariance + epsilon * torch.eye(3, device=maps.device)[:, :, None, None]
    slopes = solve_3x3(covariance, mean(small * maps) - colour * level, 1)
    offset = level - (slopes * colour).sum(1, keepdim=True)

    size = photos.shape[2], photos.shape[3]
    enlarged = resize(mean(offset), size)
    # One channel at a time, so that a large photo never exists as floats.
    for slope, channel in zip((mean(slopes) / 255).split(1, dim=1), photos.split(1, dim=1), strict=True):
        enlarged.addcmul_(resize(slope, size), channel)
    return enlarged
