"""Draw random shapes, backdrops and patterns, as (1, C, side, side) in [0, 1]."""

import math
from collections.abc import Callable
from random import Random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from torchsal.ops.resample import resize


def log_uniform(rng: Random, low: float, high: float) -> float:
    """Draw a number whose every order of magnitude is as likely."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def colour(rng: Random) -> Tensor:
    """Draw a (1, 3, 1, 1) colour, which is often a grey."""
    channels = [rng.random() for _ in range(3)] if rng.random() < 0.6 else [rng.random()] * 3
    return torch.tensor(channels).view(1, 3, 1, 1)


def backdrop(rng: Random, side: int) -> Tensor:
    """Draw black, white, or a colour with a little shading and grain."""
    if rng.random() < 0.3:
        return torch.full((1, 3, side, side), float(rng.random() < 0.6))
    shading, grain = _noise(rng, 1, 2, side) * rng.uniform(0, 0.1), _noise(rng, 1, side, side)
    return (colour(rng) + shading + grain * rng.uniform(0, 0.02)).clamp(0, 1)


def shape(rng: Random, side: int) -> Tensor:
    """Draw the mask of a disc, a regular polygon, a lobed blob, or a body with limbs, which teachers tend to lose."""
    mask, kind, radius = Image.new("L", (side, side)), rng.random(), side / 2 - 1
    pen = ImageDraw.Draw(mask)
    if kind < 0.3:
        pen.ellipse((0, 0, side - 1, side - 1), 255)
    elif kind < 0.55:
        pen.ellipse([side * rng.uniform(low, low + 0.25) for low in (0.1, 0.1, 0.6, 0.55)], 255)
        for _ in range(rng.randint(2, 6)):
            angle, joint, width = rng.uniform(0, 2 * np.pi), side / 2 * (1 + 1j), log_uniform(rng, 0.02, 0.09)
            for taper in 1.5, 1:
                end = joint + radius * rng.uniform(0.4, 0.5) * np.exp(1j * rng.gauss(angle, 0.3))
                pen.line([joint.real, joint.imag, end.real, end.imag], 255, round(side * width * taper))
                joint = end
    elif kind < 0.78:
        corners, turn = rng.choice([3, 4, 4, 4, 6, 8]), rng.choice([0, 0, rng.uniform(0, 90)])
        pen.regular_polygon((side / 2, side / 2, radius), corners, turn, 255)
    else:
        angles, reach = np.linspace(0, 2 * np.pi, 200), np.ones(200)
        for lobes in rng.sample(range(2, 10), 3):
            reach += rng.uniform(0, 0.5) / lobes**0.7 * np.sin(lobes * angles + rng.uniform(0, 2 * np.pi))
        points = side / 2 * (1 + 1j) + reach / reach.max() * radius * np.exp(1j * angles)
        pen.polygon([(point.real, point.imag) for point in points], 255)
    return torch.from_numpy(np.array(mask))[None, None] / 255


def pattern(rng: Random, side: int, scenery: Callable[[tuple[int, int]], Tensor]) -> Tensor:
    """Draw a gradient, noise, stripes, a chequerboard, bricks, or mirrored tiles of scenery."""
    kind = rng.choice(["gradient", "noise", "stripes", "stripes", "squares", "bricks", "bricks", "tiles"])
    if kind == "noise":
        noise = _noise(rng, rng.choice([1, 3]), side // rng.choice([1, 2, 4, 8]), side)
        return (colour(rng) + noise * log_uniform(rng, 0.01, 0.4)).clamp(0, 1)
    if kind == "tiles":
        count = rng.randint(2, 6)
        tile = scenery((side // count // 2 + 1,) * 2)
        tile = torch.cat([tile, tile.flip(3)], dim=3)
        return torch.cat([tile, tile.flip(2)], dim=2).repeat(1, 1, count, count)[..., :side, :side]
    y, x = torch.linspace(-1, 1, side)[:, None], torch.linspace(-1, 1, side)
    angle, cycles = rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)]), log_uniform(rng, 2, 20)
    along, across = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
    u, v = along * cycles, across * cycles
    mixes = {
        "gradient": (along + 1.5) / 3 if rng.random() < 0.6 else torch.hypot(x, y) / 1.5,
        "stripes": u % 1 < rng.uniform(0.2, 0.8),
        "squares": (u.floor() + v.floor()) % 2,
        "bricks": (v * 1.5 % 1 < 0.15) | ((u * 0.6 + (v * 1.5).floor() / 2) % 1 < 0.06),
    }
    first, second = colour(rng), colour(rng)
    grain = _noise(rng, 1, side, side) * rng.choice([0, 0.02, 0.05])
    return (first + (second - first) * mixes[kind] + grain).clamp(0, 1)


def _noise(rng: Random, channels: int, cells: int, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    return resize(torch.randn(1, channels, cells, cells, generator=generator), (side, side))
