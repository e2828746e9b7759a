"""Draw random shapes, backdrops and patterns, as (1, C, side, side) in [0, 1]."""

import math
from collections.abc import Callable
from random import Random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from torchsal.ops.resample import resize


def log_uniform(chance: Random, low: float, high: float) -> float:
    """Draw a number whose every order of magnitude is as likely."""
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def colour(chance: Random) -> Tensor:
    """Draw a (1, 3, 1, 1) colour, which is often a grey."""
    channels = [chance.random() for _ in range(3)] if chance.random() < 0.6 else [chance.random()] * 3
    return torch.tensor(channels).view(1, 3, 1, 1)


def backdrop(chance: Random, side: int) -> Tensor:
    """Draw black, white, or a colour with a little shading and grain."""
    if chance.random() < 0.3:
        return torch.full((1, 3, side, side), float(chance.random() < 0.6))
    shading, grain = _noise(chance, 1, 2, side) * chance.uniform(0, 0.1), _noise(chance, 1, side, side)
    return (colour(chance) + shading + grain * chance.uniform(0, 0.02)).clamp(0, 1)


def shape(chance: Random, side: int) -> Tensor:
    """Draw the mask of a disc, a regular polygon, a lobed blob, or a body with limbs, which teachers tend to lose."""
    mask, kind, radius = Image.new("L", (side, side)), chance.random(), side / 2 - 1
    pen = ImageDraw.Draw(mask)
    if kind < 0.3:
        pen.ellipse((0, 0, side - 1, side - 1), 255)
    elif kind < 0.55:
        pen.ellipse([side * chance.uniform(low, low + 0.25) for low in (0.1, 0.1, 0.6, 0.55)], 255)
        for _ in range(chance.randint(2, 6)):
            angle, joint, width = chance.uniform(0, 2 * np.pi), side / 2 * (1 + 1j), log_uniform(chance, 0.02, 0.09)
            for taper in 1.5, 1:
                end = joint + radius * chance.uniform(0.4, 0.5) * np.exp(1j * chance.gauss(angle, 0.3))
                pen.line([joint.real, joint.imag, end.real, end.imag], 255, round(side * width * taper))
                joint = end
    elif kind < 0.78:
        corners, turn = chance.choice([3, 4, 4, 4, 6, 8]), chance.choice([0, 0, chance.uniform(0, 90)])
        pen.regular_polygon((side / 2, side / 2, radius), corners, turn, 255)
    else:
        angles, reach = np.linspace(0, 2 * np.pi, 200), np.ones(200)
        for lobes in chance.sample(range(2, 10), 3):
            reach += chance.uniform(0, 0.5) / lobes**0.7 * np.sin(lobes * angles + chance.uniform(0, 2 * np.pi))
        points = side / 2 * (1 + 1j) + reach / reach.max() * radius * np.exp(1j * angles)
        pen.polygon([(point.real, point.imag) for point in points], 255)
    return torch.from_numpy(np.array(mask))[None, None] / 255


def pattern(chance: Random, side: int, scenery: Callable[[tuple[int, int]], Tensor]) -> Tensor:
    """Draw a gradient, noise, stripes, a chequerboard, bricks, or mirrored tiles of scenery."""
    kind = chance.choice(["gradient", "noise", "stripes", "stripes", "squares", "bricks", "bricks", "tiles"])
    if kind == "noise":
        noise = _noise(chance, chance.choice([1, 3]), side // chance.choice([1, 2, 4, 8]), side)
        return (colour(chance) + noise * log_uniform(chance, 0.01, 0.4)).clamp(0, 1)
    if kind == "tiles":
        count = chance.randint(2, 6)
        tile = scenery((side // count // 2 + 1,) * 2)
        tile = torch.cat([tile, tile.flip(3)], dim=3)
        return torch.cat([tile, tile.flip(2)], dim=2).repeat(1, 1, count, count)[..., :side, :side]
    y, x = torch.linspace(-1, 1, side)[:, None], torch.linspace(-1, 1, side)
    angle, cycles = chance.choice([0, math.pi / 2, chance.uniform(0, math.pi)]), log_uniform(chance, 2, 20)
    along, across = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
    u, v = along * cycles, across * cycles
    mixes = {
        "gradient": (along + 1.5) / 3 if chance.random() < 0.6 else torch.hypot(x, y) / 1.5,
        "stripes": u % 1 < chance.uniform(0.2, 0.8),
        "squares": (u.floor() + v.floor()) % 2,
        "bricks": (v * 1.5 % 1 < 0.15) | ((u * 0.6 + (v * 1.5).floor() / 2) % 1 < 0.06),
    }
    first, second = colour(chance), colour(chance)
    grain = _noise(chance, 1, side, side) * chance.choice([0, 0.02, 0.05])
    return (first + (second - first) * mixes[kind] + grain).clamp(0, 1)


def _noise(chance: Random, channels: int, cells: int, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    return resize(torch.randn(1, channels, cells, cells, generator=generator), (side, side))
