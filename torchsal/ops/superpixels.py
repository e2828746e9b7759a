"""Cut images into a fixed number of superpixels, and move values between pixels and superpixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError
from torchsal.ops.constants import constant, numbers
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import resize_nearest


def grid_side(count: int) -> int:
    """Give the side of the square grid of seeds that comes nearest to `count` superpixels."""
    return max(round(math.sqrt(count)), 1)


@full_precision
def slic(lab: Tensor, count: int = 200, compactness: float = 20.0, rounds: int = 5) -> Tensor:
    """Cluster pixels by colour and position (Achanta et al., 2012), with static shapes.

    A pixel chooses among the centres of the 3 x 3 grid cells around its own. All rounds but the last move the centres
    with a regular sample of each cell's pixels. There is no connectivity pass: a label can be in pieces, or unused.

    Args:
        lab: (B, 3, H, W) CIELab, usually blurred a little.
        count: The wanted number of superpixels, rounded to a square: 200 gives 14 x 14.
        compactness: The colour difference that weighs as much as one grid step.
        rounds: How often pixels choose a centre.

    Returns:
        (B, H, W) int64 labels below `grid_side(count) ** 2`.

    Example:
        >>> slic(torch.zeros(1, 3, 4, 4), count=4)[0, :, 0]
        tensor([0, 0, 2, 2])
    """
    batch, _, height, width = lab.shape
    side = grid_side(count)
    cell_height, cell_width = -(-height // side), -(-width // side)
    even = resize_nearest(lab, (side * cell_height, side * cell_width))
    step = compactness / math.sqrt(cell_height * cell_width)
    places = constant(lab, _places, side * cell_height, side * cell_width, step)
    planes = torch.broadcast_tensors(*even.unbind(1), *places)
    cells = torch.stack([p.view(batch, side, cell_height, side, cell_width).transpose(2, 3) for p in planes], dim=3)

    points = cells.flatten(-2)
    stride = max(min(cell_height, cell_width) // 5, 1)
    sample = cells[..., stride // 2 :: stride, stride // 2 :: stride].flatten(-2).contiguous()
    neighbours = constant(lab, _neighbour_cells, side)
    centres = points.mean(-1).flatten(1, 2)
    points, sample = points.flatten(1, 2), sample.flatten(1, 2)
    targets = neighbours[:, None].expand(batch, -1, centres.shape[-1])
    for _ in range(rounds - 1):
        members = _nearest(centres, neighbours, sample)
        # A trace of the old centre keeps one that no pixel chose where it is.
        sums = (centres * 2**-30).scatter_add_(1, targets, (members @ sample.mT).flatten(1, 2))
        centres = sums / sums[..., -1:]

    chosen = _nearest(centres, neighbours, points).mul_(neighbours.view(-1, 9, 1).float()).amax(2)
    labels = chosen.view(batch, side, side, cell_height, cell_width).transpose(2, 3).reshape(batch, 1, *even.shape[-2:])
    return resize_nearest(labels, (height, width))[:, 0].long()


def _places(height: int, width: int, step: float, device: torch.device) -> Tensor:
    y, x = (torch.arange(length, device=device) * step for length in (height, width))
    return torch.stack(torch.broadcast_tensors(y[:, None], x, x.new_ones(())))


def _neighbour_cells(side: int, device: torch.device) -> Tensor:
    """List nine cells for each cell. At the grid's edge the block shifts inwards, so that none is listed twice."""
    first = (torch.arange(side, device=device) - 1).clamp(0, max(side - 3, 0))
    along = (first[:, None] + torch.arange(3, device=device)).clamp(max=side - 1)
    return (along[:, None, :, None] * side + along[None, :, None, :]).flatten()


def _nearest(centres: Tensor, neighbours: Tensor, points: Tensor) -> Tensor:
    """Mark, as (B, cells, 9, pixels) ones and zeros, the nearest centre of each point (L, a, b, y, x, 1)."""
    # |p - c|² is least where p·c - |c|²/2 is greatest. Measuring from the cell's own centre keeps the products small.
    own = centres[:, :, None, :-1]
    offsets = centres[..., :-1].index_select(1, neighbours).unflatten(1, (-1, 9)) - own
    midpoints = own.add(offsets, alpha=0.5)
    bias = numbers(own, (0,)).addcmul(offsets, midpoints, value=-1).sum(-1, keepdim=True)
    closeness = torch.cat([offsets, bias], dim=-1) @ points
    return closeness.eq_(closeness.amax(2, keepdim=True))


def fast_slic(images: Tensor, count: int = 200, compactness: float = 20.0) -> Tensor:
    """Label (B, 3, H, W) uint8 RGB as `slic` does, with the fast-slic package, whose superpixels are connected.

    It copies the batch to the host and loops over it, so it synchronises on CUDA and does not compile.
    """
    try:
        from fast_slic import Slic
    except ImportError:
        raise UsageError(
            'superpixels="fast-slic" needs the extra [fast-slic]: pip install cython wheel setuptools numpy '
            "&& pip install --no-build-isolation fast-slic"
        ) from None
    pixels = images.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    count = grid_side(count) ** 2
    labels = [Slic(num_components=count, compactness=compactness, num_threads=1).iterate(image) for image in pixels]
    return torch.stack([torch.from_numpy(label_map) for label_map in labels]).to(images.device, torch.int64)


def areas(labels: Tensor, count: int) -> Tensor:
    """Count the pixels of each superpixel: (B, H, W) labels give (B, count) float32."""
    return tally(labels.flatten(1), count)


def tally(indices: Tensor, count: int) -> Tensor:
    """Count how often each index occurs in each row, as `bincount` would without asking the host for a size."""
    totals = indices.new_zeros((indices.shape[0], count), dtype=torch.float32)
    return totals.scatter_add_(1, indices, numbers(totals, (1,)).expand_as(indices))


@full_precision
def pool(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Average features over each superpixel. Differentiable with respect to the features.

    Features coarser than the labels are not enlarged: each cell counts by the superpixel's share of it.

    Args:
        features: (B, C, h, w), with h ≤ H and w ≤ W.
        labels: (B, H, W) int64 below `count`.
        count: The number of superpixels.

    Returns:
        (B, count, C), float32 or float64. An empty superpixel gets zeros.

    Example:
        >>> pool(torch.tensor([[[[1.0, 3.0, 8.0]]]]), torch.tensor([[[0, 0, 1]]]), 2)
        tensor([[[2.],
                 [8.]]])
    """
    return total(features, labels, count) / areas(labels, count)[..., None].clamp(min=1)


def total(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Do as `pool`, but sum over each superpixel's pixels."""
    batch, channels, height, width = features.shape
    dtype = torch.promote_types(features.dtype, torch.float32)
    rows = features.flatten(2).mT
    if (height, width) == labels.shape[1:] and features.is_contiguous():
        sums = features.new_zeros((batch, channels, count), dtype=dtype)
        return sums.scatter_add(2, labels.flatten(1)[:, None].expand(-1, channels, -1), rows.mT.to(dtype)).mT

    step = labels.shape[1] // height
    if step <= 2 and (height * step, width * step) == labels.shape[1:]:
        # Each cell's row of channels goes to the superpixel of each of its pixels.
        nodes = labels.add(torch.arange(batch, device=labels.device)[:, None, None], alpha=count)
        nodes = F.pixel_unshuffle(nodes[:, None], step).flatten(2)
        sums = features.new_zeros((batch * count, channels), dtype=dtype)
        # In strips, so that no float32 copy of a whole layer exists.
        for strip_nodes, strip in zip(nodes.chunk(4 // step**2, dim=2), rows.chunk(4 // step**2, dim=1), strict=True):
            values = strip.to(dtype).contiguous().flatten(0, 1)
            for targets in strip_nodes.unbind(1):
                sums.index_add_(0, targets.flatten(), values)
        return sums.view(batch, count, channels)

    # With larger cells it is cheaper to scatter each superpixel's share of each cell, and multiply.
    cells = constant(labels, _cells, *labels.shape[1:], height, width)
    pairs = torch.add(cells, labels, alpha=height * width)
    shares = tally(pairs.flatten(1), count * height * width).unflatten(1, (count, height * width))
    if features.dtype == torch.float16:  # its sums would overflow
        rows = rows.float()
    return (shares.to(rows.dtype) @ rows).to(dtype)


def _cells(fine_height: int, fine_width: int, height: int, width: int, device: torch.device) -> Tensor:
    """Give the number of the coarse cell that each fine pixel's centre lies in."""
    y, x = (
        (torch.arange(fine, device=device) * 2 + 1) * coarse // (2 * fine)
        for fine, coarse in ((fine_height, height), (fine_width, width))
    )
    return y[:, None] * width + x


@full_precision
def paint(values: Tensor, labels: Tensor) -> Tensor:
    """Give each pixel its superpixel's value: (B, N) and (B, H, W) labels give (B, 1, H, W)."""
    return values.gather(1, labels.flatten(1)).view_as(labels)[:, None]
