"""The photos, their labels and their views, each kept on disk under a name that says what it was made from."""

import bisect
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import FileError, OnError
from torchsal.features.colour import stretch_contrast
from torchsal.features.dino import DinoV2Tokens
from torchsal.features.vit import DINOV2
from torchsal.fitting.cache import Cache
from torchsal.fitting.dinov2.pictures import KINDS, SIDE, Picture
from torchsal.fitting.dinov2.tables import Fields, Rows, Table, joined
from torchsal.io.images import read_image
from torchsal.io.stamps import code_digest, digest, state_of
from torchsal.methods.dinov2 import patches
from torchsal.methods.dinov2.method import FastDinoV2Settings
from torchsal.methods.dinov2.patches import BLOCKS, CUES, describe
from torchsal.ops.resample import crop, enclose, resize, to_bytes, window_around
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

SMALL_SIDE = FastDinoV2Settings.glance_size
LABEL_SIZE = SIDE // 2, SIDE // 2
WINDOWS, SMALL_VIEWS = 0.16, 0.12
"""How many of each there are for each photo."""
ALSO_SMALL = Picture.studio, Picture.sign
"""These pictures are described at the size of `dinov2-fast` too, whose patches are coarser than their thin parts."""
FEW_PHOTOS = 150
"""A smaller set gets as many views as this, up to `MOST_VIEWS` times its own share."""
MOST_VIEWS = 5
_WHOLE_FRAME, _MIRRORED_FRAME = (0.0, 0.0, 1.0, 1.0), (1.0, 0.0, 0.0, 1.0)


def cache_key(paths: Sequence[str], network: DinoV2Tokens) -> str:
    """Name the photos, and the network, constants and code that describe them."""
    constants = {name: value for name, value in vars(patches).items() if name.isupper()}
    code = code_digest("features", "ops", "io", "methods/dinov2", "fitting/dinov2")
    return digest([os.path.exists(path) and state_of(path) for path in paths], network.digest, constants, code)


class Store:
    """Makes what a fit needs, unless its folder holds it already.

    Args:
        cache: Where the tables go.
        paths: The photos.
        network: Describes the views, on its own device.
        workers: Decode the photos.
        reporter: Shows progress.
    """

    def __init__(
        self, cache: Cache, paths: Sequence[str], network: DinoV2Tokens, workers: Workers, reporter: Reporter
    ) -> None:
        self.cache, self.paths, self.network, self.workers, self.reporter = cache, paths, network, workers, reporter
        self.batch_size = 4 if network.device.type == "cpu" else 64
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
        return self._views("whole", "", SIDE, len(self.paths), lambda index: self._framed(index, _WHOLE_FRAME, SIDE))

    def small(self, photos: Sequence[int]) -> tuple[Table, list[int]]:
        """Describe some photos mirrored, at the size of `dinov2-fast`. Also give each row's photo."""
        count = min(_count(SMALL_VIEWS, len(photos)), len(photos))
        chosen = [photos[index * len(photos) // count] for index in range(count)]

        def view(index: int) -> Rows:
            return self._framed(chosen[index], _MIRRORED_FRAME, SMALL_SIDE)

        return self._views("small", digest(list(photos)), SMALL_SIDE, count, view), chosen

    def windows(self, weights: dict[int, float], labels: Table) -> Table:
        """Describe windows around the objects of photos drawn by weight, as a second look or a box gives them."""
        photos, ends = list(weights), list(itertools.accumulate(weights.values()))
        count = _count(WINDOWS, len(photos))

        def view(index: int) -> Rows:
            photo, chance = photos[bisect.bisect(ends, (index + 0.5) / count * ends[-1])], random.Random(index)
            box = enclose((labels.read([photo])["label"] > 127).float())
            window = window_around(box, chance.uniform(0.05, 0.25), chance.uniform(0, 0.05), chance.uniform(0.1, 0.3))
            window = window[:, [2, 1, 0, 3]] if chance.random() < 0.8 else window
            pixels = resize(read_image(self.paths[photo])[None], (2 * SIDE, 2 * SIDE)) / 255
            image = resize(crop(pixels, window, (2 * SIDE, 2 * SIDE)), (SIDE, SIDE))
            return {"image": image, "photo": torch.tensor([photo]), "window": window}

        return self._views("windows", digest(labels.path.name, weights), SIDE, count, view)

    def pictures(self, photos: Sequence[int], labels: Table, amount: float) -> list[Table]:
        """Describe composed pictures of every kind, which keep their own labels. `amount` scales their number."""

        def view(kind: Callable[[Picture], None], side: int, index: int) -> Rows:
            chance = random.Random(f"{kind.__name__} {index}")

            def draw() -> Tensor:
                photo = [chance.choice(photos)]
                return torch.cat([self.photos.read(photo)["pixels"], labels.read(photo)["label"]], dim=1) / 255

            kind(picture := Picture(draw, chance))
            label = to_bytes(F.avg_pool2d(picture.label, 2))
            return {"image": resize(picture.pixels, (side, side)), "label": label, "ids": picture.ids[..., ::2, ::2]}

        own: Fields = dict.fromkeys(("label", "ids"), ("u1", (1, *LABEL_SIZE)))
        source = digest(labels.path.name, list(photos))
        tables = []
        for kind, share in KINDS.items():
            name, count = kind.__name__, _count(share * amount, len(photos))
            tables.append(self._views(name, source, SIDE, count, partial(view, kind, SIDE), own))
            if kind in ALSO_SMALL:
                small = partial(view, kind, SMALL_SIDE)
                tables.append(self._views(f"small_{name}", source, SMALL_SIDE, count, small, own))
        return tables

    def _framed(self, photo: int, window: tuple[float, ...], side: int) -> Rows:
        image = resize(self.photos.read([photo])["pixels"] / 255, (side, side))
        image = image.flip(-1) if window == _MIRRORED_FRAME else image
        return {"image": image, "photo": torch.tensor([photo]), "window": torch.tensor([window])}

    def _views(
        self, name: str, source: str, side: int, count: int, view: Callable[[int], Rows], own: Fields | None = None
    ) -> Table:
        nodes, channels = (side // DINOV2.patch) ** 2, (len(BLOCKS), DINOV2.width)
        fields: Fields = {
            "features": ("i1", (nodes, *channels)),
            "offset": ("f4", (1, *channels)),
            "step": ("f4", (1, *channels)),
            "cues": ("f2", (nodes, CUES)),
            "pixels": ("u1", (3, side // 2, side // 2)),
        }
        fields |= own or {"photo": ("i4", ()), "window": ("f4", (4,))}

        def rows(missing: range) -> Iterator[Rows]:
            for batch in joined(self.workers.map(view, missing, self.batch_size), self.batch_size):
                images = stretch_contrast(batch.pop("image").to(self.network.device))
                described, pixels = describe(self.network, images)[0], to_bytes(F.avg_pool2d(images, 2))
                # Eight bits for each channel's own range halve the disk and lose nothing that shows.
                offset = described.features.mean(1, keepdim=True)
                centred = described.features - offset
                step = centred.abs().amax(1, keepdim=True).clamp(min=1e-6) / 127
                columns = {"offset": offset, "step": step, "cues": described.cues, "pixels": pixels}
                yield batch | columns | {"features": centred.div_(step).round_().to(torch.int8)}

        action = f"describing {name.replace('_', ' ')}"
        return self.table(name, source, fields).fill(count, rows, action, self.reporter)


def _count(share: float, photos: int) -> int:
    return max(round(share * max(photos, min(FEW_PHOTOS, MOST_VIEWS * photos))), 1)
