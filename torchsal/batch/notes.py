"""Where an output folder's photos lie and what made its outputs, for `review` and `export`.

It is kept apart, so that outputs hold no path.
"""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torchsal.batch.inputs import Source
from torchsal.batch.rendering import Style
from torchsal.inference.predictor import Predictor
from torchsal.io.decoding import reading
from torchsal.io.finding import exists
from torchsal.io.stamps import digest
from torchsal.io.writing import NOTES, write_file
from torchsal.methods import METHODS

_OPTIONS = "prior", "weights", "backbone", "precision"


class Making(NamedTuple):
    """What made one kind of output."""

    method: str | None
    options: dict[str, Any]
    style: Style


def root_of(source: Source) -> str:
    """Give the folder that a source's name is relative to."""
    return source.path[: -len(source.name)]


def remember_roots(folder: Path, sources: Iterable[Source]) -> None:
    """Note each folder that the sources' names are relative to. One file for each, so that runs never collide."""
    for root in set(map(root_of, sources)):
        relative = _relative(root, folder)
        if not (note := folder / NOTES / f"photos-{digest(relative)}").exists():
            write_file(note, os.fsencode(relative), lambda _: None)


def roots_of(folder: Path) -> list[Path]:
    """List the folders that were noted."""
    notes = sorted((folder / NOTES).glob("photos-*"))
    return [Path(os.path.realpath(folder / os.fsdecode(note.read_bytes()))) for note in notes]


def remember_making(folder: Path, kinds: Iterable[str], predictor: Predictor, style: Style) -> None:
    """Note what makes some kinds of output, so that `review` can make them in the same way."""
    given = {name: getattr(predictor.settings, name, None) for name in _OPTIONS}
    options = {name: value for name, value in given.items() if isinstance(value, str | os.PathLike)}
    files = {
        name: _relative(options.pop(name), folder)
        for name in ("prior", "weights")
        if os.path.isfile(options.get(name, ""))
    }
    method = predictor.name if predictor.name in METHODS else None
    note = {"method": method, "options": options, "files": files, "style": dataclasses.asdict(style)}
    for kind in kinds:
        write_file(folder / NOTES / f"making-{kind}.json", json.dumps(note).encode(), lambda _: None)


def making_of(folder: Path, kind: str) -> Making | None:
    """Give what was noted."""
    if not exists(path := folder / NOTES / f"making-{kind}.json"):
        return None
    with reading(path):
        note = json.loads(path.read_bytes())
        files = {name: os.path.realpath(folder / relative) for name, relative in note["files"].items()}
        style = note["style"] | {"background": note["style"]["background"] and tuple(note["style"]["background"])}
        return Making(note["method"], note["options"] | files, Style(**style))


def _relative(path: str | os.PathLike[str], folder: Path) -> str:
    """Give a path that holds when it moves together with the folder."""
    real, start = os.path.realpath(path), os.path.realpath(folder)
    return os.path.relpath(real, start) if os.path.splitdrive(real)[0] == os.path.splitdrive(start)[0] else real
