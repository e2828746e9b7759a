"""Choose what goes into an export, whatever its format. Only one photo's objects are in memory at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from torchsal.batch.corrections import Corrections
from torchsal.batch.records import Record
from torchsal.errors import FileError, OnError, TorchsalError
from torchsal.io.finding import identity
from torchsal.labelling.labels import Found, Labels, PhotoGoneError
from torchsal.labelling.split import Split


@dataclass
class Export:
    """The records of one folder, as a data set.

    Args:
        labels: The records and their photos.
        on_error: Told of each record or photo that cannot be used.
        min_confidence: Less confident photos are left out whole, unless a person has accepted or corrected them.
        class_name: One class for all. By default each top-level folder is a class, as for ImageFolder.
        overwrite: Whether files that the user made or changed may be replaced. Inputs never are.
        val: The share of each class to set aside for validation.
    """

    labels: Labels
    on_error: OnError
    min_confidence: float = 0
    class_name: str | None = None
    overwrite: bool = False
    val: float = 0

    def __post_init__(self) -> None:
        self.inputs: set[tuple[int, int] | None] = set()
        """The identities of every record and photo, exported or not."""
        self.roots: set[Path] = set()
        classes, bases, subfolders = set(), set(), set()
        for record in self.labels.records(lambda *_: None):
            present = [location for location in self.labels.locations(record) if os.path.exists(location.file)]
            self.inputs.update(map(identity, [self.labels.folder / record.file, *(place.file for place in present)]))
            self.roots.update(Path(os.path.realpath(location.root)) for location in present)
            classes.add(self.class_of(record))
            subfolders.add(os.path.dirname(record.file))
            for root, _, photo in present[:1]:
                parts = PurePosixPath(record.name).parts
                bases.add(photo.parents[len(parts) - 1] if photo.parts[-len(parts) :] == parts else root)
        self.inputs.discard(None)
        # From every record, so that a class keeps its number at any confidence.
        self.classes = sorted(classes)
        self.base = Path(os.path.commonpath(map(os.path.abspath, bases))) if bases else Path()
        """The folder that all the photos lie below."""
        self.corrections = Corrections(self.labels.folder, subfolders)
        wanted = (record for record in self.labels.records(lambda *_: None) if self._is_wanted(record))
        self.split = Split(self.labels.folder, self.val, ((self.class_of(r), r.stamp.content) for r in wanted))

    def __str__(self) -> str:
        counts = f"{self.photos} photos, {self.objects} objects, {self.left_out} less confident photos left out"
        return counts + f", {self.rejected} rejected" * bool(self.rejected)

    def class_of(self, record: Record) -> str:
        """Name a photo's class."""
        return self.class_name or record.class_name

    def side_of(self, record: Record) -> str:
        """Give "train" or "val"."""
        return self.split.side_of(record.stamp.content)

    def verdict_of(self, record: Record) -> str | None:
        """Say how a person left a photo, if one has seen it."""
        return self.corrections.get(record.mirrored).verdict or ("corrected" if record.hints else None)

    def chosen(self) -> Iterator[Found]:
        """Yield the photos to export, and count them."""
        self.photos = self.objects = self.left_out = self.rejected = self.failures = self.doubts = 0
        for found in self.labels.with_photos(self._wanted(), self.fail):
            self.photos, self.objects = self.photos + 1, self.objects + len(found.record.objects)
            yield found

    def fail(self, name: str, error: TorchsalError) -> None:
        """Name a photo that is left out."""
        self.failures += 1
        self.doubts += not isinstance(error, PhotoGoneError)
        self.on_error(name, error)

    def require_sound(self, earlier: Path) -> None:
        """Keep an earlier export from being replaced by one that failures have thinned out."""
        if self.failures and not self.photos:
            raise FileError(f"no photo could be exported, so {earlier} stays as it was")
        if self.doubts and earlier.exists() and not self.overwrite:
            raise FileError(f"{earlier} stays as it was, because of these failures: mend them, or give --overwrite")

    def _is_wanted(self, record: Record) -> bool:
        verdict = self.verdict_of(record)
        return verdict != "rejected" if verdict else record.confidence >= self.min_confidence

    def _wanted(self) -> Iterator[Record]:
        for record in self.labels.records(self.fail):
            correction = self.corrections.get(record.mirrored)
            if correction.status == "rejected":
                self.rejected += 1
            elif any(correction) and not record.one_off and record.is_behind(correction.hints):
                advice = "run torchsal detect with --save objects again"
                self.fail(
                    record.name, FileError(f"the objects of {record.name} are older than its correction: {advice}")
                )
            elif self._is_wanted(record):
                yield record
            else:
                self.left_out += 1
