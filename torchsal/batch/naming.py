"""Give every photo outputs of its own."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torchsal.batch.inputs import Source, is_list
from torchsal.errors import FileError, OnError
from torchsal.io.finding import is_jpeg_name
from torchsal.io.shards import is_shard, shard_stem

SHARD_ENDING = ".tar"


class Job(NamedTuple):
    """A photo or a shard, and its outputs' path below the output folder, without their ending."""

    source: Source
    stem: str

    @property
    def keeps_suffix(self) -> bool:
        """Whether another photo has its stem."""
        return self.stem == self.source.name and self.stem != _stem(self.stem)

    def former_stems(self) -> list[str]:
        """List the stems that it had if its input named other files then: a list's common folder moves with them."""
        parts = PurePath(self.source.path).parts
        names = ["/".join(parts[i:]) for i in range(1, len(parts))] if is_list(self.source.via) else []
        stems = [stem for name in names for stem in (_stem(name), name)] or [_stem(self.source.name)]
        return [stem for stem in stems if stem != self.stem]


def name_outputs(sources: Iterable[Source], endings: Sequence[str], on_error: OnError) -> list[Job]:
    """Name the outputs. Of `a.jpg` and `a.png`, the JPEG gets `a.png` and the other `a.png.png`."""
    # Only Linux's file systems can be trusted to tell upper from lower case.
    fold = str if sys.platform == "linux" else str.casefold
    owners: dict[str, str] = {}

    def claim(source: Source, stem: str) -> str | None:
        """Take a stem's names, or give the path of the photo that has one of them."""
        names = [fold(stem + ending) for ending in ([SHARD_ENDING] if is_shard(source.name) else endings)]
        owner = next((owners[name] for name in names if name in owners), None)
        owners.update(dict.fromkeys(names if owner is None else (), source.path))
        return owner

    jobs, crowded = [], []
    for source in sorted(sources, key=lambda source: not is_jpeg_name(source.name)):
        if (owner := claim(source, _stem(source.name))) is None:
            jobs.append(Job(source, _stem(source.name)))
        elif os.path.realpath(owner) != os.path.realpath(source.path):
            crowded.append((source, owner))
    for source, owner in crowded:
        if os.path.basename(owner) != os.path.basename(source.path) and claim(source, source.name) is None:
            jobs.append(Job(source, source.name))
        else:
            message = f"{source.path} would share its output with {owner}: give a folder above both as the input"
            on_error(source.path, FileError(message))
    return jobs


def _stem(name: str) -> str:
    return shard_stem(name) if is_shard(name) else os.path.splitext(name)[0]
