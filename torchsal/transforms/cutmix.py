"""CutMix that pastes what is salient."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.errors import require
from torchsal.inference.models import cached_predictor
from torchsal.methods import Options
from torchsal.ops.maps import as_batches
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import resize, resize_nearest
from torchsal.transforms.carrying import join_batch, split_batch

# Spread over the frame, so that an empty map mixes by area.
_FLOOR = 1e-4
_MOST_PLACES = 256
"""Along a side. A larger map is sampled, and its window moves in steps of several pixels."""


class SaliencyCutMix(nn.Module):
    """Do as `v2.CutMix`, but paste each donor's most salient window, and mix labels by the saliency left in view.

    Call it with images and labels, and it finds the maps on the images' device. Give maps as a third argument, and
    they are used, mixed and returned.

    Args:
        alpha: The window's area is drawn from Beta(alpha, alpha), once for each batch.
        num_classes: Needed for labels that are indices.
        inplace: Paste into the given images and maps. Large ones then cost only their windows, and no copy.
        method: As for `load`.
        options: As for `load`. Normalised images need `mean` and `std`.

    Example:
        >>> images, labels = SaliencyCutMix(num_classes=3, method="mr")(torch.rand(2, 3, 32, 32), torch.tensor([0, 2]))
        >>> labels.shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        inplace: bool = False,
        method: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require(alpha > 0, f"alpha must be positive, not {alpha}")
        self.area = torch.distributions.Beta(*torch.full((2,), float(alpha), device="cpu"))
        self.inplace = inplace
        self.num_classes, self.method, self.options = num_classes, method, cast(Options, options)

    def forward(self, *inputs: Any) -> Any:
        """Return the batch in the form that it came in, with (B, num_classes) labels."""
        batch = inputs[0] if len(inputs) == 1 else inputs
        images, labels, maps = split_batch(batch)
        require(images.ndim == 4 and len(images) == len(labels), "expected (B, C, H, W) images and B labels")
        if labels.ndim == 1:
            require(self.num_classes is not None, "labels that are indices need num_classes")
            labels = labels[:, None] == torch.arange(self.num_classes or 0, device=labels.device)
        frame, side = (images.shape[2], images.shape[3]), math.sqrt(float(self.area.sample()))
        size, grid = [max(round(length * side), 1) for length in frame], [min(n, _MOST_PLACES) for n in frame]
        if maps is None:
            sampled = cached_predictor(self.method, images.device, self.options).predict(images, grid).maps
        else:
            parts = [resize(part, frame) for part in as_batches(maps)]
            maps = parts[0] if len(parts) == 1 else torch.cat(parts)
            sampled = resize_nearest(maps, (grid[0], grid[1]))
        corners, share = choose_pastes(sampled, frame, size)
        labels = labels.float()
        labels = torch.lerp(labels, labels.roll(1, 0), share[:, None].to(labels.device))
        images = paste(images if self.inplace else images.clone(), corners, size)
        # Maps that it found itself are not returned.
        mixed = sampled if maps is None else paste(maps if self.inplace else maps.clone(), corners, size)
        return join_batch(batch, images, labels, mixed)


@full_precision
def choose_pastes(maps: Tensor, frame: tuple[int, int], size: list[int]) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Choose, for each image, the window of the one before it that holds the most saliency.

    Args:
        maps: (B, 1, h, w), over the frame.
        frame: The images' height and width.
        size: The window's.

    Returns:
        The windows' (B,) tops and lefts, and the (B,) share of each new label that is the donor's.
    """
    height, width = maps.shape[2:]
    rows, columns = max(round(height * size[0] / frame[0]), 1), max(round(width * size[1] / frame[1]), 1)
    shares = F.normalize(maps + _FLOOR, p=1, dim=(2, 3))
    sums = F.pad(shares.cumsum(2).cumsum(3), (1, 0, 1, 0))[:, 0]
    bands = sums[:, rows:] - sums[:, :-rows]
    held = (bands[:, :, columns:] - bands[:, :, :-columns]).flatten(1)
    given, place = held.roll(1, 0).max(1, keepdim=True)
    kept = (1 - held.gather(1, place)).clamp(min=0)
    places_across = width - columns + 1
    tops = (place[:, 0] // places_across * frame[0] // height).clamp(max=frame[0] - size[0])
    lefts = (place[:, 0] % places_across * frame[1] // width).clamp(max=frame[1] - size[1])
    return (tops, lefts), (given / (given + kept))[:, 0]


def paste(planes: Tensor, corners: tuple[Tensor, Tensor], size: list[int]) -> Tensor:
    """Overwrite a window of each of (B, C, H, W) planes with the same window of the one before it."""
    # As a view of every window, which tensors can index without the host knowing the places.
    windows = planes.as_subclass(Tensor).unfold(2, size[0], 1).unfold(3, size[1], 1)
    own, (tops, lefts) = torch.arange(len(planes), device=planes.device), (c.to(planes.device) for c in corners)
    windows[own, :, tops, lefts] = windows[own.roll(1), :, tops, lefts]
    return planes
