"""Take a map's outline to a photo's own resolution, by running the refiner on the tiles along it."""

import math

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchsal.inference.hints import Points
from torchsal.inference.objects import separate
from torchsal.methods.dinov2.refiner import MAX_LOGIT, Refiner
from torchsal.ops.refine import dilate
from torchsal.ops.resample import resize

MAP_PIXELS = 800**2
"""A map holds no finer detail than this."""
MOST_PIXELS = 2400**2
"""Few lenses draw an edge more sharply than this, so a larger photo's alpha is enlarged from here."""
BAND = 0.012
"""As a share of the map's side: how far from its outline alpha may be partial. Elsewhere, doubt leaves no ghost."""
PINHOLE = 0.0001
"""A hole of less than this share of the object's area is taken for noise."""
TILE, HALO = 96, 16
"""The refiner sees this much more than each tile, so that they meet without a seam."""
_SURE = 4.0
"""A tile whose logits all lie beyond this, on one side, has no outline in it."""
_TILES_AT_ONCE = {"cpu": 8}


def alpha_logits(refiner: Refiner, pixels: Tensor, levels: Image.Image, threshold: float, clicks: Points) -> Tensor:
    """Give (1, 1, h, w) logits of alpha on the refiner's device, over the whole frame, with no specks.

    Args:
        refiner: On any device.
        pixels: A photo's.
        levels: The map, whose outline is nearly right.
        threshold: Where the object's edge lies in the map.
        clicks: What they are on is kept, however small.
    """
    device, frame = refiner.out.weight.device, (levels.height, levels.width)
    shrunk = np.array(levels.resize(_within(frame, MAP_PIXELS)[::-1], Image.Resampling.BILINEAR, reducing_gap=2))
    scale, floor = shrunk.shape[1] / levels.width, 1 / (1 + math.exp(MAX_LOGIT))
    solid = _solid(shrunk > threshold * 255, tuple((x * scale, y * scale) for x, y in clicks)).to(device).float()
    small = torch.from_numpy(shrunk).to(device)[None, None] / 255
    logits = small.logit(floor) - float(torch.tensor(threshold, device="cpu").logit(0.01))
    logits = torch.where(solid == (small > threshold), logits, (2 * solid - 1) * MAX_LOGIT)
    band = math.ceil(BAND * math.sqrt(small.numel()))
    logits = logits.where(dilate(solid, band) > 0, -MAX_LOGIT).where(dilate(1 - solid, band) > 0, MAX_LOGIT)
    size = _within(frame, MOST_PIXELS)
    return _refine_tiles(refiner, resize(pixels[None], size).to(device)[:, :3], resize(logits, size))


def _solid(mask: np.ndarray, clicks: Points) -> Tensor:
    """Give a mask without its specks and pinholes, as (1, 1, h, w) bool."""
    solid = np.zeros_like(mask)
    for place, region in separate(mask, clicks, max(mask.shape)):
        solid[place] |= region
    holes = scipy.ndimage.label(~solid)[0]
    return torch.from_numpy(solid | (np.bincount(holes.ravel()) < PINHOLE * solid.sum())[holes])[None, None]


def _refine_tiles(refiner: Refiner, pixels: Tensor, logits: Tensor) -> Tensor:
    height, width = logits.shape[2:]
    padding = HALO, HALO + -width % TILE, HALO, HALO + -height % TILE
    pixels, logits = (F.pad(planes, padding, mode="replicate") for planes in (pixels, logits))
    refined = logits[..., HALO:-HALO, HALO:-HALO].clone()
    tiles = refined[0, 0].unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE)).transpose(1, 2)
    places = ((tiles.amax((2, 3)) > -_SURE) & (tiles.amin((2, 3)) < _SURE)).nonzero()
    windows = [
        planes[0].unfold(1, TILE + 2 * HALO, TILE).unfold(2, TILE + 2 * HALO, TILE) for planes in (pixels, logits)
    ]
    for batch in places.split(_TILES_AT_ONCE.get(logits.device.type, 256)) if len(places) else ():
        rows, columns = batch.T
        images, coarse = (planes[:, rows, columns].transpose(0, 1) for planes in windows)
        tiles[rows, columns] = refiner(images / 255, coarse, later_pass=True)[:, 0, HALO:-HALO, HALO:-HALO]
    return refined[..., :height, :width]


def _within(size: tuple[int, int], pixels: int) -> tuple[int, int]:
    scale = min(math.sqrt(pixels / math.prod(size)), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
