"""Turn the refiner's alpha into a cutout's pixels. Against a plain background, colour tells fur and blur better."""

import math

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchsal.inference.hints import Box, Points
from torchsal.inference.objects import box_of
from torchsal.io.depth import Pixels
from torchsal.ops.constants import numbers
from torchsal.ops.refine import box_blur, dilate, solve_3x3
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
SMEAR = 0.3
"""A coarse JPEG smears hue across an edge, by this share of the step at the grid's scale. That would pass for fur."""
BLOCKY = 1.05, 1.3
"""Between these values of `_blockiness`, the smear fades in."""
FAINTEST = 0.02
"""Alpha within this of 0 or 1 becomes that, so that no haze remains."""
SMALLEST_ISLAND = 0.0005
"""As a share of all the alpha."""
_NEARLY_OPAQUE = 192
_FLAT = 1e-5
_LUMA = 0.299, 0.587, 0.114
_PIXELS_AT_ONCE = {"cpu": 2**18}
"""These stay in a CPU's cache. Any other device takes 16 times as many."""
_LABELLED_PIXELS = 2**21


def matte(pixels: Tensor, logits: Tensor, limit: Tensor | None = None, clicks: Points = ()) -> Pixels:
    """Cut an object out. Away from its edge, each pixel is either the photo's own and opaque, or all zeros.

    Args:
        pixels: A photo's, on the CPU.
        logits: (1, 1, h, w) of alpha, over the same frame. The arithmetic runs on their device.
        limit: (H, W) uint8, the photo's own alpha.
        clicks: What they are on is kept, however small.

    Returns:
        (H, W, 4) RGBA.
    """
    (height, width), device = pixels.shape[1:], logits.device
    scale = min(math.sqrt(GRID_PIXELS / (height * width)), 1)
    grid = max(round(height * scale), 1), max(round(width * scale), 1)
    refined = _to_levels((logits * GAIN).sigmoid())
    solid = (resize(refined, grid) > 127).float()
    band = dilate(solid, BAND) * dilate(1 - solid, BAND)
    smear = SMEAR * scale * float(_fading_in(_blockiness(pixels), *BLOCKY))
    models = _colour_models(resize(pixels[None], grid).to(device)[:, :3] / 255, solid, smear)
    # Colour fades out towards the band's rims, and never takes away a part too thin to have a colour model of its own.
    thin = dilate(solid * (1 - dilate(1 - dilate(1 - solid, MIXED), MIXED + 2)), 1)
    shape = torch.cat([(2 * box_blur(band, BAND // 2) - 1).clamp(0, 1), thin], dim=1)
    trusted = (band * resize(models[:, -1:], grid) > 0).to(torch.uint8)

    rgba = np.zeros((height, width, 4), np.uint8)
    refined_levels, trusted_cells = refined[0, 0].numpy(force=True), trusted[0, 0].numpy(force=True)
    if (box := _box_in_frame([refined_levels, trusted_cells], height, width)) is None:
        return rgba
    left, top, right, bottom = box
    within = slice(top, bottom), slice(left, right)
    alpha = _enlarged(refined_levels, box, height, width, Image.Resampling.BILINEAR)
    is_open = _enlarged(trusted_cells, box, height, width, Image.Resampling.NEAREST).view(bool)
    rows_at_once, colours = (
        max(_PIXELS_AT_ONCE.get(device.type, 2**22) // (right - left), 1),
        pixels.permute(1, 2, 0).numpy()[within],
    )
    strips = [slice(start, start + rows_at_once) for start in range(0, bottom - top, rows_at_once)]
    for strip in strips:
        out, levels = rgba[within][strip], alpha[strip]
        out[..., : colours.shape[2]] = colours[strip]
        y, x = np.divmod(np.flatnonzero(is_open[strip] | (levels - np.uint8(1) < 254)), right - left)
        points = (words := out.view("<u4")[..., 0])[y, x].view(np.uint8).reshape(-1, 4)
        points[:, 3] = levels[y, x]
        places = np.stack([(x + left + 0.5) / width, (y + top + strip.start + 0.5) / height], -1, dtype=np.float32)
        points = _unmix(torch.from_numpy(points).to(device), torch.from_numpy(places).to(device), models, shape)
        words[y, x], levels[y, x] = points.view("<u4")[:, 0], points[:, 3]
    _clear_islands(alpha, tuple((x - left, y - top) for x, y in clicks))
    if limit is not None:
        np.minimum(alpha, limit.numpy()[within], out=alpha)
    for strip in strips:
        # As whole words, which is several times as fast as writing every fourth byte.
        words, levels = rgba[within][strip].view("<u4")[..., 0], alpha[strip].astype("<u4")
        words &= 0xFFFFFF
        words *= np.minimum(levels, 1)
        words |= levels << 24
    return rgba


def _box_in_frame(planes: list[Pixels], height: int, width: int) -> Box | None:
    """Box, in a frame's pixels, all that is non-zero once some planes over that frame are enlarged."""
    boxes = [(np.add(box, (-1, -1, 1, 1)) / (plane.shape[::-1] * 2)) for plane in planes if (box := box_of(plane))]
    if not boxes:
        return None
    left, top = np.floor(np.min(boxes, 0)[:2].clip(0, 1) * (width, height)).astype(int).tolist()
    right, bottom = np.ceil(np.max(boxes, 0)[2:].clip(0, 1) * (width, height)).astype(int).tolist()
    return left, top, right, bottom


def _enlarged(plane: Pixels, box: Box, height: int, width: int, resampling: Image.Resampling) -> Pixels:
    """Give a box of a plane that is enlarged to a frame."""
    source = tuple((np.divide(box, (width, height) * 2) * (plane.shape[::-1] * 2)).tolist())
    return np.array(Image.fromarray(plane).resize((box[2] - box[0], box[3] - box[1]), resampling, source))


def _to_levels(alpha: Tensor) -> Tensor:
    return to_bytes((alpha - FAINTEST) / (1 - 2 * FAINTEST))


def _unmix(points: Tensor, places: Tensor, models: Tensor, shape: Tensor) -> Pixels:
    """Turn (P, 4) colours with the refiner's alpha, at (P, 2) places, into the object's own colour and alpha."""
    values, models = points.T.contiguous() / 255, _at(models, places)
    colour, refined, (depth, thin) = values[:3], values[3], _at(shape, places)
    front, back, slopes, (offset, trust) = models[:3], models[3:6], models[6:9], models[9:]
    by_colour = ((slopes * colour).sum(0) + offset).clamp_(0, 1)
    alpha = torch.maximum(torch.lerp(refined, by_colour, trust * depth), refined * thin)
    # Forte and Pitié's estimate: the side's own colour, corrected by what the mix of both leaves unexplained.
    foreground = to_bytes(front + alpha * (colour - torch.lerp(back, front, alpha)))
    return torch.stack([*foreground, _to_levels(alpha)], dim=1).numpy(force=True)


def _clear_islands(alpha: Pixels, clicks: Points) -> None:
    """Clear each separate patch of alpha that has too few nearly opaque pixels, unless it is clicked or the widest."""
    # In a large photo, patches that lie within a few pixels of each other count as one.
    step = max(round(math.sqrt(alpha.size / _LABELLED_PIXELS)), 1)
    marked = Image.fromarray(alpha).point([0] + [255] * 255).reduce(step)
    ids = scipy.ndimage.label(np.asarray(marked), np.ones((3, 3)))[0]
    inside = ((int(y) // step, int(x) // step) for x, y in clicks if 0 <= x < alpha.shape[1] and 0 <= y < len(alpha))
    clicked, smallest = {ids[place] for place in inside}, SMALLEST_ISLAND * np.count_nonzero(alpha)
    for number, place in sorted(enumerate(scipy.ndimage.find_objects(ids), 1), key=lambda item: ids[item[1]].size)[:-1]:
        patch = alpha[tuple(slice(side.start * step, side.stop * step) for side in place)]
        island = (ids[place] == number).repeat(step, 0).repeat(step, 1)[: patch.shape[0], : patch.shape[1]]
        if np.count_nonzero(patch[island] > _NEARLY_OPAQUE) < smallest and number not in clicked:
            patch[island] = 0


def _blockiness(pixels: Tensor) -> Tensor:
    """Compare the small steps at the seams of a JPEG's blocks, wherever those start, with the steps elsewhere."""
    steps = pixels[1, :: max(pixels.shape[1] // 256, 1)].float().diff(dim=1).abs().clamp(max=4).mean(0)
    by_phase = steps[: len(steps) // 8 * 8].view(-1, 8).sum(0) + 1e-6
    return by_phase.max() / by_phase.mean()


def _colour_models(image: Tensor, solid: Tensor, smear: float) -> Tensor:
    """Give (1, 11, h, w): each side's mean colour, a linear function from colour to alpha, and its trust."""
    # About mid grey, float32 loses less of a small covariance.
    centred = image - 0.5
    moments = torch.cat(
        [torch.ones_like(solid), centred, (centred[:, :, None] * centred[:, None]).flatten(1, 2)], dim=1
    )
    means, covariances, cells = [], [], (-(-image.shape[2] // CELL), -(-image.shape[3] // CELL))
    for side in solid, 1 - solid:
        # Pixels near the edge are mixed, so they count only where a part is too thin to have any others.
        purity = 1 - dilate(1 - side, MIXED) + 0.003 * side
        local = _local_mean(resize(moments * purity, cells))[0].permute(1, 2, 0)
        mean = local[..., 1:4]
        means.append(mean + 0.5)
        covariances.append(local[..., 4:].unflatten(-1, (3, 3)) - mean[..., None] * mean[..., None, :])
    front, back = means
    behind = covariances[1]
    hue = smear * (front - back - (front - back) @ numbers(front, _LUMA, 1))
    covariances = [covariance + hue[..., None] * hue[..., None, :] for covariance in covariances]
    # Fisher's direction: the one along which the sides differ most, for how much each varies.
    identity = torch.eye(3, device=image.device)
    direction = solve_3x3(covariances[0] + covariances[1] + 20 * _FLAT * identity, front - back, -1)
    direction = direction / (direction * (front - back)).sum(-1, keepdim=True).clamp(min=_FLAT)
    noise_in_front, noise_behind = (
        NOISE * (direction[..., None, :] @ (c + _FLAT * identity) @ direction[..., None])[..., 0].clamp(min=0).sqrt()
        for c in covariances
    )
    noise = noise_in_front + noise_behind
    variety = behind.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).clamp(min=0).sqrt()
    alike = (front - back).abs().amax(-1, keepdim=True) < 0.01
    trust = _fading_in(noise, *TRUST) * _fading_in(variety, *PLAIN) * ~alike
    span = (1 - noise).clamp(min=1 - TRUST[0])
    slopes = direction / span * (noise < 2 * TRUST[0]) * ~alike
    offset = torch.where(
        slopes.any(-1, keepdim=True), -((direction * back).sum(-1, keepdim=True) + noise_behind) / span, 0.5
    )
    return torch.cat([front, back, slopes, offset, trust], dim=-1).permute(2, 0, 1)[None]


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
