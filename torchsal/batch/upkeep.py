"""Bring an output folder in line with the photos as they are now, before a run writes to it."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchsal.batch.corrections import Corrections
from torchsal.batch.hint_files import Correction
from torchsal.batch.naming import Job
from torchsal.batch.notes import root_of
from torchsal.batch.records import ENDING, read_records, records_in
from torchsal.batch.rendering import ENDINGS
from torchsal.errors import FileError, OnError, UsageError
from torchsal.io.finding import exists, walk
from torchsal.io.shards import is_shard, shard_stem
from torchsal.io.stamps import content_of, place_of, read_stamp
from torchsal.io.text import name_key
from torchsal.io.writing import NOTES, write_file


def adopt_recorded_hints(corrections: Corrections, on_error: OnError) -> None:
    """Once for each folder, move the hints that 0.2.0 kept only in its objects to the corrections."""
    if exists(done := corrections.folder / NOTES / "hints-adopted"):
        return
    adopted = {}
    for record in read_records(corrections.folder, lambda *_: None):
        if record.hints and not record.one_off and not any(corrections.get(record.mirrored)):
            try:
                adopted[record.mirrored] = Correction.of(record.hints)
            except UsageError as error:
                on_error(record.file, FileError(f"the hints in {record.file} are not kept: {error}"))
    corrections.update(adopted)
    write_file(done, b"", lambda _: None)


def follow_renamed_photos(corrections: Corrections, jobs: Iterable[Job]) -> list[str]:
    """Give a corrected photo its hints under a new name too. Its outputs tell its content. List the former names."""
    unmet = set(corrections.by_name)
    unmet.difference_update(name_key(job.source.name) for job in (jobs if unmet else ()))
    shards = tuple(
        f"{name_key(shard_stem(job.source.name))}/" for job in (jobs if unmet else ()) if is_shard(job.source.name)
    )
    elsewhere = {_content_behind(corrections.folder, name): name for name in unmet if not name.startswith(shards)}
    elsewhere.pop(None, None)
    renamed = {}
    for job in jobs if elsewhere else ():
        name = job.source.name
        if not (is_shard(name) or any(corrections.get(name)) or _content_behind(corrections.folder, name)):
            with contextlib.suppress(OSError, KeyError):
                renamed[name] = elsewhere[content_of(job.source.path)]
    corrections.update({name: corrections.get(former) for name, former in renamed.items()})
    return list(renamed.values())


def forget_former_names(corrections: Corrections, names: Sequence[str]) -> None:
    """Take the hints from those names that no output has any more, so that another photo does not inherit them."""
    corrections.update({name: Correction() for name in names if _content_behind(corrections.folder, name) is None})


def clear_orphans(folder: Path, jobs: Iterable[Job]) -> int:
    """Remove the objects of photos that have left this run's input folders, and count them. Pictures stay."""
    own, roots, count = {job.stem + ENDING for job in jobs}, {root_of(job.source) for job in jobs}, 0
    for name in walk(folder, on_error=lambda *_: None):
        if name.endswith(ENDING) and name not in own:
            with contextlib.suppress(FileError):
                (record,) = records_in(folder, name)
                paths = (os.path.join(root, photo) for root in roots for photo in {record.photo, record.mirrored})
                if any(place_of(path) == record.stamp.place and not exists(path) for path in paths):
                    (folder / name).unlink(missing_ok=True)
                    count += 1
    return count


def _content_behind(folder: Path, name: str) -> str | None:
    """Give the digest of the photo that the outputs under a name were made from, if there are any."""
    stamps = (read_stamp(f"{folder}/{stem}{end}") for stem in (name, os.path.splitext(name)[0]) for end in ENDINGS)
    return next((stamp.content for stamp in stamps if stamp), None)
