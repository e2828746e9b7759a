"""A folder of objects, and the photos that they were found in, as those are now."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchsal.batch.notes import roots_of
from torchsal.batch.records import Record, read_records
from torchsal.errors import FileError, OnError
from torchsal.io.decoding import reading
from torchsal.io.finding import check_input, exists
from torchsal.io.shards import SUFFIXES, read_member, read_members
from torchsal.io.stamps import place_of, was_made_from


class PhotoGoneError(FileError):
    """A photo has been deleted or changed. Unlike other failures, this one says what is true of the data set."""


class Location(NamedTuple):
    """Where a record's photo may lie."""

    root: Path
    """The folder that `detect` was given."""
    file: Path
    """The photo, or its shard."""
    photo: Path
    """The photo, or its name below its shard's stem."""


class Found(NamedTuple):
    """A record whose photo is still the one that it was made from."""

    record: Record
    location: Location
    member: bytes | None = None

    def read(self) -> bytes:
        """Give the photo's file."""
        with reading(self.location.file):
            return self.location.file.read_bytes() if self.member is None else self.member


class Labels:
    """What one or several runs of `detect --save objects` wrote in and below a folder.

    Args:
        folder: That folder.
        photos: Where the photos are, if not where the runs noted.
    """

    def __init__(self, folder: Path, photos: Path | None = None) -> None:
        check_input(folder, "folder")
        self.folder, self.photos, self.real = folder, photos, Path(os.path.realpath(folder))
        self.roots_of = functools.cache(roots_of)

    def records(self, on_error: OnError) -> Iterator[Record]:
        """Yield the records one at a time, in a fixed order. Finding none raises."""
        record = None
        for record in read_records(self.folder, on_error):
            yield record
        if record is None:
            raise FileError(f"no objects in {self.folder}: run torchsal detect with --save objects first")

    def locations(self, record: Record) -> list[Location]:
        """List where a record's photo may lie, the likeliest first."""
        mirrored = self.real / (record.shard or record.mirrored)
        if self.photos is not None:
            pairs = [(self.photos, mirrored.relative_to(self.real))]
        else:
            pairs = [
                (root, mirrored.relative_to(holder)) for holder in mirrored.parents for root in self.roots_of(holder)
            ]
        if record.shard is not None:
            return [
                Location(root, root / f"{stem}{end}", root / stem / record.photo)
                for root, stem in pairs
                for end in SUFFIXES
            ]
        paths = dict.fromkeys((root, root / name) for root, below in pairs for name in (below, record.photo))
        locations = [Location(root, path, path) for root, path in paths]
        return sorted(locations, key=lambda location: place_of(str(location.file)) != record.stamp.place)

    def with_photos(self, records: Iterable[Record], on_error: OnError) -> Iterator[Found]:
        """Find each record's photo. The records of one shard must come together, so that it is read once."""
        for file, group in itertools.groupby(records, lambda record: record.file):
            waiting = {record.photo: record for record in group}
            try:
                yield from self._find(waiting)
            except FileError as error:
                on_error(file, error)
                continue
            for record in waiting.values():
                on_error(record.name, self._why_missing(record))

    def find(self, record: Record) -> Found:
        """Find one record's photo, in any order, or raise why it is missing."""
        if record.shard is None and (found := next(self._find({record.photo: record}), None)):
            return found
        for location in self.locations(record) if record.shard is not None else ():
            content = read_member(str(location.file), record.photo) if exists(location.file) else None
            if content is not None and hashlib.sha256(content).hexdigest() == record.stamp.content:
                return Found(record, location, content)
        raise self._why_missing(record)

    def _find(self, waiting: dict[str, Record]) -> Iterator[Found]:
        """Take from the records of one file those whose photos are found."""
        first = next(iter(waiting.values()))
        for location in self.locations(first):
            if not waiting or not exists(location.file):
                continue
            if first.shard is None:
                with reading(location.file):
                    is_same = location.file.is_file() and was_made_from(first.stamp, str(location.file))
                if is_same:
                    yield Found(waiting.pop(first.photo), location)
                continue
            stem = location.photo.parents[len(Path(first.photo).parts) - 1]
            for name, content in read_members(str(location.file), waiting.__contains__):
                if isinstance(content, bytes) and hashlib.sha256(content).hexdigest() == waiting[name].stamp.content:
                    yield Found(waiting.pop(name), location._replace(photo=stem / name), content)

    def _why_missing(self, record: Record) -> FileError:
        if record.shard is None and record.photo.rpartition("/")[2].isdecimal():
            return PhotoGoneError(f"{record.name} is a frame of a video file: save the frames, and detect --sequence")
        locations, advice = (
            self.locations(record),
            "run torchsal detect again, or give --photos the folder that holds it",
        )
        own = [location for location in locations if place_of(str(location.file)) == record.stamp.place]
        if any(location.root.is_dir() for location in own or locations):
            return PhotoGoneError(f"the photo {record.name} is gone or has changed: {advice}")
        return FileError(f"the folder of the photo {record.name} is not there: {advice}")
