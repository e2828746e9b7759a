"""Write the outputs of many photos, so that a rerun finishes the rest and nothing of the user's is lost."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchsal.batch.destination import Destination
from torchsal.batch.hint_files import read_hints
from torchsal.batch.inputs import Finder, Inputs
from torchsal.batch.members import photos_in
from torchsal.batch.naming import Job, name_outputs
from torchsal.batch.roots import remember_roots
from torchsal.batch.tasks import Saving, SavingFile, SavingMember
from torchsal.errors import FileError, TorchsalError, require
from torchsal.inference.hints import Hints
from torchsal.inference.stream import Task, stream
from torchsal.io.decoding import reading
from torchsal.io.shards import is_shard, new_shard, shard_stem
from torchsal.io.stamps import content_of, state_of
from torchsal.io.writing import check_writable, clear_partials, is_disk_full
from torchsal.methods.base import Detector
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers
from torchsal.runtime.torchrun import gather, own_share


@dataclass
class Summary:
    """How a run went. Each count is of photos, but a shard that is up to date counts once."""

    done: int = 0
    skipped: int = 0
    replaced: int = 0
    """Of those done, the ones whose earlier outputs were replaced."""
    empty: int = 0
    """Of those done, the ones in which nothing was found."""
    failures: list[dict[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        notes = [f"{n} {words}" for n, words in ((self.replaced, "replaced"), (self.empty, "with nothing found")) if n]
        return ", ".join([f"{self.done} done, {self.skipped} up to date, {len(self.failures)} failed", *notes])


class Run:
    """One pass over the inputs. Building it finds and names the files, so mistakes show before a model loads.

    Args:
        inputs: Image files, shards, folders, and text files with one path to a line.
        destination: Where the outputs go, and which.
        reporter: Shows progress and failures.
        hints: A file of hints, or those for the only photo.
    """

    def __init__(
        self, inputs: Inputs, destination: Destination, reporter: Reporter, hints: Path | Hints | None = None
    ) -> None:
        self.destination, self.reporter, self.summary = destination, reporter, Summary()
        self.unplanned: list[tuple[str, TorchsalError]] = []

        def defer(path: str, error: TorchsalError) -> None:
            self.unplanned.append((path, error))

        finder = Finder(None if destination.file_name else destination.folder, defer)
        sources = finder.find(inputs)
        if isinstance(hints, Hints):
            is_one = len(sources) == 1 and not is_shard(sources[0].name)
            require(is_one, "--click and --box are for one photo: give --hints a file for several")
            self.hints = {sources[0].name: hints}
        else:
            self.hints = {} if hints is None else read_hints(hints, sources, defer)
        destination.protect(source.path for source in sources)
        jobs = name_outputs(sources, list(destination.endings.values()), defer)
        self.jobs, self.notices = own_share(jobs), list(self._notices(finder, jobs))
        check_writable(destination.folder)

    def finish(
        self, model: Detector, device: torch.device, batch_size: int | None = None, workers: int | None = None
    ) -> Summary | None:
        """Do all that is not done yet. Under torchrun, only the first process gets a summary: that of all."""
        for path, error in own_share(self.unplanned):
            self.fail(path, error)
        for notice in own_share(self.notices):
            self.reporter.say(notice)
        self.destination.follow(model.recipe())
        self.tidy()
        with Workers(workers) as pool:

            def through(tasks: Iterable[Task], total: int | None) -> Iterator[Any]:
                return self.reporter.track(stream(model, device, tasks, pool, batch_size), "detecting", total)

            work = self.outstanding(pool)
            files = [(job, kinds) for job, kinds in work if kinds != ["shard"]]
            for task in through((self.file_task(job, kinds) for job, kinds in files), len(files)):
                self.count(task)
            for job in (job for job, kinds in work if kinds == ["shard"]):
                try:
                    self.write_shard(job, through(self.member_tasks(job), None))
                except FileError as error:
                    self.fail(job.source.path, error)

        parts = gather(dataclasses.asdict(self.summary))
        return (
            Summary(**{key: sum((part[key] for part in parts[1:]), start) for key, start in parts[0].items()})
            if parts
            else None
        )

    def tidy(self) -> None:
        """Clear what a killed run left, and look for outputs under the names that they had before."""
        for folder in {os.path.dirname(job.stem) for job in self.jobs}:
            clear_partials(self.destination.folder / folder)
        found: dict[bool, list[tuple[Path, Path]]] = {True: [], False: []}
        for job in self.jobs if any(self.destination.folder.iterdir()) else ():
            self.destination.gather(job, lambda former, output, is_moved: found[is_moved].append((former, output)))
        for is_moved, words in (True, "were moved to their new names"), (False, "by other runs stay under other names"):
            for former, output in found[is_moved][:1]:
                self.reporter.say(f"{len(found[is_moved])} earlier outputs {words}: {former} is now {output}")
        if "objects" in self.destination.endings and self.destination.file_name is None:
            remember_roots(self.destination.folder, (job.source for job in self.jobs))

    def outstanding(self, pool: Workers) -> list[tuple[Job, list[str]]]:
        """List the jobs with outputs that are missing or stale, and which those are."""

        def check(jobs: list[Job]) -> list[list[str] | FileError]:
            return [_caught(self.destination.stale, job, self.said(job)) for job in jobs]

        # Most checks are quicker than handing them to a thread one by one.
        step = max(min(len(self.jobs) // (4 * pool.count), 64), 1)
        chunks = pool.map(check, (self.jobs[start : start + step] for start in range(0, len(self.jobs), step)))
        checked = self.reporter.track((kinds for chunk in chunks for kinds in chunk), "checking", len(self.jobs))
        work = []
        for kinds, job in zip(checked, self.jobs, strict=True):
            if isinstance(kinds, FileError):
                self.fail(job.source.path, kinds)
            elif kinds:
                work.append((job, kinds))
            else:
                self.summary.skipped += 1
        return work

    def said(self, job: Job) -> Any:
        """Give a photo's hints, or those of a shard's members by name."""
        if not is_shard(job.source.name):
            return self.hints.get(job.source.name)
        prefix = f"{shard_stem(job.source.name)}/"
        return {name.removeprefix(prefix): hints for name, hints in self.hints.items() if name.startswith(prefix)}

    def file_task(self, job: Job, kinds: list[str]) -> Task:
        """Describe the work on one file."""
        path, destination = job.source.path, self.destination
        return SavingFile(
            path, path, self.said(job), destination.needs_photo, destination=destination, job=job, kinds=kinds
        )

    def member_tasks(self, job: Job) -> Iterator[Task]:
        """Describe the work on each photo of a shard."""
        hints, shared = self.said(job), {"destination": self.destination, "job": job}
        for name, stem, image, error in photos_in(job.source.path):
            path, keep_photo = f"{job.source.path}/{name}", self.destination.needs_photo
            yield SavingMember(path, image, hints.pop(name, None), keep_photo, error, member=name, stem=stem, **shared)  # type: ignore[arg-type]
        for name in hints:
            self.fail(name, FileError(f"the hints name {name}, which {job.source.path} does not hold"))

    def write_shard(self, job: Job, tasks: Iterable[SavingMember]) -> None:
        """Write one shard's outputs as one shard. Its photos count only once it is whole."""
        path, output, before = (
            job.source.path,
            self.destination.outputs(job)["shard"],
            dataclasses.replace(self.summary),
        )
        with reading(path):
            state, content = state_of(path), content_of(path)
        stamp, replaces = self.destination.stamp(job, "shard", self.said(job), content, state), output.exists()
        try:
            with new_shard(output, stamp, self.destination.guard(job, "shard", content)) as add:
                for task in tasks:
                    task.replaces = replaces
                    self.count(task)
                    for name, member in task.outputs.items() if task.error is None else ():
                        add(name, member)
        except FileError:
            self.summary = before
            raise

    def count(self, task: Saving) -> None:
        """Count a finished photo."""
        if task.error is not None:
            self.fail(task.name, task.error)
        else:
            self.summary.done += 1
            self.summary.replaced += task.replaces
            self.summary.empty += not task.outcome

    def fail(self, path: str, error: TorchsalError) -> None:
        """Name a failure now, and keep it for the report. A full disk ends the run."""
        if is_disk_full(error):
            raise error
        self.reporter.error(error)
        self.summary.failures.append({"path": path, "error": str(error)})

    def _notices(self, finder: Finder, jobs: list[Job]) -> Iterator[str]:
        if others := finder.passed_over:
            suffixes = ", ".join(suffix or "no suffix" for suffix, _ in others.most_common(4))
            yield f"passed over {others.total()} files that are not images ({suffixes})"
        if crowded := [job for job in jobs if job.keeps_suffix]:
            yield (
                f"{len(crowded)} photos share a stem with another, so their outputs keep the whole name: "
                f"{crowded[0].source.path} gives {next(iter(self.destination.outputs(crowded[0]).values()))}"
            )


def _caught(call: Any, *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except FileError as error:
        return error
