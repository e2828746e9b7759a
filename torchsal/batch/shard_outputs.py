"""Write a shard's outputs as one shard, which keeps all that still holds of the one before it."""

import contextlib
import io
import os
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from torchsal.batch.acceptance import Acceptance
from torchsal.batch.destination import Destination
from torchsal.batch.members import photos_in
from torchsal.batch.naming import Job
from torchsal.batch.records import ENDING, parse_record
from torchsal.batch.rendering import ENDINGS
from torchsal.batch.tasks import SavingMember
from torchsal.errors import FileError
from torchsal.io.decoding import reading
from torchsal.io.shards import new_shard, shard_stem
from torchsal.io.stamps import Stamp, content_of, is_whole, kind_of, place_of, read_stamp, stamp_in, state_of
from torchsal.io.writing import NOTES, locked, only_over


def write_shard(
    job: Job,
    destination: Destination,
    acceptance: Acceptance,
    detect: Callable[[Iterable[SavingMember]], Iterable[SavingMember]],
) -> Generator[SavingMember]:
    """Make the outputs that are missing or stale, and yield each photo's task once it is done."""
    path, prefix, output = job.source.path, shard_stem(job.source.name), destination.outputs(job)["shard"]
    corrections = acceptance.corrections
    with reading(path):
        state, content = state_of(path), content_of(path)
    stamp = destination.stamp(job, "shard", corrections.below(prefix), content, state)

    with (
        _held(output),
        new_shard(output, stamp, destination.guard(job, "shard", content)) as shard,
        contextlib.closing(_Earlier(output)) as earlier,
    ):

        def tasks() -> Iterator[SavingMember]:
            for name, stem, image, error, digest in photos_in(path):
                given = f"{path}/{name}", image, corrections.of(f"{prefix}/{name}"), destination.needs_photo, error
                task = SavingMember(*given, destination=destination, content=digest, member=name, stem=stem)
                endings = destination.endings.items()
                task.kinds = [kind for kind, ending in endings if earlier.stamps.get(stem + ending) != task.stamp(kind)]
                if (
                    "objects" in task.kinds
                    and stem + ENDING in earlier.stamps
                    and acceptance.applies_to(f"{prefix}/{name}")
                ):
                    with reading(output):
                        record = parse_record(earlier.read(stem + ENDING), "", "")
                    if acceptance.keeps(f"{prefix}/{name}", record, record.stamp.content == digest):
                        task.kinds.remove("objects")
                task.replaces = any(stem + destination.endings[kind] in earlier.stamps for kind in task.kinds)
                if not task.kinds:
                    task.has_work, task.image = False, None
                yield task

        for task in detect(tasks()):
            shard.is_complete &= task.error is None
            for name, member in (earlier.outputs_of(task.stem, task.content) | task.outputs).items():
                shard.add(name, member)
            yield task
        acceptance.withdraw_lapsed()


def replace_members(output: Path, contents: dict[str, bytes]) -> None:
    """Change some members of an output shard. The next run checks each member, and finds these up to date."""
    with _held(output), contextlib.closing(_Earlier(output)) as earlier:
        if (stamp := read_stamp(output)) is None or not earlier.members.keys() >= contents.keys():
            raise FileError(f"{output} is damaged, or has changed meanwhile")
        with new_shard(output, stamp, only_over("shard")) as shard:
            shard.is_complete = False
            for name in earlier.members:
                shard.add(name, contents.get(name) or earlier.read(name))


def _held(output: Path) -> contextlib.AbstractContextManager[None]:
    """Keep a run and a review from each copying a shard without the other's changes. Only objects are reviewed."""
    notes = next((folder / NOTES for folder in output.resolve().parents if os.path.isdir(folder / NOTES)), None)
    return contextlib.nullcontext() if notes is None else locked(notes / "shards" / place_of(str(output)))


class _Earlier:
    """The output shard that is about to be replaced. A missing or damaged one has no members."""

    def __init__(self, path: Path) -> None:
        self.shard: Any = None
        self.members: dict[str, tarfile.TarInfo] = {}
        self.stamps: dict[str, Stamp] = {}
        with contextlib.suppress(OSError, tarfile.TarError):
            if kind_of(path) == "shard" and is_whole(path):
                self.shard = tarfile.open(path)  # noqa: SIM115
                for member in filter(tarfile.TarInfo.isreg, self.shard):
                    self.members[member.name] = member
                    if stamp := stamp_in(io.BytesIO(self.read(member.name))):
                        self.stamps[member.name] = stamp

    def outputs_of(self, stem: str, content: str) -> dict[str, bytes]:
        """Give a photo's outputs of every kind, if they were made from this content."""
        names = (stem + ending for ending in ENDINGS)
        return {name: self.read(name) for name in names if name in self.stamps and self.stamps[name].content == content}

    def close(self) -> None:
        if self.shard is not None:
            self.shard.close()

    def read(self, name: str) -> bytes:
        return self.shard.extractfile(self.members[name]).read()
