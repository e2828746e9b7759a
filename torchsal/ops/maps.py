"""Boxes and patches from maps, on their device and without synchronising."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import enclose

Maps = Tensor | Sequence[Tensor]
"""(H, W), a batch of (B, H, W) or (B, 1, H, W), or a list of single maps of any sizes."""


def as_batches(maps: Maps) -> list[Tensor]:
    """Bring maps to one or more float batches of (B, 1, H, W)."""
    parts = [maps] if isinstance(maps, Tensor) else list(maps)
    for part in parts:
        if not isinstance(part, Tensor) or not (part.ndim in (2, 3) or (part.ndim == 4 and part.shape[1] == 1)):
            given = tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__
            raise UsageError(f"expected maps of shape (H, W), (B, H, W) or (B, 1, H, W), or a list, got {given}")
    require(len(parts) > 0, "expected at least one map")
    parts = [part / 255 if part.dtype == torch.uint8 else part.as_subclass(Tensor).float() for part in parts]
    return [part[None, None] if part.ndim == 2 else part[:, None] if part.ndim == 3 else part for part in parts]


def as_pair(sides: int | Sequence[int]) -> tuple[int, int]:
    """Check a side, or a height and a width."""
    pair = (sides, sides) if isinstance(sides, int) else tuple(sides)
    if len(pair) != 2 or min(pair) <= 0:
        raise UsageError(f"expected size to be a height and a width, got {pair}")
    return pair[0], pair[1]


@full_precision
def salient_box(maps: Maps, threshold: float = 0.5) -> Tensor:
    """Box all that is salient in each map.

    Returns:
        (B, 4) int64 left, top, right and bottom in pixels, or (4,) for an (H, W) map. As in a slice, the last two are
        not included. Where nothing is salient, all four are 0.

    Example:
        >>> salient_box(torch.tensor([[0.0, 0.9, 0.8, 0.1]]))
        tensor([1, 0, 3, 1])
    """
    boxes = []
    for batch in as_batches(maps):
        (height, width), salient = batch.shape[2:], (batch > threshold).float()
        left, top, right, bottom = (enclose(salient) * salient.amax((1, 2, 3))[:, None]).unbind(1)
        boxes.append(torch.stack([left * width, top * height, right * width, bottom * height], dim=1).round().long())
    return _like(maps, torch.cat(boxes))


@full_precision
def salient_patches(maps: Maps, grid: int | Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    """Pool maps to a transformer's patches, for guided masking or for dropping tokens.

    Args:
        maps: Over the frame that the transformer sees.
        grid: Its rows and columns of patches.
        k: How many to choose.

    Returns:
        Each patch's mean saliency, (B, N) in the tokens' row-major order, and the (B, k) indices of the most salient
        patches, best first. For an (H, W) map, neither has the batch dimension.

    Example:
        >>> salient_patches(torch.tensor([[0.0, 0.0, 1.0, 0.5]]), (1, 2), 1)
        (tensor([0.0000, 0.7500]), tensor([1]))
    """
    rows, columns = as_pair(grid)
    require(0 <= k <= rows * columns, f"k must be from 0 to the {rows * columns} patches, not {k}")
    scores = torch.cat([F.adaptive_avg_pool2d(batch, (rows, columns)).flatten(1) for batch in as_batches(maps)])
    return _like(maps, scores), _like(maps, scores.topk(k).indices)


def _like(maps: Maps, results: Tensor) -> Tensor:
    return results[0] if isinstance(maps, Tensor) and maps.ndim == 2 else results
