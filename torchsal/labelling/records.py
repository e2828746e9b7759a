"""Read the objects that `detect --save objects` wrote, in files or shards, and find their photos again."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchsal.batch.rendering import KINDS
from torchsal.batch.roots import roots_of
from torchsal.errors import FileError, OnError
from torchsal.io.decoding import Encoded, reading
from torchsal.io.finding import check_input, walk
from torchsal.io.shards import SUFFIXES, is_shard, read_members, shard_stem
from torchsal.io.stamps import KEY, kind_of, parse_stamp

_ENDING = KINDS["objects"].ending
_FIELDS = "width", "height", "confidence", "objects"


@dataclass(frozen=True)
class Record:
    """One photo's objects."""

    shard: str | None
    """The stem of the shard that holds the photo, if one does."""
    member: str
    """The photo's name below its input, or in that shard."""
    content: str
    """The photo's SHA-256."""
    width: int
    height: int
    confidence: float
    objects: list[dict[str, Any]]
    hints: dict[str, Any] | None

    @property
    def name(self) -> str:
        """The photo's name in a hints file, and in an export."""
        return self.member if self.shard is None else f"{self.shard}/{self.member}"


def read_records(folder: Path, on_error: OnError) -> Iterator[Record]:
    """Yield the records below a folder one at a time, in a fixed order. Finding none raises."""
    check_input(folder, "folder")
    count = 0
    for name in walk(folder, on_error=on_error):
        path = folder / name
        try:
            for record in _records_in(path, name):
                count += 1
                yield record
        except FileError as error:
            on_error(str(path), error)
    if count == 0:
        raise FileError(f"no objects in {folder}: run torchsal detect with --save objects first")


def with_photos(
    records: Iterable[Record], folder: Path, photos: Path | None, on_error: OnError
) -> Iterator[tuple[Record, Encoded]]:
    """Give each record its photo's bytes. Records of one shard must come together, so that it is read once."""
    roots = roots_of(folder) if photos is None else [photos]
    waiting: dict[str, Record] = {}

    def missing(record: Record) -> None:
        cause = "is gone or has changed: run torchsal detect again, or give --photos the folder that holds it"
        on_error(record.name, FileError(f"the photo {record.name} {cause}"))

    def from_shard() -> Iterator[tuple[Record, Encoded]]:
        stem = next((record.shard for record in waiting.values()), None)
        for path in (root / f"{stem}{suffix}" for root in roots for suffix in SUFFIXES):
            for name, content in read_members(str(path), waiting.__contains__) if waiting and path.is_file() else ():
                if isinstance(content, bytes) and _is_of(waiting[name], content):
                    yield waiting.pop(name), Encoded(name, content)
        while waiting:
            missing(waiting.popitem()[1])

    for record in records:
        if waiting and record.shard != next(iter(waiting.values())).shard:
            yield from from_shard()
        if record.shard is not None:
            waiting[record.member] = record
            continue
        contents = (path.read_bytes() for root in roots if (path := root / record.member).is_file())
        if (content := next((content for content in contents if _is_of(record, content)), None)) is None:
            missing(record)
        else:
            yield record, Encoded(record.name, content)
    yield from from_shard()


def outlines(found: dict[str, Any], tolerance: float) -> list[NDArray[np.float64]]:
    """Trace an object's edges as (P, 2) rings of x and y, to within some pixels. The outer ring comes first."""
    from contourpy import contour_generator
    from matplotlib.path import Path as Curve
    from pycocotools.mask import decode

    left, top, right, bottom = found["box"]
    # Tracing is slow, so blocks within the tolerance serve as pixels. Any part of the object marks one.
    step, columns = max(int(tolerance / 2), 1), decode(found["segmentation"]).T[left:right, top:bottom]
    inside = np.pad(np.asarray(Image.fromarray(columns * 255).reduce(step)).T > 0, 1)
    # Just under a half, pixels that touch at a corner stay joined.
    rings: Any = contour_generator(z=inside).lines(0.49)
    simplified = []
    for ring in sorted(rings, key=lambda ring: -np.ptp(ring, axis=0).prod()):
        curve = Curve((ring - 0.5) * step + np.array([left, top]))
        curve.should_simplify, curve.simplify_threshold = True, tolerance
        # The last two points close the ring and end the curve.
        points = np.asarray(curve.cleaned(simplify=True).vertices)[:-2]
        simplified.append(points if len(points) > 2 else np.asarray(curve.vertices)[:-1])
    return simplified


def _records_in(path: Path, name: str) -> Iterator[Record]:
    if name.endswith(_ENDING):
        with reading(path):
            yield _parse(path.read_bytes(), None)
    elif is_shard(name) and kind_of(path) == "shard":
        for member, content in read_members(str(path), lambda member: member.endswith(_ENDING)):
            with reading(f"{member} in {path}"):
                yield _parse(content, shard_stem(name))


def _parse(content: Any, shard: str | None) -> Record:
    try:
        fields = json.loads(content)
        stamp, name = parse_stamp(fields[KEY].encode()), fields["photo"]
        width, height, confidence, objects = (fields[key] for key in _FIELDS)
        # The name becomes a path in an export.
        if stamp is None or Path(name).anchor or ".." in Path(name).parts:
            raise ValueError
        return Record(
            shard, name, stamp.content, int(width), int(height), float(confidence), objects, fields.get("hints")
        )
    except ValueError, KeyError, TypeError, AttributeError:
        raise OSError("it is damaged, or not by torchsal detect --save objects") from None


def _is_of(record: Record, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == record.content
