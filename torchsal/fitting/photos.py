"""Choose the photos to fit to, and find their masks."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsal.batch.inputs import Finder, Inputs
from torchsal.errors import FileError, OnError, require
from torchsal.io.decoding import displayed_size
from torchsal.io.finding import is_jpeg_name
from torchsal.io.masks import read_mask
from torchsal.io.pairing import by_stem, is_sideways
from torchsal.io.shards import is_shard
from torchsal.io.truth import MaskKind
from torchsal.ops.resample import resize


@dataclass(frozen=True)
class Photos:
    """Photos, some or all of which may have masks."""

    paths: list[str]
    masks: dict[int, str]
    """By the photo's index."""
    mask_kind: MaskKind

    def mask(self, index: int, side: int) -> Tensor:
        """Read a photo's mask as (1, 1, side, side) shares."""
        return resize(torch.from_numpy(read_mask(self.masks[index], self.mask_kind))[None, None].float(), (side, side))


def choose_photos(
    images: Inputs, masks: str | os.PathLike[str] | None, mask_kind: MaskKind, most: int | None, on_error: OnError
) -> Photos:
    """List the photos. Past `most` they are sampled evenly, those with masks first."""
    sources = Finder(on_error=on_error).find(images)
    require(not any(is_shard(source.name) for source in sources), "fit takes photos, not shards: unpack them")
    # A file that shares its stem with a JPEG is that photo's mask.
    photos = sorted(
        {os.path.splitext(s.path)[0]: s for s in sorted(sources, key=lambda s: is_jpeg_name(s.name))}.values()
    )
    found: dict[str, str] = {}
    if masks is not None:
        stems, available = {os.path.splitext(photo.name)[0]: photo.path for photo in photos}, by_stem(masks, True)
        require(
            len(stems) == len(photos), "two photos have the same name below their inputs, so masks cannot be paired"
        )
        pairs = ((path, available[stem]) for stem, path in stems.items() if stem in available)
        found = {path: mask for path, mask in pairs if not os.path.samefile(path, mask)}
        if not found:
            raise FileError(f"{masks} has no mask for {len(photos)} of {len(photos)} photos, such as {photos[0].path}")
    paths = sample_evenly(list(found), most)
    paths = sorted(paths + sample_evenly([p.path for p in photos if p.path not in found], most and most - len(paths)))
    found = {path: found[path] for path in paths if path in found}
    _check_masks(found, mask_kind)
    return Photos(paths, {index: found[path] for index, path in enumerate(paths) if path in found}, mask_kind)


def _check_masks(masks: dict[str, str], mask_kind: MaskKind) -> None:
    """Refuse masks, given by their photos, that could only teach something wrong."""
    for photo, mask in masks.items():
        try:
            size = displayed_size(photo)
        except FileError:  # the fit names the cause, and goes on without this photo
            continue
        if is_sideways(displayed_size(mask), size):
            raise FileError(f"{mask} is turned sideways: a mask must match its photo as displayed, after EXIF's turn")
    if masks and not any(0 < read_mask(mask, mask_kind).mean() < 1 for mask in masks.values()):
        raise FileError(f"none of the {len(masks)} masks parts an object from its background: each is empty or full")


def sample_evenly[T](paths: list[T], most: int | None) -> list[T]:
    """Keep at most so many."""
    return paths if most is None or len(paths) <= most else [paths[index * len(paths) // most] for index in range(most)]
