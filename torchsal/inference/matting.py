"""Find how opaque each pixel of an object's edge is, and its colour without the old background."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchsal.inference.hints import Points
from torchsal.inference.objects import box_of, separate
from torchsal.io.depth import Pixels
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import resize, to_bytes

GRID_PIXELS = 384**2
"""The colours on each side of the edge are modelled at this size, and then judge each pixel of the photo."""
BAND = 10
"""How far from the map's edge, in pixels of that grid, the true edge may lie."""
MIXED = 4
"""Pixels this near to the map's edge are taken to be mixed."""
CELL = 4
"""The models change once in this many pixels of the grid."""
NOISE = 1.3
"""A colour counts as pure within this many deviations of its side's own variety."""
TRUST = 0.5, 0.32
"""Noise-to-separation ratios between which the colour model fades in."""
_FLAT = 1e-5
_POINTS_AT_ONCE = 2**17


@full_precision
def matte(
    pixels: Tensor, saliency: Tensor, threshold: float, limit: Tensor | None = None, clicks: Points = ()
) -> Pixels:
    """Cut an object out. Away from its edge, each pixel is either the photo's own and opaque, or all zeros.

    Args:
        pixels: (3, H, W) uint8, on the CPU.
        saliency: (H, W) in [0, 1].
        threshold: Where the object's edge lies in the map.
        limit: (H, W) uint8, the photo's own alpha.
        clicks: What they are on is kept, however small.

    Returns:
        (H, W, 4) RGBA.
    """
    height, width = saliency.shape
    scale = min(math.sqrt(GRID_PIXELS / (height * width)), 1)
    grid = max(round(height * scale), 1), max(round(width * scale), 1)
    rgba = np.zeros((height, width, 4), np.uint8)
    small = resize(saliency[None, None], grid)
    solid = torch.zeros_like(small)
    for place, region in separate((small[0, 0] > threshold).numpy(), tuple((x * scale, y * scale) for x, y in clicks)):
        solid[0, 0][place] += torch.from_numpy(region)
    near, within = _dilate(solid, BAND), 1 - _dilate(1 - solid, BAND)
    # Outside is 0, the edge's band 1, and inside 2.
    zones = Image.fromarray((near + within)[0, 0].to(torch.uint8).numpy())
    zones_in_photo = np.asarray(zones.resize((width, height), Image.Resampling.NEAREST))
    if (box := box_of(zones_in_photo)) is None:
        return rgba
    models = _colour_models(resize(pixels[None], grid) / 255, solid)
    # Where the map is vague over a whole region, it is made steep, so that no ghost remains.
    gain = 1 / (_dilate(small, 1) + _dilate(-small, 1)).clamp(min=0.02)
    depth = _mean(near - within, BAND // 2)
    shape = torch.cat([gain, (2 * depth - 1).clamp(0, 1), solid], dim=1)

    left, top, right, bottom = box
    rows_at_once, colours = max(8 * _POINTS_AT_ONCE // (right - left), 1), pixels.permute(1, 2, 0).numpy()
    for start in range(top, bottom, rows_at_once):
        strip = slice(start, min(start + rows_at_once, bottom)), slice(left, right)
        out, zone = rgba[strip], zones_in_photo[strip]
        words = np.array(Image.fromarray(colours[strip]).convert("RGBA")).view(np.uint32)[..., 0]
        np.multiply(words, zone == 2, out=out.view(np.uint32)[..., 0])
        y, x = np.nonzero(zone == 1)
        places = torch.from_numpy(np.stack([(x + left + 0.5) / width, (y + start + 0.5) / height], axis=-1)).float()
        colour = torch.from_numpy(words[y, x].view(np.uint8).reshape(-1, 4)[:, :3].T.copy()) / 255
        level = torch.from_numpy(saliency.numpy()[strip][y, x]) - threshold
        out[y, x] = to_bytes(_unmix(colour, level, _at(models, places), _at(shape, places))).T.numpy()
        if limit is not None:
            np.minimum(out[..., 3], limit.numpy()[strip], out=out[..., 3])
        out.view(np.uint32)[..., 0] *= out[..., 3] > 0
    return rgba


def _unmix(colour: Tensor, level: Tensor, models: Tensor, shape: Tensor) -> Tensor:
    """Give the (4, P) foreground and alpha of points, from their colour, their map less its threshold, and models."""
    front, back, slopes, (offset, trust) = models[:3], models[3:6], models[6:9], models[9:]
    gain, depth, solid = shape
    by_colour = ((slopes * colour).sum(0) + offset).clamp_(0, 1)
    # At the band's rims, alpha meets what lies beyond them.
    by_map = torch.lerp(solid.round(), (level * gain + 0.5).clamp_(0, 1), (2 * depth).clamp(max=1))
    alpha = torch.lerp(by_map, by_colour, trust * depth)
    # Forte and Pitié's estimate: the side's own colour, corrected by what the mix of both leaves unexplained.
    foreground = front + alpha * (colour - torch.lerp(back, front, alpha))
    return torch.cat([foreground, ((alpha[None] - 0.02) / 0.96).clamp_(0, 1)])


def _colour_models(image: Tensor, solid: Tensor) -> Tensor:
    """Give (1, 11, h, w): each side's mean colour, a linear function from colour to alpha, and its trust."""
    moments = torch.cat([torch.ones_like(solid), image, (image[:, :, None] * image[:, None]).flatten(1, 2)], dim=1)
    means, covariances, cells = [], [], (-(-image.shape[2] // CELL), -(-image.shape[3] // CELL))
    for side in solid, 1 - solid:
        # Pixels near the edge are mixed, so they count only where a part is too thin to have any others.
        purity = 1 - _dilate(1 - side, MIXED) + 0.003 * side
        local = _local_mean(resize(moments * purity, cells))[0].permute(1, 2, 0).double()
        mean = local[..., 1:4]
        means.append(mean)
        covariances.append(local[..., 4:].unflatten(-1, (3, 3)) - mean[..., None] * mean[..., None, :])
    front, back = means
    # Fisher's direction: the one along which the sides differ most, for how much each varies.
    direction = torch.linalg.solve(sum(covariances) + 20 * _FLAT * torch.eye(3), front - back)
    direction = direction / (direction * (front - back)).sum(-1, keepdim=True).clamp(min=_FLAT)
    noise_in_front, noise_behind = (
        NOISE
        * (direction[..., None, :] @ (c + _FLAT * torch.eye(3)) @ direction[..., None])[..., 0].clamp(min=0).sqrt()
        for c in covariances
    )
    noise = noise_in_front + noise_behind
    alike = (front - back).abs().amax(-1, keepdim=True) < 0.01
    trust = ((noise - TRUST[0]) / (TRUST[1] - TRUST[0])).clamp(0, 1) * ~alike
    span = (1 - noise).clamp(min=1 - TRUST[0])
    slopes = direction / span * (trust > 0)
    offset = torch.where(trust > 0, -((direction * back).sum(-1, keepdim=True) + noise_behind) / span, 0.5)
    return torch.cat([front, back, slopes, offset, trust], dim=-1).permute(2, 0, 1)[None].float()


def _local_mean(weighted: Tensor) -> Tensor:
    """Divide by the first channel's weights, over the smallest neighbourhood that has any."""
    sums = weighted.mean((2, 3), keepdim=True) * 1e-6
    for share in 1, 0.02, 0.001:
        for _ in range(2 if share == 1 else 3):
            weighted = _mean(weighted, 1)
        sums = sums + share * weighted
    return sums / sums[:, :1].clamp(min=1e-20)


def _dilate(values: Tensor, radius: int) -> Tensor:
    return _over_square(values, radius, torch.maximum)


def _mean(values: Tensor, radius: int) -> Tensor:
    return _over_square(values, radius, torch.add) / (2 * radius + 1) ** 2


def _over_square(values: Tensor, radius: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Join shifted copies, which is several times faster than pooling."""
    joined = F.pad(values, (radius,) * 4, mode="replicate")
    for dim in 2, 3:
        joined = functools.reduce(join, joined.unfold(dim, 2 * radius + 1, 1).unbind(-1))
    return joined


def _at(planes: Tensor, places: Tensor) -> Tensor:
    """Sample (1, C, h, w) planes at (P, 2) fractions of their width and height, as (C, P)."""
    return F.grid_sample(planes, places[None, None] * 2 - 1, padding_mode="border", align_corners=False)[0, :, 0]
