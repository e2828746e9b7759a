"""Compose, from labelled photos, the kinds of picture that photos of one large object do not cover."""

import math
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.fitting import drawing
from torchsal.ops.resample import resize

SIDE = 280
_TRIES = 30


class Picture:
    """A picture being composed. Each method named in `KINDS` fills it in its own way.

    Args:
        draw: Gives a random photo with its label, as (1, 4, SIDE, SIDE) in [0, 1].
        rng: The source of randomness.
    """

    def __init__(self, draw: Callable[[], Tensor], rng: random.Random) -> None:
        self.draw, self.rng = draw, rng
        self.pixels, self.label = torch.zeros(1, 3, SIDE, SIDE), torch.zeros(1, 1, SIDE, SIDE)
        self.ids = torch.zeros(1, 1, SIDE, SIDE, dtype=torch.uint8)
        """A number for each pasted object. Where there is none, separate regions of the label count as objects."""

    def small_objects(self) -> None:
        """Up to three small objects in a scene, which is then no object itself."""
        self.pixels = self.background()
        for _ in range(self.rng.choice([1, 1, 1, 2, 2, 3])):
            self.paste(self.cut_object(), drawing.log_uniform(self.rng, 0.003, 0.07))

    def touching(self) -> None:
        """Objects that overlap a little, which only a click parts."""
        self.pixels = self.background() if self.rng.random() < 0.7 else drawing.backdrop(self.rng, SIDE)
        area, cut = drawing.log_uniform(self.rng, 0.02, 0.14), self.cut_thing()
        count, step = self.rng.choice([2, 2, 3]), math.sqrt(area) * self.rng.uniform(0.75, 1.1)
        for index in range(count):
            place = self.rng.gauss(0.5, step / 4), 0.5 + (index - (count - 1) / 2) * step
            self.paste(cut if self.rng.random() < 0.4 else self.cut_thing(), area, place)

    def cut_off(self) -> None:
        """A thing that the frame cuts, alone or beside a whole one."""
        rng, plain = self.rng, self.rng.random() < 0.6
        self.pixels = drawing.backdrop(rng, SIDE) if plain else self.background()
        side, area = rng.choice([0, 1]), drawing.log_uniform(rng, 0.03, 0.2)
        if rng.random() < 0.7:
            self.paste(self.cut_thing(), area * rng.uniform(0.5, 1.5), (rng.random(), 0.25 + side / 2))
        cut = self.cut_thing()
        shown = cut[..., : math.ceil(cut.shape[3] * rng.uniform(0.6, 0.95))]
        self.paste(shown.flip(-1) if side else shown, area, (rng.random(), 1 - side))

    def scenery(self) -> None:
        """A scene with no object."""
        self.pixels = self.background()

    def pattern(self) -> None:
        """A gradient, noise or a regular pattern, with no object."""
        self.pixels = drawing.pattern(self.rng, SIDE, self.background)

    def studio(self) -> None:
        """One thing of any size, or rows of them, on a plain backdrop; sometimes as a silhouette."""
        self.pixels, cut, uniform = drawing.backdrop(self.rng, SIDE), self.cut_thing(), self.rng.uniform
        if self.rng.random() < 0.25:
            cut[:, :3] = uniform(0.7, 1) if self.pixels.mean() < 0.5 else uniform(0, 0.2)
        if self.rng.random() < 0.6:
            self.paste(cut, uniform(0.02, 0.8))
            return
        rows, columns = self.rng.randint(1, 6), self.rng.randint(2, 6)
        area = uniform(0.25, 0.5) / max(rows, columns) ** 2
        for row in range(rows):
            for column in range(columns):
                place = (row + uniform(0.4, 0.6)) / rows, (column + uniform(0.4, 0.6)) / columns
                self.paste(cut, area * uniform(0.6, 1.1), place)

    def sign(self) -> None:
        """A plain shape in a scene, which stands out without being any known kind of thing."""
        self.pixels = self.background()
        self.paste(self.cut_shape(), drawing.log_uniform(self.rng, 0.004, 0.4))

    def far_away(self) -> None:
        """A whole photo, small, among other scenery."""
        self.pixels, side = self.mosaic(self.background), int(SIDE * self.rng.uniform(0.35, 0.7))
        photo, top, left = resize(self.draw(), (side, side)), *(self.rng.randint(0, SIDE - side) for _ in range(2))
        ramp = (torch.minimum(torch.arange(side), torch.arange(side).flip(0)) / (0.08 * side)).clamp(max=1)
        region = ..., slice(top, top + side), slice(left, left + side)
        self.pixels[region] = self.pixels[region].lerp(photo[:, :3], torch.maximum(ramp * ramp[:, None], photo[:, 3:]))
        self.label[region] = photo[:, 3:]

    def several(self) -> None:
        """Four tiles, about half of them whole photos with their objects."""

        def tile(size: tuple[int, int]) -> Tensor:
            whole = self.rng.random() < 0.55
            return resize(self.draw(), size) if whole else F.pad(self.background(size), (0, 0, 0, 0, 0, 1))

        self.pixels, self.label = self.mosaic(tile).split([3, 1], dim=1)

    def mosaic(self, tile: Callable[[tuple[int, int]], Tensor]) -> Tensor:
        """Join four tiles of uneven sizes."""
        y, x = (int(SIDE * self.rng.uniform(0.35, 0.65)) for _ in range(2))
        return torch.cat([torch.cat([tile((h, w)) for w in (x, SIDE - x)], dim=3) for h in (y, SIDE - y)], dim=2)

    def background(self, size: tuple[int, int] = (SIDE, SIDE)) -> Tensor:
        """Take a large part of some photo that avoids its objects."""
        for _ in range(_TRIES):
            photo = self.draw()
            for share in torch.linspace(0.9, 0.35, 40).tolist():
                height, width = (int(SIDE * min(1, share * self.rng.uniform(0.8, 1.25))) for _ in range(2))
                top, left = self.rng.randint(0, SIDE - height), self.rng.randint(0, SIDE - width)
                part = photo[..., top : top + height, left : left + width]
                if part[:, 3].mean() < 0.005:
                    return resize(part[:, :3].contiguous(), size)
        return resize(drawing.backdrop(self.rng, SIDE), size)

    def cut_object(self) -> Tensor:
        """Cut out a compact object that its photo shows whole, as (1, 4, h, w)."""
        for _ in range(_TRIES):
            photo = self.draw()
            mask = photo[0, 3] > 0.5
            if not 0.04 < mask.float().mean() < 0.45 or mask[0].any() or mask[:, [0, -1]].any() or mask[-1].sum() > 14:
                continue
            rows, columns = mask.any(1).nonzero(), mask.any(0).nonzero()
            cut = photo[..., rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            if cut[:, 3].mean() > 0.3:
                return cut.flip(-1) if self.rng.random() < 0.5 else cut.clone()
        return self.cut_shape()

    def cut_shape(self) -> Tensor:
        """Fill a drawn shape with scenery, a colour or a mix of both."""
        fill = torch.lerp(self.background(), drawing.colour(self.rng), self.rng.choice([0, 0.5, 0.9]))
        return torch.cat([fill, drawing.shape(self.rng, SIDE)], dim=1)

    def cut_thing(self) -> Tensor:
        """Give an object or a shape."""
        return self.cut_object() if self.rng.random() < 0.5 else self.cut_shape()

    def paste(self, cut: Tensor, area: float, centre: tuple[float, float] | None = None) -> None:
        """Lay a cut on the picture so that it covers a share of it, at a random place or at (y, x) as fractions."""
        scale, stretch = math.sqrt(area * SIDE**2 / float(cut[:, 3].sum())), self.rng.uniform(0.8, 1.1)
        sides = cut.shape[2] * scale / stretch, cut.shape[3] * scale * stretch
        height, width = (max(int(side * min(1, SIDE / max(sides))), 3) for side in sides)
        cut = resize(cut.contiguous(), (height, width))
        top, left = (
            int((SIDE - side) * self.rng.betavariate(2, 2))
            if centre is None
            else min(max(int(centre[axis] * SIDE - side / 2), 0), SIDE - side)
            for axis, side in enumerate((height, width))
        )
        region = ..., slice(top, top + height), slice(left, left + width)
        self.pixels[region] = self.pixels[region].lerp(cut[:, :3], cut[:, 3:])
        self.label[region] = torch.maximum(self.label[region], cut[:, 3:])
        self.ids[region] = self.ids[region].masked_fill(cut[:, 3:] > 0.5, int(self.ids.max()) + 1)


KINDS: dict[Callable[[Picture], None], float] = {
    Picture.small_objects: 0.09,
    Picture.touching: 0.025,
    Picture.cut_off: 0.025,
    Picture.scenery: 0.008,
    Picture.pattern: 0.02,
    Picture.studio: 0.06,
    Picture.sign: 0.025,
    Picture.far_away: 0.04,
    Picture.several: 0.025,
}
"""How many pictures of each kind there are for each photo."""
PLAIN_KINDS: dict[Callable[[Picture], None], float] = {Picture.several: 0.25, Picture.pattern: 0.05}
"""The same for a head that sees each patch alone. Drawn shapes would teach it that any colour is an object."""
