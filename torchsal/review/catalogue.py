"""The photos of a labels folder, by number, as they are on disk now."""

import posixpath
import threading
from typing import Any, NamedTuple

from torchsal.batch.corrections import Corrections
from torchsal.batch.hint_files import Correction
from torchsal.batch.records import ENDING, Record, parse_record, records_in
from torchsal.batch.upkeep import adopt_recorded_hints
from torchsal.errors import FileError, OnError, TorchsalError, printable
from torchsal.io.decoding import reading
from torchsal.io.finding import signature, walk
from torchsal.io.shards import is_shard, read_member
from torchsal.io.stamps import digest
from torchsal.labelling.labels import Labels


class ConflictError(TorchsalError):
    """A photo's correction is no longer the one that a page last saw."""


class Entry(NamedTuple):
    """As much of a record as the grid needs."""

    name: str
    file: str
    output: str
    class_name: str
    confidence: float
    version: str
    """It changes with the objects."""
    one_off: dict[str, Any] | None
    """The hints of `--click` or `--box` that it was made with. Accepting it makes them a correction."""

    @classmethod
    def of(cls, record: Record) -> Entry:
        """Sum a record up."""
        where, hints = (record.mirrored, record.file, record.output), record.hints if record.one_off else None
        return cls(*where, record.class_name, record.confidence, version_of(record), hints)


def version_of(record: Record) -> str:
    """Name what a record was made from, briefly."""
    return record.stamp.recipe[:6] + record.stamp.content[:4]


class Catalogue:
    """A photo keeps its number for as long as this lives. Any thread may call it."""

    def __init__(self, labels: Labels, on_error: OnError) -> None:
        self.labels, self.on_error, self.lock = labels, on_error, threading.RLock()
        self.entries: list[Entry] = []
        self.numbers: dict[str, int] = {}
        self.files: dict[str, tuple[object, list[int]]] = {}
        self.subfolders: set[str] = set()
        self.refresh()
        if not self.entries:
            raise FileError(f"no objects in {labels.folder}: run torchsal detect with --save objects first")
        adopt_recorded_hints(self.corrections, on_error)

    def refresh(self) -> None:
        """Read the records that are new or have changed."""
        folder, files = self.labels.folder, {}
        with self.lock:
            for name in walk(folder, on_error=self.on_error):
                if name.endswith(ENDING) or is_shard(name):
                    try:
                        state, known = signature(f"{folder}/{name}"), self.files.get(name)
                        if known is None or known[0] != state:
                            known = state, [self._add(record) for record in records_in(folder, name)]
                        files[name] = known
                    except OSError as error:
                        self.on_error(name, error if isinstance(error, FileError) else FileError(f"{name} is gone"))
            self.files = files
            if (subfolders := set(map(posixpath.dirname, files))) != self.subfolders:
                self.corrections, self.subfolders = Corrections(folder, subfolders), subfolders

    def listing(self) -> dict[str, list[Any]]:
        """Give every photo, least confident first, as columns."""
        with self.lock:
            self.refresh()
            self.corrections.reload()
            present = (number for _, numbers in self.files.values() for number in numbers)
            numbers = sorted(present, key=lambda number: self.entries[number].confidence)
            entries = [self.entries[number] for number in numbers]
            return {
                "id": numbers,
                "name": [printable(entry.name) for entry in entries],
                "className": [printable(entry.class_name) for entry in entries],
                "confidence": [entry.confidence for entry in entries],
                "version": [entry.version for entry in entries],
                "verdict": [self.corrections.get(entry.name).verdict for entry in entries],
            }

    def record(self, number: int) -> Record:
        """Read a photo's record."""
        name, file, output, *_ = self.entries[number]
        with reading(path := self.labels.folder / file):
            content = read_member(str(path), output) if is_shard(file) else path.read_bytes()
            if content is None or (record := parse_record(content, file, output)).mirrored != name:
                raise OSError(f"it no longer holds {name}")
        return record

    def correction(self, number: int) -> Correction:
        """Give what is said of a photo."""
        with self.lock:
            self.corrections.reload()
            return self.corrections.get(self.entries[number].name)

    def revision(self, number: int, record: Record) -> str:
        """Name a photo's correction and content, so that a page can tell if another has changed them."""
        return digest(self.correction(number).as_json(), record.stamp.content)

    def correct(self, number: int, correction: Correction, revision: str) -> str:
        """Store a photo's correction if it is still at a revision, and give the new one."""
        record = self.record(number)
        if correction.hints is not None:
            correction.hints.within(record.height, record.width)

        def change() -> dict[str, Correction]:
            # A request that is sent again, because its answer was lost, is no conflict.
            if self.revision(number, record) != revision and self.correction(number) != correction:
                raise ConflictError(f"{record.mirrored} was changed elsewhere")
            return {record.mirrored: correction}

        with self.lock:
            self.corrections.update(change)
            return self.revision(number, record)

    def accept(self, numbers: list[int], is_undoing: bool) -> dict[int, str | None]:
        """Accept those of some photos that have no status, or take that back. Give the verdicts that changed."""
        changed: dict[int, Correction] = {}

        def changes() -> dict[str, Correction]:
            for number in numbers:
                entry = self.entries[number]
                hints, status = self.corrections.get(entry.name)
                if status == ("accepted" if is_undoing else None):
                    hints = hints or Correction.of(entry.one_off or {}).hints
                    changed[number] = Correction(hints, None if is_undoing else "accepted")
            return {self.entries[number].name: line for number, line in changed.items()}

        with self.lock:
            self.corrections.update(changes)
        return {number: line.verdict for number, line in changed.items()}

    def _add(self, record: Record) -> int:
        entry = Entry.of(record)
        number = self.numbers.setdefault(entry.name, len(self.entries))
        self.entries[number : number + 1] = [entry]
        return number
