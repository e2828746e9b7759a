"""The masks that a user brings to `detect`, paired with their photos as `fit` pairs them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchsal.batch.inputs import Source
from torchsal.errors import FileError, OnError, require
from torchsal.io.decoding import reading
from torchsal.io.finding import identity
from torchsal.io.pairing import by_stem
from torchsal.io.shards import is_shard
from torchsal.io.stamps import content_of
from torchsal.io.truth import MaskKind


class OwnMask(NamedTuple):
    """One photo's mask."""

    path: str
    kind: MaskKind

    def digest(self) -> str:
        """Name it by its content, and by how that is read."""
        with reading(self.path):
            return f"{content_of(self.path)} {self.kind}"


def pair_masks(sources: Sequence[Source], folder: Path, kind: MaskKind, on_error: OnError) -> dict[Source, OwnMask]:
    """Give each photo its mask. A mask that lies among the photos is no photo, and a photo with none is a failure."""
    require(not any(is_shard(source.name) for source in sources), "--masks is for photos, not shards: unpack them")
    available, paired = by_stem(folder, prefer_masks=True), {}
    masks = {source: available.get(os.path.splitext(source.name)[0]) for source in sources}
    masks = {source: path for source, path in masks.items() if path is None or identity(path) != identity(source.path)}
    taken = {identity(path) for path in masks.values() if path is not None}
    for source in (source for source in sources if identity(source.path) not in taken):
        if path := masks.get(source):
            paired[source] = OwnMask(path, kind)
        else:
            on_error(source.path, FileError(f"{folder} has no mask for {source.path}"))
    if not paired:
        raise FileError(f"{folder} has no mask for any of the photos, such as {sources[0].path}")
    return paired
