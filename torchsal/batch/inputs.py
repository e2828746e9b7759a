"""Turn files, folders and lists of paths into the photos and shards to work on."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from torchsal.errors import FileError, OnError, raise_error
from torchsal.io.clips import is_clip
from torchsal.io.decoding import is_common_image
from torchsal.io.finding import exists, has_image_suffix, identity, walk
from torchsal.io.shards import is_shard
from torchsal.io.stamps import kind_of, place_of, read_stamp
from torchsal.io.text import find_listed, read_lines

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_LIST_SUFFIXES = ".txt", ".lst", ".list"
_PHOTO_KINDS = "cutout", "overlay"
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
    clips: Literal["never", "alone", "always"] = "never"
    """When a folder's video files are taken: "alone" is where it holds no photo."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The files in folders that are not images, by suffix."""
    own_outputs: int = 0
    """How many files were passed over because torchsal wrote them."""
    _derived: set[str] = field(default_factory=set)
    """The cutouts and overlays that were met."""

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
        if not (sources := self._without_swept_in(list(dict.fromkeys(sources)))):
            own = f", only {self.own_outputs} outputs of torchsal" * bool(self.own_outputs)
            raise FileError(f"no images in {', '.join(given[:3]) or 'the input'}{', ...' * (len(given) > 3)}{own}")
        return sources

    def expand(self, path: str) -> list[Source]:
        """List what one input names. A named file is taken whatever it is, so that failing to read it is reported."""
        if os.path.isdir(path):
            sources = self._in_folder(path)
        elif not exists(path):
            raise FileError(f"no such file or folder: {path}")
        elif is_list(path):
            paths = [os.path.abspath(listed) for listed in self._in_list(path)]
            root = os.path.commonpath([os.path.dirname(listed) for listed in paths]) if paths else ""
            sources = [Source(listed, os.path.relpath(listed, root).replace(os.sep, "/"), path) for listed in paths]
        else:
            return [Source(path, os.path.basename(path), path)] if self._may_be_photo(path) else []
        if not sources and not self._is_in_output(path):
            raise FileError(f"no images in {path}")
        return sources

    def _in_folder(self, folder: str) -> list[Source]:
        photos: list[Source] = []
        shards: list[Source] = []
        others: list[Source] = []
        for name in walk(folder, self.output, self.on_error):
            source = Source(os.path.join(folder, name), name, folder)
            if self._may_be_photo(source.path):
                is_photo = has_image_suffix(name) or is_common_image(source.path)
                (photos if is_photo else shards if is_shard(name) else others).append(source)
        if self.clips == "always" or (self.clips == "alone" and not photos and not shards):
            photos += [source for source in others if is_clip(source.name)]
            others = [source for source in others if not is_clip(source.name)]
        # An archive among photos is most likely their backup.
        self.passed_over.update(os.path.splitext(s.name)[1].lower() for s in others + (shards if photos else []))
        return photos or shards

    def _in_list(self, listing: str) -> Iterator[str]:
        lines = [(line, find_listed(line.strip('"'), listing)) for line in read_lines(listing) if line]
        paths = [path for line, path in lines if not line.startswith("#") or os.path.lexists(path)]
        # Notes that a shell pattern swept in get one message, not one for each line.
        if not any(has_image_suffix(path) or os.path.lexists(path) for path in paths):
            return
        for path in paths:
            try:
                if os.path.isdir(path):
                    yield from (source.path for source in self._in_folder(path))
                elif not exists(path):
                    raise FileError(f"{listing} lists {path}, which does not exist")
                elif self._may_be_photo(path):
                    yield path
            except FileError as error:
                self.on_error(path, error)

    def _may_be_photo(self, path: str) -> bool:
        """Rule out macOS's `._` files, and torchsal's maps, tables and the like."""
        kind = _kind(path)
        if kind in _PHOTO_KINDS:
            self._derived.add(os.path.abspath(path))
        elif kind not in (None, "empty file"):
            self.own_outputs += 1
            return False
        return not os.path.basename(path).startswith("._")

    def _without_swept_in(self, sources: list[Source]) -> list[Source]:
        """Leave out the cutouts and overlays that a folder or a shell pattern brought along with their photos."""
        if not self._derived:
            return sources
        stems = {
            stem for s in sources for path in [os.path.abspath(s.path)] for stem in (path, os.path.splitext(path)[0])
        }
        places = {place_of(source.path) for source in sources}

        def is_swept_in(source: Source) -> bool:
            if (path := os.path.abspath(source.path)) not in self._derived:
                return False
            stamp, (stem, kind) = read_stamp(path), os.path.splitext(os.path.splitext(path)[0])
            has_its_photo = (kind and stem in stems) or (stamp and stamp.place in places)
            if os.path.isdir(source.via):
                return bool(has_its_photo) or (
                    self.output is not None and identity(source.via) == identity(self.output)
                )
            return bool(has_its_photo) and self._is_in_output(path)

        kept = [source for source in sources if not is_swept_in(source)]
        self.own_outputs += len(sources) - len(kept)
        return kept

    def _is_in_output(self, path: str) -> bool:
        return self.output is not None and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.output))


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
