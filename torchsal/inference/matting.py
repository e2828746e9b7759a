"""Turn the refiner's alpha into a cutout's pixels. Against a plain background, colour tells fur and blur better."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchsal.inference.hints import Points
from torchsal.inference.objects import box_of
from torchsal.io.depth import Pixels
from torchsal.ops.refine import box_blur, dilate
from torchsal.ops.resample import resize, to_bytes

# These were tuned on the composites of `benchmarks.cutouts`.
GAIN = 2.0
"""The refiner's doubt on a busy background would show as haze, so its logits are scaled up by this."""
GRID_PIXELS = 384**2
"""The colours on each side of the edge are modelled at this size, and then judge each pixel of the photo."""
BAND = 10
"""How far from the edge, in pixels of that grid, fur or blur may reach."""
MIXED = 4
"""Pixels this near to the edge are taken to be mixed."""
CELL = 4
"""The models change once in this many pixels of the grid."""
NOISE = 1.15
"""A colour counts as pure within this many deviations of its side's own variety."""
TRUST = 0.5, 0.32
"""Noise-to-separation ratios between which the colour model fades in."""
PLAIN = 0.09, 0.045
"""Deviations of the background's colour between which it does so too. A busy background's details pass for fur."""
FAINTEST = 0.02
"""Alpha within this of 0 or 1 becomes that, so that no haze remains."""
SMALLEST_ISLAND = 0.0005
"""As a share of all the alpha."""
_NEARLY_OPAQUE = 192
_FLAT = 1e-5
_PIXELS_AT_ONCE = 2**20


def matte(pixels: Tensor, logits: Tensor, limit: Tensor | None = None, clicks: Points = ()) -> Pixels:
    """Cut an object out. Away from its edge, each pixel is either the photo's own and opaque, or all zeros.

    Args:
        pixels: (3, H, W) uint8, on the CPU.
        logits: (1, 1, h, w) of alpha, over the same frame.
        limit: (H, W) uint8, the photo's own alpha.
        clicks: What they are on is kept, however small.

    Returns:
        (H, W, 4) RGBA.
    """
    height, width = pixels.shape[1:]
    scale = min(math.sqrt(GRID_PIXELS / (height * width)), 1)
    grid = max(round(height * scale), 1), max(round(width * scale), 1)
    refined = _to_levels((logits * GAIN).sigmoid())
    solid = (resize(refined, grid) > 127).float()
    band = dilate(solid, BAND) * dilate(1 - solid, BAND)
    models = _colour_models(resize(pixels[None], grid) / 255, solid)
    # Colour fades out towards the band's rims, and never takes away a part too thin to have a colour model of its own.
    thin = dilate(solid * (1 - dilate(1 - dilate(1 - solid, MIXED), MIXED + 2)), 1)
    shape = torch.cat([(2 * box_blur(band, BAND // 2) - 1).clamp(0, 1), thin], dim=1)
    trusted = (band * resize(models[:, -1:], grid) > 0).to(torch.uint8)

    alpha = np.array(Image.fromarray(refined[0, 0].numpy()).resize((width, height), Image.Resampling.BILINEAR))
    is_open = np.asarray(Image.fromarray(trusted[0, 0].numpy()).resize((width, height), Image.Resampling.NEAREST))
    rgba = np.zeros((height, width, 4), np.uint8)
    if (box := box_of(alpha | is_open)) is None:
        return rgba
    left, top, right, bottom = box
    rows_at_once, colours = max(_PIXELS_AT_ONCE // (right - left), 1), pixels.permute(1, 2, 0).numpy()
    for start in range(top, bottom, rows_at_once):
        strip = slice(start, min(start + rows_at_once, bottom)), slice(left, right)
        out, levels = rgba[strip], alpha[strip]
        out[:] = np.asarray(Image.fromarray(colours[strip]).convert("RGBA"))
        y, x = np.nonzero((is_open[strip] > 0) | ((levels > 0) & (levels < 255)))
        places = torch.from_numpy(np.stack([(x + left + 0.5) / width, (y + start + 0.5) / height], axis=-1)).float()
        colour, share = torch.from_numpy(out[y, x, :3].T.copy()) / 255, torch.from_numpy(levels[y, x]) / 255
        foreground, share = _unmix(colour, share, _at(models, places), _at(shape, places))
        out[y, x, :3], levels[y, x] = to_bytes(foreground).T.numpy(), _to_levels(share).numpy()
    within = slice(top, bottom), slice(left, right)
    _clear_islands(levels := alpha[within], tuple((x - left, y - top) for x, y in clicks))
    rgba[within][..., 3] = levels if limit is None else np.minimum(levels, limit.numpy()[within])
    rgba[within].view(np.uint32)[..., 0] *= rgba[within][..., 3] > 0
    return rgba


def _to_levels(alpha: Tensor) -> Tensor:
    return to_bytes((alpha - FAINTEST) / (1 - 2 * FAINTEST))


def _unmix(colour: Tensor, refined: Tensor, models: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """Give the (3, P) foreground and (P,) alpha of points, from their colour and the refiner's alpha."""
    front, back, slopes, (offset, trust) = models[:3], models[3:6], models[6:9], models[9:]
    depth, thin = shape
    by_colour = ((slopes * colour).sum(0) + offset).clamp_(0, 1)
    alpha = torch.maximum(torch.lerp(refined, by_colour, trust * depth), refined * thin)
    # Forte and Pitié's estimate: the side's own colour, corrected by what the mix of both leaves unexplained.
    return front + alpha * (colour - torch.lerp(back, front, alpha)), alpha


def _clear_islands(alpha: Pixels, clicks: Points) -> None:
    """Clear each separate patch of alpha that has too few nearly opaque pixels, unless it is clicked or the widest."""
    import scipy.ndimage  # slow to import, and maps do not need it

    ids = scipy.ndimage.label(alpha, np.ones((3, 3)))[0]
    clicked = {ids[int(y), int(x)] for x, y in clicks if 0 <= x < ids.shape[1] and 0 <= y < ids.shape[0]}
    smallest = SMALLEST_ISLAND * np.count_nonzero(alpha)
    for number, place in sorted(enumerate(scipy.ndimage.find_objects(ids), 1), key=lambda item: ids[item[1]].size)[:-1]:
        if (
            np.count_nonzero(alpha[place][island := ids[place] == number] > _NEARLY_OPAQUE) < smallest
            and number not in clicked
        ):
            alpha[place][island] = 0


def _colour_models(image: Tensor, solid: Tensor) -> Tensor:
    """Give (1, 11, h, w): each side's mean colour, a linear function from colour to alpha, and its trust."""
    moments = torch.cat([torch.ones_like(solid), image, (image[:, :, None] * image[:, None]).flatten(1, 2)], dim=1)
    means, covariances, cells = [], [], (-(-image.shape[2] // CELL), -(-image.shape[3] // CELL))
    for side in solid, 1 - solid:
        # Pixels near the edge are mixed, so they count only where a part is too thin to have any others.
        purity = 1 - dilate(1 - side, MIXED) + 0.003 * side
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
    variety = covariances[1].diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).clamp(min=0).sqrt()
    alike = (front - back).abs().amax(-1, keepdim=True) < 0.01
    trust = _fading_in(noise, *TRUST) * _fading_in(variety, *PLAIN) * ~alike
    span = (1 - noise).clamp(min=1 - TRUST[0])
    slopes = direction / span * (noise < 2 * TRUST[0]) * ~alike
    offset = torch.where(
        slopes.any(-1, keepdim=True), -((direction * back).sum(-1, keepdim=True) + noise_behind) / span, 0.5
    )
    return torch.cat([front, back, slopes, offset, trust], dim=-1).permute(2, 0, 1)[None].float()


def _fading_in(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / (end - start)).clamp(0, 1)


def _local_mean(weighted: Tensor) -> Tensor:
    """Divide by the first channel's weights, over the smallest neighbourhood that has any."""
    sums = weighted.mean((2, 3), keepdim=True) * 1e-6
    for share in 1, 0.02, 0.001:
        for _ in range(2 if share == 1 else 3):
            weighted = box_blur(weighted, 1)
        sums = sums + share * weighted
    return sums / sums[:, :1].clamp(min=1e-20)


def _at(planes: Tensor, places: Tensor) -> Tensor:
    """Sample (1, C, h, w) planes at (P, 2) fractions of their width and height, as (C, P)."""
    return F.grid_sample(planes, places[None, None] * 2 - 1, padding_mode="border", align_corners=False)[0, :, 0]
