"""Where an output folder's photos lie, for `review` and `export`. It is kept apart, so that outputs hold no path."""

import os
from collections.abc import Iterable
from pathlib import Path

from torchsal.batch.inputs import Source
from torchsal.io.stamps import digest
from torchsal.io.writing import NOTES, write_file


def root_of(source: Source) -> str:
    """Give the folder that a source's name is relative to."""
    return source.path[: -len(source.name)]


def remember_roots(folder: Path, sources: Iterable[Source]) -> None:
    """Note each folder that the sources' names are relative to. One file for each, so that runs never collide."""
    for root in set(map(root_of, sources)):
        relative = os.path.realpath(root)
        if os.path.splitdrive(relative)[0] == os.path.splitdrive(os.path.realpath(folder))[0]:
            relative = os.path.relpath(relative, os.path.realpath(folder))
        if not (note := folder / NOTES / f"photos-{digest(relative)}").exists():
            write_file(note, os.fsencode(relative), lambda _: None)


def roots_of(folder: Path) -> list[Path]:
    """List the folders that were noted."""
    notes = sorted((folder / NOTES).glob("photos-*"))
    return [Path(os.path.realpath(folder / os.fsdecode(note.read_bytes()))) for note in notes]
