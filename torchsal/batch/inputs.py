"""Turn files, folders and lists of paths into the photos and shards to work on."""

import codecs
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchsal.errors import FileError, OnError, raise_error, reason
from torchsal.io.decoding import is_common_image
from torchsal.io.finding import exists, has_image_suffix, walk
from torchsal.io.shards import is_shard
from torchsal.io.stamps import kind_of, read_stamp

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_LIST_SUFFIXES = ".txt", ".lst", ".list"
_PHOTO_KINDS = None, "empty file", "cutout", "overlay"
"""Of what torchsal wrote, these can be photos in their turn."""


class Source(NamedTuple):
    """A photo or a shard."""

    path: str
    name: str
    """Its path below the input that brought it."""
    via: str
    """That input."""


def is_list(path: str) -> bool:
    """Say whether a name ends as that of a list of paths does."""
    return path.lower().endswith(_LIST_SUFFIXES)


@dataclass
class Finder:
    """Lists what inputs name, in a fixed order."""

    output: Path | None = None
    """The folder that results go to, which is not searched."""
    on_error: OnError = raise_error
    """Told of each input that is missing or holds no image."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The files in folders that are not images, by suffix."""

    def find(self, inputs: Inputs) -> list[Source]:
        """List all that some inputs name. Finding nothing at all raises."""
        given = [os.fspath(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
        sources: list[Source] = []
        for path in given:
            try:
                sources += self.expand(path)
            except FileError as error:
                if len(given) == 1:
                    raise
                self.on_error(path, error)
        if not sources:
            raise FileError(f"no images in {', '.join(given[:3]) or 'the input'}{', ...' * (len(given) > 3)}")
        return list(dict.fromkeys(sources))

    def expand(self, path: str) -> list[Source]:
        """List what one input names. A named file is taken whatever it is, so that failing to read it is reported."""
        if os.path.isdir(path):
            sources = self._in_folder(path)
        elif not exists(path):
            raise FileError(f"no such file or folder: {path}")
        elif self._is_output(path):
            return []
        elif is_list(path):
            paths = [os.path.abspath(listed) for listed in self._in_list(path)]
            root = os.path.commonpath([os.path.dirname(listed) for listed in paths]) if paths else ""
            sources = [Source(listed, os.path.relpath(listed, root).replace(os.sep, "/"), path) for listed in paths]
        else:
            return [Source(path, os.path.basename(path), path)]
        if not sources and not self._is_in_output(path):
            raise FileError(f"no images in {path}")
        return sources

    def _in_folder(self, folder: str) -> list[Source]:
        photos: list[Source] = []
        shards: list[Source] = []
        others: list[Source] = []
        for name in walk(folder, self.output, self.on_error):
            source = Source(os.path.join(folder, name), name, folder)
            is_photo = has_image_suffix(name) or is_common_image(source.path)
            # What torchsal wrote is not a photo, wherever it lies.
            if _kind(source.path) in _PHOTO_KINDS[:2]:
                (photos if is_photo else shards if is_shard(name) else others).append(source)
        # An archive among photos is most likely their backup.
        self.passed_over.update(os.path.splitext(s.name)[1].lower() for s in others + (shards if photos else []))
        return photos or shards

    def _in_list(self, listing: str) -> Iterator[str]:
        try:
            content = Path(listing).read_bytes().removeprefix(codecs.BOM_UTF8)
            lines = [os.fsdecode(line).strip().strip('"') for line in content.splitlines()]
        except (OSError, UnicodeError) as error:
            raise FileError(f"cannot read {listing}: {reason(error)}") from None
        if b"\0" in content:
            raise FileError(f"cannot read {listing}: save it as UTF-8, with one path to a line")
        paths = [find_listed(line, listing) for line in lines if line and not line.startswith("#")]
        # Notes that a shell pattern swept in get one message, not one for each line.
        if not any(has_image_suffix(path) or os.path.lexists(path) for path in paths):
            return
        for path in paths:
            try:
                if os.path.isdir(path):
                    yield from (source.path for source in self._in_folder(path))
                elif not exists(path):
                    raise FileError(f"{listing} lists {path}, which does not exist")
                elif not self._is_output(path):
                    yield path
            except FileError as error:
                self.on_error(path, error)

    def _is_output(self, path: str) -> bool:
        """A shell pattern sweeps in the outputs of an earlier run, and macOS's `._` files."""
        kind = _kind(path)
        is_ours = kind not in _PHOTO_KINDS or (kind in _PHOTO_KINDS[2:] and self._is_in_output(path))
        return is_ours or os.path.basename(path).startswith("._")

    def _is_in_output(self, path: str) -> bool:
        return self.output is not None and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.output))


def find_listed(line: str, listing: str) -> str:
    """Find a path that a file names: beside that file or from the current folder, with slashes of either kind."""
    spellings = line, line.replace("\\", "/")
    places = [p for s in spellings for p in (os.path.join(os.path.dirname(listing), s), os.path.expanduser(s))]
    return next(filter(os.path.lexists, places), line)


def _kind(path: str) -> str | None:
    """Name the kind of output that a file is, if it is one."""
    if has_image_suffix(path) or is_shard(path):
        stamp = read_stamp(path)
        # A user's own shard may hold torchsal's maps, with their stamps.
        return stamp.kind if stamp and (stamp.kind == "shard") == is_shard(path) else None
    try:
        return kind_of(Path(path))
    except OSError:  # reading it as a photo will name the cause
        return None
