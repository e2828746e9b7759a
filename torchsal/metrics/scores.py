"""Each image's scores. Most come from one count of its pixels by grey level, truth and quadrant."""

import math

import torch
from torch import Tensor

from torchsal.errors import require
from torchsal.io.truth import MaskKind, object_of
from torchsal.metrics.weighted import weighted_f
from torchsal.ops.precision import full_precision
from torchsal.ops.refine import dilate
from torchsal.ops.resample import to_bytes

CURVES = "precision_curve", "recall_curve", "false_positive_curve", "f_curve", "e_curve"
"""The scores with one value for each threshold, from 0 to 255. A pixel at or above the threshold is salient."""

_BETA_SQUARED = 0.3
_RIM = 0.005
"""As a share of the diagonal."""
_EPSILON = torch.finfo(torch.float64).eps


@full_precision
def score(maps: Tensor, masks: Tensor, rescale: bool = False, mask_kind: MaskKind = "auto") -> dict[str, Tensor]:
    """Score each map of a batch, on the device of the maps.

    Args:
        maps: (B, 1, H, W) or (B, H, W), uint8 or floats in [0, 1]. Floats are rounded to 8 bits, as if saved.
            Bytes of only 0 and 1 are a binary map.
        masks: Of the same size: bool, floats (over 0.5 is salient), or whole numbers, read as `read_mask` reads them.
        rescale: Stretch each map to the full range first, as PySODMetrics does.
        mask_kind: As for `read_mask`.

    Returns:
        float64 tensors by name: (B, 256) for the `CURVES`, and (B,) for the rest.

    Example:
        >>> score(torch.tensor([[[1.0, 0.9, 0.0, 0.0]]]), torch.tensor([[[1, 0, 0, 0]]]))["iou"]
        tensor([0.5000], dtype=torch.float64)
    """
    maps, masks = _checked(maps.detach(), masks.to(maps.device), mask_kind)
    counts = _count(maps, masks)
    histograms = counts.sum(1)
    levels = torch.arange(256, dtype=torch.float64, device=maps.device).expand(len(maps), -1) / 255
    if rescale:
        low, high = (end.double()[:, None] / 255 for end in maps.flatten(1).aminmax(dim=1))
        levels = torch.where(high > low, (levels - low) / (high - low), levels).clamp(0, 1)

    # Columns 0 to 255 are the curves' thresholds; 256 is twice the mean, and 257 is just over one half.
    pixels = histograms.sum((1, 2))[:, None]
    mean = (histograms.sum(1) * levels).sum(1, keepdim=True) / pixels
    steps = torch.arange(256, dtype=torch.float64, device=maps.device).expand_as(levels).contiguous()
    cuts = torch.cat([(2 * mean).clamp(max=1), torch.full_like(mean, math.nextafter(0.5, 1))], dim=1)
    first = torch.cat([torch.searchsorted(levels * 255, steps), torch.searchsorted(levels, cuts)], dim=1)
    at_or_above = torch.nn.functional.pad(histograms.flip(-1).cumsum(-1).flip(-1), (0, 1))
    false, true = at_or_above.gather(2, first[:, None].expand(-1, 2, -1)).unbind(1)
    background, foreground = false[:, :1], true[:, :1]

    precision, recall = true / (true + false).clamp(min=1), true / foreground.clamp(min=1)
    false_positives = false / background.clamp(min=1)
    f, e = f_measure(precision, recall), _e_measure(true, false, foreground, background)
    curves = (curve[:, :256] for curve in (precision, recall, false_positives, f, e))
    return {
        "precision": precision[:, 256],
        "recall": recall[:, 256],
        "adaptive_f": f[:, 256],
        "adaptive_e": e[:, 256],
        "iou": (true / (false + foreground).clamp(min=1))[:, 257],
        "mae": (histograms[:, 0] * levels + histograms[:, 1] * (1 - levels)).sum(1) / pixels[:, 0],
        "s_measure": _s_measure(counts, levels),
        "weighted_f": weighted_f(values := _values(maps, rescale), masks),
        "boundary_iou": _boundary_iou(values > 0.5, masks),
    } | dict(zip(CURVES, curves, strict=True))


def f_measure(precision: Tensor, recall: Tensor) -> Tensor:
    """Weigh precision and recall with β² = 0.3."""
    return (1 + _BETA_SQUARED) * precision * recall / (_BETA_SQUARED * precision + recall).clamp(min=_EPSILON)


def _checked(maps: Tensor, masks: Tensor, mask_kind: MaskKind) -> tuple[Tensor, Tensor]:
    maps, masks = (batch.squeeze(1) if batch.ndim == 4 else batch for batch in (maps, masks))
    require(
        maps.ndim == 3 and maps.shape == masks.shape and maps.numel() > 0,
        f"expected maps and masks of one shape (B, H, W), got {tuple(maps.shape)} and {tuple(masks.shape)}",
    )
    if maps.dtype != torch.uint8:
        low, high = (float(end) for end in maps.float().aminmax())
        require(-0.001 <= low <= high <= 1.001, f"expected maps in [0, 1] or of uint8, got {low:.3g} to {high:.3g}")
        maps = to_bytes(maps)
    else:
        maps = torch.where(maps.amax((1, 2), keepdim=True) == 1, maps * 255, maps)
    if masks.dtype != torch.bool:
        found = [torch.from_numpy(object_of(mask, mask_kind)) for mask in masks.numpy(force=True)]
        masks = torch.stack(found).to(maps.device)
    return maps, masks


def _values(maps: Tensor, rescale: bool) -> Tensor:
    values = maps / 255
    if not rescale:
        return values
    low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
    return torch.where(high > low, (values - low) / (high - low), values)


def _boundary_iou(found: Tensor, masks: Tensor) -> Tensor:
    """Give the IoU of two masks' inner rims (Cheng et al., 2021). The frame's edge is no boundary."""
    radius = max(round(_RIM * math.hypot(*masks.shape[1:])), 1)
    first, second = (mask & dilate(~mask, radius) for mask in (found, masks))
    both, either = (
        torch.stack([torch.count_nonzero(rim) for rim in rims]).double() for rims in (first & second, first | second)
    )
    # Two full masks have no rim, and agree.
    return torch.where(either > 0, both / either, (found & masks).flatten(1).all(1).double())


def _count(maps: Tensor, masks: Tensor) -> Tensor:
    """Count pixels as (B, quadrant, truth, level). The quadrants meet just after the mask's centroid."""
    truth = masks.to(torch.int16)
    past_centre = []
    for dim in 2, 1:
        profile = truth.sum(dim, dtype=torch.int32).double()
        positions = torch.arange(profile.shape[1], device=maps.device)
        centre = ((profile * positions).sum(1, keepdim=True) / profile.sum(1, keepdim=True).clamp(min=1)).round()
        past_centre.append((positions > centre).to(torch.int16))
    below, right = past_centre
    cells = truth.mul_(256).add_(maps).add_(below[:, :, None], alpha=1024).add_(right[:, None], alpha=512)
    return (
        torch.stack([torch.bincount(image, minlength=2048) for image in cells.flatten(1)]).view(-1, 4, 2, 256).double()
    )


def _e_measure(true: Tensor, false: Tensor, foreground: Tensor, background: Tensor) -> Tensor:
    """Fan et al., 2018. A binary map and its mask hold only four kinds of pixel."""
    pixels, chosen = foreground + background, true + false
    kinds = torch.stack([background - false, foreground - true, false, true]).unflatten(0, (2, 2))
    bits = torch.arange(2, device=true.device)[:, None, None]
    predicted, actual = (bits - chosen / pixels)[:, None], bits - foreground / pixels
    alignment = 2 * predicted * actual / (predicted.square() + actual.square() + _EPSILON)
    total = (kinds * (alignment + 1).square()).sum((0, 1)) / 4
    total = torch.where(foreground == 0, pixels - chosen, torch.where(background == 0, chosen, total))
    return total / (pixels - 1).clamp(min=1)


def _s_measure(counts: Tensor, levels: Tensor) -> Tensor:
    """Fan et al., 2017."""
    moments = counts @ torch.stack([torch.ones_like(levels), levels, levels.square()], dim=-1)[:, None]

    number, total, squares = moments.sum(1).unbind(-1)
    pixels, mean = number.sum(1), total / number.clamp(min=1)
    deviation = ((squares - total * mean).clamp(min=0) / (number - 1).clamp(min=1)).sqrt()
    right = torch.stack([1 - mean[:, 0], mean[:, 1]], dim=1)
    by_object = (number * 2 * right / (right.square() + 1 + deviation)).sum(1) / pixels

    area, total, squares = moments.sum(2).unbind(-1)
    salient, overlap, _ = moments[:, :, 1].unbind(-1)
    x, y = total / area.clamp(min=1), salient / area.clamp(min=1)
    # Counting levels tells exactly where a quadrant is constant, which a variance's rounding would not.
    varies = (counts.sum(2) > 0).sum(-1) > 1
    agreement = 4 * x * y * (overlap - total * y) * varies
    spread = (x.square() + y.square()) * ((squares - total * x) * varies + salient * (1 - y))
    by_region = (area * torch.where(spread > 0, agreement / spread, 1)).sum(1) / pixels

    mixed = ((by_object + by_region) / 2).clamp(min=0)
    return torch.where(number[:, 1] == 0, right[:, 0], torch.where(number[:, 0] == 0, right[:, 1], mixed))
