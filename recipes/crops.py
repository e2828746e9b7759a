"""Batches for the refiner: crops with their true alpha, and logits that are as wrong as those that it will get."""

import collections
import io
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from recipes.outlines import Outline
from torchsal.fitting.drawing import log_uniform
from torchsal.methods.dinov2.refiner import MAX_LOGIT

SIDE = 96
LATER_SHARE = 0.55
"""This share of the drawn crops stands for later passes, on larger photos."""
ECHO_DELAY = 50
CELL = 5
"""The head gives one logit for about this many pixels along a side."""


class Crops(NamedTuple):
    images: Tensor
    logits: Tensor
    later_pass: Tensor
    alpha: Tensor
    weight: Tensor
    """How much each pixel's alpha is to be trusted."""


def drawn_crops(photos, count, rng):
    """Fill drawn outlines with parts of (N, 3, H, W) uint8 photos. No mask is involved."""
    later = torch.tensor([rng.random() < LATER_SHARE for _ in range(count)])
    zooms = [log_uniform(rng, 1, 3) if is_later else 1 for is_later in later]
    alpha = torch.from_numpy(np.stack([Outline(rng, SIDE, zoom).alpha() for zoom in zooms]))[:, None] / 255
    alpha = torch.where(sometimes(count, 0.15), 1 - alpha, alpha)
    foreground, background = (layer(photos, zooms, rng) for _ in range(2))

    # Real objects have parts, and lie beside other things, so most edges near an outline are not the outline.
    parts = alpha.roll(1, 0)
    foreground = foreground.lerp(foreground.roll(2, 0), parts * sometimes(count, 0.5))
    background = background.lerp(background.roll(3, 0), parts.flip(-1) * sometimes(count, 0.35))
    camouflage = between(count, 0.3, 1) * sometimes(count, 0.35)
    foreground = foreground + camouflage * (blur(background, 10) - blur(foreground, 10))
    # Shading or light at the rim, and a shadow beside it.
    rim = (2 - 2 * blur(alpha, between(count, 0.7, 5))).clamp(0, 1) * sometimes(count, 0.5) * between(count, 0, 0.9)
    foreground = foreground.lerp(sometimes(count, 0.25).float().expand_as(foreground), rim)
    shadow = blur(alpha, between(count, 1, 7)).roll((rng.randint(-8, 8), rng.randint(-8, 8)), (2, 3))
    background = background * (1 - shadow * sometimes(count, 0.35) * between(count, 0.2, 0.9))
    images = through_a_camera(background.lerp(foreground.clamp(0, 1), alpha), rng)
    later = later.view(-1, 1, 1, 1)
    return Crops(
        images,
        torch.where(later, like_its_own(alpha), like_the_heads(alpha)),
        later.float(),
        alpha,
        torch.ones_like(alpha),
    )


def real_crops(photos, masks, logits, count, rng):
    """Crop photos at their outlines, and where the head is in doubt.

    With no masks, the head's own verdict serves, away from its outline. That teaches only to keep a region whole.
    """
    rows = []
    for index in rng.choices(range(len(photos)), k=count):
        coarse = F.interpolate(logits[index, None], photos.shape[2:], mode="bilinear")
        truth = (coarse > 0).float() if masks is None else masks[index, None] / 255
        planes = torch.cat([photos[index, None] / 255, coarse, truth], dim=1)
        share = F.avg_pool2d(planes[:, 4:], 8)[0, 0]
        probs = F.avg_pool2d(coarse, 8)[0, 0].sigmoid()
        place = int(torch.multinomial((share * (1 - share) + probs * (1 - probs) + 1e-6).flatten(), 1))
        size = [round(SIDE * log_uniform(rng, 0.75, 1.25)) for _ in range(2)]
        top, left = (
            min(max(8 * cell - round(side * rng.uniform(0.25, 0.75)), 0), photos.shape[2] - side)
            for cell, side in zip(divmod(place, len(share)), size, strict=True)
        )
        part = planes[..., top : top + size[0], left : left + size[1]]
        part = F.interpolate(part, (SIDE, SIDE), mode="bicubic")
        rows.append(part.flip(-1) if rng.random() < 0.5 else part)
    images, coarse, alpha = torch.cat(rows).split([3, 1, 1], dim=1)
    alpha, weight = alpha.clamp(0, 1), torch.ones_like(alpha)
    if masks is None:
        alpha = (blur(coarse.clamp(-2, 2), 3) > 0).float()
        weight = ((blur(alpha, 4) - 0.5).abs() * 10 - 4).clamp(0, 1) * ((coarse > 0) == (alpha > 0))
    # The head has seen these photos, so its logits are made worse.
    coarse = warp(coarse, between(count, 0, 1.5)) * doubt(count, 0.3) + noise(count, 4) * between(count, 0, 0.7)
    images = (images * between(count, 0.8, 1.2)).clamp(0, 1)
    return Crops(images, coarse, torch.zeros(count, 1, 1, 1), alpha, weight)


def like_the_heads(alpha):
    """Shift, blur and bias the truth, and let the head be in doubt here and there."""
    count = len(alpha)
    logits = blur(warp(alpha, between(count, 0.3, 4)), between(count, 2, 7)).clamp(2e-3, 1 - 2e-3).logit()
    # It may doubt a whole object, or the whole of what lies beside one.
    doubts = [torch.where(sometimes(count, share), between(count, 0.1, 0.6), 1) for share in (0.3, 0.15)]
    logits = logits * between(count, 1, 2.6) * doubt(count, 0.3) * torch.where(logits > 0, *doubts)
    logits = F.avg_pool2d(
        logits + between(count, -0.5, 0.8) + noise(count, 6) * between(count, 0, 0.9), CELL, ceil_mode=True
    )
    return F.interpolate(logits, (SIDE, SIDE), mode="bilinear")


def like_its_own(alpha):
    """Give what an earlier pass, at a half to a third of the size, would have found."""
    count = len(alpha)
    # It draws a soft or furry edge too hard, so softness has to be read from the photo.
    hardened = ((blur(alpha, between(count, 0.3, 2)) - between(count, 0.3, 0.7)) * 8 + 0.5).clamp(0, 1)
    alpha = torch.where(sometimes(count, 0.7), hardened, alpha)
    logits = blur(warp(alpha, between(count, 0, 1.6)), between(count, 0.7, 2.8)).clamp(1e-3, 1 - 1e-3).logit()
    logits = logits * between(count, 0.8, 2) * doubt(count, 0.25) + noise(count, 12) * between(count, 0, 0.6)
    small = F.interpolate(logits.clamp(-MAX_LOGIT, MAX_LOGIT), (SIDE * 3 // 7,) * 2, mode="bilinear")
    return F.interpolate(small, (SIDE, SIDE), mode="bilinear")


def layer(photos, zooms, rng):
    """Take a part of a photo for each crop. Some are washed out, as a studio's backdrop or a painted surface is."""
    parts = []
    for zoom in zooms:
        side = min(round(SIDE / zoom ** rng.random() * log_uniform(rng, 0.6, 1.5)), photos.shape[2])
        top, left = (rng.randint(0, photos.shape[2] - side) for _ in range(2))
        part = photos[rng.randrange(len(photos)), None, :, top : top + side, left : left + side]
        parts.append(F.interpolate(part, (SIDE, SIDE), mode="bicubic", antialias=True))
    count = len(zooms)
    plain = torch.where(sometimes(count, 0.5), torch.rand(count, 3, 1, 1), between(count, -0.2, 1.6).clamp(0, 1))
    return (torch.cat(parts) / 255).lerp(plain, sometimes(count, 0.25) * between(count, 0.6, 1.2).clamp(max=1))


def through_a_camera(images, rng):
    """Add sharpening, grain and JPEG's artefacts."""
    count = len(images)
    images = images + (images - blur(images, 1.2)) * sometimes(count, 0.3) * between(count, 0, 1.2)
    images = images + torch.randn(count, 1, SIDE, SIDE) * sometimes(count, 0.4) * between(count, 0, 0.02)
    sheet = (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).flatten(0, 1)
    Image.fromarray(sheet.numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=rng.randint(55, 98))
    coded = torch.from_numpy(np.array(Image.open(jpeg))).unflatten(0, (count, SIDE)).permute(0, 3, 1, 2) / 255
    return torch.where(sometimes(count, 0.65), coded, images.clamp(0, 1)).contiguous()


def blur(planes, sigma):
    """Blur each crop by its own sigma, as two matrix products."""
    steps = torch.arange(SIDE)
    weights = ((steps[:, None] - steps) / sigma).square().clamp(max=40).mul(-0.5).softmax(-1)
    return weights @ planes @ weights.mT


def warp(planes, pixels):
    count = len(planes)
    grid = F.affine_grid(torch.eye(2, 3).expand(count, -1, -1), [count, 1, SIDE, SIDE], align_corners=False)
    shifts = torch.cat([noise(count, 5), noise(count, 5)], dim=1) * pixels * 2 / SIDE
    return F.grid_sample(planes, grid + shifts.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def doubt(count, share):
    return 1 - sometimes(count, share) * between(count, 0.3, 0.85) * (2 * noise(count, 4)).sigmoid()


def noise(count, cells):
    return F.interpolate(torch.randn(count, 1, cells, cells), (SIDE, SIDE), mode="bilinear")


def between(count, low, high):
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def sometimes(count, share):
    return between(count, 0, 1) < share


def with_echoes(source):
    """Drawing costs more than learning, so show each batch a second time: later, turned, and in other colours."""
    waiting = collections.deque(maxlen=ECHO_DELAY)

    def batch(rng):
        waiting.append(source(rng))
        images, *others = waiting[0]
        echo = images.flip(1).mT, *(planes.mT for planes in others)
        return Crops(*map(torch.cat, zip(waiting[-1], echo, strict=True)))

    return batch
