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
from torchsal.ops.resample import resize
from torchsal.transforms.carrying import join_batch, split_batch

# Spread over the frame, so that an empty map mixes by area.
_FLOOR = 1e-4


class SaliencyCutMix(nn.Module):
    """Do as `v2.CutMix`, but paste each donor's most salient window, and mix labels by the saliency left in view.

    Call it with images and labels, and it finds the maps on the images' device. Give maps as a third argument, and
    they are used, mixed and returned.

    Args:
        alpha: The window's area is drawn from Beta(alpha, alpha), once for each batch.
        num_classes: Needed for labels that are indices.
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
        method: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require(alpha > 0, f"alpha must be positive, not {alpha}")
        self.area = torch.distributions.Beta(*torch.full((2,), float(alpha), device="cpu"))
        self.num_classes, self.method, self.options = num_classes, method, cast(Options, options)

    def forward(self, *inputs: Any) -> Any:
        """Return the batch in the form that it came in, with (B, num_classes) labels."""
        batch = inputs[0] if len(inputs) == 1 else inputs
        images, labels, maps = split_batch(batch)
        require(images.ndim == 4 and len(images) == len(labels), "expected (B, C, H, W) images and B labels")
        if labels.ndim == 1:
            require(self.num_classes is not None, "labels that are indices need num_classes")
            labels = labels[:, None] == torch.arange(self.num_classes or 0, device=labels.device)
        if maps is None:
            maps = cached_predictor(self.method, images.device, self.options).predict(images).maps
        maps = torch.cat([resize(part, (images.shape[2], images.shape[3])) for part in as_batches(maps)])
        pasted, share = choose_pastes(maps, math.sqrt(float(self.area.sample())))
        labels = labels.float()
        labels = torch.lerp(labels, labels.roll(1, 0), share[:, None].to(labels.device))
        return join_batch(
            batch, torch.where(pasted, images.roll(1, 0), images), labels, torch.where(pasted, maps.roll(1, 0), maps)
        )


@full_precision
def choose_pastes(maps: Tensor, side: float) -> tuple[Tensor, Tensor]:
    """Choose, for each image, the window of the one before it that holds the most saliency.

    Args:
        maps: (B, 1, H, W).
        side: The window's sides, as a share of the image's.

    Returns:
        The windows as (B, 1, H, W) bool, and the (B,) share of each new label that is the donor's.
    """
    height, width = maps.shape[2:]
    rows, columns = max(round(height * side), 1), max(round(width * side), 1)
    shares = F.normalize(maps + _FLOOR, p=1, dim=(2, 3))
    sums = F.pad(shares.cumsum(2).cumsum(3), (1, 0, 1, 0))[:, 0]
    bands = sums[:, rows:] - sums[:, :-rows]
    held = (bands[:, :, columns:] - bands[:, :, :-columns]).flatten(1)
    given, place = held.roll(1, 0).max(1, keepdim=True)
    kept = (1 - held.gather(1, place)).clamp(min=0)
    places_across = width - columns + 1
    y = torch.arange(height, device=maps.device) - place // places_across
    x = torch.arange(width, device=maps.device) - place % places_across
    windows = ((y >= 0) & (y < rows))[:, None, :, None] & ((x >= 0) & (x < columns))[:, None, None]
    return windows, (given / (given + kept))[:, 0]
