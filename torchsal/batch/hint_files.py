"""Hints for many photos, as JSON Lines."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from torchsal.batch.inputs import Source
from torchsal.batch.members import photos_in
from torchsal.errors import FileError, OnError, UsageError, require
from torchsal.inference.hints import Hints
from torchsal.io.decoding import File, displayed_size
from torchsal.io.shards import is_shard, shard_stem
from torchsal.io.text import find_listed, name_key, read_lines

Status = Literal["accepted", "rejected"]


class Correction(NamedTuple):
    """What one line says of a photo. With neither part, it takes the photo's correction away."""

    hints: Hints | None = None
    status: Status | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Correction:
        """Check a line's fields."""
        status = fields.get("status")
        require(status in (None, *get_args(Status)), f"the status must be accepted or rejected, not {status!r}")
        return cls(Hints.of(fields.get("clicks"), fields.get("box"), fields.get("objects")), status)

    @property
    def verdict(self) -> str | None:
        """How a person left the photo: accepted, rejected or corrected. It is None if no one has seen it."""
        return self.status or ("corrected" if self.hints else None)

    def merged(self, later: Correction) -> Correction:
        """Add a later line for the same photo."""
        if not any(later):
            return later
        hints = self.hints.merged(later.hints) if self.hints and later.hints else self.hints or later.hints
        return Correction(hints, later.status or self.status)

    def as_json(self) -> dict[str, Any]:
        """Give a line's fields, but for the photo's name."""
        return (self.hints.as_json() if self.hints else {}) | ({"status": self.status} if self.status else {})


HintsByName = dict[str, Correction]

_FIELDS = {"photo", "clicks", "box", "objects", "status"}
_EXAMPLE = '{"photo": "cat.jpg", "clicks": [[x, y]], "box": [left, top, right, bottom]}'
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def read_hints(path: Path, resolve: Callable[[str, int], str | None] = lambda photo, _: photo) -> HintsByName:
    """Read a file of hints. Several lines for one photo add up.

    Args:
        path: The file.
        resolve: Given a line's photo and number, it names the photo, or gives None to leave the line out.
    """
    found: HintsByName = {}
    spellings: dict[str, str] = {}
    for number, record in _records("\n".join(read_lines(path))):
        try:
            require(
                isinstance(record, dict) and isinstance(record.get("photo"), str),
                f"expected one line such as {_EXAMPLE}",
            )
            require(
                set(record) <= _FIELDS, f"unknown field {', '.join(sorted(set(record) - _FIELDS))}: expected {_EXAMPLE}"
            )
            require("\0" not in record["photo"], "the photo's name holds a null character")
            line = Correction.of(record)
            if (name := resolve(record["photo"], number)) is not None:
                name = spellings.setdefault(name_key(name), name)
                found[name] = found[name].merged(line) if name in found else line
        except UsageError as error:
            raise FileError(f"{path}, line {number}: {error}") from None
    return found


def hints_for(sources: Sequence[Source], path: Path, on_error: OnError) -> HintsByName:
    """Read a user's hints, by each photo's name below its input. Those that do not fit their photos are failures.

    A line names its photo in that way, or by its path. A shard's member is `<the shard's stem>/<its own name>`.
    """
    photos = {name_key(source.name): source for source in sources if not is_shard(source.name)}
    by_path = {name_key(os.path.realpath(source.path)): source for source in photos.values()}
    shards = {f"{name_key(shard_stem(source.name))}/": source for source in sources if is_shard(source.name)}
    prefixes = tuple(shards)

    def resolve(photo: str, number: int) -> str | None:
        key = name_key(photo)
        if source := photos.get(key) or by_path.get(name_key(os.path.realpath(find_listed(photo, str(path))))):
            return source.name
        if key.startswith(prefixes):
            return key
        on_error(photo, FileError(f"{path}, line {number}: {photo} is not among the inputs"))
        return None

    given, fitting = read_hints(path, resolve), HintsByName()

    def check(name: str, place: str, image: File) -> None:
        try:
            if (line := given.pop(name)).hints is not None:
                line.hints.within(*displayed_size(image))
        except UsageError as error:
            on_error(place, UsageError(f"{place}: {error}"))
            return
        except FileError:  # the run names the cause, and the photo may yet be mended
            pass
        fitting[name] = line

    for name in [name for name in given if name_key(name) in photos]:
        check(name, photos[name_key(name)].path, photos[name_key(name)].path)
    for prefix, shard in shards.items():
        if any(name.startswith(prefix) for name in given):
            for name, image in _readable_members(shard.path):
                if name_key(prefix + name) in given:
                    check(name_key(prefix + name), f"{shard.path}/{name}", image)
    for name in given:
        on_error(name, FileError(f"{path} names {name}, which its shard does not hold"))
    return fitting


def _readable_members(path: str) -> Iterator[tuple[str, File]]:
    try:
        yield from ((member.name, member.image) for member in photos_in(path) if member.image is not None)
    except FileError:  # the run names the cause
        return


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line's number. An editor may have spread it over lines, or put it in a list."""
    decoder, start, end, number = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except ValueError, RecursionError:
            record, end = None, len(text)
        yield number, record
