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
from torchsal.batch.clip_outputs import ClipOutputs
from torchsal.batch.clip_sources import Clip, FrameFolder
from torchsal.batch.corrections import FILE_NAME, Corrections
from torchsal.batch.naming import Job
from torchsal.batch.notes import remember_making, remember_roots
from torchsal.batch.packed import Packed
from torchsal.batch.plan import Plan
from torchsal.batch.records import ENDING, records_in
from torchsal.batch.shard_outputs import write_shard
from torchsal.batch.summary import Report, Summary
from torchsal.batch.tasks import Saving, SavingFile
from torchsal.errors import FileError, TorchsalError, UsageError, require
from torchsal.inference.predictor import Predictor
from torchsal.inference.stream import Task, stream
from torchsal.inference.video import Choice, VideoPredictor
from torchsal.io.decoding import reading
from torchsal.io.shards import is_shard, shard_stem
from torchsal.io.stamps import was_made_from
from torchsal.io.text import name_key
from torchsal.io.writing import (
    NOTES,
    clear_partials,
    is_disk_full,
)
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers
from torchsal.runtime.torchrun import own_share

Through = Callable[..., Iterator[Any]]
"""Takes tasks, and their total if it is known, through the model."""


class Run:
    """One pass over a plan, or under torchrun over this process's share of it.

    Args:
        plan: What to work on.
        reporter: Shows progress and failures.
        report: A file to list the failures in.
    """

    def __init__(self, plan: Plan, reporter: Reporter, report: Report | None = None) -> None:
        self.plan, self.reporter, self.report, self.summary = plan, reporter, report, Summary()
        self.destination, self.one_off, self.masks = plan.destination, plan.one_off, plan.masks
        self.jobs, self.clips = Packed(own_share(plan.jobs)), list(own_share(plan.clips))
        self.corrections: Corrections | None = None

    def finish(
        self, predictor: Predictor, device: torch.device, batch_size: int | None = None, workers: int | None = None
    ) -> Summary | None:
        """Do all that is not done yet. Under torchrun, only the first process gets a summary: that of all."""
        if self.one_off or any(line.hints for line in self.plan.new_hints.values()):
            predictor.require_hints()
        self.reporter.say(
            f"{predictor.name} on {device} in {predictor.precision}, files: {len(self.jobs) + len(self.clips)}"
        )
        self.destination.follow(predictor.recipe())
        self.tidy(predictor)
        is_corrected = any(map(self.hints_of, self.plan.jobs))
        require(
            "hints" in predictor.takes or not is_corrected,
            f"{predictor.name} takes no hints, so it would undo {FILE_NAME}: choose another method or folder",
        )
        for path, error in own_share(self.plan.failures):
            self.fail(path, error)
        for notice in own_share(self.plan.notices):
            self.reporter.say(notice)
        with Workers(workers) as pool:

            def through(tasks: Iterable[Task], total: int | None) -> Iterator[Any]:
                return self.reporter.track(stream(predictor, device, tasks, pool, batch_size), "detecting", total)

            self.do(self.outstanding(self.jobs, pool), through)
            self.catch_up(through, pool)
            for clip in self.clips:
                self.write_clip(clip, VideoPredictor(predictor, device, pool))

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
        folder, subfolders = (
            self.destination.folder,
            {os.path.dirname(job.stem) for jobs in (self.plan.jobs, self.plan.clips) for job in jobs},
        )
        for subfolder in subfolders:
            clear_partials(folder / subfolder)
        if self.destination.file_name:
            return
        self.corrections = Corrections(folder, subfolders)
        self.acceptance = Acceptance(self.corrections)
        saves_objects = "objects" in self.destination.endings
        has_objects = saves_objects or os.path.isdir(folder / NOTES)
        if has_objects:
            upkeep.adopt_recorded_hints(self.corrections, self.plan.fail)
        former_names = upkeep.follow_renamed_photos(self.corrections, self.plan.jobs)
        self.corrections.update(self.plan.new_hints)
        self.move_outputs()
        if has_objects and (count := upkeep.clear_orphans(folder, self.plan.jobs)):
            self.reporter.say(f"removed the objects of {count} photos that are gone")
        upkeep.forget_former_names(self.corrections, former_names)
        if saves_objects:
            remember_roots(folder, (job.source for job in self.jobs))
            remember_roots(folder, (clip.source for clip in self.clips if isinstance(clip, FrameFolder)))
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

    def write_clip(self, clip: Clip, video: VideoPredictor) -> None:
        """Write one clip's outputs, unless they are up to date. Its correction is on its first frame."""
        hints = self.hints_of(Job(clip.source, clip.stem))
        try:
            outputs = ClipOutputs(
                clip, self.destination, hints and Choice(hints, self.plan.clip_options.frame), self.corrections
            )
            if not outputs.kinds:
                self.summary.skipped += 1
                return
            outputs.write(video, self.reporter)
            self.summary.done += 1
            self.summary.replaced += outputs.replaces
        except TorchsalError as error:
            named = UsageError(f"{clip.source.path}: {error}") if isinstance(error, UsageError) else error
            self.fail(clip.source.path, named)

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


def _caught(call: Any, *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except FileError as error:
        return error
