"""Crops that keep the object, with no distortion or aliasing, on the images' device and without synchronising."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.ops.maps import Maps, as_batches, as_pair
from torchsal.ops.precision import without_autocast
from torchsal.ops.resample import enclose, resize

Images = Tensor | Sequence[Tensor]
"""(C, H, W), a batch of (B, C, H, W), or a list of (C, H, W) of any sizes."""

_PLACES = 257
"""A window's start is chosen among this many along each side. The number is odd, so that one is the middle."""
_TIE = 0.003
"""Windows that hold within this share of the best are as good, and the one most centred on the object wins."""


def smart_crop(images: Images, maps: Maps, size: int | Sequence[int]) -> tuple[Tensor, Tensor]:
    """Take from each image the largest window of a shape, where it holds the most saliency.

    Args:
        images: One, a batch or a list.
        maps: Over the same frames, at any size. An empty one gives the centre crop.
        size: The crops' height and width.

    Returns:
        The (B, C, *size) crops in the images' dtype, and their (B, 1, *size) maps. For one (C, H, W) image, the
        crop is (C, *size), and its map has as many dimensions as it came with.

    Example:
        >>> smart_crop(torch.arange(4.0).view(1, 1, 4), torch.tensor([[0.0, 0, 0, 1]]), 1)
        (tensor([[[3.]]]), tensor([[1.]]))
    """

    def choose(batch: Tensor, largest: tuple[float, float]) -> Tensor:
        left, top = best_start(batch.sum((1, 2)), largest[0]), best_start(batch.sum((1, 3)), largest[1])
        return torch.stack([left, top, left + largest[0], top + largest[1]], dim=1)

    return _crop_each(images, maps, as_pair(size), choose, 1.0)


def crop_around_object(
    images: Images,
    maps: Maps,
    size: int | Sequence[int],
    generator: torch.Generator | None = None,
    smallest: float = 0.3,
    threshold: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """Take from each image a random crop that holds all of its salient box.

    Where no window of the crop's shape within the image can hold the box, the crop is padded with zeros.

    Args:
        images: One, a batch or a list.
        maps: Over the same frames, at any size. An empty one gives a largest window, at a random place.
        size: The crops' height and width.
        generator: The source of randomness. By default, the global one of the images' device.
        smallest: The least side of a window, as a share of the largest window's.
        threshold: Where the salient box cuts the map.

    Returns:
        As for `smart_crop`.
    """
    require(0 <= smallest <= 1, f"smallest must be from 0 to 1, not {smallest}")

    def choose(batch: Tensor, largest: tuple[float, float]) -> Tensor:
        salient = (batch > threshold).float()
        found, (start, end) = salient.amax((1, 2, 3))[:, None] > 0, enclose(salient).chunk(2, dim=1)
        source = batch.device if generator is None else generator.device
        draws = torch.rand(len(batch), 3, generator=generator, device=source).to(
            batch.device, non_blocking=batch.is_cuda
        )
        shape = torch.stack([start.new_full((), side) for side in largest])
        tightest = torch.where(found, ((end - start) / shape).amax(1, keepdim=True), 1).clamp(min=smallest)
        extent = shape * (tightest + (1 - tightest).clamp(min=0) * draws[:, :1])
        spare = 1 - extent
        first = torch.maximum(torch.where(found, end - extent, 0), spare.clamp(max=0))
        last = torch.minimum(torch.where(found, start, spare), spare.clamp(min=0))
        origin = torch.lerp(first, last, draws[:, 1:])
        return torch.cat([origin, origin + extent], dim=1)

    return _crop_each(images, maps, as_pair(size), choose, smallest)


def best_start(profiles: Tensor, extent: float) -> Tensor:
    """Give the (B,) start, as a fraction, of the stretch of (B, L) profiles that holds the most."""
    length = profiles.shape[1]
    starts = torch.linspace(0, 1 - extent, _PLACES, device=profiles.device)
    # The floor makes an empty profile flat, and so its best stretch the middle.
    shares = F.normalize(profiles + 1e-6, p=1, dim=1)
    edges = torch.arange(length, device=profiles.device)
    before = starts[:, None] * length - edges
    overlaps = (before + extent * length).clamp(0, 1) - before.clamp(0, 1)
    held, centroid = shares @ overlaps.T, shares @ ((edges + 0.5) / length)
    off_centre = (starts + extent / 2 - centroid[:, None]).abs()
    return starts.gather(0, (off_centre + 2 * (held < held.amax(1, keepdim=True) - _TIE)).argmin(1))


def _crop_each(
    images: Images,
    maps: Maps,
    size: tuple[int, int],
    choose: Callable[[Tensor, tuple[float, float]], Tensor],
    smallest: float,
) -> tuple[Tensor, Tensor]:
    """Crop each batch at the (B, 4) windows that `choose` gives, from its maps and the largest window's sides."""
    parts, map_parts = [images] if isinstance(images, Tensor) else list(images), as_batches(maps)
    if not all(isinstance(part, Tensor) and part.ndim in (3, 4) for part in parts):
        raise UsageError("expected images of shape (C, H, W) or (B, C, H, W), or a list; torchsal.read_image gives one")
    parts = [part[None] if part.ndim == 3 else part for part in parts]
    counts = [sum(part.shape[0] for part in given) for given in (parts, map_parts)]
    require(counts[0] == counts[1], f"expected one map for each image, got {counts[1]} for {counts[0]}")
    if len(parts) != len(map_parts):
        parts, map_parts = ([one for part in given for one in part.split(1)] for given in (parts, map_parts))
    crops, cropped_maps = [], []
    for batch, batch_maps in zip(parts, map_parts, strict=True):
        height, width = batch.shape[2:]
        scale = min(height / size[0], width / size[1])
        largest = min(size[1] * scale / width, 1), min(size[0] * scale / height, 1)
        batch_maps = batch_maps.to(batch.device)
        # No window needs more pixels than these, and shrinking bytes first is much the cheapest.
        enough = [math.ceil(side / share / max(smallest, 0.1)) for side, share in zip(size, largest[::-1], strict=True)]
        with without_autocast(batch):
            windows = choose(batch_maps, largest)
            cropped, cropped_map = (_resample(planes, windows, size, enough) for planes in (batch, batch_maps))
        crops.append((cropped if batch.is_floating_point() else cropped.round()).to(batch.dtype))
        cropped_maps.append(cropped_map.clamp(0, 1))
    if isinstance(images, Tensor) and images.ndim == 3:
        return crops[0][0], cropped_maps[0][0, 0] if isinstance(maps, Tensor) and maps.ndim == 2 else cropped_maps[0][0]
    return torch.cat(crops), torch.cat(cropped_maps)


def _resample(images: Tensor, windows: Tensor, size: tuple[int, int], enough: Sequence[int]) -> Tensor:
    images = images if images.dtype == torch.uint8 else images.float()
    images = resize(images, (min(images.shape[2], enough[0]), min(images.shape[3], enough[1]))).float()
    left, top, right, bottom = windows.unbind(1)
    return _tents(top, bottom, images.shape[2], size[0]) @ images @ _tents(left, right, images.shape[3], size[1]).mT


def _tents(start: Tensor, end: Tensor, length: int, count: int) -> Tensor:
    """Give the (B, 1, count, length) weights of an antialiased bilinear resize of each stretch."""
    step = ((end - start) * length / count)[:, None, None]
    centres = start[:, None, None] * length + step * torch.arange(0.5, count, device=start.device)[:, None]
    weights = (1 - (torch.arange(0.5, length, device=start.device) - centres).abs() / step.clamp(min=1)).clamp(min=0)
    return (F.normalize(weights, p=1, dim=2) * ((centres - length / 2).abs() < (length + step) / 2))[:, None]
