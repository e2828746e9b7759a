"""The photos of a shard, with the names of their outputs."""

import hashlib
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
    content: str = ""
    """Its SHA-256."""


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
    """As in a folder, a sample's JPEG gets the stem, and its other images with that stem keep their whole names."""
    taken: set[str] = set()
    for _, sample in itertools.groupby(read_members(path, has_image_suffix), lambda member: key_of(member[0])):
        own: set[str] = set()
        for name, content in sorted(sample, key=lambda member: not is_jpeg_name(member[0])):
            whole = posixpath.normpath(name)
            short = posixpath.splitext(whole)[0]
            if isinstance(content, FileError):
                yield Member(name, name, None, content)
            elif whole in taken or (short in taken and short not in own):
                yield Member(
                    name,
                    name,
                    None,
                    FileError(f"{path} holds more than one {short}: their outputs could not be told apart"),
                )
            else:
                # The map of `a.mask.png` must not pass for the mask of `a.jpg`.
                keeps_suffix = short in own or short.endswith((".mask", ".overlay", ".cutout"))
                stem = name if keeps_suffix else posixpath.splitext(name)[0]
                taken |= {whole, short}
                own.add(short)
                yield Member(
                    name, stem, Encoded(f"{name} in {path}", content), None, hashlib.sha256(content).hexdigest()
                )
