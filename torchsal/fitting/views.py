"""The photos, their labels and their views, each kept on disk under a name that says what it was made from."""

import bisect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import FileError, OnError
from torchsal.fitting.cache import Cache
from torchsal.fitting.pictures import SIDE, Picture
from torchsal.fitting.tables import Fields, Rows, Table
from torchsal.inference.models import load_predictor
from torchsal.io.images import read_image
from torchsal.io.stamps import code_digest, digest, state_of
from torchsal.methods import Options
from torchsal.methods.learned import LearnedDetector
from torchsal.methods.prior import Prior, digest_of
from torchsal.ops.resample import crop, enclose, resize, to_bytes, window_around
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

VIEW_SIDES = {"dinov2": (280, 210), "dino": (288, 208)}
"""For each family, the network's input for most views, and for those that stand for its fast method."""
LABEL_SIZE = SIDE // 2, SIDE // 2
WINDOWS, SMALL_VIEWS = 0.16, 0.12
"""How many of each there are for each photo."""
ALSO_SMALL = Picture.studio, Picture.sign
"""These pictures are described at the size of the fast method too, whose patches are coarser than their thin parts."""
FEW_PHOTOS = 150
"""A smaller set gets as many views as this, up to `MOST_VIEWS` times its own share."""
MOST_VIEWS = 5
_WHOLE_FRAME, _MIRRORED_FRAME = (0.0, 0.0, 1.0, 1.0), (1.0, 0.0, 0.0, 1.0)


def load_for_views(prior: Prior, weights: str | os.PathLike[str] | None, device: torch.device) -> LearnedDetector:
    """Load the network to train. A method with two passes takes two sizes, as the views need."""
    large, small = VIEW_SIDES[prior.family]
    options = Options(prior=prior, weights=weights, glance_size=large, look_size=small)
    return cast(
        LearnedDetector, load_predictor("dino" if prior.family == "dino" else "dinov2-fine", device, options).network
    )


def cache_key(paths: Sequence[str], network: LearnedDetector, prior: Prior) -> str:
    """Name the photos, and the backbone, layout and code that describe them."""
    code = code_digest("features", "ops", "io", "methods", "fitting")
    tuned = prior.adapters and digest_of(prior.adapters)
    return digest(
        [os.path.exists(path) and state_of(path) for path in paths], network.backbone.digest, prior.layout, tuned, code
    )


class Store:
    """Makes what a fit needs, unless its folder holds it already.

    Args:
        cache: Where the tables go.
        paths: The photos.
        network: Describes the views, on its own device.
        workers: Decode the photos.
        reporter: Shows progress.
        as_pixels: Keep the views as pixels, not as features, which go stale while the backbone is tuned.
    """

    def __init__(
        self,
        cache: Cache,
        paths: Sequence[str],
        network: LearnedDetector,
        workers: Workers,
        reporter: Reporter,
        as_pixels: bool = False,
    ) -> None:
        self.as_pixels = as_pixels
        self.cache, self.paths, self.network, self.workers, self.reporter = cache, paths, network, workers, reporter
        self.device, (self.small_side, self.side) = (
            network.backbone.device,
            sorted(map(int, network.backbone.positions)),
        )
        self.batch_size = 4 if self.device.type == "cpu" else 64
        self.photos = self.table("photos", "", {"readable": ("?", ()), "pixels": ("u1", (3, SIDE, SIDE))})

    def table(self, name: str, source: str, fields: Fields) -> Table:
        """Open the table of that name."""
        return Table(self.cache.path(name, source), fields)

    def read_photos(self, on_error: OnError) -> list[int]:
        """Keep each photo at the network's size, and list those that can be read."""

        def read(index: int) -> Rows:
            try:
                return {"readable": torch.ones(1), "pixels": resize(read_image(self.paths[index])[None], (SIDE, SIDE))}
            except FileError:
                return {"readable": torch.zeros(1)}

        self.photos.fill(len(self.paths), lambda missing: self.workers.map(read, missing), "reading", self.reporter)
        readable = []
        for index, path in enumerate(self.paths):
            try:
                # A table keeps no reasons, so a photo that failed is read again for its own.
                if self.photos.read([index])["readable"]:
                    readable.append(index)
                else:
                    read_image(path)
            except FileError as error:
                on_error(path, error)
        return readable

    def labels(self, source: str, make: Callable[[range], Iterable[Tensor]], action: str) -> Table:
        """Keep a label for each photo, from (B, 1, H, W) values in [0, 1]."""

        def rows(missing: range) -> Iterator[Rows]:
            return ({"label": to_bytes(resize(labels, (SIDE, SIDE)))} for labels in make(missing))

        table = self.table("labels", source, {"label": ("u1", (1, SIDE, SIDE))})
        return table.fill(len(self.paths), rows, action, self.reporter)

    def whole(self) -> Table:
        """Describe every photo as it is. Row i is photo i."""
        return self._views("whole", "", self.side, len(self.paths), lambda index: self._framed(index, _WHOLE_FRAME))

    def small(self, photos: Sequence[int]) -> tuple[Table, list[int]]:
        """Describe some photos mirrored, at the size of the fast method. Also give each row's photo."""
        count = min(_count(SMALL_VIEWS, len(photos)), len(photos))
        chosen = [photos[index * len(photos) // count] for index in range(count)]

        def view(index: int) -> Rows:
            return self._framed(chosen[index], _MIRRORED_FRAME)

        return self._views("small", digest(list(photos)), self.small_side, count, view), chosen

    def windows(self, weights: dict[int, float], labels: Table) -> Table:
        """Describe windows around the objects of photos drawn by weight, as a crop pass or a box gives them."""
        photos, ends = list(weights), list(itertools.accumulate(weights.values()))
        count = _count(WINDOWS, len(photos))

        def view(index: int) -> Rows:
            photo, rng = photos[bisect.bisect(ends, (index + 0.5) / count * ends[-1])], random.Random(index)
            box = enclose((labels.read([photo])["label"] > 127).float())
            window = window_around(box, rng.uniform(0.05, 0.25), rng.uniform(0, 0.05), rng.uniform(0.1, 0.3))
            window = window[:, [2, 1, 0, 3]] if rng.random() < 0.8 else window
            pixels = resize(read_image(self.paths[photo])[None], (2 * SIDE, 2 * SIDE)) / 255
            image = crop(pixels, window, (2 * SIDE, 2 * SIDE))
            return {"image": image, "photo": torch.tensor([photo]), "window": window}

        return self._views("windows", digest(labels.path.name, weights), self.side, count, view)

    def pictures(
        self, photos: Sequence[int], labels: Table, kinds: dict[Callable[[Picture], None], float]
    ) -> list[Table]:
        """Describe composed pictures, which keep their own labels. `kinds` has how many there are for each photo."""

        def view(kind: Callable[[Picture], None], index: int) -> Rows:
            rng = random.Random(f"{kind.__name__} {index}")

            def draw() -> Tensor:
                photo = [rng.choice(photos)]
                return torch.cat([self.photos.read(photo)["pixels"], labels.read(photo)["label"]], dim=1) / 255

            kind(picture := Picture(draw, rng))
            label = to_bytes(F.avg_pool2d(picture.label, 2))
            return {"image": picture.pixels, "label": label, "ids": picture.ids[..., ::2, ::2]}

        own: Fields = dict.fromkeys(("label", "ids"), ("u1", (1, *LABEL_SIZE)))
        source = digest(labels.path.name, list(photos))
        tables = []
        for kind, share in kinds.items():
            name, count = kind.__name__, _count(share, len(photos))
            tables.append(self._views(name, source, self.side, count, partial(view, kind), own))
            if kind in ALSO_SMALL:
                tables.append(self._views(f"small_{name}", source, self.small_side, count, partial(view, kind), own))
        return tables

    def _framed(self, photo: int, window: tuple[float, ...]) -> Rows:
        image = self.photos.read([photo])["pixels"] / 255
        image = image.flip(-1) if window == _MIRRORED_FRAME else image
        return {"image": image, "photo": torch.tensor([photo]), "window": torch.tensor([window])}

    def _views(
        self, name: str, source: str, side: int, count: int, view: Callable[[int], Rows], own: Fields | None = None
    ) -> Table:
        architecture, (blocks, cues) = self.network.backbone.architecture, self.network.head.inputs
        nodes, width = (side // architecture.patch) ** 2, architecture.width
        fields: Fields = {
            "features": ("i1", (nodes, blocks, width)),
            "offset": ("f4", (1, blocks, width)),
            "step": ("f4", (1, blocks, width)),
            "cues": ("f2", (nodes, cues)),
        }
        if self.as_pixels:
            fields, source = {"image": ("u1", (3, side, side))}, f"pixels {source}"
        fields |= own or {"photo": ("i4", ()), "window": ("f4", (4,))}

        def rows(missing: range) -> Iterator[Rows]:
            made = self.workers.map(view, missing, self.batch_size)
            while views := list(itertools.islice(made, self.batch_size)):
                batch = {name: torch.cat([row[name] for row in views]) for name in views[0]}
                images = resize(batch.pop("image").to(self.device), (side, side))
                yield batch | ({"image": to_bytes(images)} if self.as_pixels else self._described(images))

        action = f"describing {name.replace('_', ' ')}"
        return self.table(name, source, fields).fill(count, rows, action, self.reporter)

    def _described(self, images: Tensor) -> Rows:
        tokens, cues = self.network.describe(images)
        # Eight bits for each channel's own range halve the disk and lose nothing that shows.
        centred = tokens - (offset := tokens.mean(1, keepdim=True))
        step = centred.abs().amax(1, keepdim=True).clamp(min=1e-6) / 127
        return {"features": centred.div_(step).round_().to(torch.int8), "offset": offset, "step": step, "cues": cues}

    def tokens(self, view: Rows) -> Tensor:
        """Give the (B, N, blocks, C) tokens of some views."""
        if self.as_pixels:
            return self.network.describe(view["image"].to(self.device) / 255)[0]
        return (view["features"] * view["step"] + view["offset"]).to(self.device)

    def grid_side(self, table: Table) -> int:
        """Give the number of patches along a side of a table's views."""
        if self.as_pixels:
            return table.dtype["image"].shape[-1] // self.network.backbone.architecture.patch
        return math.isqrt(table.dtype["cues"].shape[0])


def _count(share: float, photos: int) -> int:
    return max(round(share * max(photos, min(FEW_PHOTOS, MOST_VIEWS * photos))), 1)
