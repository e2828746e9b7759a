"""Hints for many photos, as JSON Lines."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchsal.batch.inputs import Source
from torchsal.batch.members import photos_in
from torchsal.errors import FileError, OnError, UsageError, require
from torchsal.inference.hints import Hints
from torchsal.io.decoding import File, displayed_size
from torchsal.io.shards import is_shard, shard_stem
from torchsal.io.text import find_listed, name_key, read_lines

HintsByName = dict[str, Hints | None]
"""None stands for a line with no hints, which takes a photo's away."""

_FIELDS = {"photo", "clicks", "box"}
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
            hints = Hints.of(record.get("clicks"), record.get("box"))
            if (name := resolve(record["photo"], number)) is not None:
                name = spellings.setdefault(name_key(name), name)
                earlier = found.get(name)
                found[name] = earlier.merged(hints) if earlier and hints else hints
        except UsageError as error:
            raise FileError(f"{path}, line {number}: {error}") from None
    return found


def format_hints(hints: dict[str, Hints]) -> bytes:
    """Give the content of a file of hints."""
    return "".join(json.dumps({"photo": name} | hints[name].as_json()) + "\n" for name in sorted(hints)).encode()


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
            if (hints := given.pop(name)) is not None:
                hints.within(*displayed_size(image))
        except UsageError as error:
            on_error(place, UsageError(f"{place}: {error}"))
            return
        except FileError:  # the run names the cause, and the photo may yet be mended
            pass
        fitting[name] = hints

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
