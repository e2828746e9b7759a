"""Write a shard's outputs as one shard, which keeps all that still holds of the one before it."""

import contextlib
import io
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from torchsal.batch.corrections import Corrections
from torchsal.batch.destination import Destination
from torchsal.batch.members import photos_in
from torchsal.batch.naming import Job
from torchsal.batch.rendering import ENDINGS
from torchsal.batch.tasks import SavingMember
from torchsal.io.decoding import reading
from torchsal.io.shards import new_shard, shard_stem
from torchsal.io.stamps import Stamp, content_of, is_whole, kind_of, stamp_in, state_of


def write_shard(
    job: Job,
    destination: Destination,
    corrections: Corrections,
    detect: Callable[[Iterable[SavingMember]], Iterable[SavingMember]],
) -> Generator[SavingMember]:
    """Make the outputs that are missing or stale, and yield each photo's task once it is done."""
    path, prefix, output = job.source.path, shard_stem(job.source.name), destination.outputs(job)["shard"]
    with reading(path):
        state, content = state_of(path), content_of(path)
    stamp = destination.stamp(job, "shard", corrections.below(prefix), content, state)

    with (
        new_shard(output, stamp, destination.guard(job, "shard", content)) as shard,
        contextlib.closing(_Earlier(output)) as earlier,
    ):

        def tasks() -> Iterator[SavingMember]:
            for name, stem, image, error, digest in photos_in(path):
                given = f"{path}/{name}", image, corrections.of(f"{prefix}/{name}"), destination.needs_photo, error
                task = SavingMember(*given, destination=destination, content=digest, member=name, stem=stem)
                endings = destination.endings.items()
                task.kinds = [kind for kind, ending in endings if earlier.stamps.get(stem + ending) != task.stamp(kind)]
                task.replaces = any(stem + destination.endings[kind] in earlier.stamps for kind in task.kinds)
                if not task.kinds:
                    task.has_work, task.image = False, None
                yield task

        for task in detect(tasks()):
            shard.is_complete &= task.error is None
            for name, member in (earlier.outputs_of(task.stem, task.content) | task.outputs).items():
                shard.add(name, member)
            yield task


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
                    if stamp := stamp_in(io.BytesIO(self._read(member.name))):
                        self.stamps[member.name] = stamp

    def outputs_of(self, stem: str, content: str) -> dict[str, bytes]:
        """Give a photo's outputs of every kind, if they were made from this content."""
        names = (stem + ending for ending in ENDINGS)
        return {
            name: self._read(name) for name in names if name in self.stamps and self.stamps[name].content == content
        }

    def close(self) -> None:
        if self.shard is not None:
            self.shard.close()

    def _read(self, name: str) -> bytes:
        return self.shard.extractfile(self.members[name]).read()
