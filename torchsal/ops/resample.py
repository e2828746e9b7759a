"""Change the size of images and maps, and move between an image and a window of it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# CUDA's antialiasing keeps its weights in shared memory, which runs out at a scale of about 90.
_MOST_SHRINKING = 64


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize bilinearly, with antialiasing.

    Args:
        images: (B, C, H, W), float32 or uint8.
        size: The new height and width.

    Returns:
        (B, C, *size), of the same dtype.

    Example:
        >>> resize(torch.ones(1, 3, 30, 40), (8, 8)).shape
        torch.Size([1, 3, 8, 8])
    """
    height, width = images.shape[-2:]
    if (height, width) == size:
        return images
    if not images.is_cpu and (height > _MOST_SHRINKING * size[0] or width > _MOST_SHRINKING * size[1]):
        between = max(size[0], -(-height // _MOST_SHRINKING)), max(size[1], -(-width // _MOST_SHRINKING))
        return resize(resize(images, between), size)
    if images.is_floating_point():
        return F.interpolate(images, size, mode="bilinear", antialias=size[0] < height or size[1] < width)
    if images.is_cpu:
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    # Only the CPU kernel takes bytes.
    return resize(images.float(), size).round().to(torch.uint8)


def pool_to(planes: Tensor, size: Sequence[int], pool: Callable[..., Tensor] = F.max_pool2d) -> Tensor:
    """Pool (B, C, H, W) floats to any size. By maxima, a single marked pixel survives."""
    # Adaptive pooling would do, but MPS has it only for sizes that divide.
    factors = [-(-side // wanted) for side, wanted in zip(planes.shape[2:], size, strict=True)]
    return pool(resize_nearest(planes, (factors[0] * size[0], factors[1] * size[1])), factors)


def resize_nearest(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (B, C, H, W) floats without mixing their values."""
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="nearest-exact")


def to_bytes(values: Tensor) -> Tensor:
    """Round values in [0, 1] to uint8, as they are saved."""
    # The CPU's direct cast to bytes takes four times as long as these two.
    return values.float().mul(255).round_().clamp_(0, 255).to(torch.int16).to(torch.uint8)


def crop(images: Tensor, boxes: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    """Sample one window from each image. Past its edge an image repeats its border.

    Args:
        images: (B, C, H, W) floats.
        boxes: (B, 4) left, top, right and bottom, as fractions of the image's sides.
        size: The height and width of the result.
        mode: Or "nearest".

    Returns:
        (B, C, *size).

    Example:
        >>> crop(torch.arange(4.0).expand(1, 1, 4, 4), torch.tensor([[0.5, 0, 1, 1]]), (1, 2))
        tensor([[[[2., 3.]]]])
    """
    x, y = _sample_points(boxes, size)
    grid = torch.stack(torch.broadcast_tensors(x * 2 - 1, y * 2 - 1), dim=-1)
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def uncrop(windows: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Put each window back where `crop` took it, in a frame of zeros of the given size."""
    origin, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    frames = torch.cat([-origin / extent, (1 - origin) / extent], dim=1)
    return crop(windows, frames, size) * inside(boxes, size)


def inside(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Draw (B, 4) boxes as (B, 1, *size) ones and zeros."""
    left, top, right, bottom = boxes[:, :, None, None, None].unbind(1)
    rows, columns = _centres(size, boxes.device)
    return ((left <= columns) & (columns <= right)) * ((top <= rows) & (rows <= bottom)).float()


def feathered(boxes: Tensor, size: tuple[int, int], share: float) -> Tensor:
    """Do as `inside`, but fade in over a share of each box from those of its sides that are not the frame's."""
    left, top, right, bottom = boxes[:, :, None, None, None].unbind(1)

    def ramps(places: Tensor, start: Tensor, end: Tensor) -> Tensor:
        depth = torch.minimum(places - start + (start < 1e-3), end - places + (end > 1 - 1e-3))
        return (depth / (share * (end - start))).clamp(0, 1)

    rows, columns = _centres(size, boxes.device)
    return ramps(rows, top, bottom) * ramps(columns, left, right)


def widen(boxes: Tensor, margin: float | Tensor) -> Tensor:
    """Move each side of (B, 4) boxes out by a share of their extent, within the frame."""
    step = (boxes[:, 2:] - boxes[:, :2]) * margin
    return (boxes + torch.cat([-step, step], dim=1)).clamp(0, 1)


def window_around(boxes: Tensor, margin: float, padding: float, smallest: float) -> Tensor:
    """Widen (B, 4) boxes by a share of their extent and one of the frame, and shift them to lie inside it."""
    half = ((boxes[:, 2:] - boxes[:, :2]) * (0.5 + margin) + padding).clamp(smallest / 2, 0.5)
    centre = ((boxes[:, :2] + boxes[:, 2:]) / 2).clamp(half, 1 - half)
    return torch.cat([centre - half, centre + half], dim=1)


def _centres(size: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(0.5, side, device=device) / side for side in size)
    return rows[:, None], columns


def _sample_points(boxes: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    rows, columns = _centres(size, boxes.device)
    return left + (right - left) * columns, top + (bottom - top) * rows


def enclose(maps: Tensor) -> Tensor:
    """Find the box around each map's non-zero values, or the whole frame where it has none.

    A value between 0 and 1 moves the box's side by that share of a pixel, so a soft map gives a box that never jumps.

    Args:
        maps: (B, 1, H, W) in [0, 1].

    Returns:
        (B, 4) left, top, right and bottom, as fractions of the sides.
    """
    peak = maps.amax((1, 2, 3))[:, None]
    profiles = maps.amax((1, 2)), maps.amax((1, 3))

    def gap(profile: Tensor) -> Tensor:
        reached = torch.where(peak > 0, profile.cummax(1).values / peak, 1)
        return 1 - reached.mean(1)

    return torch.stack([*(gap(p) for p in profiles), *(1 - gap(p.flip(1)) for p in profiles)], dim=1)
