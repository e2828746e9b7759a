"""Write the outputs of many photos, so that a rerun finishes the rest and nothing of the user's is lost."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from torchsal.batch import upkeep
from torchsal.batch.acceptance import Acceptance
from torchsal.batch.corrections import FILE_NAME, Corrections
from torchsal.batch.destination import Destination
from torchsal.batch.hint_files import HintsByName, hints_for
from torchsal.batch.inputs import Finder
from torchsal.batch.naming import Job, name_outputs
from torchsal.batch.notes import remember_making, remember_roots
from torchsal.batch.own_masks import pair_masks
from torchsal.batch.packed import Packed
from torchsal.batch.records import ENDING, records_in
from torchsal.batch.shard_outputs import write_shard
from torchsal.batch.summary import Report, Summary
from torchsal.batch.tasks import Saving, SavingFile
from torchsal.errors import FileError, TorchsalError, require
from torchsal.inference.hints import Hints
from torchsal.inference.predictor import Predictor
from torchsal.inference.stream import Task, stream
from torchsal.io.decoding import reading
from torchsal.io.shards import is_shard, shard_stem
from torchsal.io.stamps import was_made_from
from torchsal.io.text import name_key
from torchsal.io.truth import MaskKind
from torchsal.io.writing import (
    NOTES,
    check_writable,
    clear_partials,
    is_disk_full,
)
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers
from torchsal.runtime.torchrun import own_share

Through = Callable[..., Iterator[Any]]
"""Takes tasks, and their total if it is known, through the model."""


class Run:
    """One pass over the inputs. Building it finds and names the files, so mistakes show before a model loads.

    Args:
        inputs: Image files, shards, folders, and text files with one path to a line.
        destination: Where the outputs go, and which.
        reporter: Shows progress and failures.
        hints: A file of hints, which join the folder's corrections; or hints for the only photo, for this run alone.
        report: A file to list the failures in.
        masks: A folder of masks to refine in place of detecting anything, and how to read them.
    """

    def __init__(
        self,
        inputs: Sequence[str | Path],
        destination: Destination,
        reporter: Reporter,
        hints: Path | Hints | None = None,
        report: Path | None = None,
        masks: tuple[Path, MaskKind] | None = None,
    ) -> None:
        self.destination, self.reporter, self.summary = destination, reporter, Summary()
        kept = [*inputs, destination.folder / FILE_NAME, *([hints] if isinstance(hints, Path) else [])]
        self.report = None if report is None else Report(report, destination.overwrite, kept)
        self.corrections: Corrections | None = None
        self.unplanned: list[tuple[str, TorchsalError]] = []

        def defer(path: str, error: TorchsalError) -> None:
            self.unplanned.append((path, error))

        finder = Finder(None if destination.file_name else destination.folder, defer)
        sources = finder.find(inputs)
        self.one_off = hints if isinstance(hints, Hints) else None
        is_one = len(sources) == 1 and not is_shard(sources[0].name)
        require(is_one or not self.one_off, "--click and --box are for one photo: give --hints a file for several")
        self.new_hints: HintsByName = hints_for(sources, hints, defer) if isinstance(hints, Path) else {}
        if destination.file_name and self.new_hints:
            # A single file has no folder of its own to keep corrections in.
            self.one_off, self.new_hints = self.new_hints[sources[0].name].hints, {}
        self.masks = {} if masks is None else pair_masks(sources, *masks, defer)
        destination.protect([*(source.path for source in sources), *(mask.path for mask in self.masks.values())])
        sources = list(self.masks) or sources
        failed = {path for path, _ in self.unplanned}
        named = name_outputs(sources, list(destination.endings.values()), defer)
        self.all_jobs = Packed(job for job in named if job.source.path not in failed)
        self.jobs, self.notices = Packed(own_share(self.all_jobs)), list(self._notices(finder, named))
        check_writable(destination.folder)

    def finish(
        self, predictor: Predictor, device: torch.device, batch_size: int | None = None, workers: int | None = None
    ) -> Summary | None:
        """Do all that is not done yet. Under torchrun, only the first process gets a summary: that of all."""
        if self.one_off or any(line.hints for line in self.new_hints.values()):
            predictor.require_hints()
        self.reporter.say(f"{predictor.name} on {device} in {predictor.precision}, files: {len(self.jobs)}")
        self.destination.follow(predictor.recipe())
        self.tidy(predictor)
        is_corrected = any(map(self.hints_of, self.all_jobs))
        require(
            "hints" in predictor.takes or not is_corrected,
            f"{predictor.name} takes no hints, so it would undo {FILE_NAME}: choose another method or folder",
        )
        for path, error in own_share(self.unplanned):
            self.fail(path, error)
        for notice in own_share(self.notices):
            self.reporter.say(notice)
        with Workers(workers) as pool:

            def through(tasks: Iterable[Task], total: int | None) -> Iterator[Any]:
                return self.reporter.track(stream(predictor, device, tasks, pool, batch_size), "detecting", total)

            self.do(self.outstanding(self.jobs, pool), through)
            self.catch_up(through, pool)

        if (summary := self.summary.of_all_processes()) and self.report:
            self.report.write(summary)
        return summary

    def do(self, work: Packed[tuple[Job, list[str]]], through: Through) -> None:
        """Make some outputs."""
        shards = [job for job, kinds in work if kinds == ["shard"]]
        tasks = (self.file_task(job, kinds) for job, kinds in work if kinds != ["shard"])
        for task in through(tasks, len(work) - len(shards)):
            self.count(task)
        for job in shards:
            self.write_shard(job, functools.partial(through, total=None))

    def catch_up(self, through: Through, pool: Workers) -> None:
        """Apply the corrections that a review made meanwhile, since this run may have written over their outputs."""
        while self.corrections is not None:
            before = self.corrections.by_name
            self.corrections.reload()
            names = {name for name, _ in set(before.items()) ^ set(self.corrections.by_name.items())}
            if not (names := {part for name in names for part in (name, *map(str, PurePosixPath(name).parents))}):
                return
            jobs = Packed(
                job
                for job in self.jobs
                if name_key(job.stem if is_shard(job.source.name) else job.source.name) in names
            )
            counted = dataclasses.replace(self.summary)
            self.do(self.outstanding(jobs, pool), through)
            self.summary = counted

    def tidy(self, predictor: Predictor) -> None:
        """Store new corrections, let those and the outputs follow renamed photos, and clear what is left over."""
        folder, subfolders = self.destination.folder, {os.path.dirname(job.stem) for job in self.all_jobs}
        for subfolder in subfolders:
            clear_partials(folder / subfolder)
        if self.destination.file_name:
            return
        self.corrections = Corrections(folder, subfolders)
        self.acceptance = Acceptance(self.corrections)
        saves_objects = "objects" in self.destination.endings
        has_objects = saves_objects or os.path.isdir(folder / NOTES)
        if has_objects:
            upkeep.adopt_recorded_hints(self.corrections, lambda *failure: self.unplanned.append(failure))
        former_names = upkeep.follow_renamed_photos(self.corrections, self.all_jobs)
        self.corrections.update(self.new_hints)
        self.move_outputs()
        if has_objects and (count := upkeep.clear_orphans(folder, self.all_jobs)):
            self.reporter.say(f"removed the objects of {count} photos that are gone")
        upkeep.forget_former_names(self.corrections, former_names)
        if saves_objects:
            remember_roots(folder, (job.source for job in self.jobs))
        if has_objects and not self.one_off:
            remember_making(folder, self.destination.endings, predictor, self.destination.style)

    def move_outputs(self) -> None:
        """Look for outputs under the names that they had before."""
        found: dict[bool, list[tuple[Path, Path]]] = {True: [], False: []}
        for job in self.jobs if any(self.destination.folder.iterdir()) else ():
            self.destination.gather(job, lambda former, output, is_moved: found[is_moved].append((former, output)))
        for is_moved, words in (True, "were moved to their new names"), (False, "by other runs stay under other names"):
            for former, output in found[is_moved][:1]:
                self.reporter.say(f"{len(found[is_moved])} earlier outputs {words}: {former} is now {output}")

    def outstanding(self, jobs: Packed[Job], pool: Workers) -> Packed[tuple[Job, list[str]]]:
        """List the jobs with outputs that are missing or stale, and which those are."""

        def check(some: Sequence[Job]) -> list[tuple[Job, list[str] | FileError]]:
            return [(job, _caught(self.stale, job)) for job in some]

        def work() -> Iterator[tuple[Job, list[str]]]:
            # Most checks are quicker than handing them to a thread one by one.
            chunks = pool.map(check, itertools.batched(jobs, max(min(len(jobs) // (4 * pool.count), 64), 1)))  # noqa: B911
            for job, kinds in self.reporter.track(itertools.chain.from_iterable(chunks), "checking", len(jobs)):
                if isinstance(kinds, FileError):
                    self.fail(job.source.path, kinds)
                elif kinds:
                    yield job, kinds
                else:
                    self.summary.skipped += 1

        packed = Packed(work())
        if self.corrections is not None:
            self.acceptance.withdraw_lapsed()
        return packed

    def stale(self, job: Job) -> list[str]:
        """List a job's outputs that are to be made."""
        kinds = self.destination.stale(job, self.masks[job.source].digest() if self.masks else self.hints_of(job))
        if "objects" in kinds and not self.one_off and self.acceptance.applies_to(job.source.name):
            with contextlib.suppress(FileError):
                (record,) = records_in(self.destination.folder, job.stem + ENDING)
                with reading(job.source.path):
                    is_same_photo = was_made_from(record.stamp, job.source.path)
                if self.acceptance.keeps(job.source.name, record, is_same_photo):
                    kinds.remove("objects")
        return kinds

    def hints_of(self, job: Job) -> Any:
        """Give a photo's hints, or those of a shard's members by name."""
        if self.one_off or self.corrections is None:
            return self.one_off
        name = job.source.name
        return self.corrections.below(shard_stem(name)) if is_shard(name) else self.corrections.of(name)

    def file_task(self, job: Job, kinds: list[str]) -> Task:
        """Describe the work on one file."""
        given = job.source.path, job.source.path, self.hints_of(job), self.destination.needs_photo
        return SavingFile(
            *given,
            destination=self.destination,
            kinds=kinds,
            job=job,
            one_off=bool(self.one_off),
            mask=self.masks.get(job.source),
        )

    def write_shard(self, job: Job, detect: Callable[[Iterable[Task]], Iterable[Any]]) -> None:
        """Write one shard's outputs. Its photos count only once it is whole."""
        before = dataclasses.replace(self.summary)
        try:
            with contextlib.closing(write_shard(job, self.destination, self.acceptance, detect)) as tasks:
                for task in tasks:
                    self.count(task)
        except FileError as error:
            self.summary = before
            self.fail(job.source.path, error)

    def count(self, task: Saving) -> None:
        """Count a finished photo."""
        if task.error is not None:
            self.fail(task.name, task.error)
        else:
            self.summary.done += 1
            self.summary.replaced += task.replaces
            self.summary.empty += task.is_empty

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
        if finder.own_outputs:
            yield f"passed over {finder.own_outputs} of torchsal's own outputs"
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
