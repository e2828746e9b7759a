"""Join nodes into a weighted graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.precision import full_precision

DISTANCE_UNITS = 20
"""Distances between patches count in twentieths of the grid's side, so that they mean the same on any grid."""


def borders(labels: Tensor, count: int) -> Tensor:
    """Mark the nodes on the top, bottom, left and right borders: (B, H, W) labels give (B, count, 4) bool."""
    sides = labels[:, 0], labels[:, -1], labels[:, :, 0], labels[:, :, -1]
    marks = labels.new_zeros((labels.shape[0], 4, count), dtype=torch.bool)
    for index, side in enumerate(sides):
        marks[:, index].scatter_(1, side, True)
    return marks.mT


@full_precision
def edges(labels: Tensor, on_border: Tensor) -> Tensor:
    """Link touching superpixels, all border superpixels with each other, and then neighbours of neighbours.

    Args:
        labels: (B, H, W) int64.
        on_border: (B, N, 4), from `borders`.

    Returns:
        (B, N, N) bool, symmetric, with no self-loops.
    """
    count = on_border.shape[1]
    flat, width = labels.flatten(1), labels.shape[2]
    rows = flat * count
    links = labels.new_zeros((labels.shape[0], count * count), dtype=torch.float32)
    # Steps that wrap around a row's end join two border superpixels, which are linked anyway.
    for step in 1, max(width - 1, 1), width, width + 1:
        links.scatter_(1, rows[:, :-step] + flat[:, step:], 1.0)
    links = links.unflatten(1, (count, count))
    outer = on_border.any(-1, keepdim=True).float()
    links = links + links.mT + outer * outer.mT
    linked = torch.baddbmm(links, links, links) > 0
    linked.diagonal(dim1=1, dim2=2).fill_(False)
    return linked


@full_precision
def affinity(features: Tensor, linked: Tensor, delta_squared: float = 0.1) -> Tensor:
    """Weigh each edge by exp(-d / δ²), where d is the feature distance scaled to 0..1 over the edges (Eq. 1).

    Differentiable with respect to the features, also where they are identical.

    Args:
        features: (B, N, C).
        linked: (B, N, N) bool, from `edges`.
        delta_squared: δ². Lower values cut the graph more sharply at differences.

    Returns:
        (B, N, N) float64 weights, 0 where there is no edge.

    Example:
        >>> affinity(torch.tensor([[[0.0], [1.0], [3.0]]]), ~torch.eye(3, dtype=torch.bool)[None], 1.0)[0, 0]
        tensor([0.0000, 1.0000, 0.3679], dtype=torch.float64)
    """
    features = features.double()
    lengths = features.square().sum(-1, keepdim=True)
    # The floor keeps the root's gradient finite, and hides the rounding of the subtraction.
    distances = torch.baddbmm(lengths + lengths.mT, features, features.mT, alpha=-2).clamp(min=1e-10).sqrt()
    mask = linked.double()
    longest = (distances * mask).amax((1, 2), keepdim=True)
    shortest = torch.where(linked, distances, longest).amin((1, 2), keepdim=True)
    return ((shortest - distances) * mask / ((longest - shortest).clamp(min=1e-6) * delta_squared)).exp() * mask


@full_precision
def patch_affinity(features: Tensor, reach: float = 15.0, temperature: float = 0.1) -> Tensor:
    """Link all patches of a square grid, by exp((cos - 1) / temperature - distance / reach). Differentiable.

    Args:
        features: (B, N, C), in row-major order of the grid.
        reach: The distance, in twentieths of the grid's side, over which a weight falls by a factor of e.
        temperature: The drop in cosine over which it does so.

    Returns:
        (B, N, N) float64 weights, with no self-loops.
    """
    return patch_log_affinity(features, reach, temperature).exp().double()


def patch_log_affinity(features: Tensor, reach: float = 15.0, temperature: float = 0.1) -> Tensor:
    """Give the logarithms of `patch_affinity`, in float32 unless the features are wider."""
    unit = F.normalize(features if features.dtype == torch.float64 else features.float(), dim=-1)
    offsets = constant(unit, _falloff, math.isqrt(unit.shape[1]), reach, -1 / temperature, unit.dtype)
    return torch.baddbmm(offsets, unit, unit.mT, alpha=1 / temperature)


def colour_log_affinity(lab: Tensor, reach: float, temperature: float) -> Tensor:
    """Do as `patch_log_affinity` for (B, N, 3) colours, with ΔE in place of the cosine distance."""
    planes = lab.mT.contiguous()
    differences = (planes[..., None] - planes[:, :, None]).square_().sum(1).sqrt_()
    offsets = constant(lab, _falloff, math.isqrt(lab.shape[1]), reach, 0, lab.dtype)
    # The cap keeps the weights clear of subnormal numbers, which are slow on CPUs.
    return torch.add(offsets, differences.clamp_(max=30 * temperature), alpha=-1 / temperature)


def _falloff(side: int, reach: float, offset: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Give the (N, N) logarithms of the weights by distance alone."""
    distances = patch_distances(side, device).to(dtype)
    return (distances * (-DISTANCE_UNITS / side / reach) + offset).masked_fill(distances == 0, -math.inf)


def patch_distances(side: int, device: torch.device) -> Tensor:
    """Give the (side², side²) distances, in patches, between those of a square grid."""
    steps = torch.arange(side, dtype=torch.float32, device=device)
    apart = steps[:, None] - steps
    squares = apart * apart
    return (squares[:, None, :, None] + squares[None, :, None, :]).sqrt_().view(side**2, side**2)


def patch_borders(side: int, device: torch.device) -> Tensor:
    """Give `borders` for a square grid of patches, as (1, side², 4) ones and zeros."""
    steps = torch.arange(side, device=device)
    ends = torch.stack([steps == 0, steps == side - 1], dim=1).float()
    return torch.cat([ends[:, None].expand(-1, side, -1), ends.expand(side, -1, -1)], dim=-1).view(1, side**2, 4)


def as_grid(nodes: Tensor) -> Tensor:
    """Lay (B, N, K) values of patches out as (B, K, √N, √N)."""
    return nodes.mT.unflatten(2, (math.isqrt(nodes.shape[1]), -1))
