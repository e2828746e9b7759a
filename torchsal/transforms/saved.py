"""Serve the maps that the command saved."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import get_size, to_image

from torchsal.errors import FileError, require
from torchsal.io.decoding import SIDEWAYS, open_image, turn_of
from torchsal.io.masks import read_map
from torchsal.io.pairing import pair
from torchsal.io.stamps import read_stamp, was_made_from
from torchsal.transforms.samples import image_of, with_map

_INVERSES = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}
_THUMBNAIL = 32, 32


class WithMaps(Dataset[Any]):
    """Serve a data set's samples with the maps that `torchsal detect` made earlier, as `AddSaliency` would add them.

    Args:
        dataset: Gives whole images. Crops and flips belong in `transform`, which moves the map too.
        maps: The folder that `torchsal detect ROOT -o MAPS` wrote.
        transform: A v2 transform for the sample with its mask.
        paths: Each sample's image file. By default, an ImageFolder's own.
        root: The folder that was given to `torchsal detect`. By default, an ImageFolder's own.
    """

    def __init__(
        self,
        dataset: Any,
        maps: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        paths: Sequence[str | os.PathLike[str]] | None = None,
        root: str | os.PathLike[str] | None = None,
    ) -> None:
        files = [path for path, _ in getattr(dataset, "samples", ())] if paths is None else paths
        require(len(files) == len(dataset), "give paths=, with the image file of each sample")
        root = root or getattr(dataset, "root", None) or os.path.commonpath([os.path.dirname(path) for path in files])
        names = [os.path.relpath(path, root).replace(os.sep, "/") for path in files]
        # A photo that shares its stem with another has a map under its whole name.
        stems = [name if os.path.exists(f"{maps}/{name}.png") else os.path.splitext(name)[0] for name in names]
        wanted = {stem: str(path) for stem, path in zip(stems, files, strict=True)}
        found = dict(zip(wanted, pair(wanted, maps, "map"), strict=True))
        self.dataset, self.transform, self.maps = dataset, transform, [found[stem] for stem in stems]
        self.photos = [os.fspath(path) for path in files]

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, index: int) -> Any:
        sample, photo, saved = self.dataset[index], self.photos[index], self.maps[index]
        if (stamp := read_stamp(saved)) and not was_made_from(stamp, photo):
            raise FileError(f"{saved} was not made from {photo} as it is now: run torchsal detect again")
        image, saliency = image_of(sample), Image.fromarray(read_map(saved))
        # Maps are upright, and most loaders leave photos as stored.
        if isinstance(image, Image.Image) and turn_of(image) is not None:
            _set_upright(image)
        elif (turn := _turn_left_to_do(image, photo)) is not None:
            saliency = saliency.transpose(_INVERSES.get(turn, turn))
        size = tuple(get_size(image))
        require(
            saliency.size[::-1] == size,
            f"{saved} is {saliency.size[::-1]} and its image {size}: "
            "give resizes and crops to WithMaps, not to the data set inside it",
        )
        sample = with_map(sample, torch.from_numpy(np.array(saliency)) / 255)
        return sample if self.transform is None else self.transform(sample)


def _set_upright(image: Image.Image) -> None:
    # Pillow writes the rest of the EXIF back, which fails for some cameras' and is not needed.
    exif = image.getexif()
    for tag in set(exif) - {ExifTags.Base.Orientation}:
        del exif[tag]
    ImageOps.exif_transpose(image, in_place=True)


def _turn_left_to_do(image: Any, path: str) -> Image.Transpose | None:
    """Give a file's turn if the loader did not apply it. A tensor keeps no EXIF, so only its pixels can tell."""
    with open_image(path) as opened:
        # Pillow turns a TIFF as it loads it.
        if opened.format == "TIFF" or (turn := turn_of(opened)) is None:
            return None
        if turn in SIDEWAYS and opened.width != opened.height:
            return turn if tuple(get_size(image)) == opened.size[::-1] else None
        opened.draft("RGB", _THUMBNAIL)
        stored = opened.convert("RGB").resize(_THUMBNAIL)

    def glimpse(picture: Any) -> torch.Tensor:
        grey = F.adaptive_avg_pool2d(to_image(picture).float()[:3], _THUMBNAIL).mean(0)
        return grey - grey.mean()

    loaded = glimpse(image)
    return turn if (loaded * glimpse(stored)).sum() >= (loaded * glimpse(stored.transpose(turn))).sum() else None
