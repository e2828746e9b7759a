"""Read the objects that `detect --save objects` wrote, in files or shards."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchsal.batch.rendering import KINDS
from torchsal.errors import FileError, OnError
from torchsal.inference.hints import Hints
from torchsal.io.decoding import reading
from torchsal.io.finding import walk
from torchsal.io.shards import is_shard, read_members, shard_stem
from torchsal.io.stamps import KEY, Stamp, kind_of, parse_stamp

ENDING = KINDS["objects"].ending
LONE_CLASS = "object"


@dataclass(frozen=True, kw_only=True)
class Record:
    """One photo's objects."""

    file: str
    """The file or shard that holds the record, below the folder that is read."""
    output: str
    """The record's own name, or that of its member."""
    photo: str
    """The photo's name below its input, or in its shard."""
    stamp: Stamp
    width: int
    height: int
    confidence: float
    objects: list[dict[str, Any]]
    hints: dict[str, Any] | None
    one_off: bool
    """Whether the hints came from `--click` or `--box`, and so are no correction."""

    @property
    def shard(self) -> str | None:
        """The stem of the shard that holds the photo, if one does."""
        return shard_stem(self.file) if is_shard(self.file) else None

    @property
    def mirrored(self) -> str:
        """The photo's name if one run had written the whole folder, as its corrections have it."""
        if self.shard is not None:
            return posixpath.normpath(f"{self.shard}/{self.photo}")
        return posixpath.join(posixpath.dirname(self.file), posixpath.basename(self.photo))

    @property
    def name(self) -> str:
        """The photo's name in a hints file and in an export. It keeps its class where only that is read."""
        return self.mirrored if self.shard or self.mirrored.endswith(f"/{self.photo}") else self.photo

    @property
    def class_name(self) -> str:
        """The top-level folder's name. A shard is no class, but a folder of shards is."""
        folders = self.name.split("/")[:-1]
        if self.shard is not None:
            folders = self.shard.split("/")[:-1] + posixpath.normpath(self.photo).split("/")[:-1]
        return folders[0] if folders else LONE_CLASS

    def is_behind(self, hints: Hints | None) -> bool:
        """Say whether it was made with other hints than its photo's correction has."""
        return self.hints != (hints and hints.as_json()) and not (self.one_off and hints is None)

    @property
    def stem(self) -> str:
        """`name` without its suffix, unless another photo has that stem."""
        return posixpath.join(posixpath.dirname(self.name), posixpath.basename(self.output).removesuffix(ENDING))


def read_records(folder: Path, on_error: OnError) -> Iterator[Record]:
    """Yield the records below a folder one at a time, in a fixed order."""
    for name in walk(folder, on_error=on_error):
        try:
            yield from records_in(folder, name)
        except FileError as error:
            on_error(str(folder / name), error)


def records_in(folder: Path, name: str) -> Iterator[Record]:
    """Yield the records in one file, which has none if it is of another kind."""
    path = folder / name
    if name.endswith(ENDING):
        with reading(path):
            yield parse_record(path.read_bytes(), name, name)
    elif is_shard(name) and kind_of(path) == "shard":
        for member, content in read_members(str(path), lambda member: member.endswith(ENDING)):
            with reading(f"{member} in {path}"):
                yield parse_record(content, name, member)


def parse_record(content: Any, file: str, output: str) -> Record:
    """Read a record's JSON. The other arguments are its fields of the same names."""
    try:
        fields = json.loads(content)
        stamp, photo = parse_stamp(fields[KEY].encode()), fields["photo"]
        # The name becomes a path in an export.
        if stamp is None or Path(photo).anchor or ".." in Path(photo).parts:
            raise ValueError
        return Record(
            file=file,
            output=output,
            photo=photo,
            stamp=stamp,
            width=int(fields["width"]),
            height=int(fields["height"]),
            confidence=float(fields["confidence"]),
            objects=fields["objects"],
            hints=fields.get("hints"),
            one_off=bool(fields.get("one_off")),
        )
    except ValueError, KeyError, TypeError, AttributeError:
        raise OSError("it is damaged, or not by torchsal detect --save objects") from None
