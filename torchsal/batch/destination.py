"""The output folder: what in it is up to date, what may be replaced, and what has moved."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from torchsal.batch.naming import SHARD_ENDING, Job
from torchsal.batch.rendering import KINDS, Style
from torchsal.errors import FileError
from torchsal.io.decoding import reading
from torchsal.io.finding import exists, identity
from torchsal.io.shards import is_shard
from torchsal.io.stamps import Stamp, code_digest, content_of, digest, is_whole, place_of, read_stamp, restamp, state_of
from torchsal.io.writing import Guard, only_over

# The parts of the package that decide what an output holds.
_DECIDING = "ops", "features", "methods", "inference", "io", "runtime/private.py", "batch/rendering.py"


class Destination:
    """Where a run's outputs go.

    Args:
        folder: The output folder.
        kinds: What to save for each photo.
        style: How that looks.
        overwrite: Whether other files than a photo's own outputs may be replaced. Inputs never are.
        file_name: The name of the only output, in place of the usual one.
    """

    def __init__(
        self, folder: Path, kinds: Iterable[str], style: Style, overwrite: bool, file_name: str | None = None
    ) -> None:
        self.folder, self.style, self.overwrite, self.file_name = folder, style, overwrite, file_name
        self.endings = {kind: KINDS[kind].ending.format(format=style.format) for kind in kinds}
        self.needs_photo = any(KINDS[kind].needs_photo for kind in self.endings)
        self.inputs = np.empty(0, np.int64)
        self.place_of_input = functools.lru_cache(place_of)
        self.recipes: dict[str, str] = {}

    def protect(self, paths: Iterable[str]) -> None:
        """Never replace these files, under any name."""
        # As sorted hashes, which take a twentieth of a set's memory.
        self.inputs = np.sort(np.fromiter(map(hash, filter(None, map(identity, paths))), np.int64))

    def is_input(self, path: Path) -> bool:
        """Say whether a file is protected."""
        place = self.inputs.searchsorted(key := hash(identity(path)))
        return key in self.inputs[place : place + 1]

    def follow(self, model_recipe: dict[str, Any]) -> None:
        """Name what makes each kind of output from now on."""
        for kind in self.endings:
            options = [getattr(self.style, option) for option in KINDS[kind].options]
            self.recipes[kind] = digest(code_digest(*_DECIDING), model_recipe, options, self.style.format)
        self.recipes["shard"] = digest({kind: self.recipes[kind] for kind in self.endings})

    def outputs(self, job: Job, stem: str | None = None) -> dict[str, Path]:
        """Give a job's outputs by kind."""
        endings = {"shard": SHARD_ENDING} if is_shard(job.source.name) else self.endings
        return {kind: self.folder / (self.file_name or (stem or job.stem) + end) for kind, end in endings.items()}

    def recipe(self, kind: str, name: str, hints: object) -> str:
        """Name all that makes one output of a photo, but for the photo's content."""
        return digest(self.recipes[kind], hints, name if kind == "objects" else None)

    def stamp(self, job: Job, kind: str, hints: object, content: str, state: str) -> Stamp:
        """Give the stamp of an output, made with some hints from its source in some state."""
        return Stamp(
            kind,
            self.recipe(kind, job.source.name, hints),
            content,
            place_of(job.source.path),
            state,
            self.place_of_input(job.source.via),
        )

    def stale(self, job: Job, hints: object) -> list[str]:
        """List a job's outputs that are missing or out of date. It raises if one of them must stay."""
        path, wanted = job.source.path, []
        content = functools.cache(lambda: content_of(path))
        for kind, output in self.outputs(job).items():
            if not exists(output, "write"):
                wanted.append(kind)
                continue
            with reading(path):
                found, state = read_stamp(output), state_of(path)
                known = found.content if found and found.state == state else content()
            self.guard(job, kind, known)(output)
            expected = self.stamp(job, kind, hints, known, state)
            if found is None or found[:3] != expected[:3] or not is_whole(output):
                wanted.append(kind)
            elif found.place != expected.place:
                # The photo has moved. An edit in its new place must not count as another photo.
                restamp(output, expected)
        return wanted

    def guard(self, job: Job, kind: str, content: str) -> Guard:
        """Allow replacing only what was made from this photo: from its content, or from the file at its path."""

        def guard(output: Path) -> None:
            if self.is_input(output):
                raise FileError(f"{output} is an input, so it stays: choose another output folder")
            only_over(kind, self.overwrite)(output)
            found = None if self.overwrite else read_stamp(output)
            if found and found.content != content and found.place != place_of(job.source.path):
                raise FileError(
                    f"{output} was made from another file than {job.source.path}: "
                    "choose another output folder, or --overwrite replaces it"
                )

        return guard

    def gather(self, job: Job, on_found: Callable[[Path, Path, bool], None]) -> None:
        """Find a job's missing outputs under former names, and move those that the same input brought."""
        for stem in job.former_stems() if self.file_name is None else ():
            for (kind, output), former in zip(self.outputs(job).items(), self.outputs(job, stem).values(), strict=True):
                found = None if os.path.lexists(output) else read_stamp(former)
                if found and found.kind == kind and _is_of(found, job):
                    if is_moved := found.via == self.place_of_input(job.source.via):
                        output.parent.mkdir(parents=True, exist_ok=True)
                        former.rename(output)
                    on_found(former, output, is_moved)


def _is_of(stamp: Stamp, job: Job) -> bool:
    # A stamp of format 1 has no place.
    with reading(job.source.path):
        return stamp.place == place_of(job.source.path) or (
            stamp.place == "0" and stamp.content == content_of(job.source.path)
        )
