"""The photos of a shard, with the names of their outputs."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from torchsal.errors import FileError
from torchsal.io.decoding import Encoded
from torchsal.io.finding import has_image_suffix, is_jpeg_name
from torchsal.io.shards import key_of, read_members
from torchsal.runtime.threads import Workers


class Member(NamedTuple):
    """A photo in a shard."""

    name: str
    stem: str
    image: Encoded | None
    error: FileError | None


def photos_in(path: str) -> Iterator[Member]:
    """Yield a shard's photos in order. A thread reads ahead, so that the caller never waits for the disk."""
    members, count = _named(path), 0
    with Workers(1) as reader:
        for member in reader.map(lambda _: next(members, None), itertools.count()):
            if member is None:
                break
            count += 1
            yield member
    if count == 0:
        raise FileError(f"no images in {path}")


def _named(path: str) -> Iterator[Member]:
    """As in a folder, a sample's JPEG gets the stem, and another image with that stem keeps its whole name."""
    taken: set[str] = set()
    for _, sample in itertools.groupby(read_members(path, has_image_suffix), lambda member: key_of(member[0])):
        for name, content in sorted(sample, key=lambda member: not is_jpeg_name(member[0])):
            stem = next((stem for stem in (posixpath.splitext(name)[0], name) if stem not in taken), None)
            taken.add(stem or name)
            if isinstance(content, FileError):
                yield Member(name, name, None, content)
            elif stem is None:
                yield Member(name, name, None, FileError(f"{path} holds {name} more than once"))
            else:
                yield Member(name, stem, Encoded(f"{name} in {path}", content), None)
