"""Pair photos, masks and maps by relative path and stem."""

import math
import os
from collections.abc import Sequence

from torchsal.errors import FileError
from torchsal.io.depth import decode
from torchsal.io.finding import check_input, has_image_suffix, is_jpeg_name, walk
from torchsal.io.masks import looks_like_photo
from torchsal.io.stamps import read_stamp

_NAMES_SHOWN = 10
_SAME_SHAPE = 0.03
"""Proportions within this share of each other differ only by rounding."""


def by_stem(folder: str | os.PathLike[str], prefer_masks: bool = False) -> dict[str, str]:
    """Index a folder of masks or maps by relative path without suffix. JPEG photos beside them are left out.

    `a.mask.png` counts as `a`. Where the map `a.png` is there too, `prefer_masks` decides between them.
    """
    check_input(folder, "folder")
    found: dict[str, list[tuple[tuple[bool, bool], str]]] = {}
    for name in filter(has_image_suffix, walk(folder)):
        stem, path = os.path.splitext(name)[0], os.path.join(folder, name)
        if not (stem.endswith((".overlay", ".cutout")) and read_stamp(path)):
            rank = is_jpeg_name(name), stem.endswith(".mask") != prefer_masks
            found.setdefault(stem.removesuffix(".mask"), []).append((rank, path))
    beside_photos = any(len({is_jpeg for (is_jpeg, _), _ in files}) > 1 for files in found.values())
    index = {}
    for stem, files in found.items():
        (rank, path), *others = sorted(files)
        if others and others[0][0] == rank:
            raise FileError(f"{path} and {others[0][1]} differ only in their suffix: remove one")
        if not (beside_photos and is_jpeg_name(path) and _is_photo(path)):
            index[stem] = path
    return index


def pair(wanted: dict[str, str], folder: str | os.PathLike[str], kind: str) -> list[str]:
    """Find in a folder the partner of each file, given by stem. A missing partner is an error that names the files."""
    found = by_stem(folder)
    if missing := [path for stem, path in wanted.items() if stem not in found]:
        more = f" and {len(missing) - _NAMES_SHOWN} more" if len(missing) > _NAMES_SHOWN else ""
        names = ", ".join(missing[:_NAMES_SHOWN])
        raise FileError(f"{folder} has no {kind} for {len(missing)} of {len(wanted)} files: {names}{more}")
    return [found[stem] for stem in wanted]


def is_sideways(size: Sequence[int], other: Sequence[int]) -> bool:
    """Say whether a height and width have another picture's proportions, but only after a quarter turn."""
    own, wanted = math.log(size[0] / size[1]), math.log(other[0] / other[1])
    return abs(own + wanted) < _SAME_SHAPE < abs(own - wanted)


def _is_photo(path: str) -> bool:
    try:
        return looks_like_photo(decode(path).picture)
    except FileError:  # whoever reads it will name the cause
        return False
