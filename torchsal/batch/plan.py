"""What a run will work on. Making the plan finds and names the files, so mistakes show before a model loads."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchsal.batch.clip_sources import ClipOptions, take_clips
from torchsal.batch.destination import Destination
from torchsal.batch.hint_files import HintsByName, hints_for
from torchsal.batch.inputs import Finder, Source
from torchsal.batch.naming import Job, name_outputs
from torchsal.batch.own_masks import pair_masks
from torchsal.batch.packed import Packed
from torchsal.errors import TorchsalError, require
from torchsal.inference.hints import Hints
from torchsal.io.clips import is_clip
from torchsal.io.shards import is_shard
from torchsal.io.truth import MaskKind
from torchsal.io.writing import (
    check_writable,
)


class Plan:
    """The photos, shards and clips that some inputs name, with their outputs' names.

    Args:
        inputs: Image and video files, shards, folders, and text files with one path to a line.
        destination: Where the outputs go, and which.
        hints: A file of hints, which join the folder's corrections; or hints for the only input, for this run alone.
        masks: A folder of masks to refine in place of detecting anything, and how to read them.
        clip_options: How video files and folders of frames are taken.
    """

    def __init__(
        self,
        inputs: Sequence[str | Path],
        destination: Destination,
        hints: Path | Hints | None = None,
        masks: tuple[Path, MaskKind] | None = None,
        clip_options: ClipOptions | None = None,
    ) -> None:
        self.destination, self.clip_options = destination, clip_options or ClipOptions()
        self.one_off = hints if isinstance(hints, Hints) else None
        self.failures: list[tuple[str, TorchsalError]] = []

        finder = Finder(None if destination.file_name else destination.folder, self.fail)
        finder.clips = "always" if self.clip_options.in_folders else "alone"
        self.clips, sources = take_clips(found := finder.find(inputs), self.clip_options, self.fail)
        self._check(sources, masks is not None)
        hintable = itertools.chain(sources, *(clip.hintable() for clip in self.clips))
        self.new_hints: HintsByName = hints_for(list(hintable), hints, self.fail) if isinstance(hints, Path) else {}
        if destination.file_name and self.new_hints:
            # A single file has no folder of its own to keep corrections in.
            self.one_off, self.new_hints = next(iter(self.new_hints.values())).hints, {}
        self.masks = {} if masks is None else pair_masks(sources, *masks, self.fail)
        destination.protect(each.path for group in (found, self.masks.values()) for each in group)

        failed = {path for path, _ in self.failures}
        named = name_outputs(list(self.masks) or sources, list(destination.endings.values()), self.fail)
        self.jobs = Packed(job for job in named if job.source.path not in failed)
        self.notices = list(self._notices(finder, named))
        check_writable(destination.folder)

    def fail(self, path: str, error: TorchsalError) -> None:
        """Keep a failure for the run to name."""
        self.failures.append((path, error))

    def _check(self, sources: list[Source], has_masks: bool) -> None:
        """Refuse options that do not fit what was found."""
        is_one = len(sources) + len(self.clips) == 1 and not any(is_shard(source.name) for source in sources)
        require(is_one or not self.one_off, "--click and --box are for one photo or clip: for several, give --hints")
        has_choice = bool(self.clips and self.one_off)
        require(has_choice or not self.clip_options.frame, "--frame says where in a clip --click or --box is")
        if self.clips:
            require(not has_masks, "--masks is for photos, not clips")
            require(self.destination.style.margin is None, "--crop is for photos: a clip keeps its frame")
            require(is_one or not self.destination.file_name, "a single output file takes one clip")

    def _notices(self, finder: Finder, jobs: list[Job]) -> Iterator[str]:
        if others := finder.passed_over:
            suffixes = ", ".join(suffix or "no suffix" for suffix, _ in others.most_common(4))
            yield f"passed over {others.total()} files that are not images ({suffixes})"
            if count := sum(count for suffix, count in others.items() if is_clip(suffix)):
                yield f"{count} of those are clips, which --clips takes too"
        if finder.own_outputs:
            yield f"passed over {finder.own_outputs} of torchsal's own outputs"
        if crowded := [job for job in jobs if job.keeps_suffix]:
            yield (
                f"{len(crowded)} photos share a stem with another, so their outputs keep the whole name: "
                f"{crowded[0].source.path} gives {next(iter(self.destination.outputs(crowded[0]).values()))}"
            )
